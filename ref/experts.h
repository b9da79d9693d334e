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

/* Makes a rounding to BF16 saturate. */
MOEBIT_INLINE float moebit_within_bf16(bool saturates, float x)
{
    return saturates && fabsf(x) > MOEBIT_BF16_MAX ? copysignf(MOEBIT_BF16_MAX, x) : x;
}

/* A sum is multiplied by `first`, `second`, its channel's scale and `last`, in that order. */
typedef struct moebit_sum_factors {
    float first, second, last;
} moebit_sum_factors;

/* `route_scale` goes with the input's scale. */
MOEBIT_INLINE moebit_sum_factors moebit_order_scales(moebit_scale_order order,
                                                     moebit_sum_scales scales, float route_scale)
{
    moebit_sum_factors factors = {scales.scale * route_scale, 1, 1};
    switch (order) {
    case MOEBIT_SCALE_ORDER_INPUT_FIRST:
        factors.first = scales.input * route_scale;
        factors.second = scales.weight;
        break;
    case MOEBIT_SCALE_ORDER_WEIGHT_FIRST:
        factors.first = scales.weight;
        factors.last = scales.input * route_scale;
        break;
    case MOEBIT_SCALE_ORDER_TOGETHER:
        break;
    }
    return factors;
}

/* What applies to one column of an expert's sums. The defaults change no value. */
typedef struct moebit_column_terms {
    float scale, bias;
} moebit_column_terms;

MOEBIT_INLINE moebit_column_terms moebit_column_terms_at(const float *channel_scale,
                                                         const float *bias, int64_t channel,
                                                         float bias_divisor)
{
    const moebit_column_terms terms = {channel_scale ? channel_scale[channel] : 1.0f,
                                       moebit_add_bias(-0.0f, bias, channel, bias_divisor)};
    return terms;
}

MOEBIT_INLINE float moebit_scale_sum(moebit_sum_factors factors, float sum, float channel_scale)
{
    return (((sum * factors.first) * factors.second) * channel_scale) * factors.last;
}

/* What a route's gate or up sums are multiplied by. */
MOEBIT_INLINE moebit_sum_factors moebit_gate_up_factors(const moebit_gate_up_job *job,
                                                        int64_t route, moebit_sum_scales half)
{
    if (job->scaled)
        half.scale = half.input = half.weight = 1;
    moebit_sum_factors factors = moebit_order_scales(
        job->scale_order, half,
        job->token_scale ? job->token_scale[route / job->routes_per_row] : 1.0f);
    if (job->weighted)
        factors.first *= moebit_round_bf16(job->routes.weights[route]);
    return factors;
}

MOEBIT_INLINE float moebit_gate_up_term(const moebit_gate_up_job *job, moebit_sum_factors factors,
                                        moebit_column_terms column, float sum)
{
    float value = moebit_scale_sum(factors, sum, column.scale);
    if (job->rounds_before_bias)
        value = moebit_round_bf16(value);
    value += column.bias;
    return job->bf16 ? moebit_round_bf16(moebit_within_bf16(job->saturates, value)) : value;
}

MOEBIT_INLINE float moebit_gate_up_value(const moebit_gate_up_job *job, int64_t route,
                                         int32_t expert, int64_t col, float sum)
{
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    const moebit_sum_scales half = col < job->gate_cols ? scales->gate : scales->up;
    const moebit_column_terms column = moebit_column_terms_at(
        job->channel_scale, job->bias, expert * job->cols + col, half.bias_divisor);
    return moebit_gate_up_term(job, moebit_gate_up_factors(job, route, half), column, sum);
}

MOEBIT_INLINE void moebit_gate_up_at(const moebit_gate_up_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    float value = 0;
    if (expert >= 0)
        value = moebit_gate_up_value(job, route, expert, col, moebit_load(job->values, route, col));
    moebit_store(job->values, route, col, value);
}

MOEBIT_INLINE float moebit_finish_activation(const moebit_activate_job *job, int64_t route, float h)
{
    if (job->weighted)
        h *= job->routes.weights[route];
    return job->bf16 ? moebit_round_bf16(moebit_within_bf16(job->saturates, h)) : h;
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
        h = moebit_finish_activation(job, route, h);
    }
    moebit_store(job->h, route, col, h);
}

/* A row is ((the scaled sum + bias_weight * bias) * scale) * weight. */
typedef struct moebit_down_factors {
    moebit_sum_factors sum;
    float bias_weight, scale, weight;
    bool rounds; /* before the weight */
} moebit_down_factors;

MOEBIT_INLINE moebit_down_factors moebit_down_factors_of(const moebit_down_job *job, int64_t route,
                                                         int32_t expert)
{
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    const float weight = job->routes.weights[route];
    moebit_sum_scales down = scales->down;
    if (job->scaled)
        down.scale = down.input = down.weight = 1;
    moebit_down_factors row = {
        {1, 1, 1}, job->weighted ? weight : 1.0f, scales->down_scale, 1, false};
    const float route_scale =
        job->token_scale ? row.bias_weight * job->token_scale[route] : row.bias_weight;
    switch (job->weight_at) {
    case MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION: /* the sum has the weight already */
        row.bias_weight = weight;
        break;
    case MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR:
        row.weight = weight;
        break;
    case MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR_BF16:
        row.weight = moebit_round_bf16(weight);
        break;
    case MOEBIT_ROUTER_WEIGHT_AT_ROW:
        row.weight = moebit_round_bf16(weight);
        row.rounds = true;
        break;
    case MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED:
        row.weight = moebit_round_bf16(weight * (down.scale * row.scale));
        row.rounds = true;
        down.scale = down.input = down.weight = row.scale = 1;
        break;
    case MOEBIT_ROUTER_WEIGHT_AT_SUM:
        break;
    }
    row.sum = moebit_order_scales(job->scale_order, down, route_scale);
    return row;
}

MOEBIT_INLINE moebit_column_terms moebit_down_column_of(const moebit_down_job *job, int32_t expert,
                                                        int64_t col)
{
    return moebit_column_terms_at(job->channel_scale, job->bias, expert * job->cols + col,
                                  job->routes.scales[expert].down.bias_divisor);
}

MOEBIT_INLINE float moebit_down_value(const moebit_down_job *job, moebit_down_factors row,
                                      moebit_column_terms column, float sum)
{
    float value = moebit_scale_sum(row.sum, sum, column.scale);
    if (job->rounds_before_bias)
        value = moebit_round_bf16(value);
    if (job->bias)
        value += row.bias_weight * column.bias;
    value *= row.scale;
    return moebit_within_bf16(job->saturates,
                              (row.rounds ? moebit_round_bf16(value) : value) * row.weight);
}

MOEBIT_INLINE void moebit_down_at(const moebit_down_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    if (expert >= 0)
        moebit_store(job->out, job->out_rows ? job->out_rows[route] : route, col,
                     moebit_down_value(job, moebit_down_factors_of(job, route, expert),
                                       moebit_down_column_of(job, expert, col),
                                       moebit_load(job->sums, route, col)));
    else if (job->clears)
        moebit_store(job->out, route, col, 0);
}

#endif
