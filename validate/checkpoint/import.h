/* The steps from a checkpoint's layer to a moe case. The context's memory must be the host's. */
#ifndef MOEBIT_CHECKPOINT_IMPORT_H
#define MOEBIT_CHECKPOINT_IMPORT_H

#include "io/checkpoint/layer.h"
#include "validate/checkpoint/matrices.h"

typedef struct moebit_import {
    moebit_checkpoint_options options;
    moebit_stored_layer layer;
    moebit_checkpoint_layer about;
    bool encodes; /* the case's scales are encode multipliers */
    bool copies_input_scales;

    moebit_context *context;
    moebit_file *file;
    moebit_weights_args weights; /* these two point into the file */
    moebit_route_args route;
} moebit_import;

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

/* plan.c. Reads the layer and settles its formats. Free the layer after a failure too. */
moebit_status moebit_import_plan(moebit_checkpoint *checkpoint,
                                 const moebit_checkpoint_options *options, moebit_import *job,
                                 moebit_error *error);

/* Ours, from the caller's, which may be NULL. */
moebit_status moebit_checkpoint_adopt(const moebit_checkpoint_options *given,
                                      moebit_checkpoint_options *options, moebit_error *error);

/* What the checkpoint means the module's input to be quantized to. */
moebit_format moebit_native_act_format(const moebit_stored_layer *layer,
                                       const moebit_linear *linear);

moebit_status moebit_expect_host(const moebit_context *context, moebit_error *error);

/* weights.c */
moebit_status moebit_import_router(moebit_import *job, moebit_error *error);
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

/* calibrate.c */
moebit_status moebit_import_calibrate(moebit_import *job, moebit_error *error);

#endif
