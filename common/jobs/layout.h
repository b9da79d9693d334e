/* The jobs that ref/layout.h defines. */
#ifndef MOEBIT_COMMON_JOBS_LAYOUT_H
#define MOEBIT_COMMON_JOBS_LAYOUT_H

#include "common/jobs/operand.h"
#include "common/numerics/typed.h"

typedef struct moebit_arrangement {
    int64_t group;     /* gate and up rows alternate in runs of this many; 0 to leave them */
    bool up_first;     /* with a group */
    int32_t shuffle;   /* rows in a block of TRT-LLM-gen's shuffle, or 0 */
    int64_t tile_cols; /* columns in a piece of the block layout, or 0 */
    moebit_scale_layout swizzle;
} moebit_arrangement;

typedef struct moebit_arrange_job {
    int64_t rows, cols; /* of the arranged side: all matrices, padding included */
    int64_t first_row;  /* of the arranged side; what the plain side holds starts there */
    int64_t matrix_rows, matrix_cols;
    int64_t padded_rows; /* of one matrix */
    int32_t element_bytes;
    bool inverse;
    bool exponents; /* plain elements are floats, and arranged ones their E8M0 bytes */
    moebit_arrangement order;
    uint8_t *plain;
    int64_t plain_stride; /* bytes */
    uint8_t *arranged;
} moebit_arrange_job;

/* The checkpoint row that arranged row `row` holds. */
MOEBIT_HOST_INLINE int64_t moebit_arranged_source(const moebit_arrangement *order, int64_t rows,
                                                  int64_t row)
{
    if (order->shuffle != 0) {
        const int64_t within = row % order->shuffle;
        row += within % 8 * (order->shuffle / 8) + within / 8 - within;
    }
    if (order->group == 0)
        return row;
    const bool up = (row / order->group % 2 == 0) == order->up_first;
    return (up ? rows / 2 : 0) + row / (2 * order->group) * order->group + row % order->group;
}

typedef struct moebit_permute_job {
    int64_t tokens, slots;
    moebit_view ids;
    int32_t first_id, experts;
    int32_t tile; /* each expert's rows are padded to a multiple of this */

    int32_t *offsets; /* [experts + 1] */
    int32_t *row_map; /* optional: each route's row or -1; may be `ids` */
    int32_t *sources; /* optional: each row's route / source_divisor */
    int32_t source_divisor;
} moebit_permute_job;

/* Rows are routes and columns are bytes. */
typedef struct moebit_permute_rows_job {
    int64_t rows, cols;
    int64_t slots, map_stride;
    const int32_t *row_map;
    bool inverse;
    uint8_t *expanded, *permuted;
    int64_t expanded_stride, permuted_stride, permuted_rows;
} moebit_permute_rows_job;

typedef struct moebit_pack_topk_job {
    int64_t rows, cols;
    bool inverse;
    moebit_view ids, weights, packed;
} moebit_pack_topk_job;

#endif
