/* The narrow number formats. Rounding is to nearest, ties to even, in integer arithmetic. */
#ifndef MOEBIT_NUMERICS_FORMATS_H
#define MOEBIT_NUMERICS_FORMATS_H

#include "common/numerics/bits.h"

#define MOEBIT_E2M1_MAX 6.0f
#define MOEBIT_BF16_MAX 0x1.fep127f
#define MOEBIT_E4M3_MAX 448.0f

/* The code of |x| in a format without an upper limit; the caller saturates it. */
MOEBIT_INLINE uint32_t moebit_encode_magnitude(float x, int fraction_bits, int bias)
{
    const int field = moebit_exponent_field(x);
    const uint32_t significand = (moebit_bits(x) & 0x7FFFFF) | (field != 0 ? 0x800000 : 0);
    const int binade = (field != 0 ? field : 1) - (128 - bias); /* 0 for the least normal */
    const int wanted = 23 - fraction_bits - (binade < 0 ? binade : 0);
    const int shift = wanted < 25 ? wanted : 25;
    const uint32_t to_even = (1u << (shift - 1)) - 1 + (significand >> shift & 1);
    return ((uint32_t)(binade > 0 ? binade : 0) << fraction_bits) +
           ((significand + to_even) >> shift);
}

MOEBIT_INLINE float moebit_decode_magnitude(uint32_t code, int fraction_bits, int bias)
{
    if (code >> fraction_bits == 0)
        return (float)code * moebit_pow2(1 - bias - fraction_bits);
    return moebit_float((code << (23 - fraction_bits)) + ((uint32_t)(127 - bias) << 23));
}

MOEBIT_INLINE uint32_t moebit_sign_of(float x)
{
    return moebit_bits(x) >> 31;
}

MOEBIT_INLINE float moebit_with_sign(float magnitude, uint32_t sign)
{
    return moebit_float(moebit_bits(magnitude) | sign << 31);
}

MOEBIT_INLINE uint32_t moebit_saturate(uint32_t code, uint32_t largest)
{
    return code < largest ? code : largest;
}

/* BF16 and FP16 overflow to infinity; a NaN becomes 0x7FFF. */
MOEBIT_INLINE uint16_t moebit_bf16_encode(float x)
{
#ifdef __CUDA_ARCH__
    uint16_t code;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
#else
    const uint32_t bits = moebit_bits(x);
    return isnan(x) ? 0x7FFF : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

MOEBIT_INLINE float moebit_bf16_decode(uint16_t code)
{
    return moebit_float((uint32_t)code << 16);
}

MOEBIT_INLINE float moebit_round_bf16(float x)
{
#ifdef __CUDA_ARCH__
    uint32_t pair; /* the instruction for two is the faster one, and needs no shift */
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    return moebit_float(pair);
#else
    return moebit_bf16_decode(moebit_bf16_encode(x));
#endif
}

MOEBIT_INLINE uint16_t moebit_f16_encode(float x)
{
    if (isnan(x))
        return 0x7FFF;
    return (uint16_t)(moebit_sign_of(x) << 15 |
                      moebit_saturate(moebit_encode_magnitude(x, 10, 15), 0x7C00));
}

MOEBIT_INLINE float moebit_f16_decode(uint16_t code)
{
    const uint32_t magnitude = code & 0x7FFFu;
    return moebit_with_sign(magnitude >= 0x7C00 ? moebit_float(MOEBIT_INF_BITS | magnitude << 13)
                                                : moebit_decode_magnitude(magnitude, 10, 15),
                            (uint32_t)code >> 15);
}

/* E4M3 and E5M2 saturate, infinity included; a NaN becomes 0x7F. */
MOEBIT_INLINE uint8_t moebit_e4m3_encode(float x)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return (uint8_t)pair;
#else
    if (isnan(x))
        return 0x7F;
    return (uint8_t)(moebit_sign_of(x) << 7 |
                     moebit_saturate(moebit_encode_magnitude(x, 3, 7), 0x7E));
#endif
}

MOEBIT_INLINE float moebit_e4m3_decode(uint8_t code)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    float value;
    asm("{\n.reg .b32 pair;\n.reg .b16 low, high;\ncvt.rn.f16x2.e4m3x2 pair, %1;\n"
        "mov.b32 {low, high}, pair;\ncvt.f32.f16 %0, low;\n}"
        : "=f"(value)
        : "h"((uint16_t)code));
    return value;
#else
    const uint32_t magnitude = code & 0x7Fu;
    if (magnitude == 0x7F)
        return moebit_nan();
    return moebit_with_sign(moebit_decode_magnitude(magnitude, 3, 7), (uint32_t)code >> 7);
#endif
}

/* An NVFP4 block scale as tensor cores read it: bit 7 is ignored. */
MOEBIT_INLINE float moebit_ue4m3_decode(uint8_t code)
{
    return moebit_e4m3_decode(code & 0x7F);
}

MOEBIT_INLINE uint8_t moebit_e5m2_encode(float x)
{
    if (isnan(x))
        return 0x7F;
    return (uint8_t)(moebit_sign_of(x) << 7 |
                     moebit_saturate(moebit_encode_magnitude(x, 2, 15), 0x7B));
}

MOEBIT_INLINE float moebit_e5m2_decode(uint8_t code)
{
    return moebit_f16_decode((uint16_t)(code << 8));
}

#ifdef __CUDACC__
#define MOEBIT_E2M1_ROUNDER_BITS 0x4B000000u /* of 2^23 */

/* The code of a magnitude m, added to those bits. It is the least of 2 m, m + 2, m / 2 + 4 and 7,
 * rounded to even, which adding 2^23 does. */
__device__ inline uint32_t moebit_e2m1_over_rounder(float m)
{
    const float rounder = moebit_float(MOEBIT_E2M1_ROUNDER_BITS);
    return min(__vimin3_u32(moebit_bits(fmaf(m, 2, rounder)), moebit_bits(m + (rounder + 2)),
                            moebit_bits(fmaf(m, 0.5f, rounder + 4))),
               MOEBIT_E2M1_ROUNDER_BITS + 7);
}
#endif

/* E2M1 saturates and keeps the sign bit of a zero; a NaN of either sign becomes +6. */
MOEBIT_INLINE uint8_t moebit_e2m1_encode(float x)
{
#ifdef __CUDA_ARCH__
    const uint32_t magnitude = moebit_e2m1_over_rounder(fabsf(x)) & 7;
#else
    const uint32_t magnitude = moebit_saturate(moebit_encode_magnitude(x, 1, 1), 7);
#endif
    return isnan(x) ? 7 : (uint8_t)(moebit_sign_of(x) << 3 | magnitude);
}

MOEBIT_INLINE float moebit_e2m1_decode(uint8_t code)
{
    return moebit_with_sign(moebit_decode_magnitude(code & 7u, 1, 1), (uint32_t)code >> 3 & 1);
}

/* The least power of two that is at least |x|, capped at 2^127; a NaN becomes 0xFF. */
MOEBIT_INLINE uint8_t moebit_e8m0_encode_up(float x)
{
    const uint32_t bits = moebit_bits(x) & ~MOEBIT_SIGN_BIT;
    if (isnan(x))
        return 0xFF;
    return bits <= 0x400000 ? 0 : (uint8_t)moebit_saturate((bits + 0x7FFFFF) >> 23, 0xFE);
}

MOEBIT_INLINE float moebit_e8m0_decode(uint8_t code)
{
    return code == 0xFF ? moebit_nan() : moebit_pow2(code - 127);
}

/* INT4: the code is the value plus 8. Nearest, ties to even, saturating; NaN gives the value 0. */
MOEBIT_INLINE uint8_t moebit_int4_encode(float x)
{
    const float rounder = 0x1.8p23f;
    return isnan(x) ? 8 : (uint8_t)(moebit_min(moebit_max(x, -8), 7) + rounder - rounder + 8);
}

MOEBIT_INLINE float moebit_int4_decode(uint8_t code)
{
    return (float)(code - 8);
}

#endif
