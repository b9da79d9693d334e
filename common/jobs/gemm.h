/* The jobs that ref/gemm.h defines. */
#ifndef MOEBIT_COMMON_JOBS_GEMM_H
#define MOEBIT_COMMON_JOBS_GEMM_H

#include "common/jobs/experts.h"
#include "common/jobs/operand.h"

/* A stack of matrices, either plain or in the layout of the backend that packed them. */
typedef struct moebit_matrices {
    int64_t experts, rows, cols;
    bool gated;           /* rows are gate rows, then as many up rows */
    moebit_operand plain; /* experts * rows rows; only its format is set if they are packed */
    void *packed;
    moebit_format partner; /* of the operand that they will meet, which may decide the layout */
} moebit_matrices;

/* How a kernel's warps and its stream-K cut K into parts, as ref/partial_sums.h defines them. */
typedef struct moebit_split {
    int32_t warps, turn; /* warps take turns of so many elements; 0 if there is one part */
    bool last_first;     /* the order in which the warps' sums are added */
    int64_t slice;       /* at least K without stream-K */

    /* With `bf16` each slice takes its expert's scale, and is rounded. */
    bool bf16;
    const moebit_expert_scales *scales;
    int64_t gate_cols; /* of GEMM1; 0 for GEMM2 */
} moebit_split;

typedef struct moebit_gemm_job {
    moebit_dot_plan plan;
    moebit_split split; /* only for a backend that `splits` */
    moebit_operand a;
    moebit_matrices b;
    int64_t routes; /* rows of d */

    /* Expert e computes the routes order[offsets[e]] to order[offsets[e + 1] - 1], and the other
     * rows of d are not written. Both are NULL for one expert that computes every route. */
    const int32_t *offsets;
    const int32_t *order;
    int32_t routes_per_row; /* route r reads row r / routes_per_row of a */

    /* The next two need a plain b and one expert. */
    bool paired; /* route r meets row r of b only, and d has one column */
    const float *c;
    int64_t c_stride;

    float *d;
    int64_t d_stride;
} moebit_gemm_job;

#endif
