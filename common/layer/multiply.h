/* The layer's two GEMMs, over the shards of their weights and the splits of K. */
#ifndef MOEBIT_COMMON_LAYER_MULTIPLY_H
#define MOEBIT_COMMON_LAYER_MULTIPLY_H

#include "common/layer/jobs.h"

/* Sets each GEMM's split, and tells the stage after it whether the sums have their scale. */
void moebit_describe_splits(const moebit_numerics *numerics, moebit_layer *layer);

/* `pieces` are the shards of its weights. */
void moebit_multiply(moebit_context *context, const moebit_chunk *part,
                     const moebit_gemm_job *whole, const moebit_matrices *pieces);

#endif
