/* Moving elements between a plain stack of matrices and a kernel's order of it. */
#ifndef MOEBIT_STAGES_ARRANGE_H
#define MOEBIT_STAGES_ARRANGE_H

#include "common/stages/operand.h"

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

MOEBIT_INLINE void moebit_move_element(uint8_t *to, const uint8_t *from, int32_t bytes)
{
    if (from)
        memcpy(to, from, (size_t)bytes);
    else
        memset(to, 0, (size_t)bytes);
}

MOEBIT_INLINE void moebit_move_exponent(uint8_t *arranged, float *plain, bool inverse)
{
    if (!inverse)
        *arranged = plain ? moebit_e8m0_encode_up(*plain) : 0;
    else if (plain)
        *plain = moebit_canonical(moebit_e8m0_decode(*arranged));
}

MOEBIT_INLINE void moebit_arrange_at(const moebit_arrange_job *job, int64_t index, int64_t col)
{
    const moebit_arrangement *order = &job->order;
    const int64_t matrix = (job->first_row + index) / job->padded_rows;
    const int64_t row = (job->first_row + index) % job->padded_rows;
    const int64_t tile = order->tile_cols;
    const int64_t offset = tile != 0 ? (col / tile * job->padded_rows + row) * tile + col % tile
                                     : moebit_scale_offset(order->swizzle, job->cols, row, col);
    uint8_t *arranged =
        job->arranged + (matrix * job->padded_rows * job->cols + offset) * job->element_bytes;
    uint8_t *plain = NULL;
    if (row < job->matrix_rows && col < job->matrix_cols) {
        const int64_t source = moebit_arranged_source(order, job->matrix_rows, row);
        plain = job->plain +
                (matrix * job->matrix_rows + source - job->first_row) * job->plain_stride +
                col * (job->exponents ? (int32_t)sizeof(float) : job->element_bytes);
    }
    if (job->exponents)
        moebit_move_exponent(arranged, (float *)plain, job->inverse);
    else if (!job->inverse)
        moebit_move_element(arranged, plain, job->element_bytes);
    else if (plain)
        moebit_move_element(plain, arranged, job->element_bytes);
}

#endif
