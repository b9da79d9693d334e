/* What follows each GEMM, per route: scaling, the activation, and GEMM2's rows. */
#ifndef MOEBIT_STAGES_EXPERTS_H
#define MOEBIT_STAGES_EXPERTS_H

#include "common/numerics/activation.h"
#include "common/numerics/typed.h"

/* A sum becomes sum * scale + bias / bias_divisor. One of the two constants is 1. */
typedef struct moebit_sum_terms {
    float scale;
    float bias_divisor;
} moebit_sum_terms;

/* One expert's scales and constants, folded one way. All members are floats. */
typedef struct moebit_expert_terms {
    moebit_sum_terms gate, up, down;
    float down_scale;         /* after the bias; 1 unless folded raw */
    float x_encode, x_decode; /* the same for every expert */
    float h_encode, h_decode;
    moebit_activation_terms activation;
} moebit_expert_terms;

/* What the stages know of each route. */
typedef struct moebit_routes {
    const int32_t *experts; /* -1 if the route is not local */
    const float *weights;
    const moebit_expert_terms *terms;
} moebit_routes;

typedef struct moebit_gate_up_job {
    int64_t rows, cols;
    int64_t gate_cols; /* the first columns; the rest are up */
    moebit_routes routes;
    const float *bias;          /* optional: [experts, cols] */
    const float *channel_scale; /* likewise */
    const float *token_scale;   /* optional: indexed by route / routes_per_row */
    int32_t routes_per_row;
    bool weighted; /* the router weight goes on the sums */
    bool bf16;
    moebit_view values; /* F32: sums in, gate and up out */
} moebit_gate_up_job;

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
    const moebit_expert_terms *terms = &job->routes.terms[expert];
    const moebit_sum_terms half = col < job->gate_cols ? terms->gate : terms->up;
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

typedef struct moebit_activate_job {
    int64_t rows, cols;
    moebit_routes routes;
    moebit_activation_rule rule;
    bool weighted; /* the router weight goes on the result */
    bool bf16;
    moebit_view gate_up;
    moebit_view h;
} moebit_activate_job;

MOEBIT_INLINE void moebit_activate_at(const moebit_activate_job *job, int64_t route, int64_t col)
{
    const int32_t expert = job->routes.experts[route];
    float h = 0;
    if (expert >= 0) {
        const bool gated = job->rule.kind != MOEBIT_ACTIVATION_RELU2;
        h = moebit_activate(&job->rule, &job->routes.terms[expert].activation,
                            moebit_load(job->gate_up, route, col),
                            gated ? moebit_load(job->gate_up, route, job->cols + col) : 0.0f);
        if (job->weighted)
            h *= job->routes.weights[route];
    }
    moebit_store(job->h, route, col, job->bf16 ? moebit_round_bf16(h) : h);
}

typedef struct moebit_down_job {
    int64_t rows, cols;
    moebit_routes routes;
    const float *bias;          /* optional: [experts, cols] */
    const float *channel_scale; /* likewise */
    const float *token_scale;   /* optional: per route */
    bool weighted;              /* rows carry the router weight, as an atomic sum needs */
    bool weighted_input;        /* the intermediate carries it, so the bias still needs it */
    moebit_view sums;           /* F32 */
    moebit_view out;            /* BF16 */
    const int32_t *out_rows;    /* optional: each local route's row; else its own */
    bool clears;                /* routes that are not local get a row of zeros */
} moebit_down_job;

MOEBIT_INLINE float moebit_down_bias_weight(const moebit_down_job *job, int64_t route)
{
    return job->weighted || job->weighted_input ? job->routes.weights[route] : 1.0f;
}

MOEBIT_INLINE float moebit_down_value(const moebit_down_job *job, int64_t route, int32_t expert,
                                      int64_t col, float sum)
{
    const moebit_expert_terms *terms = &job->routes.terms[expert];
    const float weight = job->weighted ? job->routes.weights[route] : 1.0f;
    const float row_scale = job->token_scale ? weight * job->token_scale[route] : weight;
    float value = sum * (terms->down.scale * row_scale);
    if (job->channel_scale)
        value *= job->channel_scale[expert * job->cols + col];
    if (job->bias)
        value +=
            moebit_down_bias_weight(job, route) *
            moebit_add_bias(-0.0f, job->bias, expert * job->cols + col, terms->down.bias_divisor);
    return value * terms->down_scale;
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
