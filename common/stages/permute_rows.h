/* Moving each route's row to or from its permuted place. */
#ifndef MOEBIT_STAGES_PERMUTE_ROWS_H
#define MOEBIT_STAGES_PERMUTE_ROWS_H

#include "common/numerics/bits.h"

/* Rows are routes and columns are bytes. */
typedef struct moebit_permute_rows_job {
    int64_t rows, cols;
    int64_t slots, map_stride;
    const int32_t *row_map;
    bool inverse;
    uint8_t *expanded, *permuted;
    int64_t expanded_stride, permuted_stride, permuted_rows;
} moebit_permute_rows_job;

MOEBIT_INLINE void moebit_permute_rows_at(const moebit_permute_rows_job *job, int64_t route,
                                          int64_t col)
{
    const int64_t row = job->row_map[route / job->slots * job->map_stride + route % job->slots];
    uint8_t *expanded = job->expanded + route * job->expanded_stride + col;
    const bool placed = row >= 0 && row < job->permuted_rows;
    if (job->inverse)
        *expanded = placed ? job->permuted[row * job->permuted_stride + col] : 0;
    else if (placed)
        job->permuted[row * job->permuted_stride + col] = *expanded;
}

#endif
