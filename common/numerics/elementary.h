/* exp, tanh, erf, softplus and rsqrt, correctly rounded to fp32.
 *
 * Each is evaluated in plain double arithmetic, which every processor rounds alike. That this
 * always rounds to the right fp32 is not proved but tested, on every input.
 */
#ifndef MOEBIT_NUMERICS_ELEMENTARY_H
#define MOEBIT_NUMERICS_ELEMENTARY_H

#include "common/numerics/formats.h"

/* e^x = scale * (1 + rest), with a power of two as scale. */
typedef struct moebit_exponential {
    double scale;
    double rest;
} moebit_exponential;

/* For |x| <= 128. The Taylor series on |r| <= ln(2) / 2 is cut where its terms are below 2^-57. */
MOEBIT_INLINE moebit_exponential moebit_exp_parts(double x)
{
    const double rounder = 0x1.8p52;
    const double k = (x * 0x1.71547652b82fep+0 + rounder) - rounder;
    const double r = (x - k * 0x1.62e42fee00000p-1) - k * 0x1.a39ef35793c76p-33;
    double series = 1.0 / 6227020800;
    series = series * r + 1.0 / 479001600;
    series = series * r + 1.0 / 39916800;
    series = series * r + 1.0 / 3628800;
    series = series * r + 1.0 / 362880;
    series = series * r + 1.0 / 40320;
    series = series * r + 1.0 / 5040;
    series = series * r + 1.0 / 720;
    series = series * r + 1.0 / 120;
    series = series * r + 1.0 / 24;
    series = series * r + 1.0 / 6;
    series = series * r + 0.5;
    const moebit_exponential parts = {moebit_pow2_double((int)k), r + r * r * series};
    return parts;
}

MOEBIT_INLINE float moebit_exp(float x)
{
    /* At the limits the result is infinity or 0 already. */
    const moebit_exponential e = moebit_exp_parts(fabsf(x) < 128 ? x : copysignf(128, x));
    const float result = (float)(e.scale * (1 + e.rest));
    return isnan(x) ? moebit_nan() : result;
}

/* tanh |x| = m / (m + 2) with m = e^(2|x|) - 1, which does not cancel near 0. */
MOEBIT_INLINE float moebit_tanh_exact(float x)
{
    if (isnan(x))
        return moebit_nan();
    const moebit_exponential e = moebit_exp_parts(2.0 * moebit_min(fabsf(x), 16));
    const double m = e.scale * e.rest + (e.scale - 1);
    return moebit_with_sign((float)(m / (m + 2)), moebit_sign_of(x));
}

/* For 0 <= x <= 4, erf x = x * (2 / sqrt(pi) + x^2 * q). The polynomial interpolates q at Chebyshev
 * nodes in u. With one term fewer, one input would round the wrong way. */
MOEBIT_INLINE float moebit_erf_in_range(double x)
{
    const double square = x * x, u = fma(square, 0.125, -1.0);
    double q = -0x1.feae440f361e8p-28;
    q = fma(q, u, 0x1.bb7a70854476dp-26);
    q = fma(q, u, -0x1.5a716ad1f2192p-25);
    q = fma(q, u, 0x1.0359b85deb337p-23);
    q = fma(q, u, -0x1.fa62d542bc049p-22);
    q = fma(q, u, 0x1.6f7fd88bccbf3p-20);
    q = fma(q, u, -0x1.e5d68e2122a49p-19);
    q = fma(q, u, 0x1.40bea9d897d65p-17);
    q = fma(q, u, -0x1.983ccc0039645p-16);
    q = fma(q, u, 0x1.ed48ff411dfa1p-15);
    q = fma(q, u, -0x1.1beb84f91cd9fp-13);
    q = fma(q, u, 0x1.375f16a878211p-12);
    q = fma(q, u, -0x1.44a953b81cc0ep-11);
    q = fma(q, u, 0x1.415f78fc39052p-10);
    q = fma(q, u, -0x1.2db0a96a92ecdp-9);
    q = fma(q, u, 0x1.0c659b7fe3a72p-8);
    q = fma(q, u, -0x1.c4801d5380264p-8);
    q = fma(q, u, 0x1.69aaa4e3f6c06p-7);
    q = fma(q, u, -0x1.128f6b719650dp-6);
    q = fma(q, u, 0x1.8d3567c26d1f9p-6);
    q = fma(q, u, -0x1.13202a10662f4p-5);
    q = fma(q, u, 0x1.6f7fe92e7fc7dp-5);
    q = fma(q, u, -0x1.ddcb8e9ed94e5p-5);
    q = fma(q, u, 0x1.3250b310f195bp-4);
    q = fma(q, u, -0x1.8cb8e6478120cp-4);
    return (float)(x * fma(square, q, 0x1.20dd750429b6dp+0));
}

/* A NaN goes through the polynomial. A branch around it would keep several from overlapping. */
MOEBIT_INLINE float moebit_erf(float x)
{
    const float y = moebit_erf_in_range(fabsf(x) > 4 ? 4 : fabsf(x));
    return moebit_canonical(moebit_with_sign(y, moebit_sign_of(x)));
}

/* ln(1 + e^x) = max(x, 0) + 2 atanh s, with s = t / (2 + t) <= 1 / 3 and t = e^-|x|. Unlike the
 * others, it has been tested on samples only. */
MOEBIT_INLINE float moebit_softplus(float x)
{
    if (isnan(x))
        return moebit_nan();
    const moebit_exponential e = moebit_exp_parts(-moebit_min(fabsf(x), 128));
    const double t = e.scale * (1 + e.rest), s = t / (2 + t);
    double series = 0;
    for (int n = 33; n > 0; n -= 2)
        series = series * (s * s) + 1.0 / n;
    return (float)((x > 0 ? x : 0) + 2 * s * series);
}

MOEBIT_INLINE float moebit_rsqrt(float x)
{
    return moebit_canonical((float)(1 / sqrt((double)x)));
}

#endif
