#include "tests/support/samples.h"

#include <math.h>

static int run_exponent(const element_type *type, sample_kind kind)
{
    if (kind == SAMPLE_EXTREME)
        return random_between(least_exponent(type) - type->fraction_bits, -least_exponent(type));
    return kind == SAMPLE_TIES ? random_between(-2, 1) : random_between(-14, 10);
}

static float sample_value(const element_type *type, sample_kind kind, int exponent)
{
    if (kind == SAMPLE_NORMAL)
        return random_normal();
    if (kind == SAMPLE_TIES)
        return ldexpf((float)random_between(-24, 24), exponent - 2);
    if (kind == SAMPLE_NONFINITE && random_between(0, 99) == 0)
        return (const float[]){INFINITY, -INFINITY, NAN}[random_between(0, 2)];
    if (random_between(0, 9) == 0)
        return random_between(0, 1) ? 0.0f : -0.0f;
    float largest = decode(type, type->largest);
    return fmaxf(-largest, fminf(ldexpf(random_normal(), exponent), largest));
}

moebit_tensor sample(moebit_tensor tensor, sample_kind kind)
{
    const element_type *type = element_type_of(tensor.dtype);
    int64_t rows = rows_of(tensor);
    for (int64_t row = 0; row < rows; row++) {
        int exponent = 0;
        /* Every other row keeps one magnitude, so that larger blocks see the extremes too. */
        int64_t run = row % 2 ? cols_of(tensor) : 16;
        for (int64_t col = 0; col < cols_of(tensor); col++) {
            if (col % run == 0)
                exponent = run_exponent(type, kind);
            float value = sample_value(type, kind, exponent);
            if (kind == SAMPLE_EXTREME && row == 0)
                value = copysignf(0, value);
            if (kind == SAMPLE_NONFINITE && row == rows - 1)
                value = NAN;
            set(tensor, row, col, value);
        }
    }
    return tensor;
}

moebit_tensor normal(moebit_tensor tensor, float deviation)
{
    for (int64_t row = 0; row < rows_of(tensor); row++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set(tensor, row, col, random_normal() * deviation);
    return tensor;
}

moebit_tensor uniform(moebit_tensor tensor, float least, float most)
{
    for (int64_t row = 0; row < rows_of(tensor); row++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set(tensor, row, col, least + (most - least) * (float)(random_bits() * 0x1p-32));
    return tensor;
}

moebit_tensor random_codes(moebit_tensor tensor)
{
    for (int64_t row = 0; row < rows_of(tensor); row++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set_code(tensor, row, col, random_bits());
    return tensor;
}
