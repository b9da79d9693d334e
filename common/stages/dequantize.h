/* Decoding a quantized matrix. */
#ifndef MOEBIT_STAGES_DEQUANTIZE_H
#define MOEBIT_STAGES_DEQUANTIZE_H

#include "common/numerics/typed.h"
#include "common/stages/operand.h"

typedef struct moebit_dequantize_job {
    int64_t rows, cols;
    moebit_operand x;
    const float *encode;   /* optional: divides */
    const float *decode;   /* optional: multiplies */
    int64_t decode_stride; /* between rows; 0 if one serves all */
    moebit_view y;
} moebit_dequantize_job;

MOEBIT_INLINE void moebit_dequantize_at(const moebit_dequantize_job *job, int64_t row, int64_t col)
{
    float value = moebit_operand_element(&job->x, row, col) *
                  moebit_operand_block_scale(&job->x, row, col) *
                  moebit_operand_interval_scale(&job->x, row, col);
    if (job->encode)
        value /= *job->encode;
    if (job->decode)
        value *= job->decode[row * job->decode_stride];
    moebit_store(job->y, row, col, value);
}

#endif
