/* Single codes and scales of a quantized matrix in host memory. */
#ifndef MOEBIT_JUDGE_BLOCKS_H
#define MOEBIT_JUDGE_BLOCKS_H

#include "common/jobs/operand.h"
#include "validate/judge/state.h"

typedef struct moebit_blocks {
    moebit_format format;
    moebit_scale_layout layout;
    moebit_tensor data, scale, token_scale; /* the last two may be absent */
    int64_t rows, cols;
    int64_t block, block_rows; /* the extents that share a scale */
} moebit_blocks;

/* Of the tensors `name`, `name`_scale and `name`_token_scale. `rows` is 0 if the first is absent.
 */
moebit_blocks moebit_blocks_named(moebit_judge_state *judge, const moebit_file *file,
                                  const char *name, moebit_format format,
                                  moebit_scale_layout layout);

/* Packed scale bytes may be typed as I32. Other tensors come back as they are. */
moebit_tensor moebit_words_as_bytes(moebit_tensor scales);

/* Where a scale lies in a matrix of that many rows and columns of scales. */
int64_t moebit_scale_place(moebit_scale_layout layout, int64_t rows, int64_t cols, int64_t row,
                           int64_t col);

/* Where the scale of an element lies. */
int64_t moebit_block_of(const moebit_blocks *blocks, int64_t row, int64_t col);

/* The scale of an element, without any global or per-token scale. */
float moebit_block_scale(const moebit_blocks *blocks, int64_t row, int64_t col);

uint32_t moebit_code_at(const moebit_blocks *blocks, int64_t row, int64_t col);
void moebit_put_code(const moebit_blocks *blocks, int64_t row, int64_t col, uint32_t code);

/* Makes the elements outside these columns zero. */
void moebit_keep_columns(const moebit_blocks *operand, int64_t from, int64_t to);

/* F32 [rows, cols], without any global scale. */
moebit_tensor moebit_decoded(moebit_judge_state *judge, moebit_pool *pool,
                             const moebit_blocks *blocks);

#endif
