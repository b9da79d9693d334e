/* The GPU's approximate instructions as integer models, which match an H100 on every input tried.
 * Other GPUs run the models too, but for kernels that a first use clears (cuda/blackwell). */
#ifndef MOEBIT_NUMERICS_APPROX_H
#define MOEBIT_NUMERICS_APPROX_H

#include "common/numerics/formats.h"

#define MOEBIT_LOG2_E 0x1.715476p+0f

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900 && !defined(MOEBIT_APPROX_AS_MODELS)
#define MOEBIT_APPROX_IN_HARDWARE
#endif

/* Inlined, the models would be most of a kernel's code and of the time that it takes to compile. */
#if defined(__CUDA_ARCH__) && !defined(MOEBIT_APPROX_IN_HARDWARE)
#define MOEBIT_APPROX MOEBIT_INLINE __noinline__
#else
#define MOEBIT_APPROX MOEBIT_INLINE
#endif

#include "common/numerics/approx_tables.h"

/* t * t >> 17 for a 16-bit t, without the partial products below bit 17. */
MOEBIT_INLINE int64_t moebit_truncated_square(uint32_t t)
{
    uint32_t sum = 0;
    for (int i = 9; i < 16; i++) {
        const uint32_t below = t & ((1u << i) - 1);
        const uint32_t products = (1u << (2 * i - 17)) + (below >> (16 - i));
        sum += (t >> i & 1) * products;
    }
    return sum;
}

MOEBIT_INLINE int64_t moebit_interpolate(const moebit_quadratic *row, uint32_t t)
{
    return row->constant + row->linear * (int64_t)t + row->square * moebit_truncated_square(t >> 1);
}

/* r * 2^exponent for an r of at most 24 significant bits, with subnormals flushed. */
MOEBIT_INLINE float moebit_scale_result(int64_t r, int exponent)
{
    const double value = (double)r * moebit_pow2_double(exponent);
    if (value >= 0x1p128)
        return moebit_inf();
    return value < 0x1p-126 ? 0.0f : (float)value;
}

MOEBIT_APPROX float moebit_rcp_approx(float x)
{
#ifdef MOEBIT_APPROX_IN_HARDWARE
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    const int field = moebit_exponent_field(x);
    if (isnan(x))
        return moebit_nan();
    if (field == 0 || field == 0xFF)
        return moebit_with_sign(field == 0 ? moebit_inf() : 0.0f, moebit_sign_of(x));
    const moebit_quadratic *row = &moebit_rcp_table[moebit_bits(x) >> 16 & 0x7F];
    const uint32_t t = moebit_bits(x) & 0xFFFF;
    const int64_t sum = (row->constant << 13) + 2023 - row->linear * (int64_t)t +
                        row->square * moebit_truncated_square(t);
    return moebit_with_sign(moebit_scale_result(sum >> 15, -24 - (field - 127)), moebit_sign_of(x));
#endif
}

MOEBIT_APPROX float moebit_rsqrt_approx(float x)
{
#ifdef MOEBIT_APPROX_IN_HARDWARE
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    const int field = moebit_exponent_field(x);
    if (field == 0)
        return moebit_with_sign(moebit_inf(), moebit_sign_of(x));
    if (!(x > 0))
        return moebit_nan();
    if (field == 0xFF)
        return 0;
    const uint32_t fraction = moebit_bits(x) & 0x7FFFFF;
    const int odd = (field + 1) & 1;
    const moebit_quadratic *row = &moebit_rsqrt_table[64 * odd + (int)(fraction >> 17)];
    const int64_t r =
        fraction == 0 && !odd ? 1 << 24 : moebit_interpolate(row, fraction & 0x1FFFF) >> 17;
    return moebit_scale_result(r, -24 - (field - 127 - odd) / 2);
#endif
}

MOEBIT_APPROX float moebit_ex2_approx(float x)
{
#ifdef MOEBIT_APPROX_IN_HARDWARE
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    if (isnan(x))
        return moebit_nan();
    if (fabsf(x) >= 256)
        return x > 0 ? moebit_inf() : 0.0f;
    const uint32_t fixed = (uint32_t)(fabsf(x) * 0x1p23f);
    uint32_t fraction = fixed & 0x7FFFFF;
    int whole = (int)(fixed >> 23);
    if (x < 0) { /* the hardware negates a fraction by inverting its bits */
        whole = fraction == 0 ? -whole : -whole - 1;
        fraction = fraction == 0 ? 0 : fraction ^ 0x7FFFFF;
    }
    const int64_t r = moebit_interpolate(&moebit_ex2_table[fraction >> 17], fraction & 0x1FFFF);
    return moebit_scale_result(r >> 17, whole - 23);
#endif
}

MOEBIT_APPROX float moebit_tanh_approx(float x)
{
#ifdef MOEBIT_APPROX_IN_HARDWARE
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    const int exponent = moebit_exponent_field(x) - 127;
    if (isnan(x))
        return moebit_nan();
    if (exponent < -8)
        return x;
    if (exponent > 2)
        return moebit_with_sign(1, moebit_sign_of(x));
    const uint32_t i = (moebit_bits(x) & 0x7FFFFF) >> moebit_tanh_dropped_bits[exponent + 8];
    const moebit_quadratic *row =
        &moebit_tanh_table[moebit_tanh_first_row[exponent + 8] + (i >> 17)];
    const double value = (double)moebit_interpolate(row, i & 0x1FFFF) *
                         moebit_pow2_double((exponent < 0 ? exponent : 0) - 41);
    const double cut = moebit_double(moebit_double_bits(value) >> 29 << 29);
    return moebit_with_sign((float)cut, moebit_sign_of(x));
#endif
}

/* __expf */
MOEBIT_INLINE float moebit_exp_approx(float x)
{
    return moebit_ex2_approx(x * MOEBIT_LOG2_E);
}

#define MOEBIT_EXPF_SLOPE 0x1.77313ap-8f  /* log2(e) / 252 */
#define MOEBIT_LOG2_E_REST 0x1.4ae0cp-26f /* what MOEBIT_LOG2_E lacks */

/* CUDA's expf without fast math: ex2 of what is left once a whole power of two is taken out. */
MOEBIT_INLINE float moebit_cuda_expf(float x)
{
    const float place = moebit_min(moebit_max(fmaf(x, MOEBIT_EXPF_SLOPE, 0.5f), 0), 1);
    int steps = (int)(place * 252);
    steps -= fmaf(place, 252, (float)-steps) < 0;
    const float rest = fmaf(x, MOEBIT_LOG2_E_REST, fmaf(x, MOEBIT_LOG2_E, (float)(126 - steps)));
    return moebit_ex2_approx(rest) * moebit_pow2(steps - 126);
}

/* The exponential of FlashInfer's batch_invariant layers: Cephes's expf, with nothing fused. */
#define MOEBIT_POLYNOMIAL_EXP(r)                                                      \
    (((((((1.98756915e-4f * (r) + 1.3981999507e-3f) * (r) + 8.3334519073e-3f) * (r) + \
         4.1665795894e-2f) *                                                          \
            (r) +                                                                     \
        1.6666665459e-1f) *                                                           \
           (r) +                                                                      \
       5.0000001201e-1f) *                                                            \
          (r) +                                                                       \
      1) *                                                                            \
         (r) +                                                                        \
     1)
#define MOEBIT_LN2_HIGH 0.693359375f
#define MOEBIT_LN2_LOW (-2.1219444e-4f)

MOEBIT_INLINE float moebit_polynomial_exp(float x)
{
    x = moebit_max(moebit_min(x, 88), -87);
    const float whole = (x * MOEBIT_LOG2_E + 0x1.8p23f) - 0x1.8p23f;
    const float rest = (x - whole * MOEBIT_LN2_HIGH) - whole * MOEBIT_LN2_LOW;
    return MOEBIT_POLYNOMIAL_EXP(rest) * moebit_pow2((int)whole);
}

/* div.full, Triton's division, for a divisor that is not subnormal. */
MOEBIT_INLINE float moebit_div_full(float a, float b)
{
    const float shrink = fabsf(b) > 0x1p126f ? 0.25f : 1.0f;
    return (a * shrink) * moebit_rcp_approx(b * shrink);
}

#endif
