/* A quantized matrix in plain row-major order, and how its elements decode. */
#ifndef MOEBIT_COMMON_JOBS_OPERAND_H
#define MOEBIT_COMMON_JOBS_OPERAND_H

#include "common/numerics/dot.h"
#include "common/numerics/recipe.h"
#include "common/options/formats.h"
#include "moebit/layout.h"

typedef struct moebit_operand {
    moebit_format format;
    moebit_scale_layout scale_layout; /* by rows or tiles; linear wherever a GEMM reads it */
    int32_t block_rows; /* that share scales: 1, 128, or 64 once gate and up are parted */
    uint8_t *data;
    int64_t data_stride; /* bytes */
    void *scales;
    int64_t scale_stride; /* scales in a row, with any padding */
} moebit_operand;

MOEBIT_HOST_INLINE int64_t moebit_scale_offset(moebit_scale_layout layout, int64_t stride,
                                               int64_t row, int64_t col)
{
    switch (layout) {
    case MOEBIT_SCALE_LAYOUT_128X4:
        return row / 128 * 128 * stride + col / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
               col % 4;
    case MOEBIT_SCALE_LAYOUT_8X4:
        return row / 8 * 8 * stride + col / 4 * 32 + row % 8 * 4 + col % 4;
    case MOEBIT_SCALE_LAYOUT_LINEAR:
    case MOEBIT_SCALE_LAYOUT_TRANSPOSED: /* these two are reached through a linear copy */
    case MOEBIT_SCALE_LAYOUT_PACKED:
        break;
    }
    return row * stride + col;
}

MOEBIT_INLINE uint8_t *moebit_scale_byte(const moebit_operand *operand, int64_t row, int64_t block)
{
    return (uint8_t *)operand->scales +
           moebit_scale_offset(operand->scale_layout, operand->scale_stride, row, block);
}

/* The 16-bit scale of element k. */
MOEBIT_INLINE uint16_t *moebit_scale_word(const moebit_operand *operand, int64_t row, int64_t k)
{
    return (uint16_t *)operand->scales + row * operand->scale_stride +
           k / moebit_format_block(operand->format);
}

/* The element without any scale. */
MOEBIT_INLINE float moebit_operand_element(const moebit_operand *operand, int64_t row, int64_t k)
{
    const uint8_t *data = operand->data + row * operand->data_stride;
    switch (moebit_element_of(operand->format)) {
    case MOEBIT_ELEMENT_E2M1:
        return moebit_e2m1_decode(data[k >> 1] >> (k & 1) * 4 & 0xF);
    case MOEBIT_ELEMENT_INT4:
        return moebit_int4_decode(data[k >> 1] >> (k & 1) * 4 & 0xF);
    case MOEBIT_ELEMENT_E4M3:
        return moebit_e4m3_decode(data[k]);
    case MOEBIT_ELEMENT_E5M2:
        return moebit_e5m2_decode(data[k]);
    case MOEBIT_ELEMENT_BF16:
        return moebit_bf16_decode(((const uint16_t *)data)[k]);
    case MOEBIT_ELEMENT_F16:
        return moebit_f16_decode(((const uint16_t *)data)[k]);
    case MOEBIT_ELEMENT_F32:
        return ((const float *)data)[k];
    case MOEBIT_ELEMENT_NONE:
        break;
    }
    return moebit_nan();
}

/* The scale that multiplies element k before the sum, or 1. */
MOEBIT_INLINE float moebit_operand_block_scale(const moebit_operand *operand, int64_t row,
                                               int64_t k)
{
    switch (moebit_scales_type_of(operand->format)) {
    case MOEBIT_SCALES_E4M3:
        return moebit_ue4m3_decode(*moebit_scale_byte(operand, row, k / MOEBIT_NVFP4_BLOCK));
    case MOEBIT_SCALES_E8M0:
        return moebit_e8m0_decode(*moebit_scale_byte(operand, row, k / MOEBIT_MX_BLOCK));
    case MOEBIT_SCALES_BF16:
        return moebit_bf16_decode(*moebit_scale_word(operand, row, k));
    case MOEBIT_SCALES_F16:
        return moebit_f16_decode(*moebit_scale_word(operand, row, k));
    case MOEBIT_SCALES_F32: /* these multiply sums */
    case MOEBIT_SCALES_NONE:
        break;
    }
    return 1;
}

/* The fp32 scale of fp8_block, or 1. */
MOEBIT_INLINE float moebit_operand_interval_scale(const moebit_operand *operand, int64_t row,
                                                  int64_t k)
{
    if (moebit_scaling_of(operand->format) != MOEBIT_SCALING_TILE)
        return 1;
    const int64_t scale_row = operand->block_rows == 1 ? row : row / operand->block_rows;
    return (
        (const float *)operand->scales)[scale_row * operand->scale_stride + k / MOEBIT_FP8_BLOCK];
}

MOEBIT_INLINE int32_t moebit_least_element_exponent(moebit_format format)
{
    return moebit_least_exponent(moebit_element_of(format));
}

MOEBIT_INLINE moebit_factor moebit_make_factor(moebit_format format, moebit_reading reading,
                                               float element, float scale)
{
    moebit_factor factor = {(double)element * scale, 0};
    const int32_t scale_exponent =
        moebit_align_exponent(scale, moebit_least_scale_exponent(moebit_scales_type_of(format)));
    switch (reading) {
    case MOEBIT_READ_AS_BF16: {
        /* The fp32 product is exact or overflows, so this rounds once. */
        const float widened = moebit_round_bf16(element * scale);
        factor.value = widened;
        factor.exponent = moebit_align_exponent(widened, -126);
        break;
    }
    case MOEBIT_READ_AS_FP16:
        factor.exponent = moebit_align_exponent(element, -14);
        break;
    case MOEBIT_READ_GROUPED:
        factor.exponent = scale_exponent;
        break;
    case MOEBIT_READ_NATIVE:
        factor.exponent =
            moebit_align_exponent(element, moebit_least_element_exponent(format)) + scale_exponent;
    }
    return factor;
}

MOEBIT_INLINE moebit_factor moebit_operand_factor(const moebit_operand *operand,
                                                  moebit_reading reading, int64_t row, int64_t k)
{
    return moebit_make_factor(operand->format, reading, moebit_operand_element(operand, row, k),
                              moebit_operand_block_scale(operand, row, k));
}

#endif
