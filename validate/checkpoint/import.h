/* The steps from a checkpoint's layer to a moe case. The context's memory must be the host's. */
#ifndef MOEBIT_CHECKPOINT_IMPORT_H
#define MOEBIT_CHECKPOINT_IMPORT_H

#include "io/checkpoint/layer.h"
#include "validate/checkpoint/matrices.h"

/* One set of weights: the routed experts, a shared one apart from them, or the latent projections.
 * A set that the layer lacks has no format. */
typedef struct moebit_import {
    const char *prefix; /* of its keys and tensors in the case */
    moebit_checkpoint_options options;
    moebit_stored_layer layer;
    moebit_format stored_format, format;
    moebit_input_scheme input;
    int64_t hidden, intermediate; /* with padding */
    bool encodes;                 /* the case's scales are encode multipliers */
    bool copies_input_scales, needs_calibration;

    moebit_context *context;
    moebit_file *file;
    moebit_weights_args weights; /* points into the file */
} moebit_import;

typedef struct moebit_layer_import {
    moebit_import routed, shared, latent;
    moebit_checkpoint_layer about;
    moebit_route_args route; /* these two point into the file */
    moebit_tensor latent_in_norm_weight;
} moebit_layer_import;

/* Adds a tensor named by the set's prefix, a stem and a suffix. */
moebit_status moebit_import_add(const moebit_import *job, const char *stem, const char *suffix,
                                moebit_tensor *tensor, moebit_error *error);

/* The parts of an expert that one GEMM multiplies by. */
typedef struct moebit_gemm_parts {
    const char *name; /* "w13" or "w2" */
    moebit_part first;
    int count;
} moebit_gemm_parts;

static inline moebit_gemm_parts moebit_parts_of_gemm(const moebit_stored_layer *layer, int gemm)
{
    return gemm == 0 ? (moebit_gemm_parts){"w13", layer->first_part,
                                           (int)(MOEBIT_PART_DOWN - layer->first_part)}
                     : (moebit_gemm_parts){"w2", MOEBIT_PART_DOWN, 1};
}

/* plan.c. Reads the layer and settles its formats. Free the routed layer after a failure too. */
moebit_status moebit_import_plan(moebit_checkpoint *checkpoint,
                                 const moebit_checkpoint_options *options, moebit_layer_import *all,
                                 moebit_error *error);

/* Ours, from the caller's, which may be NULL. */
moebit_status moebit_checkpoint_adopt(const moebit_checkpoint_options *given,
                                      moebit_checkpoint_options *options, moebit_error *error);

/* What the checkpoint means the module's input to be quantized to. */
moebit_format moebit_native_act_format(const moebit_stored_layer *layer,
                                       const moebit_linear *linear);

moebit_status moebit_expect_host(const moebit_context *context, moebit_error *error);

/* keys.c. Also describes each set's weights, without their tensors. */
moebit_status moebit_import_keys(moebit_layer_import *all, moebit_error *error);

/* router.c. The router, and the block's other tensors that belong to no expert. */
moebit_status moebit_import_router(moebit_layer_import *all, moebit_error *error);

/* weights.c */
moebit_status moebit_import_experts(moebit_import *job, moebit_error *error);

/* scales.c */

/* The decode multiplier that takes the format's range to `largest`, or 1 if that is 0. */
float moebit_fitting_scale(moebit_format format, float largest);

/* A global or input scale as an encode or a decode multiplier; 0 if the module has none. */
float moebit_stored_scale(const moebit_linear *linear, moebit_role role, bool as_encode);

/* The same, refused if no layer can run with it. */
moebit_status moebit_usable_scale(const moebit_linear *linear, moebit_role role, bool as_encode,
                                  float *scale, moebit_error *error);

/* Of one GEMM's input scales in `count` experts, the one of widest range; 0 if there is none. */
float moebit_widest_input_scale(const moebit_stored_expert *experts, int32_t count,
                                moebit_gemm_parts parts, bool as_encode);

moebit_status moebit_import_input_scales(moebit_import *job, moebit_error *error);

/* calibrate.c. For the routed or the shared set; the latent one must be complete. */
moebit_status moebit_import_calibrate(const moebit_layer_import *all, moebit_import *job,
                                      moebit_error *error);

#endif
