/* From a stored module to the plain matrices that operations take. */
#ifndef MOEBIT_CHECKPOINT_MATRICES_H
#define MOEBIT_CHECKPOINT_MATRICES_H

#include "io/checkpoint/linear.h"
#include "io/error.h"
#include "moebit/context.h"

/* Whether the module's own bytes and scales make a matrix of this format. */
bool moebit_linear_is(const moebit_linear *linear, moebit_format format);

/* Copies them to the top left corners of `data` and, if the format has scales for blocks or rows,
 * of `scale`. */
void moebit_linear_store(const moebit_linear *linear, moebit_format format,
                         const moebit_tensor *data, const moebit_tensor *scale);

/* Writes its values to the top left corner of an F32 matrix, and gives the largest magnitude in
 * those rows. A NaN or an infinity is an error. */
moebit_status moebit_linear_decode(moebit_context *context, const moebit_linear *linear,
                                   const moebit_tensor *values, float *largest,
                                   moebit_error *error);

/* Shapes without data: a stack's scales for blocks or rows, which may be absent. */
moebit_tensor moebit_weight_scale_shape(moebit_format format, moebit_tensor plain);

/* Of the matrices in a stack, each cut into `bands` of rows, one band. Absent if the stack is. */
moebit_tensor moebit_band_of(const moebit_tensor *stack, int64_t matrix, int band, int bands);

/* Copies a float tensor to one of any float type. */
moebit_status moebit_convert(moebit_context *context, moebit_tensor from, moebit_tensor to,
                             moebit_error *error);

/* Whether a byte of quantized weights holds only zeros. */
static inline bool moebit_is_zero_byte(moebit_format format, uint8_t byte)
{
    return moebit_is_int4(format) ? byte == 0x88 : !(byte & (moebit_is_fp4(format) ? 0x77 : 0x7F));
}

/* Not finite if a value is not. */
float moebit_largest_magnitude(const float *values, int64_t count);

#endif
