/* The layer: route, quantize, GEMM1, activation, requantize, GEMM2, finalize.
 *
 * T tokens have K routed slots and S shared ones. Route r = t * (K + S) + k is slot k of token t,
 * and there are M = T * (K + S) of them. */
#ifndef MOEBIT_MOE_H
#define MOEBIT_MOE_H

#include "moebit/balance.h"
#include "moebit/context.h"
#include "moebit/finalize.h"
#include "moebit/layout.h"
#include "moebit/route.h"
#include "moebit/tensor.h"
#include "moebit/weights.h"

typedef enum moebit_stage {
    MOEBIT_STAGE_QUANTIZE,
    MOEBIT_STAGE_GEMM1,
    MOEBIT_STAGE_ACTIVATION,
    MOEBIT_STAGE_REQUANTIZE,
    MOEBIT_STAGE_GEMM2,
    MOEBIT_STAGE_FINALIZE,
} moebit_stage;

typedef enum moebit_router_weight_on_input {
    MOEBIT_WEIGHT_ON_INPUT_NONE,
    MOEBIT_WEIGHT_ON_INPUT_X,           /* an expert's input is bf16(x * bf16(w)) */
    MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR, /* GEMM1's sums are multiplied by bf16(w) */
} moebit_router_weight_on_input;

typedef struct moebit_moe_args {
    size_t size;
    const moebit_numerics *numerics; /* for every stage, `route` and `finalize` included */
    const moebit_weights *weights;

    /* Routing: `route`, or ids and weights, or packed words. The layer supplies the route's shared
     * experts and, for a gate without its own, `x`; it does not write the route's outputs. */
    const moebit_route_args *route;
    moebit_tensor topk_ids; /* I32 or I64 [T, K], below E; other ranks' ids and -1 add nothing */
    moebit_tensor topk_weights;  /* float [T, K] */
    moebit_tensor topk_packed;   /* I32 [T, K] */
    moebit_tensor expert_map;    /* optional: I32 [E], each id's index in the weights or -1 */
    int32_t num_experts;         /* E over all ranks; default that of the map or weights */
    int32_t local_expert_offset; /* without a map: the id of the weights' first expert */
    moebit_router_weight_on_input router_weight_on_input;
    bool apply_routed_scale_to_output; /* route with factor 1 and scale the routed sum instead */

    /* Optional: maps the routes to physical slots. `num_experts`, the map, the offset and
     * topk_ids_out are then about those, and num_experts is by default what the table's shape
     * implies. The layer supplies the ids and does not write physical_ids. */
    const moebit_replicas_args *replicas;

    /* Options, further inputs and further outputs of the last stage; NULL for the plain sum. The
     * layer supplies rows, row_map, weights and y. */
    const moebit_finalize_args *finalize;

    moebit_tensor x; /* float [T, H] */
    moebit_tensor y; /* out: float [T, H]; may be x; optional if `finalize` has an output */

    /* The stages to run, by default all. The intermediates of the stage before the first are
     * inputs, so MOEBIT_STAGE_GEMM1 takes quantized tokens. Routing always runs. */
    moebit_stage first_stage;
    moebit_stage last_stage;

    int32_t chunk_tokens; /* tokens computed at a time; changes no bit; default 0, the backend's */
    /* If not 0, `gemm2` has the rows of moebit_permute, and its padding is not written. */
    int32_t tile_tokens_dim;
    moebit_scale_layout x_scale_layout; /* of x_scale as an input; default linear */
    /* Optional, cuda: a cudaStream_t for each of the weights' shards; default the context's own.
     * The layer orders them with the context's stream. */
    void *const *shard_streams;

    /* Intermediates, each optional. Rows of routes that are not local are zero. With raw scale
     * folding, gemm1 is in units of the sums and activation in those of h's global scale. */
    moebit_tensor topk_ids_out;     /* I32 [T, K + S], no row stride */
    moebit_tensor topk_weights_out; /* F32 [T, K + S], no row stride */
    moebit_tensor row_map;       /* I32 [T, K + S], no row stride: rows in gemm2, which it needs */
    moebit_tensor x_data;        /* [T, H / packing]; M rows with the router weight on x */
    moebit_tensor x_scale;       /* for formats with blocks */
    moebit_tensor x_token_scale; /* per_token_scale or fp8_token: F32, one per row of x_data */
    moebit_tensor gemm1;         /* F32 [M, N]: gate then up, scaled and biased */
    moebit_tensor activation;    /* F32 [M, I] */
    moebit_tensor h;             /* [M, I / packing] */
    moebit_tensor h_scale;       /* linear */
    moebit_tensor h_token_scale; /* likewise: F32 [M] */
    moebit_tensor gemm2;         /* BF16 [M, H] or permuted; see moebit_moe_rows_are_weighted */

    /* Optional: a shared expert of its own width, format and activation, as weights of one expert.
     * Its output is finalize's shared_output. */
    const moebit_weights *shared;
    /* Optional, one of the two: what each token's shared experts are weighted by, in place of 1. */
    moebit_tensor shared_gate_weight; /* float [1, H], for sigmoid(x . w) */
    moebit_tensor shared_weights;     /* float [T, 1] */
    moebit_tensor shared_input; /* optional: float [T, H], what `shared` and its gate read for x */

    /* Optional: one expert with the identity activation. Its w13 projects x to the hidden size Z of
     * `weights`, and its w2 projects their sum back. The router and `shared` read x itself, and the
     * stages and intermediates are those of `weights`. */
    const moebit_weights *latent;
    moebit_tensor latent_in_norm_weight; /* optional: float [Z], an RMSNorm of the experts' input */
    moebit_tensor latent_out_norm_weight; /* likewise, of their sum */
    float latent_norm_eps;                /* default 1e-6 */
} moebit_moe_args;

MOEBIT_API void moebit_moe_defaults(moebit_moe_args *args, size_t size);

/* Allocates nothing once the workspace is large enough. On CUDA it only enqueues work on the
 * context's stream, and can be captured in a graph. */
MOEBIT_API moebit_status moebit_moe(moebit_context *context, const moebit_moe_args *args);

/* Checks the arguments and sizes the workspace for this call and any with fewer tokens, without
 * touching the tensors. Call it, or run the layer once, before capturing a graph. */
MOEBIT_API moebit_status moebit_moe_reserve(moebit_context *context, const moebit_moe_args *args);

/* Whether GEMM2's rows carry the router weights already, so that moebit_finalize must get none. */
MOEBIT_API bool moebit_moe_rows_are_weighted(const moebit_moe_args *args);

#endif
