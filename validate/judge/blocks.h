/* Single codes and scales of a quantized matrix in host memory. */
#ifndef MOEBIT_JUDGE_BLOCKS_H
#define MOEBIT_JUDGE_BLOCKS_H

#include "validate/judge/inquiry.h"

typedef struct moebit_blocks {
    moebit_format format;
    moebit_scale_layout layout;
    moebit_tensor data, scale, token_scale; /* the last two may be absent */
    int64_t rows, cols;
    int64_t block, block_rows; /* the extents that share a scale */
} moebit_blocks;

/* Of the tensors `name`, `name`_scale and `name`_token_scale. `rows` is 0 if the first is absent.
 */
moebit_blocks moebit_blocks_named(moebit_inquiry *inquiry, const moebit_file *file,
                                  const char *name, moebit_format format,
                                  moebit_scale_layout layout);

/* Where a scale lies in a matrix of `cols` scales a row. */
int64_t moebit_scale_offset(moebit_scale_layout layout, int64_t row, int64_t col, int64_t cols);

/* Where the scale of an element lies. */
int64_t moebit_block_of(const moebit_blocks *blocks, int64_t row, int64_t col);

/* The scale of an element, without any global or per-token scale. */
float moebit_block_scale(const moebit_blocks *blocks, int64_t row, int64_t col);

uint32_t moebit_code_at(const moebit_blocks *blocks, int64_t row, int64_t col);
void moebit_put_code(const moebit_blocks *blocks, int64_t row, int64_t col, uint32_t code);

/* F32 [rows, cols], without any global scale. */
moebit_tensor moebit_decoded(moebit_inquiry *inquiry, moebit_pool *pool,
                             const moebit_blocks *blocks);

static inline bool moebit_is_fp4(moebit_format format)
{
    return moebit_format_describe(format)->packing == 2;
}

#endif
