/* The jobs that ref/experts.h defines. */
#ifndef MOEBIT_COMMON_JOBS_EXPERTS_H
#define MOEBIT_COMMON_JOBS_EXPERTS_H

#include "common/numerics/activation.h"
#include "common/numerics/typed.h"

/* A sum becomes sum * scale + bias / bias_divisor. One of the two constants is 1. */
typedef struct moebit_sum_scales {
    float scale;
    float bias_divisor;
    float input, weight; /* the two factors of scale, for a scale_order that keeps them apart */
} moebit_sum_scales;

/* One expert's scales and constants, folded one way. All members are floats. */
typedef struct moebit_expert_scales {
    moebit_sum_scales gate, up, down;
    float down_scale;         /* after the bias; 1 unless folded raw */
    float x_encode, x_decode; /* the same for every expert */
    float h_encode, h_decode;
    moebit_activation_constants activation;
} moebit_expert_scales;

/* What the stages know of each route. */
typedef struct moebit_routes {
    const int32_t *experts; /* -1 if the route is not local */
    const float *weights;
    const moebit_expert_scales *scales;
} moebit_routes;

typedef struct moebit_gate_up_job {
    int64_t rows, cols;
    int64_t gate_cols; /* the first columns; the rest are up */
    moebit_routes routes;
    const float *bias;          /* optional: [experts, cols] */
    const float *channel_scale; /* likewise */
    const float *token_scale;   /* optional: indexed by route / routes_per_row */
    int32_t routes_per_row;
    moebit_scale_order scale_order;
    bool weighted; /* the router weight goes on the sums */
    bool bf16, saturates;
    bool rounds_before_bias;
    bool scaled;        /* the sums have their global scale already */
    moebit_view values; /* F32: sums in, gate and up out */
} moebit_gate_up_job;

typedef struct moebit_activate_job {
    int64_t rows, cols;
    moebit_routes routes;
    moebit_activation_rule rule;
    bool weighted; /* the router weight goes on the result */
    bool bf16, saturates;
    moebit_view gate_up;
    moebit_view h;
} moebit_activate_job;

typedef struct moebit_down_job {
    int64_t rows, cols;
    moebit_routes routes;
    const float *bias;          /* optional: [experts, cols] */
    const float *channel_scale; /* likewise */
    const float *token_scale;   /* optional: per route */
    moebit_scale_order scale_order;
    moebit_router_weight_at weight_at; /* `sum` also if the weight is on the input */
    bool weighted; /* with `sum`: the scale carries the weight, as an atomic sum needs */
    bool rounds_before_bias, saturates;
    bool scaled;             /* the sums have their global scale already */
    moebit_view sums;        /* F32 */
    moebit_view out;         /* BF16 */
    const int32_t *out_rows; /* optional: each local route's row; else its own */
    bool clears;             /* routes that are not local get a row of zeros */
} moebit_down_job;

#endif
