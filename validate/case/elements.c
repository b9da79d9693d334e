#include "validate/case/elements.h"

#include "common/options/layouts.h"

#include <math.h>

uint64_t moebit_element_bits(const moebit_tensor *tensor, int64_t index)
{
    size_t size = moebit_dtype_size(tensor->dtype);
    const uint8_t *bytes = (const uint8_t *)tensor->data + (size_t)index * size;
    uint64_t bits = 0;
    for (size_t i = 0; i < size; i++)
        bits |= (uint64_t)bytes[i] << (8 * i);
    return bits;
}

void moebit_element_put(const moebit_tensor *tensor, int64_t index, uint64_t bits)
{
    size_t size = moebit_dtype_size(tensor->dtype);
    uint8_t *bytes = (uint8_t *)tensor->data + (size_t)index * size;
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(bits >> (8 * i));
}

/* By integer steps, so that a caller's flush-to-zero mode cannot hide a subnormal. */
static double decode(uint64_t bits, int exponent_bits, int fraction_bits, bool has_infinity)
{
    int top = (1 << exponent_bits) - 1;
    int one = 1 << fraction_bits;
    int exponent = (int)(bits >> fraction_bits) & top;
    int fraction = (int)(bits & (uint64_t)(one - 1));
    double value =
        ldexp(exponent ? one + fraction : 2 * fraction, exponent - top / 2 - fraction_bits);
    if (exponent == top && (has_infinity || fraction == one - 1))
        value = fraction ? NAN : INFINITY;
    return bits >> (exponent_bits + fraction_bits) ? -value : value;
}

double moebit_element_value(const moebit_tensor *tensor, int64_t index)
{
    uint64_t bits = moebit_element_bits(tensor, index);
    switch (tensor->dtype) {
    case MOEBIT_DTYPE_F32:
        return decode(bits, 8, 23, true);
    case MOEBIT_DTYPE_BF16:
        return decode(bits, 8, 7, true);
    case MOEBIT_DTYPE_F16:
        return decode(bits, 5, 10, true);
    case MOEBIT_DTYPE_E4M3:
        return decode(bits, 4, 3, false);
    case MOEBIT_DTYPE_E5M2:
        return decode(bits, 5, 2, true);
    case MOEBIT_DTYPE_I32:
        return (int32_t)bits;
    case MOEBIT_DTYPE_U8:
    case MOEBIT_DTYPE_I64:
        return (double)(int64_t)bits;
    case MOEBIT_DTYPE_NONE:
        break;
    }
    return 0;
}

moebit_tensor moebit_data_shape(moebit_format format, moebit_tensor plain)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    plain.dtype = traits->dtype;
    plain.shape[plain.rank - 1] = moebit_parts(plain.shape[plain.rank - 1], traits->packing);
    return plain;
}

moebit_tensor moebit_scale_shape(moebit_format format, moebit_tensor plain, int64_t block_rows)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    if (traits->scale_dtype == MOEBIT_DTYPE_NONE)
        return (moebit_tensor){0};
    if (moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR)
        return moebit_tensor_1d(NULL, traits->scale_dtype, 1);
    int64_t *rows = &plain.shape[plain.rank - 2];
    int64_t *cols = &plain.shape[plain.rank - 1];
    plain.dtype = traits->scale_dtype;
    *cols = traits->block ? moebit_parts(*cols, traits->block) : 1;
    if (moebit_scaling_of(format) == MOEBIT_SCALING_TILE && block_rows > 0)
        *rows = moebit_parts(*rows, block_rows);
    return plain;
}

moebit_tensor moebit_swizzled_shape(moebit_scale_layout layout, moebit_tensor linear)
{
    if (linear.rank < 2)
        return linear;
    int64_t *extents = &linear.shape[linear.rank - 2];
    int64_t rows = moebit_scale_rows(layout, extents[0]),
            cols = moebit_scale_cols(layout, extents[1]);
    bool by_columns = moebit_goes_by_columns(layout);
    int64_t word = moebit_scale_cols(layout, 1);
    extents[0] = by_columns ? cols / word : rows;
    extents[1] = by_columns ? rows * word : cols;
    return linear;
}

moebit_tensor moebit_stored_scale_shape(moebit_scale_layout layout, moebit_tensor linear)
{
    if (layout == MOEBIT_SCALE_LAYOUT_PACKED && moebit_present(&linear))
        linear.dtype = MOEBIT_DTYPE_U8;
    return moebit_swizzled_shape(layout, linear);
}
