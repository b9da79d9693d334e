/* What follows each GEMM, per route: scaling, the activation, and GEMM2's rows. */
#ifndef MOEBIT_REF_EXPERTS_H
#define MOEBIT_REF_EXPERTS_H

#include "common/jobs/experts.h"
#include "common/options/activations.h"

MOEBIT_INLINE float moebit_add_bias(float value, const float *bias, int64_t at, float divisor)
{
    if (!bias)
        return value;
    return value + (divisor == 1 ? bias[at] : bias[at] / divisor);
}

/* What a route's gate or up sums are multiplied by. */
MOEBIT_INLINE float moebit_gate_up_scale(const moebit_gate_up_job *job, int64_t route, float scale)
{
    if (job->token_scale)
        scale *= job->token_scale[route / job->routes_per_row];
    return job->weighted ? scale * moebit_round_bf16(job->routes.weights[route]) : scale;
}

MOEBIT_INLINE float moebit_gate_up_value(const moebit_gate_up_job *job, int64_t route,
                                         int32_t expert, int64_t col, float sum)
{
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    const moebit_sum_scales half = col < job->gate_cols ? scales->gate : scales->up;
    const int64_t channel = expert * job->cols + col;
    float value = sum * moebit_gate_up_scale(job, route, half.scale);
    if (job->channel_scale)
        value *= job->channel_scale[channel];
    value = moebit_add_bias(value, job->bias, channel, half.bias_divisor);
    return job->bf16 ? moebit_round_bf16(value) : value;
}

MOEBIT_INLINE void moebit_gate_up_at(const moebit_gate_up_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    float value = 0;
    if (expert >= 0)
        value = moebit_gate_up_value(job, route, expert, col, moebit_load(job->values, route, col));
    moebit_store(job->values, route, col, value);
}

MOEBIT_INLINE void moebit_activate_at(const moebit_activate_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    float h = 0;
    if (expert >= 0) {
        const bool gated = moebit_is_gated(job->rule.kind);
        h = moebit_activate(&job->rule, &job->routes.scales[expert].activation,
                            moebit_load(job->gate_up, route, col),
                            gated ? moebit_load(job->gate_up, route, job->cols + col) : 0.0f);
        if (job->weighted)
            h *= job->routes.weights[route];
    }
    moebit_store(job->h, route, col, job->bf16 ? moebit_round_bf16(h) : h);
}

MOEBIT_INLINE float moebit_down_bias_weight(const moebit_down_job *job, int64_t route)
{
    return job->weighted || job->weighted_input ? job->routes.weights[route] : 1.0f;
}

MOEBIT_INLINE float moebit_down_value(const moebit_down_job *job, int64_t route, int32_t expert,
                                      int64_t col, float sum)
{
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    const float weight = job->weighted ? job->routes.weights[route] : 1.0f;
    const float row_scale = job->token_scale ? weight * job->token_scale[route] : weight;
    float value = sum * (scales->down.scale * row_scale);
    if (job->channel_scale)
        value *= job->channel_scale[expert * job->cols + col];
    if (job->bias)
        value +=
            moebit_down_bias_weight(job, route) *
            moebit_add_bias(-0.0f, job->bias, expert * job->cols + col, scales->down.bias_divisor);
    return value * scales->down_scale;
}

MOEBIT_INLINE void moebit_down_at(const moebit_down_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    if (expert >= 0)
        moebit_store(
            job->out, job->out_rows ? job->out_rows[route] : route, col,
            moebit_down_value(job, route, expert, col, moebit_load(job->sums, route, col)));
    else if (job->clears)
        moebit_store(job->out, route, col, 0);
}

#endif
