/* RMSNorm as a step of finalize. */
#ifndef MOEBIT_COMMON_OPS_NORM_H
#define MOEBIT_COMMON_OPS_NORM_H

#include "common/runtime/arguments.h"

bool moebit_expect_eps(moebit_context *context, const char *name, float eps);
/* Whether it is single_rounding, or none, which stands for that where a norm is needed. */
bool moebit_norm_rounds_once(moebit_norm_variant variant);

bool moebit_expect_gain(moebit_context *context, moebit_norm_variant variant, float gain_center,
                        bool weight_before_norm);

/* A single_rounding norm of `x` with no weight, residual or output. `kernel_tree` is the order of
 * the real kernel, which the presets named for real kernels follow. */
moebit_norm_job moebit_norm_job_for(const moebit_numerics *numerics, moebit_norm_tree kernel_tree,
                                    const moebit_tensor *x, moebit_dtype rounding, float eps);

#endif
