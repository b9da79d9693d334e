/* The experts' matrices, from the caller's layout to the backend's, whole or in shards. */
#include "common/weights/weights.h"

/* Where a projection is stored: as one stack of matrices, or a stack for each shard and half. */
typedef struct pieces {
    moebit_matrices *at;
    int32_t count;
} pieces;

static pieces pieces_of(const moebit_weights_plan *plan, const moebit_projection *part)
{
    moebit_weights *weights = plan->weights;
    const bool first = part == &plan->w13;
    if (weights->shards == 1)
        return (pieces){first ? &weights->w13 : &weights->w2, 1};
    return (pieces){first ? weights->w13_pieces : weights->w2_pieces,
                    weights->shards * (part->gated ? 2 : 1)};
}

static moebit_quantized shape_of(const moebit_matrices *matrices)
{
    return (moebit_quantized){matrices->plain.format, .block_rows = matrices->plain.block_rows,
                              .rows = matrices->rows, .cols = matrices->cols};
}

static void carve_stack(const moebit_context *context, moebit_weights *weights,
                        moebit_matrices *matrices)
{
    const size_t packed_bytes =
        context->backend.packed_bytes ? context->backend.packed_bytes(context, matrices) : 0;
    if (packed_bytes > 0) {
        matrices->packed = moebit_carve(weights, packed_bytes);
        return;
    }
    const moebit_quantized expert = shape_of(matrices);
    const moebit_format_traits *traits = moebit_format_describe(expert.format);
    const size_t experts = (size_t)matrices->experts;
    moebit_operand *plain = &matrices->plain;
    plain->data_stride = expert.cols / traits->packing * (int64_t)moebit_dtype_size(traits->dtype);
    plain->scale_stride = moebit_block_scale_cols(&expert);
    plain->data = moebit_carve(weights, experts * (size_t)(expert.rows * plain->data_stride));
    plain->scales = moebit_carve(
        weights, experts * (size_t)(moebit_block_scale_rows(&expert) * plain->scale_stride) *
                     moebit_dtype_size(traits->scale_dtype));
}

static void carve_projection(const moebit_context *context, const moebit_weights_plan *plan,
                             const moebit_projection *part, moebit_matrices *whole)
{
    const pieces stored = pieces_of(plan, part);
    *whole = (moebit_matrices){
        .experts = plan->weights->experts,
        .rows = part->expert.rows,
        .cols = part->expert.cols,
        .gated = part->gated,
        .plain = {.format = part->expert.format, .block_rows = part->expert.block_rows},
        .partner = plan->weights->act_format,
    };
    moebit_matrices piece = *whole;
    piece.rows /= stored.count;
    piece.gated &= stored.count == 1;
    for (int32_t i = 0; i < stored.count; i++) {
        stored.at[i] = piece;
        carve_stack(context, plan->weights, &stored.at[i]);
    }
}

void moebit_carve_matrices(const moebit_context *context, const moebit_weights_plan *plan)
{
    carve_projection(context, plan, &plan->w13, &plan->weights->w13);
    carve_projection(context, plan, &plan->w2, &plan->weights->w2);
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

static void load_expert(moebit_context *context, const moebit_projection *part, int32_t expert,
                        const moebit_quantized *plain)
{
    load(context, part, &part->order.data, part->data, expert, &plain->data);
    /* Where gate and up share their blocks, each half gets all the scales. */
    const int64_t rows = moebit_block_scale_cols(plain) > 0 ? moebit_block_scale_rows(plain) : 0;
    const int64_t given_rows = rows / (part->order.mixed_blocks ? 2 : 1);
    for (int64_t first = 0; first < rows; first += given_rows) {
        const moebit_tensor half = moebit_slice(&plain->scale, first, given_rows);
        load(context, part, &part->order.scale, part->scale, expert, &half);
    }
}

/* One expert of matrices that are not packed. */
static moebit_quantized plain_expert(const moebit_matrices *matrices, int32_t expert)
{
    moebit_quantized plain = shape_of(matrices);
    const moebit_format_traits *traits = moebit_format_describe(plain.format);
    const moebit_tensor data = moebit_tensor_1d(matrices->plain.data, traits->dtype, 0);
    const moebit_tensor scales = moebit_tensor_1d(matrices->plain.scales, traits->scale_dtype, 0);
    const int64_t scale_rows = moebit_block_scale_rows(&plain);
    plain.data =
        moebit_slice_flat(&data, expert * plain.rows, plain.rows, plain.cols / traits->packing);
    if (traits->block != 0)
        plain.scale = moebit_slice_flat(&scales, expert * scale_rows, scale_rows,
                                        matrices->plain.scale_stride);
    return plain;
}

static void store_piece(moebit_context *context, const moebit_quantized *whole, int32_t index,
                        const moebit_matrices *matrices, int32_t expert)
{
    moebit_quantized piece = shape_of(matrices);
    const int64_t scale_rows = moebit_block_scale_rows(&piece);
    piece.data = moebit_slice(&whole->data, index * piece.rows, piece.rows);
    piece.scale = moebit_slice(&whole->scale, index * scale_rows, scale_rows);
    if (matrices->packed) {
        const moebit_operand operand = moebit_operand_of(&piece);
        if (moebit_running(context))
            context->backend.pack(context, matrices, expert, &operand);
        return;
    }
    const moebit_quantized stored = plain_expert(matrices, expert);
    copy_matrix(context, &stored.data, &piece.data);
    if (moebit_present(&piece.scale))
        copy_matrix(context, &stored.scale, &piece.scale);
}

static void store_expert(moebit_context *context, const moebit_weights_plan *plan,
                         const moebit_projection *part, int32_t expert)
{
    const size_t mark = context->workspace.used;
    const pieces stored = pieces_of(plan, part);
    const bool in_place = stored.count == 1 && !stored.at->packed;
    moebit_quantized whole = in_place ? plain_expert(stored.at, expert) : part->expert;
    moebit_complete_quantized(context, &whole);
    load_expert(context, part, moebit_kept_expert(&plan->source, expert), &whole);
    for (int32_t i = 0; !in_place && i < stored.count; i++)
        store_piece(context, &whole, i, &stored.at[i], expert);
    context->workspace.used = mark;
}

void moebit_store_matrices(moebit_context *context, const void *opaque)
{
    const moebit_weights_plan *plan = opaque;
    for (int32_t i = 0; i < plan->source.kept; i++) {
        store_expert(context, plan, &plan->w13, i);
        store_expert(context, plan, &plan->w2, i);
    }
}
