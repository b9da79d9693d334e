/* The part of ref/norm.h that finalize needs too, a vector at a time. */
#ifndef MOEBIT_CPU_NORM_H
#define MOEBIT_CPU_NORM_H

#include "cpu/kernels/views.h"

#include "ref/norm.h"

INLINE vfloat v_norm_gain(const moebit_norm_job *job, int64_t col, int64_t count)
{
    if (!moebit_has(job->weight))
        return v_all(1);
    return v_add(job->flush, v_load(job->weight, 0, col, count), v_all(job->gain_center));
}

INLINE vfloat v_norm_value(const moebit_norm_job *job, vfloat input, vfloat gain, float rstd)
{
    const bool flush = job->flush;
    const moebit_norm_roundings rounds = moebit_norm_roundings_of(job->variant);
    if (rounds.weighted) {
        const vfloat product = v_round_to(job->rounding, input) * gain;
        return v_mul(flush, v_round_to(job->rounding, product), v_all(rstd));
    }
    if (job->weight_before_norm)
        return v_mul(flush, v_mul(flush, input, gain), v_all(rstd));
    const vfloat unit = v_mul(flush, input, v_all(rstd));
    return v_mul(flush, rounds.unit ? v_round_to(job->rounding, unit) : unit, gain);
}

#endif
