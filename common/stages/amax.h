/* What a quantizer reads, and the largest magnitudes in it. */
#ifndef MOEBIT_STAGES_AMAX_H
#define MOEBIT_STAGES_AMAX_H

#include "common/numerics/typed.h"

typedef struct moebit_source {
    moebit_view x;
    int64_t cols;
    /* With router weights on the input there is a row per route, bf16(x * bf16(weight)). */
    const float *route_weights;
    int32_t routes_per_row;
    const int32_t *route_experts; /* optional: a row whose entry is negative is never read */
} moebit_source;

/* amax[row * cols + group] is over `width` columns. It starts from 0, so NaN is ignored. */
typedef struct moebit_amax_job {
    int64_t rows, cols;
    int64_t width;
    moebit_source source;
    float *amax;
} moebit_amax_job;

MOEBIT_INLINE bool moebit_source_is_live(const moebit_source *source, int64_t row)
{
    return !source->route_experts || source->route_experts[row] >= 0;
}

MOEBIT_INLINE float moebit_source_value(const moebit_source *source, int64_t row, int64_t col)
{
    if (!source->route_weights)
        return moebit_load(source->x, row, col);
    const float x = moebit_load(source->x, row / source->routes_per_row, col);
    return moebit_round_bf16(x * moebit_round_bf16(source->route_weights[row]));
}

/* Over every `step`th column of the group from its `start`th, so that threads can share one. */
MOEBIT_INLINE float moebit_amax_part(const moebit_amax_job *job, int64_t row, int64_t group,
                                     int start, int step)
{
    const int64_t end = moebit_least((group + 1) * job->width, job->source.cols);
    float amax = 0;
    if (moebit_source_is_live(&job->source, row))
        for (int64_t col = group * job->width + start; col < end; col += step)
            amax = moebit_max(amax, fabsf(moebit_source_value(&job->source, row, col)));
    return amax;
}

MOEBIT_INLINE void moebit_amax_at(const moebit_amax_job *job, int64_t row, int64_t group)
{
    job->amax[row * job->cols + group] = moebit_amax_part(job, row, group, 0, 1);
}

#endif
