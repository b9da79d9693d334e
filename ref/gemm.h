/* The grouped GEMM: each row of `a` with the matrix of its expert, into unscaled fp32 sums. */
#ifndef MOEBIT_REF_GEMM_H
#define MOEBIT_REF_GEMM_H

#include "common/jobs/gemm.h"

MOEBIT_INLINE int64_t moebit_gemm_offset(const moebit_gemm_job *job, int64_t expert)
{
    return job->offsets ? job->offsets[expert] : expert * job->routes;
}

MOEBIT_INLINE int64_t moebit_gemm_route(const moebit_gemm_job *job, int64_t position)
{
    return job->order ? job->order[position] : position;
}

#endif
