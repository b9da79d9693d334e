/* The arithmetic of RMSNorm; each backend supplies the tree that adds the threads' squares. */
#ifndef MOEBIT_REF_NORM_H
#define MOEBIT_REF_NORM_H

#include "common/jobs/norm.h"
#include "common/numerics/approx.h"
#include "common/numerics/elementary.h"

/* The row of x, or -1. */
MOEBIT_INLINE int64_t moebit_norm_source(const moebit_norm_job *job, int64_t row)
{
    if (!moebit_has(job->row_map))
        return row;
    const int64_t source =
        moebit_load_index(job->row_map, row / job->map_slots, row % job->map_slots);
    return source >= 0 && source < job->mapped_rows ? source : -1;
}

MOEBIT_INLINE float moebit_norm_gain(const moebit_norm_job *job, int64_t col)
{
    if (!moebit_has(job->weight))
        return 1;
    return moebit_add(job->flush, moebit_load(job->weight, 0, col), job->gain_center);
}

MOEBIT_INLINE float moebit_norm_scaled(const moebit_norm_job *job, float x, float scale)
{
    return scale == 1 ? x : moebit_round_to(job->rounding, moebit_mul(job->flush, x, scale));
}

MOEBIT_INLINE float moebit_norm_add_residual(const moebit_norm_job *job, float x, float residual)
{
    const float sum = moebit_add(job->flush, moebit_norm_scaled(job, x, job->branch_scale),
                                 moebit_norm_scaled(job, residual, job->residual_scale));
    return job->round_residual ? moebit_round_to(job->rounding, sum) : sum;
}

/* x plus the residual: what is normalised. */
MOEBIT_INLINE float moebit_norm_input(const moebit_norm_job *job, int64_t row, int64_t col)
{
    const float x = moebit_load(job->x, row, col);
    if (!moebit_has(job->residual))
        return x;
    return moebit_norm_add_residual(job, x, moebit_load(job->residual, row, col));
}

MOEBIT_INLINE float moebit_norm_add_square(const moebit_norm_job *job, float sum, float input,
                                           float gain)
{
    const float value = job->weight_before_norm ? moebit_mul(job->flush, input, gain) : input;
    return moebit_fma(job->flush, value, value, sum);
}

MOEBIT_INLINE float moebit_norm_thread_squares(const moebit_norm_job *job, int64_t row,
                                               int32_t thread)
{
    const int64_t vector = job->tree.vector;
    float sum = 0;
    for (int64_t first = thread * vector; first < job->cols; first += job->tree.threads * vector)
        for (int64_t col = first; col < moebit_least(first + vector, job->cols); col++)
            sum = moebit_norm_add_square(job, sum, moebit_norm_input(job, row, col),
                                         job->weight_before_norm ? moebit_norm_gain(job, col) : 1);
    return sum;
}

MOEBIT_INLINE float moebit_norm_rstd(const moebit_norm_job *job, float squares)
{
    const float count = (float)job->cols;
    float mean = squares / count;
    if (job->tree.mean == MOEBIT_MEAN_DIVIDE_APPROX)
        mean = squares * moebit_rcp_approx(count);
    else if (job->tree.mean == MOEBIT_MEAN_MULTIPLY)
        mean = squares * (1 / count);
    const float variance = moebit_add(job->flush, mean, job->eps);
    return job->approx_rsqrt ? moebit_rsqrt_approx(variance) : moebit_rsqrt(variance);
}

/* What a variant rounds on the way to its result. */
typedef struct moebit_norm_roundings {
    bool weighted; /* the input, and its product with the gain, which then comes first */
    bool unit;     /* the input times rstd */
} moebit_norm_roundings;

MOEBIT_INLINE moebit_norm_roundings moebit_norm_roundings_of(moebit_norm_variant variant)
{
    moebit_norm_roundings rounds = {false, false};
    switch (variant) {
    case MOEBIT_NORM_NONE:
    case MOEBIT_NORM_SINGLE_ROUNDING:
        break;
    case MOEBIT_NORM_ROUND_THEN_WEIGHT:
        rounds.unit = true;
        break;
    case MOEBIT_NORM_WEIGHT_FIRST:
        rounds.weighted = true;
        break;
    }
    return rounds;
}

/* Before the last rounding. */
MOEBIT_INLINE float moebit_norm_value(const moebit_norm_job *job, float input, float gain,
                                      float rstd)
{
    const bool flush = job->flush;
    const moebit_norm_roundings rounds = moebit_norm_roundings_of(job->variant);
    if (rounds.weighted) {
        const float product = moebit_round_to(job->rounding, input) * gain;
        return moebit_mul(flush, moebit_round_to(job->rounding, product), rstd);
    }
    if (job->weight_before_norm)
        return moebit_mul(flush, moebit_mul(flush, input, gain), rstd);
    const float unit = moebit_mul(flush, input, rstd);
    return moebit_mul(flush, rounds.unit ? moebit_round_to(job->rounding, unit) : unit, gain);
}

/* Writes one column of both outputs, which may be the inputs. */
MOEBIT_INLINE void moebit_norm_apply(const moebit_norm_job *job, int64_t row, int64_t col,
                                     float rstd)
{
    const float input = moebit_norm_input(job, row, col);
    if (moebit_has(job->residual_out))
        moebit_store(job->residual_out, row, col, input);
    if (moebit_has(job->y))
        moebit_store(job->y, row, col,
                     moebit_norm_value(job, input, moebit_norm_gain(job, col), rstd));
}

#endif
