/* A quantized matrix as a caller gives it: a data tensor and a scale tensor. */
#ifndef MOEBIT_COMMON_OPS_QUANTIZED_TENSOR_H
#define MOEBIT_COMMON_OPS_QUANTIZED_TENSOR_H

#include "common/options/formats.h"
#include "common/options/layouts.h"
#include "common/runtime/arguments.h"

/* Scale bytes are often typed as E4M3, even when they are E8M0. */
#define MOEBIT_SCALE_BYTES (MOEBIT_ONLY(MOEBIT_DTYPE_U8) | MOEBIT_ONLY(MOEBIT_DTYPE_E4M3))

typedef struct moebit_quantized {
    moebit_format format;
    moebit_scale_layout scale_layout;
    int32_t block_rows;
    int64_t rows, cols; /* in elements */
    moebit_tensor data;
    moebit_tensor scale; /* of the blocks; whole-tensor and whole-row scales are kept elsewhere */
} moebit_quantized;

static inline const char *moebit_format_name(moebit_format format)
{
    return moebit_choice_name("format", (int)format);
}

/* The extents of the block scales without padding; no columns for a format without blocks. */
int64_t moebit_block_scale_rows(const moebit_quantized *matrix);
int64_t moebit_block_scale_cols(const moebit_quantized *matrix);

/* Any format but none. */
bool moebit_expect_format(moebit_context *context, const char *name, moebit_format format);
bool moebit_expect_blocks(moebit_context *context, const moebit_quantized *matrix,
                          const char *width_name);
/* `optional` is 0 or MOEBIT_OPTIONAL. */
bool moebit_expect_quantized(moebit_context *context, const moebit_quantized *matrix,
                             const char *data_name, const char *scale_name, unsigned optional);
/* Sets the rows and columns from the data tensor. */
bool moebit_measure_quantized(moebit_context *context, moebit_quantized *matrix,
                              const char *data_name);
/* The one scale of fp8_tensor, or the row scales of fp8_token. */
bool moebit_expect_outer_scale(moebit_context *context, moebit_format format,
                               const moebit_tensor *scale, int64_t rows);

/* Takes whichever tensors are absent from the workspace. */
void moebit_complete_quantized(moebit_context *context, moebit_quantized *matrix);

moebit_operand moebit_operand_of(const moebit_quantized *matrix);

#endif
