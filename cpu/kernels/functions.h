/* The functions of common/numerics/approx.h and elementary.h, a vector at a time. */
#ifndef MOEBIT_CPU_FUNCTIONS_H
#define MOEBIT_CPU_FUNCTIONS_H

#include "cpu/kernels/formats.h"

#include "common/numerics/dot.h"
#include "common/numerics/elementary.h"

_Static_assert(sizeof(moebit_quadratic) == 16, "v_quadratics() loads a row as four words");

enum {
    CONSTANT_LOW,
    CONSTANT_HIGH,
    LINEAR,
    SQUARE
};

INLINE vint v_truncated_square(vint t)
{
    vint sum = vi_all(0);
    UNROLLED
    for (int i = 9; i < 16; i++) {
        const vint products = ((t & ((2 << i) - 1)) - (1 << (i - 1))) >> (16 - i);
        sum += products & (vi_shift_left(t, 31 - i) >> 31);
    }
    return sum;
}

/* (constant + linear * t + square * Q(t >> 1)) >> 16, a sum of 43 bits, in 32-bit lanes: wrapping
 * arithmetic gives its low bits and a float estimate the high ones. */
INLINE vint v_interpolate(const vint row[4], vint t)
{
    const vint q = v_truncated_square(t >> 1);
    const vuint low =
        (vuint)row[CONSTANT_LOW] + (vuint)row[LINEAR] * (vuint)t + (vuint)row[SQUARE] * (vuint)q;
    const vfloat terms =
        v_from_int(row[LINEAR]) * v_from_int(t) + v_from_int(row[SQUARE]) * v_from_int(q);
    const vint estimate = (row[CONSTANT_HIGH] << 16 | vi_shift_right(row[CONSTANT_LOW], 16)) +
                          v_to_int(terms * 0x1p-16f);
    return estimate + ((vint)(low - ((vuint)estimate << 16)) >> 16);
}

/* r * 2^exponent, flushed, for a positive r that a float holds. */
INLINE vfloat v_scale_result(vint r, vint exponent)
{
    const vint bits = (vint)v_from_int(r);
    const vint field = (bits >> 23) + exponent;
    const vint scaled = vi_shift_left(field, 23) | (bits & 0x7FFFFF);
    return (vfloat)(vi_select(field > 254, vi_all((int32_t)MOEBIT_INF_BITS), scaled) & (field > 0));
}

INLINE vfloat v_rcp_approx(vfloat x)
{
    const vint field = (vint)v_abs(x) >> 23;
    vint row[4];
    v_quadratics(moebit_rcp_table, (vint)x >> 16 & 0x7F, row);
    /* Twice the model's sum, with t doubled, has the form of the other three. */
    const vint doubled[4] = {vi_shift_left(row[CONSTANT_LOW], 14) + 2 * 2023,
                             row[CONSTANT_LOW] >> 18, -row[LINEAR], 2 * row[SQUARE]};
    const vfloat y = v_scale_result(v_interpolate(doubled, ((vint)x & 0xFFFF) << 1), 103 - field);
    return v_select(v_is_nan(x), v_all(moebit_nan()),
                    v_with_sign_of(v_select(field == 0, v_all(moebit_inf()), y), x));
}

INLINE vfloat v_ex2_approx(vfloat x)
{
    const vint fixed = v_to_int(v_min(v_abs(x), v_all(255)) * 0x1p23f);
    const vint inverted = vi_select((fixed & 0x7FFFFF) == 0, -fixed, ~fixed);
    const vint n = vi_select(x < 0, inverted, fixed);
    vint row[4];
    v_quadratics(moebit_ex2_table, n >> 17 & 0x3F, row);
    const vfloat y = v_scale_result(v_interpolate(row, n & 0x1FFFF) >> 1, (n >> 23) - 23);
    return v_select(v_is_nan(x), v_all(moebit_nan()), y);
}

INLINE vfloat v_exp_approx(vfloat x)
{
    return v_ex2_approx(x * MOEBIT_LOG2_E);
}

INLINE vfloat v_cuda_expf(vfloat x)
{
    const vfloat place =
        v_min(v_max(v_fma(x, v_all(MOEBIT_EXPF_SLOPE), v_all(0.5f)), v_all(0)), v_all(1));
    vint steps = v_to_int(place * 252);
    steps += v_fma(place, v_all(252), v_from_int(-steps)) < 0;
    const vfloat whole = v_fma(x, v_all(MOEBIT_LOG2_E), v_from_int(126 - steps));
    return v_ex2_approx(v_fma(x, v_all(MOEBIT_LOG2_E_REST), whole)) * (vfloat)((steps + 1) << 23);
}

INLINE vfloat v_polynomial_exp(vfloat x)
{
    x = v_max(v_min(x, v_all(88)), v_all(-87));
    const vfloat whole = (x * MOEBIT_LOG2_E + 0x1.8p23f) - 0x1.8p23f;
    const vfloat rest = (x - whole * MOEBIT_LN2_HIGH) - whole * MOEBIT_LN2_LOW;
    return MOEBIT_POLYNOMIAL_EXP(rest) * (vfloat)((v_to_int(whole) + 127) << 23);
}

INLINE vfloat v_div_full(vfloat a, vfloat b)
{
    const vfloat shrink = v_select(v_abs(b) > 0x1p126f, v_all(0.25f), v_all(1));
    return (a * shrink) * v_rcp_approx(b * shrink);
}

/* moebit_promote() */
INLINE vfloat v_promote(moebit_scale_order order, vfloat a_scale, vfloat b_scale, vfloat part,
                        vfloat sum)
{
    switch (order) {
    case MOEBIT_SCALE_ORDER_INPUT_FIRST:
        return v_fma(part * a_scale, b_scale, sum);
    case MOEBIT_SCALE_ORDER_WEIGHT_FIRST:
        return v_fma(part * b_scale, a_scale, sum);
    case MOEBIT_SCALE_ORDER_TOGETHER:
        break;
    }
    return v_fma(a_scale * b_scale, part, sum);
}

INLINE vfloat v_tanh_approx(vfloat x)
{
    const vint exponent = ((vint)v_abs(x) >> 23) - 127;
    vint entry = vi_all(moebit_tanh_dropped_bits[0]);
    UNROLLED
    for (int i = 1; i <= 10; i++)
        entry =
            vi_select(exponent >= i - 8,
                      vi_all(moebit_tanh_first_row[i] << 8 | moebit_tanh_dropped_bits[i]), entry);
    const vint fraction = ((vint)x & 0x7FFFFF) >> (entry & 0xFF);
    vint row[4];
    v_quadratics(moebit_tanh_table, (entry >> 8) + (fraction >> 17), row);
    const vint sum = v_interpolate(row, fraction & 0x1FFFF); /* 25 or 26 bits */
    const vint cut = sum & vi_select(sum >= 1 << 25, vi_all(~3), vi_all(~1));
    const vfloat y = v_scale_result(cut, vi_min(exponent, vi_all(0)) - 25);
    const vfloat inside = v_with_sign_of(v_select(exponent > 2, v_all(1), y), x);
    return v_select(v_is_nan(x), v_all(moebit_nan()), v_select(exponent < -8, x, inside));
}

/* The loops over lanes have no branch, so compilers vectorise them. */
INLINE vfloat v_exp(vfloat x)
{
    const vfloat bounded = v_max(v_min(x, v_all(128)), v_all(-128));
    float in[LANES], out[LANES];
    memcpy(in, &bounded, sizeof in);
    for (int i = 0; i < LANES; i++) {
        const moebit_exponential e = moebit_exp_parts(in[i]);
        out[i] = (float)(e.scale * (1 + e.rest));
    }
    return v_select(v_is_nan(x), v_all(moebit_nan()), (vfloat)vi_load(out));
}

INLINE vfloat v_tanh_exact(vfloat x)
{
    const vfloat doubled = 2 * v_min(v_abs(x), v_all(16));
    float in[LANES], out[LANES];
    memcpy(in, &doubled, sizeof in);
    for (int i = 0; i < LANES; i++) {
        const moebit_exponential e = moebit_exp_parts(in[i]);
        const double m = e.scale * e.rest + (e.scale - 1);
        out[i] = (float)(m / (m + 2));
    }
    return v_select(v_is_nan(x), v_all(moebit_nan()), v_with_sign_of((vfloat)vi_load(out), x));
}

INLINE vfloat v_erf(vfloat x)
{
    const vfloat bounded = v_min(v_abs(x), v_all(4));
    float in[LANES], out[LANES];
    memcpy(in, &bounded, sizeof in);
    for (int i = 0; i < LANES; i++)
        out[i] = moebit_erf_in_range(in[i]);
    return v_select(v_is_nan(x), v_all(moebit_nan()), v_with_sign_of((vfloat)vi_load(out), x));
}

#endif
