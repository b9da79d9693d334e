/* The shapes and options that a rank's experts may have. */
#include "common/weights/weights.h"

#include "common/options/activations.h"
#include "common/options/unread.h"
#include "common/runtime/shapes.h"

#include <inttypes.h>

static bool expect_layer_format(moebit_context *context, const char *name, moebit_format format,
                                moebit_layer_use use)
{
    return (moebit_layer_use_of(format) & use) ||
           moebit_invalid(context, "%s is %s; it must be %s", name, moebit_format_name(format),
                          moebit_list_formats(use).text);
}

static bool check_options(moebit_context *context, const moebit_weights_args *args)
{
    return expect_layer_format(context, "format", args->format, MOEBIT_USE_WEIGHTS) &&
           expect_layer_format(context, "act_format", args->act_format, MOEBIT_USE_TOKENS) &&
           moebit_expect_choice(context, "activation", (int)args->activation) &&
           moebit_expect_choice(context, "scale_terms", (int)args->scale_terms) &&
           moebit_expect_range(context, "shards", args->shards, 1, MOEBIT_MAX_SHARDS) &&
           (!args->per_token_scale || args->act_format == MOEBIT_FORMAT_NVFP4 ||
            moebit_invalid(context, "per_token_scale needs nvfp4 activations, not %s",
                           moebit_format_name(args->act_format)));
}

static bool expect_stack(moebit_context *context, const char *name, const moebit_tensor *tensor,
                         moebit_format format)
{
    return moebit_expect_tensor(context, name, tensor,
                                MOEBIT_ONLY(moebit_format_describe(format)->dtype)) &&
           (tensor->rank == 3 ||
            moebit_invalid(context, "%s has %d axes; it must have 3: experts, rows and columns",
                           name, tensor->rank));
}

static bool expect_size(moebit_context *context, const moebit_weights_args *args, const char *name,
                        int64_t size)
{
    return moebit_expect_range(context, name, size, 1, MOEBIT_MAX_EXTENT / 2) &&
           moebit_expect_multiple(context, name, size, moebit_format_describe(args->format)->block,
                                  moebit_format_name(args->format)) &&
           moebit_expect_multiple(context, name, size,
                                  moebit_format_describe(args->act_format)->block,
                                  moebit_format_name(args->act_format)) &&
           moebit_expect_multiple(context, name, size,
                                  args->shards * moebit_weight_block_rows(args->format),
                                  "the shards");
}

/* Each stack's columns give the other's rows, so either of the two may be at fault. */
static bool expect_fit(moebit_context *context, const moebit_weights_args *args, int64_t w13_rows,
                       int64_t w2_rows)
{
    const int64_t *first = args->w13.shape, *second = args->w2.shape;
    const char *packed = moebit_format_describe(args->format)->packing == 2 ? " / 2" : "";
    return (first[1] == w13_rows && second[1] == w2_rows) ||
           moebit_invalid(context,
                          "w13 has shape [%" PRId64 ", %" PRId64 ", %" PRId64 "] and w2 [%" PRId64
                          ", %" PRId64 ", %" PRId64 "]; for %s and %s they must be [L, %sI, H%s] "
                          "and [L, H, I%s]",
                          first[0], first[1], first[2], second[0], second[1], second[2],
                          moebit_format_name(args->format),
                          moebit_choice_name("activation", (int)args->activation),
                          moebit_is_gated(args->activation) ? "2 " : "", packed, packed);
}

static bool check_scales(moebit_context *context, const moebit_projection *part, int32_t experts)
{
    moebit_quantized stack = part->expert;
    /* Swizzled scales may also come as a list of tiles, [tile rows, tile columns, bytes]. */
    const bool in_tiles = part->order.scale.swizzle != MOEBIT_SCALE_LAYOUT_LINEAR &&
                          !(part->scale->rank == 3 && part->scale->shape[1] == experts);
    if (!in_tiles && !moebit_expect_experts_first(context, part->scale_name, part->scale, experts))
        return false;
    if (moebit_has_row_scales(stack.format)) {
        const int64_t cols = moebit_tensor_cols(part->scale) == 1 ? 1 : stack.rows;
        return moebit_expect_matrix(context, part->scale_name, part->scale, MOEBIT_FLOATS,
                                    experts * stack.rows / cols, cols);
    }
    stack.scale_layout = part->order.scale.swizzle;
    stack.rows = experts * moebit_scale_rows(stack.scale_layout, stack.rows);
    stack.scale = *part->scale;
    return (moebit_format_describe(stack.format)->block == 0 ||
            moebit_expect_tensor(context, part->scale_name, part->scale, MOEBIT_ANY_DTYPE)) &&
           moebit_expect_quantized(context, &stack, part->data_name, part->scale_name,
                                   MOEBIT_OPTIONAL);
}

static bool check_projection(moebit_context *context, const moebit_weights_source *source,
                             moebit_projection *part, int64_t rows, int64_t cols)
{
    const moebit_weights_args *args = source->args;
    const moebit_format_traits *traits = moebit_format_describe(args->format);
    const moebit_arrange_args layout = {
        .layout = args->layout,
        .format = args->format,
        .epilogue_tile_m = args->epilogue_tile_m,
        .block_bytes = args->block_bytes,
        .gated = part->gated,
    };
    const int32_t block_rows = moebit_weight_block_rows(args->format);
    part->expert = (moebit_quantized){
        .format = args->format, .block_rows = block_rows, .rows = rows, .cols = cols};
    part->plain = args->layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP;
    if (!moebit_expect_range(context, "the number of experts in w2", part->data->shape[0],
                             source->experts, source->experts) ||
        !moebit_expect_matrix(context, part->data_name, part->data, MOEBIT_ONLY(traits->dtype),
                              source->experts * rows, cols / traits->packing) ||
        !moebit_order_weights(context, &layout, &part->expert, &part->order))
        return false;
    if (!check_scales(context, part, source->experts))
        return false;
    if (part->order.mixed_blocks)
        part->expert.block_rows /= 2;
    return moebit_expect_matrix(context, part->bias_name, part->bias,
                                MOEBIT_FLOATS | MOEBIT_OPTIONAL, source->experts, rows) &&
           moebit_expect_experts_first(context, part->bias_name, part->bias, source->experts) &&
           (args->block_bytes == 0 ||
            moebit_expect_flat(context, part->data_name, part->data, MOEBIT_ANY_DTYPE,
                               moebit_elements(part->data)));
}

bool moebit_weights_check(moebit_context *context, const moebit_weights_args *args,
                          moebit_weights_plan *plan)
{
    if (!check_options(context, args) || !expect_stack(context, "w13", &args->w13, args->format) ||
        !expect_stack(context, "w2", &args->w2, args->format) ||
        !moebit_expect_range(context, "the number of experts in w13", args->w13.shape[0], 1,
                             MOEBIT_MAX_EXPERTS))
        return false;
    moebit_unread unread = {0};
    moebit_unread_by_weights(args, &unread);
    if (!moebit_expect_read(context, &unread))
        return false;
    const int32_t packing = moebit_format_describe(args->format)->packing;
    const int64_t hidden = args->w13.shape[2] * packing, intermediate = args->w2.shape[2] * packing;
    const int32_t experts = (int32_t)args->w13.shape[0];
    const bool gated = moebit_is_gated(args->activation);
    const int64_t w13_rows = gated ? 2 * intermediate : intermediate;
    plan->source = (moebit_weights_source){args, experts, args->keep ? args->keep_count : experts};
    plan->w13 = (moebit_projection){"w13",         "w13_scale",      "w13_bias",
                                    &args->w13,    &args->w13_scale, &args->w13_bias,
                                    .gated = gated};
    plan->w2 = (moebit_projection){
        "w2", "w2_scale", "w2_bias", &args->w2, &args->w2_scale, &args->w2_bias, .gated = false};
    if (!moebit_expect_range(context, "keep_count", plan->source.kept, 1, MOEBIT_MAX_EXPERTS))
        return false;
    for (int32_t i = 0; i < plan->source.kept; i++)
        if (!moebit_expect_range(context, "an entry of keep", moebit_kept_expert(&plan->source, i),
                                 0, experts - 1))
            return false;
    return moebit_expect_range(context, "num_shared_experts", args->num_shared_experts, 0,
                               moebit_least(plan->source.kept, MOEBIT_MAX_SLOTS - 1)) &&
           expect_size(context, args, "the hidden size", hidden) &&
           expect_size(context, args, "the intermediate size", intermediate) &&
           expect_fit(context, args, w13_rows, hidden) &&
           moebit_expect_matrix(context, "expert_norm_weight", &args->expert_norm_weight,
                                MOEBIT_FLOATS | MOEBIT_OPTIONAL, experts, hidden) &&
           moebit_expect_experts_first(context, "expert_norm_weight", &args->expert_norm_weight,
                                       experts) &&
           check_projection(context, &plan->source, &plan->w13, w13_rows, hidden) &&
           check_projection(context, &plan->source, &plan->w2, hidden, intermediate);
}
