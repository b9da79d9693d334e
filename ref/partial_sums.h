/* A GEMM in parts, as warps and stream-K split it. Zeros leave a tensor core's sum as it is, so a
 * part is the whole GEMM on an input with zeros in place of the other parts. */
#ifndef MOEBIT_REF_PARTIAL_SUMS_H
#define MOEBIT_REF_PARTIAL_SUMS_H

#include "common/jobs/partial_sums.h"

MOEBIT_INLINE void moebit_mask_at(const moebit_mask_job *job, int64_t row, int64_t col)
{
    const bool kept = col >= job->first && col < job->end &&
                      (col & (job->warps - 1) * job->turn) == job->warp * job->turn;
    job->to[row * job->cols + col] = kept ? job->from[row * job->from_stride + col] : 0;
}

/* The scale of column `col`. `gate_cols` is 0 for GEMM2. */
MOEBIT_INLINE float moebit_slice_scale(const moebit_expert_scales *scales, int64_t gate_cols,
                                       int64_t col)
{
    return gate_cols == 0    ? scales->down.scale
           : col < gate_cols ? scales->gate.scale
                             : scales->up.scale;
}

/* A total starts as -0, which changes no sum. */
MOEBIT_INLINE float moebit_add_bf16_slice(float total, float slice, float scale)
{
    return moebit_round_bf16(moebit_round_bf16(slice * scale) + total);
}

MOEBIT_INLINE void moebit_add_part_at(const moebit_add_part_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    if (expert < 0)
        return;
    const float part = moebit_load(job->part, route, col);
    const float total = job->starts ? -0.0f : moebit_load(job->total, route, col);
    const float scale = moebit_slice_scale(&job->routes.scales[expert], job->gate_cols, col);
    moebit_store(job->total, route, col,
                 job->bf16 ? moebit_add_bf16_slice(total, part, scale) : part + total);
}

#endif
