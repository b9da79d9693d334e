#include "common/ops/quantized_tensor.h"

int64_t moebit_block_scale_rows(const moebit_quantized *matrix)
{
    return moebit_ceil_div(matrix->rows, matrix->block_rows);
}

int64_t moebit_block_scale_cols(const moebit_quantized *matrix)
{
    const int32_t block = moebit_format_describe(matrix->format)->block;
    return block == 0 ? 0 : moebit_ceil_div(matrix->cols, block);
}

bool moebit_expect_format(moebit_context *context, const char *name, moebit_format format)
{
    return moebit_format_describe(format)->packing != 0 ||
           moebit_invalid(context, "%s (%d) names no format", name, (int)format);
}

bool moebit_expect_blocks(moebit_context *context, const moebit_quantized *matrix,
                          const char *width_name)
{
    const moebit_format_traits *traits = moebit_format_describe(matrix->format);
    const char *format = moebit_format_name(matrix->format);
    const bool fp8_block = moebit_scaling_of(matrix->format) == MOEBIT_SCALING_TILE;
    if (!moebit_expect_choice(context, "scale_layout", (int)matrix->scale_layout))
        return false;
    if (!moebit_scale_layout_applies(matrix->scale_layout, matrix->format))
        return moebit_invalid(context, "scale_layout must be linear%s for %s",
                              fp8_block ? ", transposed or packed" : "", format);
    if (matrix->block_rows != 1 && !(fp8_block && matrix->block_rows == MOEBIT_FP8_BLOCK))
        return moebit_invalid(context, "block_rows (%d) must be 1%s for %s", matrix->block_rows,
                              fp8_block ? " or 128" : "", format);
    return fp8_block ||
           moebit_expect_multiple(context, width_name, matrix->cols, traits->block, format);
}

bool moebit_expect_quantized(moebit_context *context, const moebit_quantized *matrix,
                             const char *data_name, const char *scale_name, unsigned optional)
{
    const moebit_format_traits *traits = moebit_format_describe(matrix->format);
    if (!moebit_expect_matrix(context, data_name, &matrix->data,
                              MOEBIT_ONLY(traits->dtype) | optional, matrix->rows,
                              matrix->cols / traits->packing))
        return false;
    if (traits->block == 0)
        return moebit_expect_absent(context, scale_name, &matrix->scale,
                                    "to a format without blocks");
    const int64_t rows = moebit_scale_rows(matrix->scale_layout, moebit_block_scale_rows(matrix));
    const int64_t cols = moebit_scale_cols(matrix->scale_layout, moebit_block_scale_cols(matrix));
    if (matrix->scale_layout == MOEBIT_SCALE_LAYOUT_PACKED)
        return moebit_expect_flat(context, scale_name, &matrix->scale,
                                  MOEBIT_SCALE_BYTES | MOEBIT_I32 | optional,
                                  rows * cols / (matrix->scale.dtype == MOEBIT_DTYPE_I32 ? 4 : 1));
    const unsigned dtypes =
        (traits->scale_dtype == MOEBIT_DTYPE_U8 ? MOEBIT_SCALE_BYTES
                                                : MOEBIT_ONLY(traits->scale_dtype)) |
        optional;
    return matrix->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR
               ? moebit_expect_matrix(context, scale_name, &matrix->scale, dtypes, rows, cols)
               : moebit_expect_flat(context, scale_name, &matrix->scale, dtypes, rows * cols);
}

bool moebit_measure_quantized(moebit_context *context, moebit_quantized *matrix,
                              const char *data_name)
{
    const moebit_format_traits *traits = moebit_format_describe(matrix->format);
    if (!moebit_expect_tensor(context, data_name, &matrix->data, MOEBIT_ONLY(traits->dtype)))
        return false;
    matrix->rows = moebit_tensor_rows(&matrix->data);
    matrix->cols = moebit_tensor_cols(&matrix->data) * traits->packing;
    return true;
}

bool moebit_expect_outer_scale(moebit_context *context, moebit_format format,
                               const moebit_tensor *scale, int64_t rows)
{
    if (moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR)
        return moebit_expect_flat(context, "scale", scale, MOEBIT_F32, 1);
    if (scale->rank >= 2)
        return moebit_expect_matrix(context, "scale", scale, MOEBIT_F32, rows, 1);
    return moebit_expect_flat(context, "scale", scale, MOEBIT_F32, rows);
}

void moebit_complete_quantized(moebit_context *context, moebit_quantized *matrix)
{
    const moebit_format_traits *traits = moebit_format_describe(matrix->format);
    matrix->data = moebit_or_scratch(context, matrix->data, traits->dtype, matrix->rows,
                                     matrix->cols / traits->packing);
    if (traits->block != 0)
        matrix->scale =
            moebit_or_scratch(context, matrix->scale, traits->scale_dtype,
                              moebit_block_scale_rows(matrix), moebit_block_scale_cols(matrix));
}

moebit_operand moebit_operand_of(const moebit_quantized *matrix)
{
    const bool linear = matrix->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR;
    return (moebit_operand){
        .format = matrix->format,
        .scale_layout = matrix->scale_layout,
        .block_rows = matrix->block_rows,
        .data = moebit_address_of(&matrix->data),
        .data_stride = moebit_stride_bytes(&matrix->data),
        .scales = moebit_address_of(&matrix->scale),
        .scale_stride =
            linear ? moebit_stride(&matrix->scale)
                   : moebit_scale_cols(matrix->scale_layout, moebit_block_scale_cols(matrix)),
    };
}
