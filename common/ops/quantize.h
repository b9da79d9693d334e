/* Quantization as a step of other operations. */
#ifndef MOEBIT_COMMON_OPS_QUANTIZE_H
#define MOEBIT_COMMON_OPS_QUANTIZE_H

#include "common/ops/quantized_tensor.h"

bool moebit_expect_recipe(moebit_context *context, moebit_recipe recipe, moebit_format format);

/* A job without a global scale, for `x` of `out`'s shape. */
moebit_quantize_job moebit_quantize_job_for(const moebit_numerics *numerics, moebit_recipe recipe,
                                            const moebit_tensor *x, const moebit_quantized *out);

/* Finds the maxima that the job needs, then quantizes. */
void moebit_quantize_compose(moebit_context *context, moebit_quantize_job job);

#endif
