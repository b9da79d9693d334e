/* The jobs that ref/partial_sums.h defines. */
#ifndef MOEBIT_COMMON_JOBS_PARTIAL_SUMS_H
#define MOEBIT_COMMON_JOBS_PARTIAL_SUMS_H

#include "common/jobs/experts.h"

/* Keeps what one warp multiplies in one slice of K. Positions are bytes. */
typedef struct moebit_mask_job {
    int64_t rows, cols;
    const uint8_t *from;
    int64_t from_stride;
    uint8_t *to;         /* dense */
    int64_t first, end;  /* of the slice */
    int64_t turn;        /* a power of two */
    int32_t warps, warp; /* the first is a power of two */
} moebit_mask_job;

typedef struct moebit_add_part_job {
    int64_t rows, cols;
    moebit_routes routes;
    int64_t gate_cols;       /* of GEMM1; 0 for GEMM2 */
    bool starts;             /* `total` holds nothing yet */
    bool bf16;               /* the part is scaled and rounded, and the total is rounded */
    moebit_view part, total; /* F32 */
} moebit_add_part_job;

#endif
