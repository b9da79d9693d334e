/* The parts into which a moebit_split cuts K, and how their sums are added. */
#ifndef MOEBIT_CPU_PARTS_H
#define MOEBIT_CPU_PARTS_H

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/views.h"
#include "ref/partial_sums.h"

#define MOST_WARPS 4

/* A warp's turns in the slice [first, end). */
typedef struct gemm_part {
    int64_t first, end;
    int32_t warp;
} gemm_part;

/* A job without a split is one part. */
INLINE moebit_split split_of(const moebit_gemm_job *job)
{
    return job->split.warps > 0 ? job->split : (moebit_split){.warps = 1, .slice = job->plan.depth};
}

/* Slices are added from this one back. */
INLINE int64_t last_slice(const moebit_split *split, int64_t depth)
{
    return (depth - 1) / split->slice * split->slice;
}

/* The ith to be added in the slice from element `first`. */
INLINE gemm_part part_at(const moebit_split *split, int64_t depth, int64_t first, int32_t i)
{
    return (gemm_part){first, moebit_least(first + split->slice, depth),
                       split->last_first ? split->warps - 1 - i : i};
}

INLINE vfloat slice_scales(const moebit_split *split, int64_t expert, int64_t col)
{
    vfloat scales = v_all(1);
    for (int lane = 0; lane < LANES && split->bf16; lane++)
        scales[lane] = moebit_slice_scale(&split->scales[expert], split->gate_cols, col + lane);
    return scales;
}

/* Adds a slice's warps to a total that starts as -0. */
INLINE vfloat add_slice(const moebit_split *split, const vfloat *warps, vfloat scales, vfloat total)
{
    vfloat sum = warps[0];
    for (int32_t i = 1; i < split->warps; i++)
        sum += warps[i];
    return split->bf16 ? v_round_bf16(v_round_bf16(sum * scales) + total) : sum + total;
}

/* run_general() for a job with a split, one route and at most LANES columns. As the definition
 * says, each part is the whole GEMM on a token with zeros elsewhere, which is made in `masked`. */
static inline void run_general_in_parts(const moebit_cpu_tile *tile, int32_t route, int64_t first,
                                        int64_t end, uint8_t *masked, void *scratch)
{
    const moebit_gemm_job *whole = tile->job;
    const moebit_split *split = &whole->split;
    const int64_t depth = whole->plan.depth, row = tile->routes[route] / whole->routes_per_row;
    const int bits = moebit_element_width(moebit_element_of(whole->a.format));
    moebit_gemm_job job = *whole;
    job.a.data = masked;
    job.a.data_stride = 0;
    const moebit_cpu_tile lone = {
        &job, tile->expert, 1, {tile->routes[route]}, {tile->sums[route]}, scratch};
    moebit_mask_job mask = {.cols = depth * bits / 8,
                            .from = whole->a.data + row * whole->a.data_stride,
                            .to = masked,
                            .turn = split->turn * bits / 8,
                            .warps = split->warps};
    vfloat total = v_all(-0.0f), warps[MOST_WARPS] = {0};
    for (int64_t k = last_slice(split, depth); k >= 0; k -= split->slice) {
        for (int32_t i = 0; i < split->warps; i++) {
            const gemm_part part = part_at(split, depth, k, i);
            mask.first = part.first * bits / 8;
            mask.end = part.end * bits / 8;
            mask.warp = part.warp;
            for (int64_t col = 0; col < mask.cols; col++)
                moebit_mask_at(&mask, 0, col);
            KERNEL(gemm_general).run(&lone, first, end);
            warps[i] = v_load_floats(lone.sums[0] + first, end - first);
        }
        total = add_slice(split, warps, slice_scales(split, tile->expert, first), total);
    }
    v_store_codes(lone.sums[0] + first, 4, end - first, (vint)v_canonical(total));
}

#endif
