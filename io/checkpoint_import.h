/* A checkpoint's layer as a moe case. The context's memory must be the host's. */
#ifndef MOEBIT_IO_CHECKPOINT_IMPORT_H
#define MOEBIT_IO_CHECKPOINT_IMPORT_H

#include "io/checkpoint_layer.h"

typedef struct moebit_import_options {
    moebit_format format;
    moebit_format act_format;
    moebit_recipe recipe; /* of the weights; 0 for the format's usual one */
    bool per_token_scale;
    moebit_tensor calibration; /* float [T, H]: the tokens that static activation scales must fit */
} moebit_import_options;

/* Adds the layer's keys and tensors to `file`: all that a moe case needs, but for `x`. */
moebit_status moebit_layer_import(moebit_context *context, const moebit_layer *layer,
                                  const moebit_import_options *options, moebit_file *file,
                                  moebit_error *error);

/* The steps of the above. Each adds tensors to `file` and points the arguments at them. */

moebit_status moebit_import_router(const moebit_layer *layer, moebit_file *file,
                                   moebit_route_args *route, moebit_error *error);

moebit_status moebit_import_experts(moebit_context *context, const moebit_layer *layer,
                                    moebit_recipe recipe, moebit_file *file,
                                    moebit_weights_args *weights, moebit_error *error);

/* The decode multiplier that takes the format's range to `largest`, or 1 if that is 0. */
float moebit_fitting_scale(moebit_format format, float largest);

/* Not finite if a value is not. */
float moebit_largest_magnitude(const float *values, int64_t count);

/* Copies a float tensor to one of another float type. */
moebit_status moebit_convert(moebit_context *context, moebit_tensor from, moebit_tensor to,
                             moebit_error *error);

/* Gives the status of a call on `context`, with its message. */
moebit_status moebit_import_status(const moebit_context *context, moebit_status status,
                                   moebit_error *error);

#endif
