#include "validate/generate/matrix.h"

#include "common/numerics/recipe.h"

int64_t moebit_scale_span(moebit_format format, int64_t cols)
{
    return moebit_has_row_scales(format) ? cols : moebit_format_describe(format)->block;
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

static uint32_t encode(moebit_element_type type, float value)
{
    switch (type) {
    case MOEBIT_ELEMENT_E2M1:
        return moebit_e2m1_encode(value);
    case MOEBIT_ELEMENT_INT4:
        return moebit_int4_encode(value);
    case MOEBIT_ELEMENT_E4M3:
        return moebit_e4m3_encode(value);
    case MOEBIT_ELEMENT_E5M2:
        return moebit_e5m2_encode(value);
    case MOEBIT_ELEMENT_BF16:
        return moebit_bf16_encode(value);
    case MOEBIT_ELEMENT_F16:
        return moebit_f16_encode(value);
    case MOEBIT_ELEMENT_F32:
        return moebit_bits(value);
    case MOEBIT_ELEMENT_NONE:
        break;
    }
    return 0;
}

void moebit_float_put(const moebit_tensor *tensor, int64_t index, float value)
{
    moebit_element_type type = moebit_element_of(moebit_float_format(tensor->dtype));
    moebit_element_put(tensor, index, encode(type, value));
}

void moebit_matrix_put(const moebit_matrix *matrix, int64_t row, int64_t col, float value)
{
    int64_t index = row * matrix->cols + col;
    moebit_element_type type = moebit_element_of(matrix->format);
    if (moebit_element_width(type) != 4) {
        moebit_element_put(&matrix->data, index, encode(type, value));
        return;
    }
    uint8_t *pair = (uint8_t *)matrix->data.data + index / 2;
    int shift = index % 2 ? 4 : 0;
    *pair = (uint8_t)((*pair & 0xf0 >> shift) | encode(type, value) << shift);
}

static uint32_t encode_scale(moebit_scales_type type, float value)
{
    switch (type) {
    case MOEBIT_SCALES_E4M3:
        return moebit_e4m3_encode(value);
    case MOEBIT_SCALES_E8M0:
        return moebit_e8m0_encode_up(value);
    case MOEBIT_SCALES_BF16:
        return moebit_bf16_encode(value);
    case MOEBIT_SCALES_F16:
        return moebit_f16_encode(value);
    case MOEBIT_SCALES_F32:
        return moebit_bits(value);
    case MOEBIT_SCALES_NONE:
        break;
    }
    return 0;
}

static int64_t scale_index(const moebit_matrix *matrix, int64_t row, int64_t col)
{
    const moebit_tensor *scale = &matrix->scale;
    if (moebit_scaling_of(matrix->format) == MOEBIT_SCALING_TILE)
        row = row / matrix->rows * scale->shape[scale->rank - 2] +
              row % matrix->rows / MOEBIT_FP8_BLOCK;
    return row * scale->shape[scale->rank - 1] +
           col / moebit_scale_span(matrix->format, matrix->cols);
}

void moebit_matrix_put_scale(const moebit_matrix *matrix, int64_t row, int64_t col, float value)
{
    if (!moebit_present(&matrix->scale))
        return;
    uint32_t bits = encode_scale(moebit_scales_type_of(matrix->format), value);
    moebit_element_put(&matrix->scale, scale_index(matrix, row, col), bits);
}

float moebit_matrix_scale(const moebit_matrix *matrix, int64_t row, int64_t col)
{
    if (!moebit_present(&matrix->scale))
        return 1;
    int64_t index = scale_index(matrix, row, col);
    if (moebit_is_float(matrix->scale.dtype))
        return (float)moebit_element_value(&matrix->scale, index);
    uint8_t byte = ((const uint8_t *)matrix->scale.data)[index];
    return moebit_is_mx(matrix->format) ? moebit_e8m0_decode(byte) : moebit_e4m3_decode(byte);
}

void moebit_matrix_scramble(const moebit_matrix *matrix, moebit_random *random, float gain)
{
    uint32_t entries[256]; /* for each random byte */
    for (int i = 0; i < 256; i++)
        entries[i] =
            matrix->data.dtype == MOEBIT_DTYPE_U8
                ? (uint32_t)i
                : encode(moebit_element_of(matrix->format), gain * moebit_e2m1_decode(i % 16));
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
