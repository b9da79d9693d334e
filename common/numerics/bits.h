/* What the shared arithmetic stands on. Everything here is C that nvcc also compiles. */
#ifndef MOEBIT_NUMERICS_BITS_H
#define MOEBIT_NUMERICS_BITS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MOEBIT_INLINE static __device__ inline
#define MOEBIT_HOST_INLINE static __host__ __device__ inline
#define MOEBIT_TABLE static __device__ const
#else
#define MOEBIT_INLINE static inline
#define MOEBIT_HOST_INLINE static inline
#define MOEBIT_TABLE static const
#endif

#define MOEBIT_SIGN_BIT 0x80000000u
#define MOEBIT_INF_BITS 0x7F800000u
#define MOEBIT_NAN_BITS 0x7FFFFFFFu
#define MOEBIT_WARP 32

MOEBIT_HOST_INLINE int64_t moebit_ceil_div(int64_t n, int64_t step)
{
    return (n + step - 1) / step;
}

MOEBIT_HOST_INLINE int64_t moebit_round_up(int64_t n, int64_t step)
{
    return moebit_ceil_div(n, step) * step;
}

MOEBIT_HOST_INLINE int64_t moebit_least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

MOEBIT_HOST_INLINE int64_t moebit_most(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

MOEBIT_INLINE uint32_t moebit_bits(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

MOEBIT_INLINE float moebit_float(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

MOEBIT_INLINE uint64_t moebit_double_bits(double x)
{
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

MOEBIT_INLINE double moebit_double(uint64_t bits)
{
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

MOEBIT_INLINE float moebit_nan(void)
{
    return moebit_float(MOEBIT_NAN_BITS);
}

MOEBIT_INLINE float moebit_inf(void)
{
    return moebit_float(MOEBIT_INF_BITS);
}

/* Processors disagree on the bits of a computed NaN. */
MOEBIT_INLINE float moebit_canonical(float x)
{
    return isnan(x) ? moebit_nan() : x;
}

MOEBIT_INLINE int moebit_exponent_field(float x)
{
    return (int)(moebit_bits(x) >> 23 & 0xFF);
}

/* For exponents from -149 to 127. */
MOEBIT_INLINE float moebit_pow2(int exponent)
{
    return moebit_float(exponent >= -126 ? (uint32_t)(exponent + 127) << 23
                                         : 1u << (exponent + 149));
}

/* For exponents from -1022 to 1023. */
MOEBIT_INLINE double moebit_pow2_double(int exponent)
{
    return moebit_double((uint64_t)(exponent + 1023) << 52);
}

/* As a GPU has them: a NaN operand is ignored. Unlike fminf and fmaxf, equal zeros give `a`. */
MOEBIT_INLINE float moebit_min(float a, float b)
{
    return b < a || isnan(a) ? b : a;
}

MOEBIT_INLINE float moebit_max(float a, float b)
{
    return b > a || isnan(a) ? b : a;
}

/* Kernels built with fast math read and write subnormals as zeros of the same sign. */
MOEBIT_INLINE float moebit_flush(float x)
{
    return fabsf(x) < FLT_MIN ? moebit_float(moebit_bits(x) & MOEBIT_SIGN_BIT) : x;
}

MOEBIT_INLINE float moebit_flush_if(bool flush, float x)
{
    return flush ? moebit_flush(x) : x;
}

MOEBIT_INLINE float moebit_add(bool flush, float a, float b)
{
    return moebit_flush_if(flush, moebit_flush_if(flush, a) + moebit_flush_if(flush, b));
}

MOEBIT_INLINE float moebit_mul(bool flush, float a, float b)
{
    return moebit_flush_if(flush, moebit_flush_if(flush, a) * moebit_flush_if(flush, b));
}

MOEBIT_INLINE float moebit_fma(bool flush, float a, float b, float c)
{
    return moebit_flush_if(flush, fmaf(moebit_flush_if(flush, a), moebit_flush_if(flush, b),
                                       moebit_flush_if(flush, c)));
}

MOEBIT_INLINE float moebit_mul_ftz(float a, float b)
{
    return moebit_mul(true, a, b);
}

MOEBIT_INLINE float moebit_div_ftz(float a, float b)
{
    return moebit_flush(moebit_flush(a) / moebit_flush(b));
}

#endif
