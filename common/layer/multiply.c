#include "common/layer/multiply.h"

typedef struct warp_turns {
    int32_t warps, elements;
    bool last_first;
} warp_turns;

typedef struct split_gemm {
    const moebit_gemm_job *whole;
    const moebit_matrices *pieces;
    moebit_stream_k stream_k;
    int64_t gate_cols;
} split_gemm;

static warp_turns turns_of(moebit_warp_split split)
{
    switch (split) {
    case MOEBIT_WARP_SPLIT_2X32:
        return (warp_turns){2, 32, false};
    case MOEBIT_WARP_SPLIT_4X32:
        return (warp_turns){4, 32, true};
    case MOEBIT_WARP_SPLIT_2X64:
        return (warp_turns){2, 64, false};
    case MOEBIT_WARP_SPLIT_4X64:
        return (warp_turns){4, 64, false};
    case MOEBIT_WARP_SPLIT_NONE:
        break;
    }
    return (warp_turns){1, 64, false};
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

bool moebit_multiplies_in_parts(const moebit_moe_plan *plan)
{
    return plan->numerics.warp_split != MOEBIT_WARP_SPLIT_NONE ||
           plan->numerics.stream_k1 != MOEBIT_STREAM_K_NONE ||
           plan->numerics.stream_k2 != MOEBIT_STREAM_K_NONE;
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
        for (int32_t i = 0; i < shards; i++, col += pieces++->rows) {
            jobs[i] = *whole;
            jobs[i].b = *pieces;
            jobs[i].d += col;
        }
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
static void multiply_slice(moebit_context *context, const moebit_moe_plan *plan, split_gemm gemm,
                           moebit_mask_job mask, moebit_add_part_job add)
{
    const warp_turns turns = turns_of(plan->numerics.warp_split);
    const size_t mark = context->workspace.used;
    moebit_gemm_job job = *gemm.whole;
    job.a.data = mask.to;
    job.a.data_stride = mask.cols;
    for (int32_t i = 0; i < turns.warps; i++) {
        const moebit_view sums = i == 0 ? add.total : add.part;
        mask.warp = turns.last_first ? turns.warps - 1 - i : i;
        job.d = sums.data;
        job.d_stride = sums.stride;
        MOEBIT_RUN(context, mask, &mask);
        multiply(context, plan, &job, gemm.pieces);
        context->workspace.used = mark;
        if (i > 0)
            MOEBIT_RUN(context, add_part, &add);
    }
}

/* Returns whether the sums have their global scale. */
static bool multiply_in_parts(moebit_context *context, const moebit_chunk *part, split_gemm gemm)
{
    const moebit_gemm_job *whole = gemm.whole;
    const moebit_numerics *numerics = &part->plan->numerics;
    const warp_turns turns = turns_of(numerics->warp_split);
    const int64_t depth = whole->plan.depth, slice = slice_of(gemm.stream_k, depth);
    if (depth == 0 || (turns.warps == 1 && slice >= depth)) {
        multiply(context, part->plan, whole, gemm.pieces);
        return false;
    }
    const int bits = moebit_element_width(moebit_element_of(whole->a.format));
    moebit_mask_job mask = {.rows = whole->routes / whole->routes_per_row,
                            .cols = depth * bits / 8,
                            .from = whole->a.data,
                            .from_stride = whole->a.data_stride,
                            .turn = turns.elements * bits / 8,
                            .warps = turns.warps};
    mask.to = moebit_take(context, mask.rows * mask.cols, 1);
    const moebit_view total = {whole->d, whole->d_stride, MOEBIT_DTYPE_F32};
    const moebit_view slice_sums = slice < depth ? take_sums(context, whole) : total;
    const moebit_add_part_job warps = {whole->routes, whole->b.rows, part->layer.down.routes,
                                       .part = take_sums(context, whole), .total = slice_sums};
    moebit_add_part_job slices = {
        warps.rows,
        warps.cols,
        warps.routes,
        gemm.gate_cols,
        .starts = true,
        .bf16 = slice < depth && numerics->stream_k_sum == MOEBIT_PRECISION_BF16,
        .part = slice_sums,
        .total = total};
    for (int64_t first = (depth - 1) / slice * slice; first >= 0; first -= slice) {
        mask.first = first * bits / 8;
        mask.end = (first + slice) * bits / 8;
        multiply_slice(context, part->plan, gemm, mask, warps);
        if (slice < depth)
            MOEBIT_RUN(context, add_part, &slices);
        slices.starts = false;
    }
    return slices.bf16;
}

void moebit_multiply_gate_up(moebit_context *context, moebit_chunk *part)
{
    moebit_layer *layer = &part->layer;
    const split_gemm gemm = {&layer->gemm1, part->plan->args.weights->w13_pieces,
                             part->plan->numerics.stream_k1, layer->gate_up.gate_cols};
    layer->gate_up.scaled = multiply_in_parts(context, part, gemm);
}

void moebit_multiply_down(moebit_context *context, moebit_chunk *part)
{
    moebit_layer *layer = &part->layer;
    const split_gemm gemm = {&layer->gemm2, part->plan->args.weights->w2_pieces,
                             part->plan->numerics.stream_k2, 0};
    layer->down.scaled = multiply_in_parts(context, part, gemm);
}
