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

MOEBIT_INLINE void moebit_add_part_at(const moebit_add_part_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    if (expert < 0)
        return;
    float sum = moebit_load(job->part, route, col);
    if (job->bf16) {
        const moebit_expert_scales *scales = &job->routes.scales[expert];
        const moebit_sum_scales *own = job->gate_cols == 0    ? &scales->down
                                       : col < job->gate_cols ? &scales->gate
                                                              : &scales->up;
        sum = moebit_round_bf16(sum * own->scale);
    }
    if (!job->starts)
        sum += moebit_load(job->total, route, col);
    moebit_store(job->total, route, col, job->bf16 ? moebit_round_bf16(sum) : sum);
}

#endif
