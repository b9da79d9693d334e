/* Some of a call's tokens, and the jobs that compute the layer for them. */
#ifndef MOEBIT_COMMON_LAYER_JOBS_H
#define MOEBIT_COMMON_LAYER_JOBS_H

#include "common/layer/plan.h"

/* The caller's tensors cut to some tokens; those that the caller lacks are absent until needed. */
typedef struct moebit_chunk {
    const moebit_moe_plan *plan;
    int64_t first_token, tokens;
    int64_t first_route, routes;
    moebit_quantized x, h;
    moebit_tensor x_token_scale, h_token_scale, gemm1, activation;
    moebit_tensor weights, row_map, gemm2; /* row_map indexes gemm2 */
    moebit_layer layer;
} moebit_chunk;

/* The chunk's rows of a tensor that has one for each token. */
moebit_tensor moebit_chunk_tokens(const moebit_chunk *part, const moebit_tensor *tensor);

/* In this order. The first computes the logits if there is a gate, and the second unswizzles the
 * scales of quantized tokens. */
void moebit_describe_routing(moebit_context *context, moebit_chunk *part);
void moebit_slice_intermediates(moebit_context *context, moebit_chunk *part);
void moebit_describe_experts(moebit_chunk *part);

/* Takes what the unfused stages lack from the workspace; describe the experts again afterwards. */
void moebit_complete_intermediates(moebit_context *context, moebit_chunk *part);

#endif
