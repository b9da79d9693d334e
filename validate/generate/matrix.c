#include "validate/generate/matrix.h"

#include "common/numerics/recipe.h"

int64_t moebit_scale_span(moebit_format format, int64_t cols)
{
    return format == MOEBIT_FORMAT_FP8_TOKEN ? cols : moebit_format_describe(format)->block;
}

moebit_matrix moebit_make_matrix(moebit_generator *generator, const char *name,
                                 const char *scale_name, moebit_format format, moebit_tensor plain)
{
    moebit_matrix matrix = {
        .format = format, .rows = plain.shape[plain.rank - 2], .cols = plain.shape[plain.rank - 1]};
    matrix.data = moebit_make_zeros(generator, name, moebit_data_shape(format, plain));
    if (moebit_scale_span(format, matrix.cols))
        matrix.scale = moebit_make_zeros(generator, scale_name,
                                         moebit_scale_shape(format, plain, MOEBIT_FP8_BLOCK));
    return matrix;
}

static uint32_t encode(moebit_dtype dtype, float value)
{
    switch (dtype) {
    case MOEBIT_DTYPE_U8:
        return moebit_e2m1_encode(value);
    case MOEBIT_DTYPE_E4M3:
        return moebit_e4m3_encode(value);
    case MOEBIT_DTYPE_E5M2:
        return moebit_e5m2_encode(value);
    case MOEBIT_DTYPE_BF16:
        return moebit_bf16_encode(value);
    case MOEBIT_DTYPE_F16:
        return moebit_f16_encode(value);
    default:
        return moebit_bits(value);
    }
}

void moebit_float_put(const moebit_tensor *tensor, int64_t index, float value)
{
    moebit_element_put(tensor, index, encode(tensor->dtype, value));
}

void moebit_matrix_put(const moebit_matrix *matrix, int64_t row, int64_t col, float value)
{
    int64_t index = row * matrix->cols + col;
    if (matrix->data.dtype != MOEBIT_DTYPE_U8) {
        moebit_float_put(&matrix->data, index, value);
        return;
    }
    uint8_t *pair = (uint8_t *)matrix->data.data + index / 2;
    int shift = index % 2 ? 4 : 0;
    *pair = (uint8_t)((*pair & 0xf0 >> shift) | moebit_e2m1_encode(value) << shift);
}

static int64_t scale_index(const moebit_matrix *matrix, int64_t row, int64_t col)
{
    const moebit_tensor *scale = &matrix->scale;
    if (matrix->format == MOEBIT_FORMAT_FP8_BLOCK)
        row = row / matrix->rows * scale->shape[scale->rank - 2] +
              row % matrix->rows / MOEBIT_FP8_BLOCK;
    return row * scale->shape[scale->rank - 1] +
           col / moebit_scale_span(matrix->format, matrix->cols);
}

void moebit_matrix_put_scale(const moebit_matrix *matrix, int64_t row, int64_t col, float value)
{
    if (!moebit_present(&matrix->scale))
        return;
    uint32_t bits = moebit_bits(value);
    if (matrix->scale.dtype == MOEBIT_DTYPE_U8)
        bits = matrix->format == MOEBIT_FORMAT_NVFP4 ? moebit_e4m3_encode(value)
                                                     : moebit_e8m0_encode_up(value);
    moebit_element_put(&matrix->scale, scale_index(matrix, row, col), bits);
}

float moebit_matrix_scale(const moebit_matrix *matrix, int64_t row, int64_t col)
{
    if (!moebit_present(&matrix->scale))
        return 1;
    int64_t index = scale_index(matrix, row, col);
    if (matrix->scale.dtype == MOEBIT_DTYPE_F32)
        return ((const float *)matrix->scale.data)[index];
    uint8_t byte = ((const uint8_t *)matrix->scale.data)[index];
    return matrix->format == MOEBIT_FORMAT_NVFP4 ? moebit_e4m3_decode(byte)
                                                 : moebit_e8m0_decode(byte);
}

void moebit_matrix_scramble(const moebit_matrix *matrix, moebit_random *random, float gain)
{
    uint32_t entries[256]; /* for each random byte */
    for (int i = 0; i < 256; i++)
        entries[i] = matrix->data.dtype == MOEBIT_DTYPE_U8
                         ? (uint32_t)i
                         : encode(matrix->data.dtype, gain * moebit_e2m1_decode(i % 16));
    int64_t count = moebit_count_elements(&matrix->data);
    bool bytes = moebit_dtype_size(matrix->data.dtype) == 1;
    uint64_t bits = 0;
    for (int64_t i = 0; i < count; i++, bits >>= 8) {
        if (i % 8 == 0)
            bits = moebit_random_bits(random);
        if (bytes)
            ((uint8_t *)matrix->data.data)[i] = (uint8_t)entries[bits & 0xff];
        else
            moebit_element_put(&matrix->data, i, entries[bits & 0xff]);
    }
}
