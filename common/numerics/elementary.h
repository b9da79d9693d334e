/* exp, tanh, erf, softplus and rsqrt, correctly rounded to fp32.
 *
 * Each is evaluated in plain double arithmetic, which every processor rounds alike, to within a few
 * double ulps. That this always rounds to the right fp32 is not proved but tested, on every input.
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
    if (isnan(x))
        return moebit_nan();
    if (fabsf(x) > 128)
        return x > 0 ? moebit_inf() : 0.0f;
    const moebit_exponential e = moebit_exp_parts(x);
    return (float)(e.scale * (1 + e.rest));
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

/* erf x = 2 / sqrt(pi) * x * e^(-x^2) * sum (2 x^2)^n / (2n + 1)!!, whose terms are all positive.
 */
MOEBIT_INLINE float moebit_erf(float x)
{
    if (isnan(x))
        return moebit_nan();
#ifdef __CUDA_ARCH__
    /* CUDA's is within 2 ulps of a double and far quicker, so it decides all but near ties. */
    const double quick = erf((double)x);
    if ((float)(quick * (1 - 0x1p-44)) == (float)(quick * (1 + 0x1p-44)))
        return (float)quick;
#endif
    const double magnitude = moebit_min(fabsf(x), 4);
    const double square = magnitude * magnitude;
    double series = 1;
    for (int n = 12 + (int)(15 * magnitude); n > 0; n--)
        series = 1 + series * (2 * square / (2 * n + 1));
    const moebit_exponential e = moebit_exp_parts(-square);
    const double value = 0x1.20dd750429b6dp+0 * magnitude * (e.scale * (series + series * e.rest));
    return moebit_with_sign((float)value, moebit_sign_of(x));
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
