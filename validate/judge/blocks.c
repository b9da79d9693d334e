#include "validate/judge/blocks.h"

#include "common/numerics/formats.h"
#include "common/options/layouts.h"

#include <stdio.h>

moebit_tensor moebit_words_as_bytes(moebit_tensor scales)
{
    if (scales.dtype != MOEBIT_DTYPE_I32)
        return scales;
    return moebit_tensor_1d(scales.data, MOEBIT_DTYPE_U8, (int64_t)moebit_count_bytes(&scales));
}

moebit_blocks moebit_blocks_named(moebit_judge_state *judge, const moebit_file *file,
                                  const char *name, moebit_format format,
                                  moebit_scale_layout layout)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    moebit_blocks blocks = {format, layout, moebit_tensor_named(judge, file, name),
                            .block_rows = 1};
    if (!moebit_present(&blocks.data))
        return blocks;
    char other[64];
    snprintf(other, sizeof other, "%s_scale", name);
    blocks.scale = moebit_tensor_named(judge, file, other);
    blocks.scale = moebit_words_as_bytes(blocks.scale);
    snprintf(other, sizeof other, "%s_token_scale", name);
    blocks.token_scale = moebit_tensor_named(
        judge, file, moebit_file_find(file, "out.token_scale") ? "out.token_scale" : other);
    blocks.rows = moebit_tensor_rows(&blocks.data);
    blocks.cols = moebit_tensor_cols(&blocks.data) * traits->packing;
    blocks.block = traits->block ? traits->block : moebit_most(blocks.cols, 1);
    if (moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR)
        blocks.block_rows = moebit_most(blocks.rows, 1);
    else if (moebit_scaling_of(format) == MOEBIT_SCALING_TILE && moebit_present(&blocks.scale) &&
             moebit_count_elements(&blocks.scale) <
                 blocks.rows * moebit_parts(blocks.cols, blocks.block))
        blocks.block_rows = traits->block;
    return blocks;
}

int64_t moebit_scale_place(moebit_scale_layout layout, int64_t rows, int64_t cols, int64_t row,
                           int64_t col)
{
    const int64_t word = moebit_scale_cols(layout, 1);
    if (moebit_goes_by_columns(layout))
        return (col / word * moebit_scale_rows(layout, rows) + row) * word + col % word;
    return moebit_scale_offset(layout, moebit_scale_cols(layout, cols), row, col);
}

int64_t moebit_block_of(const moebit_blocks *blocks, int64_t row, int64_t col)
{
    return moebit_scale_place(blocks->layout, moebit_parts(blocks->rows, blocks->block_rows),
                              moebit_parts(blocks->cols, blocks->block), row / blocks->block_rows,
                              col / blocks->block);
}

float moebit_block_scale(const moebit_blocks *blocks, int64_t row, int64_t col)
{
    if (!moebit_present(&blocks->scale))
        return 1;
    int64_t at = moebit_block_of(blocks, row, col);
    if (moebit_is_float(blocks->scale.dtype))
        return (float)moebit_element_value(&blocks->scale, at);
    uint8_t byte = ((const uint8_t *)blocks->scale.data)[at];
    return blocks->format == MOEBIT_FORMAT_NVFP4 ? moebit_ue4m3_decode(byte)
                                                 : moebit_e8m0_decode(byte);
}

uint32_t moebit_code_at(const moebit_blocks *blocks, int64_t row, int64_t col)
{
    int64_t at = row * blocks->cols + col;
    if (moebit_format_describe(blocks->format)->packing == 2)
        return ((const uint8_t *)blocks->data.data)[at / 2] >> (at % 2 * 4) & 15;
    return (uint32_t)moebit_element_bits(&blocks->data, at);
}

void moebit_put_code(const moebit_blocks *blocks, int64_t row, int64_t col, uint32_t code)
{
    int64_t at = row * blocks->cols + col;
    if (moebit_format_describe(blocks->format)->packing == 2) {
        uint8_t *byte = (uint8_t *)blocks->data.data + at / 2;
        *byte = (uint8_t)(at % 2 ? (*byte & 15) | code << 4 : (*byte & 0xf0) | (code & 15));
    } else {
        moebit_element_put(&blocks->data, at, code);
    }
}

moebit_tensor moebit_decoded(moebit_judge_state *judge, moebit_pool *pool,
                             const moebit_blocks *blocks)
{
    moebit_tensor typed = blocks->data;
    if (!moebit_is_float(typed.dtype))
        typed.dtype = moebit_format_describe(blocks->format)->dtype;
    moebit_tensor values = moebit_new_tensor(
        judge, pool, moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, blocks->rows, blocks->cols));
    bool fp4 = moebit_is_fp4(blocks->format), int4 = moebit_is_int4(blocks->format);
    for (int64_t row = 0; values.data && row < blocks->rows; row++) {
        float scale = 1;
        for (int64_t col = 0, at = row * blocks->cols; col < blocks->cols; col++, at++) {
            if (col % blocks->block == 0) {
                scale = moebit_block_scale(blocks, row, col);
                if (moebit_present(&blocks->token_scale))
                    scale *= (float)moebit_element_value(&blocks->token_scale, row);
            }
            float element = fp4    ? moebit_e2m1_decode((uint8_t)moebit_code_at(blocks, row, col))
                            : int4 ? moebit_int4_decode((uint8_t)moebit_code_at(blocks, row, col))
                                   : (float)moebit_element_value(&typed, at);
            ((float *)values.data)[at] = element * scale;
        }
    }
    return values;
}

void moebit_keep_columns(const moebit_blocks *operand, int64_t from, int64_t to)
{
    size_t row_bytes = moebit_count_bytes(&operand->data) / (size_t)operand->rows;
    size_t first = (size_t)from * row_bytes / (size_t)operand->cols;
    size_t end = (size_t)moebit_least(to, operand->cols) * row_bytes / (size_t)operand->cols;
    for (int64_t row = 0; row < operand->rows; row++) {
        char *bytes = (char *)operand->data.data + (size_t)row * row_bytes;
        memset(bytes, 0, first);
        memset(bytes + end, 0, row_bytes - end);
    }
}
