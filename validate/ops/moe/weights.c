#include "validate/ops/moe/moe.h"

static void settle_layout(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_weight_layout *layout = &layer->weights.layout;
    if (*layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP)
        *layout = layer->w13_layout;
    else if (layer->w13_layout != MOEBIT_WEIGHT_LAYOUT_GATE_UP && layer->w13_layout != *layout)
        moebit_runner_refuse(runner, "w13_layout (%s) contradicts weight_layout (%s)",
                             moebit_choice_name("weight_layout", (int)layer->w13_layout),
                             moebit_choice_name("weight_layout", (int)*layout));
}

static void unswizzle(moebit_runner *runner, const moebit_layer_arguments *layer, const char *name,
                      moebit_tensor plain, moebit_tensor *scale)
{
    moebit_format format = layer->weights.format;
    plain.shape[2] *= moebit_format_describe(format)->packing;
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = layer->scale_layout;
    args.inverse = true;
    args.swizzled = *scale;
    moebit_runner_stage(runner, name, &args.swizzled, MOEBIT_DENSE);
    *scale = args.linear =
        moebit_runner_scratch(runner, name, moebit_scale_shape(format, plain, 1));
    MOEBIT_RUNNER_CALL(runner, moebit_swizzle, &args);
}

/* A cross-check also tries weights that lie in the context's memory. */
static void stage_weights(moebit_runner *runner, moebit_layer_arguments *layer)
{
    bool arranged = moebit_weight_scale_layout(layer->weights.layout) != MOEBIT_SCALE_LAYOUT_LINEAR;
    for (const moebit_field *field = moebit_expert_fields; field->name; field++)
        if (field->type == MOEBIT_FIELD_INPUT)
            moebit_runner_stage(runner, field->name,
                                (moebit_tensor *)((char *)layer + field->offset),
                                arranged ? MOEBIT_DENSE : 0);
}

void moebit_describe_whole_experts(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_weights_args *args = &layer->weights;
    settle_layout(runner, layer);
    moebit_prefer_per_expert(args);
    moebit_settle_input_scale(runner, args);
    if (moebit_present(&layer->keep)) {
        if (layer->keep.dtype != MOEBIT_DTYPE_I32 || layer->keep.rank != 1)
            moebit_runner_refuse(runner, "keep must be a list of integers");
        args->keep = layer->keep.data;
        args->keep_count = (int32_t)layer->keep.shape[0];
    }
    if (args->format == MOEBIT_FORMAT_FP8_BLOCK && layer->scale_layout &&
        moebit_scale_layout_applies(layer->scale_layout, args->format))
        moebit_runner_refuse(runner, "scale_layout must be linear for fp8_block weights");
    if (!moebit_runner_ok(runner) || (runner->options->prepared && *runner->options->prepared))
        return;

    if (layer->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR &&
        moebit_format_describe(args->format)->scale_dtype == MOEBIT_DTYPE_U8 &&
        moebit_weight_scale_layout(args->layout) == MOEBIT_SCALE_LAYOUT_LINEAR) {
        unswizzle(runner, layer, "linear w13_scale", args->w13, &args->w13_scale);
        unswizzle(runner, layer, "linear w2_scale", args->w2, &args->w2_scale);
    } else if (runner->options->buffer_checks.scattered) {
        stage_weights(runner, layer);
    }
}

moebit_weights *moebit_prepare_experts(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_describe_whole_experts(runner, layer);
    if (moebit_runner_ok(runner) && runner->options->prepared && *runner->options->prepared)
        return *runner->options->prepared;
    moebit_weights *weights = NULL;
    MOEBIT_RUNNER_CALL(runner, moebit_weights_create, &layer->weights, &weights);
    return weights;
}
