/* The jobs that ref/norm.h defines. */
#ifndef MOEBIT_COMMON_JOBS_NORM_H
#define MOEBIT_COMMON_JOBS_NORM_H

#include "common/numerics/typed.h"
#include "moebit/norm.h"

#define MOEBIT_MAX_NORM_THREADS 1024

typedef enum moebit_mean {
    MOEBIT_MEAN_DIVIDE,
    MOEBIT_MEAN_DIVIDE_APPROX,
    MOEBIT_MEAN_MULTIPLY,
} moebit_mean;

/* Vector j of a row goes to thread j mod threads, which adds squares from 0 in order with fused
 * multiply-adds. Butterflies add the 32 threads of each warp, then the warps; absent ones hold 0.
 */
typedef struct moebit_square_tree {
    int32_t vector, threads;
    bool near_first;     /* butterfly offsets 1, 2, ... 16 instead of 16, 8, ... 1 */
    bool warps_in_order; /* instead of the second butterfly */
    moebit_mean mean;
} moebit_square_tree;

typedef struct moebit_norm_job {
    int64_t rows, cols;
    moebit_norm_variant variant; /* none: only add the residual */
    moebit_square_tree tree;
    moebit_dtype rounding;
    float eps, gain_center;
    float branch_scale, residual_scale; /* each product is rounded */
    bool weight_before_norm, round_residual, approx_rsqrt, flush;

    moebit_view x;
    moebit_view row_map; /* optional, map_slots wide: the job's row r reads that row of x */
    int64_t map_slots, mapped_rows; /* rows mapped outside [0, mapped_rows) are skipped */
    moebit_view weight, residual;

    moebit_view y, residual_out; /* each optional */
    float *rstd;                 /* optional: one per row */
} moebit_norm_job;

MOEBIT_HOST_INLINE bool moebit_norm_writes_rows(const moebit_norm_job *job)
{
    return moebit_has(job->y) || moebit_has(job->residual_out);
}

#endif
