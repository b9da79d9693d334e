/* The conversions and flushing arithmetic of common/numerics/, a vector at a time. */
#ifndef MOEBIT_CPU_FORMATS_H
#define MOEBIT_CPU_FORMATS_H

#include "cpu/kernels/simd.h"

#include "common/numerics/typed.h"

INLINE vfloat v_canonical(vfloat x)
{
    return v_select(v_is_nan(x), v_all(moebit_nan()), x);
}

INLINE vfloat v_with_sign_of(vfloat magnitude, vfloat x)
{
    return (vfloat)((vint)magnitude | v_sign_bit(x));
}

INLINE vfloat v_flush(vfloat x)
{
    return v_select(v_abs(x) < FLT_MIN, (vfloat)v_sign_bit(x), x);
}

INLINE vfloat v_add(bool flush, vfloat a, vfloat b)
{
    return flush ? v_flush(v_flush(a) + v_flush(b)) : a + b;
}

INLINE vfloat v_mul(bool flush, vfloat a, vfloat b)
{
    return flush ? v_flush(v_flush(a) * v_flush(b)) : a * b;
}

INLINE vfloat v_fma_flushing(bool flush, vfloat a, vfloat b, vfloat c)
{
    return flush ? v_flush(v_fma(v_flush(a), v_flush(b), v_flush(c))) : v_fma(a, b, c);
}

INLINE vfloat v_div_ftz(vfloat a, vfloat b)
{
    return v_flush(v_flush(a) / v_flush(b));
}

/* The code of min(|x|, largest), or that of `largest` for a NaN. Adding a power of two whose last
 * place is the format's does the rounding. */
INLINE vint v_encode_magnitude(vfloat x, int fraction_bits, int bias, float largest)
{
    const vfloat magnitude = (vfloat)vi_min((vint)v_abs(x), (vint)v_all(largest));
    const vint least = vi_all((128 - bias) << 23);
    const vint binade = vi_max((vint)v_power(magnitude), least);
    const vint rounder = binade + ((23 - fraction_bits) << 23);
    return ((vint)(magnitude + (vfloat)rounder) - rounder) +
           ((binade - least) >> (23 - fraction_bits));
}

/* The nearest value of a narrow format to a magnitude, and the format's largest for a NaN. */
INLINE vfloat v_round_magnitude(vfloat x, int fraction_bits, int bias, float largest)
{
    const vfloat bounded = v_min(x, v_all(largest));
    const vfloat binade = (vfloat)vi_max((vint)v_power(bounded), vi_all((128 - bias) << 23));
    const vfloat shift = v_all(moebit_pow2(23 - fraction_bits));
    return v_mul_add(binade, -shift, v_mul_add(binade, shift, bounded));
}

INLINE vfloat v_decode_magnitude(vint code, int fraction_bits, int bias)
{
    const vfloat if_normal = (vfloat)((code << (23 - fraction_bits)) + ((127 - bias) << 23));
    return v_min(if_normal, if_normal + if_normal - moebit_pow2(1 - bias));
}

/* Puts the sign of x at bit `sign`, and `nan` in place of a NaN. */
INLINE vint v_signed_code(vfloat x, vint magnitude, int sign, int32_t nan)
{
    return vi_select(v_is_nan(x), vi_all(nan),
                     magnitude | vi_shift_right(v_sign_bit(x), 31 - sign));
}

INLINE vfloat v_signed_value(vfloat magnitude, vint code, int sign)
{
    return v_with_sign_of(magnitude, (vfloat)vi_shift_left(code, 31 - sign));
}

INLINE vint v_bf16_encode(vfloat x)
{
    const vuint bits = (vuint)x;
    return vi_select(v_is_nan(x), vi_all(0x7FFF), (vint)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
}

INLINE vfloat v_bf16_decode(vint code)
{
    return (vfloat)vi_shift_left(code, 16);
}

INLINE vfloat v_round_bf16(vfloat x)
{
    return v_bf16_decode(v_bf16_encode(x));
}

INLINE vint v_f16_encode(vfloat x)
{
    return v_signed_code(x, v_encode_magnitude(x, 10, 15, 65536), 15, 0x7FFF);
}

/* The decoders read the low bits of `code` and ignore the rest. */
INLINE vfloat v_f16_decode(vint code)
{
    const vint magnitude = code & 0x7FFF;
    const vfloat special = (vfloat)(magnitude << 13 | (int32_t)MOEBIT_INF_BITS);
    return v_signed_value(
        v_select(magnitude >= 0x7C00, special, v_decode_magnitude(magnitude, 10, 15)), code, 15);
}

INLINE vint v_e4m3_encode(vfloat x)
{
    return v_signed_code(x, v_encode_magnitude(x, 3, 7, MOEBIT_E4M3_MAX), 7, 0x7F);
}

INLINE vint v_e4m3_clamped(vfloat x)
{
    return v_signed_code(x, v_encode_magnitude(x, 3, 7, MOEBIT_E4M3_MAX), 7, 0x7E);
}

INLINE vfloat v_e4m3_decode(vint code)
{
    const vint magnitude = code & 0x7F;
    return v_select(magnitude == 0x7F, v_all(moebit_nan()),
                    v_signed_value(v_decode_magnitude(magnitude, 3, 7), code, 7));
}

INLINE vint v_e5m2_encode(vfloat x)
{
    return v_signed_code(x, v_encode_magnitude(x, 2, 15, 57344), 7, 0x7F);
}

INLINE vfloat v_e5m2_decode(vint code)
{
    return v_f16_decode(vi_shift_left(code, 8));
}

INLINE vint v_e2m1_encode(vfloat x)
{
    return v_signed_code(x, v_encode_magnitude(x, 1, 1, MOEBIT_E2M1_MAX), 3, 7);
}

/* For an x that is not NaN. The code is the lowest of a line for each binade, and adding 2^23
 * rounds each to a whole number. */
INLINE vint v_e2m1_encode_number(vfloat x)
{
    const float whole = 0x1p23f;
    const vfloat m = v_abs(x);
    const vfloat lower = v_min(v_mul_add(m, v_all(2), v_all(whole)), m + (whole + 2));
    const vfloat upper = v_min(v_mul_add(m, v_all(0.5f), v_all(whole + 4)), v_all(whole + 7));
    return ((vint)v_min(lower, upper) & 7) | vi_shift_right(v_sign_bit(x), 28);
}

INLINE vint v_e2m1_sign_if_below_zero(vfloat y)
{
    return v_e2m1_encode(y) & (y != 0);
}

INLINE vfloat v_e2m1_decode(vint code)
{
    return v_signed_value(v_decode_magnitude(code & 7, 1, 1), code, 3);
}

INLINE vfloat v_e8m0_decode(vint code)
{
    code &= 0xFF;
    return v_select(code == 0xFF, v_all(moebit_nan()),
                    (vfloat)vi_max(code << 23, vi_all(0x400000)));
}

INLINE vfloat v_round_to(moebit_dtype dtype, vfloat x)
{
    if (dtype == MOEBIT_DTYPE_BF16)
        return v_round_bf16(x);
    return dtype == MOEBIT_DTYPE_F16 ? v_f16_decode(v_f16_encode(x)) : x;
}

#endif
