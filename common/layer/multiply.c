#include "common/layer/multiply.h"

static moebit_split turns_of(moebit_warp_split split)
{
    switch (split) {
    case MOEBIT_WARP_SPLIT_2X32:
        return (moebit_split){.warps = 2, .turn = 32};
    case MOEBIT_WARP_SPLIT_4X32:
        return (moebit_split){.warps = 4, .turn = 32, .last_first = true};
    case MOEBIT_WARP_SPLIT_2X64:
        return (moebit_split){.warps = 2, .turn = 64};
    case MOEBIT_WARP_SPLIT_4X64:
        return (moebit_split){.warps = 4, .turn = 64};
    case MOEBIT_WARP_SPLIT_NONE:
        break;
    }
    return (moebit_split){.warps = 1, .turn = 64};
}

static int64_t slice_of(moebit_stream_k stream_k, int64_t depth)
{
    switch (stream_k) {
    case MOEBIT_STREAM_K_64:
        return 64;
    case MOEBIT_STREAM_K_128:
        return 128;
    case MOEBIT_STREAM_K_256:
        return 256;
    case MOEBIT_STREAM_K_512:
        return 512;
    case MOEBIT_STREAM_K_1024:
        return 1024;
    case MOEBIT_STREAM_K_NONE:
        break;
    }
    return depth;
}

static moebit_split split_of(const moebit_numerics *numerics, moebit_stream_k stream_k,
                             int64_t depth, const moebit_expert_scales *scales, int64_t gate_cols)
{
    moebit_split split = turns_of(numerics->warp_split);
    split.slice = slice_of(stream_k, depth);
    if (depth == 0 || (split.warps == 1 && split.slice >= depth))
        return (moebit_split){0};
    split.bf16 = split.slice < depth && numerics->stream_k_sum == MOEBIT_PRECISION_BF16;
    split.scales = scales;
    split.gate_cols = gate_cols;
    return split;
}

void moebit_describe_splits(const moebit_numerics *numerics, moebit_layer *layer)
{
    const moebit_expert_scales *scales = layer->down.routes.scales;
    layer->gemm1.split = split_of(numerics, numerics->stream_k1, layer->gemm1.plan.depth, scales,
                                  layer->gate_up.gate_cols);
    layer->gemm2.split =
        split_of(numerics, numerics->stream_k2, layer->gemm2.plan.depth, scales, 0);
    layer->gate_up.scaled = layer->gemm1.split.bf16;
    layer->down.scaled = layer->gemm2.split.bf16;
}

/* The job of the shard that has the columns from `col` on. */
static moebit_gemm_job shard_of(const moebit_gemm_job *whole, const moebit_matrices *piece,
                                int64_t col)
{
    moebit_gemm_job job = *whole;
    job.b = *piece;
    job.d += col;
    if (job.split.gate_cols > 0 && col >= job.split.gate_cols)
        job.split.gate_cols = -1; /* none, but 0 would mean GEMM2 */
    return job;
}

/* Gate and up take turns, so that the sums of a shard are one run of columns. */
static void multiply(moebit_context *context, const moebit_moe_plan *plan,
                     const moebit_gemm_job *whole, const moebit_matrices *pieces)
{
    const int32_t shards = plan->args.weights->shards;
    if (shards == 1) {
        context->backend.gemm(context, whole);
        return;
    }
    for (int64_t col = 0; col < whole->b.rows;) {
        const size_t mark = context->workspace.used;
        moebit_gemm_job jobs[MOEBIT_MAX_SHARDS];
        for (int32_t i = 0; i < shards; i++, col += pieces++->rows)
            jobs[i] = shard_of(whole, pieces, col);
        if (context->backend.gemm_shards)
            context->backend.gemm_shards(context, jobs, shards, plan->args.shard_streams);
        else
            for (int32_t i = 0; i < shards; i++)
                context->backend.gemm(context, &jobs[i]);
        context->workspace.used = mark;
    }
}

static moebit_view take_sums(moebit_context *context, const moebit_gemm_job *job)
{
    return (moebit_view){moebit_take(context, job->routes * job->b.rows, sizeof(float)),
                         job->b.rows, MOEBIT_DTYPE_F32};
}

/* The sums of the slice that `mask` names, into `add.total`. */
static void multiply_slice(moebit_context *context, const moebit_moe_plan *plan,
                           const moebit_gemm_job *whole, const moebit_matrices *pieces,
                           moebit_mask_job mask, moebit_add_part_job add)
{
    const size_t mark = context->workspace.used;
    moebit_gemm_job job = *whole;
    job.split = (moebit_split){0};
    job.a.data = mask.to;
    job.a.data_stride = mask.cols;
    for (int32_t i = 0; i < mask.warps; i++) {
        const moebit_view sums = i == 0 ? add.total : add.part;
        mask.warp = whole->split.last_first ? mask.warps - 1 - i : i;
        job.d = sums.data;
        job.d_stride = sums.stride;
        MOEBIT_RUN(context, mask, &mask);
        multiply(context, plan, &job, pieces);
        context->workspace.used = mark;
        if (i > 0)
            MOEBIT_RUN(context, add_part, &add);
    }
}

void moebit_multiply(moebit_context *context, const moebit_chunk *part,
                     const moebit_gemm_job *whole, const moebit_matrices *pieces)
{
    const moebit_split split = whole->split;
    const moebit_gemm_job first_job =
        part->plan->args.weights->shards == 1 ? *whole : shard_of(whole, pieces, 0);
    if (split.warps == 0 ||
        (context->backend.splits && context->backend.splits(context, &first_job))) {
        multiply(context, part->plan, whole, pieces);
        return;
    }
    const int64_t depth = whole->plan.depth, slice = split.slice;
    const int bits = moebit_element_width(moebit_element_of(whole->a.format));
    moebit_mask_job mask = {.rows = whole->routes / whole->routes_per_row,
                            .cols = depth * bits / 8,
                            .from = whole->a.data,
                            .from_stride = whole->a.data_stride,
                            .turn = split.turn * bits / 8,
                            .warps = split.warps};
    mask.to = moebit_take(context, mask.rows * mask.cols, 1);
    const moebit_view total = {whole->d, whole->d_stride, MOEBIT_DTYPE_F32};
    const moebit_view slice_sums = slice < depth ? take_sums(context, whole) : total;
    const moebit_add_part_job warps = {whole->routes, whole->b.rows, part->layer.down.routes,
                                       .part = take_sums(context, whole), .total = slice_sums};
    moebit_add_part_job slices = {warps.rows,         warps.cols,     warps.routes,
                                  split.gate_cols,    .starts = true, .bf16 = split.bf16,
                                  .part = slice_sums, .total = total};
    for (int64_t first = (depth - 1) / slice * slice; first >= 0; first -= slice) {
        mask.first = first * bits / 8;
        mask.end = (first + slice) * bits / 8;
        multiply_slice(context, part->plan, whole, pieces, mask, warps);
        if (slice < depth)
            MOEBIT_RUN(context, add_part, &slices);
        slices.starts = false;
    }
}
