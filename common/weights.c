/* Copying a rank's experts into one allocation, in the backend's layout. */
#include "common/weights.h"

#include <stdlib.h>

void moebit_weights_defaults(moebit_weights_args *args, size_t size)
{
    const moebit_weights_args defaults = {
        .format = MOEBIT_FORMAT_NVFP4,
        .act_format = MOEBIT_FORMAT_NVFP4,
        .epilogue_tile_m = 128,
        .swiglu_alpha = {.value = 1},
        .swiglu_limit = {.value = INFINITY},
    };
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

/* The next `bytes` of the weights' memory, which is not yet allocated when they are measured. */
static void *carve(moebit_weights *weights, size_t bytes)
{
    const size_t start = weights->bytes;
    weights->bytes += (size_t)moebit_round_up((int64_t)bytes, MOEBIT_ALIGNMENT);
    return weights->memory ? (uint8_t *)weights->memory + start : NULL;
}

static float *carve_channels(moebit_weights *weights, const moebit_projection *part, bool wanted)
{
    return wanted ? carve(weights, (size_t)(weights->experts * part->expert.rows) * sizeof(float))
                  : NULL;
}

static void carve_matrices(const moebit_context *context, moebit_weights *weights,
                           const moebit_projection *part, moebit_matrices *matrices)
{
    const moebit_quantized *expert = &part->expert;
    const moebit_format_traits *traits = moebit_format_describe(expert->format);
    const size_t experts = (size_t)weights->experts;
    *matrices = (moebit_matrices){
        .experts = weights->experts,
        .rows = expert->rows,
        .cols = expert->cols,
        .gated = part->gated,
        .plain = {.format = expert->format, .block_rows = expert->block_rows},
        .partner = weights->act_format,
    };
    const size_t packed_bytes =
        context->backend.packed_bytes ? context->backend.packed_bytes(context, matrices) : 0;
    if (packed_bytes > 0) {
        matrices->packed = carve(weights, packed_bytes);
    } else {
        moebit_operand *plain = &matrices->plain;
        plain->data_stride =
            expert->cols / traits->packing * (int64_t)moebit_dtype_size(traits->dtype);
        plain->scale_stride = moebit_block_scale_cols(expert);
        plain->data = carve(weights, experts * (size_t)(expert->rows * plain->data_stride));
        plain->scales = carve(
            weights, experts * (size_t)(moebit_block_scale_rows(expert) * plain->scale_stride) *
                         moebit_dtype_size(traits->scale_dtype));
    }
}

static size_t terms_bytes(int32_t experts)
{
    return MOEBIT_FOLDINGS * (size_t)experts * sizeof(moebit_expert_terms);
}

static void carve_all(const moebit_context *context, const moebit_weights_plan *plan)
{
    moebit_weights *weights = plan->weights;
    weights->bytes = 0;
    carve_matrices(context, weights, &plan->w13, &weights->w13);
    carve_matrices(context, weights, &plan->w2, &weights->w2);
    weights->w13_bias = carve_channels(weights, &plan->w13, moebit_present(plan->w13.bias));
    weights->w2_bias = carve_channels(weights, &plan->w2, moebit_present(plan->w2.bias));
    const bool by_channel = plan->source.args->format == MOEBIT_FORMAT_FP8_TOKEN;
    weights->w13_channel_scale = carve_channels(weights, &plan->w13, by_channel);
    weights->w2_channel_scale = carve_channels(weights, &plan->w2, by_channel);
    weights->terms = carve(weights, terms_bytes(weights->experts));
}

float *moebit_fetch_floats(moebit_context *context, const moebit_tensor *tensor)
{
    const int64_t rows = moebit_tensor_rows(tensor), cols = moebit_tensor_cols(tensor);
    const size_t bytes =
        (size_t)((rows - 1) * moebit_stride(tensor) + cols) * moebit_dtype_size(tensor->dtype);
    moebit_view copy = moebit_view_of(tensor);
    copy.data = malloc(bytes);
    float *values = calloc((size_t)(rows * cols), sizeof *values);
    if (copy.data && values) {
        context->backend.copy(context, copy.data, tensor->data, bytes);
        moebit_wait(context);
        for (int64_t i = 0; moebit_ok(context) && i < rows * cols; i++)
            values[i] = moebit_load(copy, i / cols, i % cols);
    } else {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
    }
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
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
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

static void copy_matrix(moebit_context *context, const moebit_tensor *to, const moebit_tensor *from)
{
    const int64_t rows = moebit_tensor_rows(from);
    const int64_t row_bytes = moebit_tensor_cols(from) * (int64_t)moebit_dtype_size(from->dtype);
    const int64_t run = moebit_stride_bytes(from) == row_bytes ? rows : 1;
    for (int64_t row = 0; row < rows && moebit_running(context); row += run)
        context->backend.copy(context, moebit_slice(to, row, 1).data,
                              moebit_slice(from, row, 1).data, (size_t)(run * row_bytes));
}

/* Brings one expert's data or scales into `plain`, a dense matrix in the context's memory. */
static void load(moebit_context *context, const moebit_projection *part,
                 const moebit_arrangement *order, const moebit_tensor *stack, int32_t expert,
                 const moebit_tensor *plain)
{
    const int64_t rows = moebit_tensor_rows(plain), cols = moebit_tensor_cols(plain);
    moebit_tensor given =
        order->swizzle == MOEBIT_SCALE_LAYOUT_LINEAR
            ? moebit_slice(stack, expert * rows, rows)
            : moebit_slice_flat(stack, expert, 1, moebit_arranged_elements(order, rows, cols));
    if (part->plain) {
        copy_matrix(context, plain, &given);
        return;
    }
    const moebit_tensor dense =
        moebit_or_scratch(context, (moebit_tensor){0}, given.dtype, given.shape[0], given.shape[1]);
    copy_matrix(context, &dense, &given);
    const moebit_arrange_job job = moebit_arrange_job_for(*order, plain, rows, dense.data, true);
    MOEBIT_RUN(context, arrange, &job);
}

static void store_expert(moebit_context *context, const moebit_projection *part,
                         const moebit_matrices *matrices, int32_t from, int32_t to)
{
    const moebit_format_traits *traits = moebit_format_describe(part->expert.format);
    const size_t mark = context->workspace.used;
    moebit_quantized plain = part->expert;
    const int64_t scale_rows = moebit_block_scale_rows(&plain);
    if (matrices->packed) {
        moebit_complete_quantized(context, &plain);
    } else {
        const moebit_tensor data = moebit_tensor_1d(matrices->plain.data, traits->dtype, 0);
        const moebit_tensor scales =
            moebit_tensor_1d(matrices->plain.scales, traits->scale_dtype, 0);
        plain.data =
            moebit_slice_flat(&data, to * plain.rows, plain.rows, plain.cols / traits->packing);
        plain.scale =
            moebit_slice_flat(&scales, to * scale_rows, scale_rows, matrices->plain.scale_stride);
    }
    load(context, part, &part->order.data, part->data, from, &plain.data);
    /* Where gate and up share their blocks, each half gets all the scales. */
    const int64_t given_rows = scale_rows / (part->order.mixed_blocks ? 2 : 1);
    for (int64_t first = 0; traits->block != 0 && first < scale_rows; first += given_rows) {
        const moebit_tensor half = moebit_slice(&plain.scale, first, given_rows);
        load(context, part, &part->order.scale, part->scale, from, &half);
    }
    const moebit_operand operand = moebit_operand_of(&plain);
    if (matrices->packed && moebit_running(context))
        context->backend.pack(context, matrices, to, &operand);
    context->workspace.used = mark;
}

static void store_matrices(moebit_context *context, const void *opaque)
{
    const moebit_weights_plan *plan = opaque;
    for (int32_t i = 0; i < plan->source.kept; i++) {
        const int32_t from = moebit_kept_expert(&plan->source, i);
        store_expert(context, &plan->w13, &plan->weights->w13, from, i);
        store_expert(context, &plan->w2, &plan->weights->w2, from, i);
    }
}

static void store(moebit_context *context, const moebit_weights_plan *plan,
                  moebit_expert_terms *terms)
{
    moebit_weights *weights = plan->weights;
    if (!moebit_fold_terms(context, &plan->source, terms, weights))
        return;
    carve_all(context, plan);
    weights->memory = context->backend.alloc(context, weights->bytes);
    if (!weights->memory)
        return;
    carve_all(context, plan);
    context->backend.copy(context, weights->terms, terms, terms_bytes(weights->experts));
    store_channels(context, &plan->source, &plan->w13, plan->w13.bias, weights->w13_bias);
    store_channels(context, &plan->source, &plan->w2, plan->w2.bias, weights->w2_bias);
    store_channels(context, &plan->source, &plan->w13, plan->w13.scale, weights->w13_channel_scale);
    store_channels(context, &plan->source, &plan->w2, plan->w2.scale, weights->w2_channel_scale);
    moebit_execute(context, store_matrices, plan);
    moebit_wait(context);
}

static moebit_weights *create(moebit_context *context, moebit_weights_plan *plan)
{
    const moebit_weights_args *args = plan->source.args;
    moebit_expert_terms *terms = malloc(terms_bytes(plan->source.kept));
    moebit_weights *weights = plan->weights = malloc(sizeof *weights);
    if (weights)
        *weights = (moebit_weights){
            .owner = context->config,
            .act_format = args->act_format,
            .activation = args->activation,
            .per_token_scale = args->per_token_scale || args->act_format == MOEBIT_FORMAT_FP8_TOKEN,
            .always_raw = args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM,
            .clamps = isfinite(args->swiglu_limit.value) ||
                      moebit_present(&args->swiglu_limit.per_expert),
            .experts = plan->source.kept,
            .shared_experts = args->num_shared_experts,
            .hidden = plan->w2.expert.rows,
            .intermediate = plan->w2.expert.cols,
        };
    if (weights && terms)
        store(context, plan, terms);
    else
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for the experts' scales");
    free(terms);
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
