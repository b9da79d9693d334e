/* Prepared weights, and the steps that make them. */
#ifndef MOEBIT_COMMON_WEIGHTS_WEIGHTS_H
#define MOEBIT_COMMON_WEIGHTS_WEIGHTS_H

#include "common/layout/arrange.h"

/* The whole layer that comm/ has cut a rank's weights from. All zero for other weights. */
typedef struct moebit_weights_origin {
    int32_t rank, ranks, slices;
    bool rank_input_scales;
    int64_t intermediate;
    moebit_weight_layout layout;
    moebit_scale_terms scale_terms;
    float swiglu_alpha, swiglu_beta, swiglu_limit, situ_beta, situ_linear_beta;
} moebit_weights_origin;

struct moebit_weights {
    moebit_context_config owner; /* decides the packed layout and where the memory is */
    moebit_format act_format;
    moebit_activation activation;
    bool per_token_scale; /* also for fp8_token activations */
    bool always_raw;      /* the scales came folded so */
    bool clamps;
    int32_t experts, shared_experts; /* the first counts the second */
    int32_t uncalibrated;            /* an expert whose w2_input_scale is 0, or -1 */
    float h_token_base;              /* the intermediate's per_token_base, or 0 for the usual one */
    int64_t hidden, intermediate;
    moebit_weights_origin origin;

    moebit_matrices w13, w2; /* with several shards, only their shapes and formats */
    int32_t shards;
    moebit_matrices w13_pieces[2 * MOEBIT_MAX_SHARDS]; /* in the order of their rows */
    moebit_matrices w2_pieces[MOEBIT_MAX_SHARDS];
    float *w13_bias, *w2_bias;                   /* optional */
    float *w13_channel_scale, *w2_channel_scale; /* fp8_token */
    float *norm_weight;                          /* optional: expert_norm_weight */
    moebit_expert_scales *scales;                /* see moebit_scales_offset() */

    void *memory; /* holds everything above */
    size_t bytes;
};

/* The scales are folded for each choice of input_scales and of scale_folding, so that one copy of
 * the matrices serves them all. */
#define MOEBIT_FOLDINGS 6

static inline int64_t moebit_scales_offset(int32_t experts, moebit_input_scales input_scales,
                                           moebit_scale_folding folding)
{
    const int table =
        (folding == MOEBIT_SCALE_FOLDING_RAW) + 2 * (folding == MOEBIT_SCALE_FOLDING_DEFERRED);
    return (int64_t)experts * (3 * (input_scales == MOEBIT_INPUT_SCALES_PER_EXPERT) + table);
}

/* The caller's tensors, which may hold more experts than are kept. */
typedef struct moebit_weights_source {
    const moebit_weights_args *args;
    int32_t experts, kept;
} moebit_weights_source;

/* One GEMM's tensors as the caller has them. */
typedef struct moebit_projection {
    const char *data_name, *scale_name, *bias_name;
    const moebit_tensor *data, *scale, *bias;
    moebit_quantized expert; /* the shape of one */
    moebit_weight_order order;
    bool gated, plain;
} moebit_projection;

typedef struct moebit_weights_plan {
    moebit_weights_source source;
    moebit_projection w13, w2;
    moebit_weights *weights;
} moebit_weights_plan;

/* Fills in all of the plan but its weights. */
bool moebit_weights_check(moebit_context *context, const moebit_weights_args *args,
                          moebit_weights_plan *plan);

static inline int32_t moebit_kept_expert(const moebit_weights_source *source, int32_t index)
{
    return source->args->keep ? source->args->keep[index] : index;
}

/* The next `bytes` of the weights' memory, which is not yet allocated when they are measured. */
void *moebit_carve(moebit_weights *weights, size_t bytes);
void moebit_carve_matrices(const moebit_context *context, const moebit_weights_plan *plan);

/* A moebit_composition of a moebit_weights_plan. */
void moebit_store_matrices(moebit_context *context, const void *opaque);

/* A checked float tensor, wherever it lies, as a dense host array for the caller to free(). */
float *moebit_fetch_floats(moebit_context *context, const moebit_tensor *tensor);

/* Fills MOEBIT_FOLDINGS entries for every expert that is kept, and what `weights` knows of the
 * scales on the host. */
bool moebit_fold_scales(moebit_context *context, const moebit_weights_source *source,
                        moebit_expert_scales *scales, moebit_weights *weights);

#endif
