/* The layer's entry in the registry, which takes several files. */
#ifndef MOEBIT_VALIDATE_OPS_MOE_MOE_H
#define MOEBIT_VALIDATE_OPS_MOE_MOE_H

#include "validate/ops/moe/ranks.h"
#include "validate/ops/ops.h"

typedef struct moebit_layer_arguments {
    moebit_moe_args call;
    moebit_weights_args weights;
    moebit_weights_args shared, latent; /* without a w13 if the layer has none */
    moebit_route_args route;
    moebit_finalize_args finalize;
    moebit_weight_layout w13_layout;  /* another name of weights.layout */
    moebit_scale_layout scale_layout; /* of the weights' scales in a checkpoint's row order */
    moebit_dtype out_dtype;
    moebit_tensor keep;
    moebit_replicas_args replicas;
    moebit_tensor placement; /* physical_to_logical */
    int32_t redundant;
    moebit_rank_keys ranks;
} moebit_layer_arguments;

/* fields.c */
extern const moebit_field moebit_expert_fields[];

/* moe.c */
void moebit_run_layer(moebit_runner *runner, void *arguments);

static inline bool moebit_layer_routes(const moebit_layer_arguments *layer)
{
    return moebit_present(&layer->route.logits) || moebit_present(&layer->route.gate_weight);
}

static inline bool moebit_has_token_scales(const moebit_weights_args *weights)
{
    return weights->per_token_scale || moebit_has_row_scales(weights->act_format);
}

/* A constant that a case has for each expert leaves the key of its name to the shared expert. */
static inline void moebit_prefer_per_expert(moebit_weights_args *weights)
{
    moebit_weights_args usual;
    moebit_weights_defaults(&usual, sizeof usual);
#define PREFER(name)                               \
    if (moebit_present(&weights->name.per_expert)) \
    weights->name.value = usual.name.value
    PREFER(swiglu_alpha);
    PREFER(swiglu_beta);
    PREFER(swiglu_limit);
    PREFER(situ_beta);
    PREFER(situ_linear_beta);
#undef PREFER
}

/* States the w2_input_scale of 1 that a case means by none, unless the core is to check it. */
static inline void moebit_settle_input_scale(const moebit_runner *runner,
                                             moebit_weights_args *weights)
{
    if (!runner->options->checks_default_scales && !moebit_present(&weights->w2_input_scale) &&
        moebit_present(&weights->w13_global_scale) && weights->act_format == MOEBIT_FORMAT_NVFP4 &&
        !weights->per_token_scale)
        weights->w2_input_scale = moebit_unit_scale();
}

/* weights.c. The first makes layer->weights what the library takes, and the second prepares
 * them too. It gives NULL if the runner fails. */
void moebit_describe_whole_experts(moebit_runner *runner, moebit_layer_arguments *layer);
moebit_weights *moebit_prepare_experts(moebit_runner *runner, moebit_layer_arguments *layer);

/* parts.c. The weights of the shared expert that is kept apart and of the latent projections. The
 * function prepares them for layer->call, and the caller destroys the two in `made`. */
extern const moebit_field moebit_shared_fields[], moebit_latent_fields[];
void moebit_prepare_parts(moebit_runner *runner, moebit_layer_arguments *layer,
                          moebit_weights *made[2]);

/* What the case leaves unsaid of a part is as for the routed experts, as far as it can be. */
void moebit_inherit_keys(const moebit_file *file, const moebit_field *fields,
                         const moebit_weights_args *routed, moebit_weights_args *part);

/* The width of x and y. */
static inline int64_t moebit_layer_width(const moebit_layer_arguments *layer)
{
    return (moebit_present(&layer->latent.w2) ? &layer->latent : &layer->weights)->w2.shape[1];
}

/* replicas.c. Gives the call its replica tables and the weights their slots, if it has any. */
void moebit_connect_replicas(moebit_runner *runner, moebit_layer_arguments *layer);

/* used_experts.c. Narrows the weights to the experts that the tokens reach, without changing a bit
 * of the result. Where that cannot be promised it does nothing. `slots` is [T, K]. */
void moebit_keep_used_experts(moebit_runner *runner, moebit_layer_arguments *layer,
                              moebit_tensor slots);

/* generate.c */
void moebit_settle_layer_keys(moebit_generator *generator, moebit_layer_arguments *layer);
void moebit_make_layer(moebit_generator *generator, void *arguments);

/* generate_parts.c. Follows the experts, and leaves the width of x in the generator's shape. */
void moebit_make_parts(moebit_generator *generator, moebit_layer_arguments *layer);

/* generate_weights.c. Draws the sizes and adds the weights and every scale. */
void moebit_make_experts(moebit_generator *generator, moebit_layer_arguments *layer,
                         int64_t experts);
void moebit_draw_layer_widths(moebit_generator *generator, moebit_layer_arguments *layer);

#endif
