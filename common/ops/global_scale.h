/* The global scale that a quantizer is given, or that NVFP4 takes when it is given none. */
#ifndef MOEBIT_COMMON_OPS_GLOBAL_SCALE_H
#define MOEBIT_COMMON_OPS_GLOBAL_SCALE_H

#include "common/ops/quantized_tensor.h"

/* For a checked tensor of one element, which may be absent. Device memory is not read. */
bool moebit_expect_global_scale(moebit_context *context, const char *name,
                                const moebit_tensor *scale);

/* Waits for the backend, or refuses the call inside a CUDA graph. The two below need it first. */
bool moebit_await_values(moebit_context *context);

/* Whether these NVFP4 scale bytes are all far from flushing and from clipping a block. */
bool moebit_scales_are_in_range(moebit_context *context, const moebit_tensor *scale);

/* The encode multiplier for `x`: 1, or 2688 / amax where 1 would clip a block or flush blocks that
 * hold over 1% of the norm. */
float moebit_fitting_global_scale(moebit_context *context, const moebit_tensor *x);

/* The same as a step of a composition, so that `x` may lie in the workspace. */
float moebit_fitting_global_scale_step(moebit_context *context, const moebit_tensor *x);

#endif
