/* A second implementation of the operations, written from their definitions. It shares no code
 * with the library and checks no argument. Each function takes the library's own arguments and
 * fills the same outputs. It knows no preset: an option that is 0 has the value of `exact`. */
#ifndef TESTS_ORACLE_ORACLE_H
#define TESTS_ORACLE_ORACLE_H

#include "tests/support/tensors.h"

/* These fail the test on a value that the oracle has not been taught; known.c lists the others. */
void oracle_require(const char *key, int value);
void oracle_require_numerics(const moebit_numerics *numerics);
_Noreturn void oracle_unknown(const char *key, int value);

/* By MPFR. The four approximate instructions are the exception: they are tables, so they come
 * from the library, and CRCs recorded on an H100 vouch for them. */
float oracle_function(moebit_function function, float x);

float rcp_approx(float x);
float exp_approx(float x);

/* The first lane after v[i] += v[i ^ m] for m = 16 ... 1, or from 1 up. Overwrites the lanes. */
float butterfly(float lanes[32], bool rising);

void oracle_quantize(const moebit_quantize_args *args);
void oracle_dot(const moebit_dot_args *args);
void oracle_route(const moebit_route_args *args); /* from logits */
void oracle_norm(const moebit_norm_args *args);
void oracle_finalize(const moebit_finalize_args *args);

/* From given ids and weights, on gate_up weights. A checkpoint's terms have one input scale each,
 * or with `input_scales` = per_expert one w2_input_scale for each expert. Folded terms have an
 * entry for each expert. Every intermediate is required. */
void oracle_moe(const moebit_weights_args *weights, const moebit_moe_args *args);

/* One expert's scales, whatever terms they were given in. */
typedef struct oracle_scales {
    float gate, up, down; /* from sums to real units: the input's scale times the weights' */
    bool raw;             /* biases, beta and the limit meet the sums before these scales do */
    bool divided;         /* and they were given in the units of the sums */
    float output;  /* raw: TRT-LLM-gen's scale_c, which leaves h in units of its global scale */
    bool deferred; /* the requantizer applies `output` */
    /* If the terms keep them apart, the input's scale and the weights' of gate, up and down. */
    bool apart;
    float inputs[3], weights[3];
} oracle_scales;

oracle_scales oracle_expert_scales(const moebit_numerics *numerics,
                                   const moebit_weights_args *weights, int expert);

/* Sets the global scale that tokens, or the expert's intermediates, are quantized with. */
void oracle_set_global_scale(const moebit_numerics *numerics, const moebit_weights_args *weights,
                             int expert, bool intermediate, moebit_quantize_args *args);

/* A bias, beta or limit as it meets a sum whose scale is `scale`. */
float oracle_folded(const oracle_scales *scales, float value, float scale);

/* With raw scales, gate and up are in the units of the sums. */
float oracle_activation(const moebit_numerics *numerics, const moebit_weights_args *weights,
                        int expert, const oracle_scales *scales, float gate, float up);

/* An element without its scales, and the scale of its block if scales are linear. */
float oracle_element(moebit_format format, moebit_tensor data, int64_t row, int64_t col);
float oracle_block_scale(moebit_format format, moebit_tensor scale, int64_t row, int64_t col);

/* rsqrt(mean of squares + eps). */
float oracle_rstd(const moebit_numerics *numerics, const float *values, int64_t count, float eps);

#endif
