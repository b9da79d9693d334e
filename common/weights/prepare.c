/* Copying a rank's experts into one allocation, in the backend's layout. */
#include "common/weights/weights.h"

#include <inttypes.h>
#include <stdlib.h>

void moebit_weights_defaults(moebit_weights_args *args, size_t size)
{
    const moebit_weights_args defaults = {
        .format = MOEBIT_FORMAT_NVFP4,
        .act_format = MOEBIT_FORMAT_NVFP4,
        .epilogue_tile_m = 128,
        .shards = 1,
        .swiglu_alpha = {.value = 1},
        .swiglu_limit = {.value = INFINITY},
    };
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

void *moebit_carve(moebit_weights *weights, size_t bytes)
{
    const size_t start = weights->bytes;
    weights->bytes += (size_t)moebit_round_up((int64_t)bytes, MOEBIT_ALIGNMENT);
    return weights->memory ? (uint8_t *)weights->memory + start : NULL;
}

static float *carve_channels(moebit_weights *weights, const moebit_projection *part, bool wanted)
{
    return wanted ? moebit_carve(weights,
                                 (size_t)(weights->experts * part->expert.rows) * sizeof(float))
                  : NULL;
}

static size_t scales_bytes(int32_t experts)
{
    return MOEBIT_FOLDINGS * (size_t)experts * sizeof(moebit_expert_scales);
}

static void carve_all(const moebit_context *context, const moebit_weights_plan *plan)
{
    moebit_weights *weights = plan->weights;
    weights->bytes = 0;
    moebit_carve_matrices(context, plan);
    weights->w13_bias = carve_channels(weights, &plan->w13, moebit_present(plan->w13.bias));
    weights->w2_bias = carve_channels(weights, &plan->w2, moebit_present(plan->w2.bias));
    const bool by_channel = moebit_has_row_scales(plan->source.args->format);
    weights->w13_channel_scale = carve_channels(weights, &plan->w13, by_channel);
    weights->w2_channel_scale = carve_channels(weights, &plan->w2, by_channel);
    weights->norm_weight =
        carve_channels(weights, &plan->w2, moebit_present(&plan->source.args->expert_norm_weight));
    weights->scales = moebit_carve(weights, scales_bytes(weights->experts));
}

float *moebit_fetch_floats(moebit_context *context, const moebit_tensor *tensor)
{
    const int64_t rows = moebit_tensor_rows(tensor), cols = moebit_tensor_cols(tensor);
    const moebit_view copy = moebit_fetch(context, tensor);
    float *values = calloc((size_t)(rows * cols), sizeof *values);
    if (!values)
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for %" PRId64 " values", rows * cols);
    for (int64_t i = 0; values && moebit_ok(context) && i < rows * cols; i++)
        values[i] = moebit_load(copy, i / cols, i % cols);
    free(copy.data);
    return values;
}

/* A value for each row of each expert: a bias, or a channel's scale. */
static void store_channels(moebit_context *context, const moebit_weights_source *source,
                           const moebit_projection *part, const moebit_tensor *values,
                           float *stored)
{
    if (!stored || !moebit_ok(context))
        return;
    const int64_t rows = part->expert.rows;
    const size_t bytes = (size_t)(source->kept * rows) * sizeof(float);
    float *given = moebit_fetch_floats(context, values);
    float *ordered = malloc(bytes);
    if (!ordered)
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
    if (given && ordered && moebit_ok(context)) {
        for (int32_t i = 0; i < source->kept; i++)
            for (int64_t row = 0; row < rows; row++)
                ordered[i * rows + moebit_arranged_source(&part->order.bias, rows, row)] =
                    given[moebit_kept_expert(source, i) * rows + row];
        context->backend.copy(context, stored, ordered, bytes);
        moebit_wait(context);
    }
    free(given);
    free(ordered);
}

static void store(moebit_context *context, const moebit_weights_plan *plan,
                  moebit_expert_scales *scales)
{
    moebit_weights *weights = plan->weights;
    if (!moebit_fold_scales(context, &plan->source, scales, weights))
        return;
    carve_all(context, plan);
    weights->memory = context->backend.alloc(context, weights->bytes);
    if (!weights->memory)
        return;
    carve_all(context, plan);
    context->backend.copy(context, weights->scales, scales, scales_bytes(weights->experts));
    store_channels(context, &plan->source, &plan->w13, plan->w13.bias, weights->w13_bias);
    store_channels(context, &plan->source, &plan->w2, plan->w2.bias, weights->w2_bias);
    store_channels(context, &plan->source, &plan->w13, plan->w13.scale, weights->w13_channel_scale);
    store_channels(context, &plan->source, &plan->w2, plan->w2.scale, weights->w2_channel_scale);
    const moebit_projection in_plain_order = {.expert = plan->w2.expert};
    store_channels(context, &plan->source, &in_plain_order, &plan->source.args->expert_norm_weight,
                   weights->norm_weight);
    moebit_execute(context, moebit_store_matrices, plan);
    moebit_wait(context);
}

static moebit_weights *create(moebit_context *context, moebit_weights_plan *plan)
{
    const moebit_weights_args *args = plan->source.args;
    moebit_expert_scales *scales = malloc(scales_bytes(plan->source.kept));
    moebit_weights *weights = plan->weights = malloc(sizeof *weights);
    if (weights)
        *weights = (moebit_weights){
            .owner = context->config,
            .act_format = args->act_format,
            .activation = args->activation,
            .per_token_scale = args->per_token_scale || moebit_has_row_scales(args->act_format),
            .always_raw = args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM,
            .clamps = isfinite(args->swiglu_limit.value) ||
                      moebit_present(&args->swiglu_limit.per_expert),
            .experts = plan->source.kept,
            .shared_experts = args->num_shared_experts,
            .shards = args->shards,
            .hidden = plan->w2.expert.rows,
            .intermediate = plan->w2.expert.cols,
        };
    if (weights && scales)
        store(context, plan, scales);
    else
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for the experts' scales");
    free(scales);
    if (moebit_ok(context))
        return weights;
    moebit_weights_destroy(context, weights);
    return NULL;
}

moebit_status moebit_weights_create(moebit_context *context, const moebit_weights_args *args,
                                    moebit_weights **weights)
{
    moebit_weights_args call;
    moebit_weights_plan plan;
    moebit_weights_defaults(&call, sizeof call);
    if (weights)
        *weights = NULL;
    if (moebit_begin(context, "weights") &&
        (weights || moebit_invalid(context, "nowhere to store them")) &&
        moebit_adopt(context, &call, sizeof call, args) &&
        moebit_weights_check(context, &call, &plan))
        *weights = create(context, &plan);
    return moebit_end(context);
}

void moebit_weights_destroy(moebit_context *context, moebit_weights *weights)
{
    if (weights)
        moebit_free(context, weights->memory);
    free(weights);
}

size_t moebit_weights_bytes(const moebit_weights *weights)
{
    return weights ? weights->bytes : 0;
}
