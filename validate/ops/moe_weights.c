#include "validate/ops/moe.h"

static void settle_layout(moebit_job *job, moebit_layer_arguments *layer)
{
    moebit_weight_layout *layout = &layer->weights.layout;
    if (*layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP)
        *layout = layer->w13_layout;
    else if (layer->w13_layout != MOEBIT_WEIGHT_LAYOUT_GATE_UP && layer->w13_layout != *layout)
        moebit_job_refuse(job, "w13_layout (%s) contradicts weight_layout (%s)",
                          moebit_choice_name("weight_layout", (int)layer->w13_layout),
                          moebit_choice_name("weight_layout", (int)*layout));
}

static void unswizzle(moebit_job *job, const moebit_layer_arguments *layer, const char *name,
                      moebit_tensor plain, moebit_tensor *scale)
{
    moebit_format format = layer->weights.format;
    plain.shape[2] *= moebit_format_describe(format)->packing;
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = layer->scale_layout;
    args.inverse = true;
    args.swizzled = *scale;
    moebit_job_stage(job, name, &args.swizzled, MOEBIT_DENSE);
    *scale = args.linear = moebit_job_scratch(job, name, moebit_scale_shape(format, plain, 1));
    MOEBIT_JOB_CALL(job, moebit_swizzle, &args);
}

/* A cross-check also tries weights that lie in the context's memory. */
static void stage_weights(moebit_job *job, moebit_layer_arguments *layer)
{
    bool arranged = moebit_weight_scale_layout(layer->weights.layout) != MOEBIT_SCALE_LAYOUT_LINEAR;
    for (const moebit_field *field = moebit_expert_fields; field->name; field++)
        if (field->type == MOEBIT_FIELD_INPUT)
            moebit_job_stage(job, field->name, (moebit_tensor *)((char *)layer + field->offset),
                             arranged ? MOEBIT_DENSE : 0);
}

void moebit_describe_whole_experts(moebit_job *job, moebit_layer_arguments *layer)
{
    moebit_weights_args *args = &layer->weights;
    settle_layout(job, layer);
    if (moebit_present(&layer->keep)) {
        if (layer->keep.dtype != MOEBIT_DTYPE_I32 || layer->keep.rank != 1)
            moebit_job_refuse(job, "keep must be a list of integers");
        args->keep = layer->keep.data;
        args->keep_count = (int32_t)layer->keep.shape[0];
    }
    if (args->format == MOEBIT_FORMAT_FP8_BLOCK && layer->scale_layout &&
        moebit_scale_layout_applies(layer->scale_layout, args->format))
        moebit_job_refuse(job, "scale_layout must be linear for fp8_block weights");
    if (!moebit_job_ok(job) || (job->options->prepared && *job->options->prepared))
        return;

    if (layer->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR &&
        moebit_format_describe(args->format)->scale_dtype == MOEBIT_DTYPE_U8 &&
        moebit_weight_scale_layout(args->layout) == MOEBIT_SCALE_LAYOUT_LINEAR) {
        unswizzle(job, layer, "linear w13_scale", args->w13, &args->w13_scale);
        unswizzle(job, layer, "linear w2_scale", args->w2, &args->w2_scale);
    } else if (job->options->ordeal.scattered) {
        stage_weights(job, layer);
    }
}

moebit_weights *moebit_prepare_experts(moebit_job *job, moebit_layer_arguments *layer)
{
    moebit_describe_whole_experts(job, layer);
    if (moebit_job_ok(job) && job->options->prepared && *job->options->prepared)
        return *job->options->prepared;
    moebit_weights *weights = NULL;
    MOEBIT_JOB_CALL(job, moebit_weights_create, &layer->weights, &weights);
    return weights;
}
