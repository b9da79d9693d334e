/* From router logits to expert ids and weights.
 *
 * Slots are in falling order of key and ties go to the lower index. Ids are distinct and valid
 * whatever the logits hold, and no token affects another. */
#ifndef MOEBIT_ROUTE_H
#define MOEBIT_ROUTE_H

#include "moebit/context.h"
#include "moebit/tensor.h"

#define MOEBIT_MAX_EXPERTS 32768
#define MOEBIT_MAX_SLOTS 256 /* routed and shared together */

/* The values are FlashInfer's RoutingMethodType, with grouped_topk in place of Unspecified. */
typedef enum moebit_routing_method {
    MOEBIT_ROUTING_DEFAULT,
    MOEBIT_ROUTING_RENORMALIZE,
    MOEBIT_ROUTING_DEEPSEEK_V3,
    MOEBIT_ROUTING_LLAMA4,
    MOEBIT_ROUTING_RENORMALIZE_NAIVE,
    MOEBIT_ROUTING_TOPK,
    MOEBIT_ROUTING_SIGMOID_RENORM,
    MOEBIT_ROUTING_MINIMAX2,
    MOEBIT_ROUTING_SIGMOID,
    MOEBIT_ROUTING_TOPK_SIGMOID,
    MOEBIT_ROUTING_GROUPED_TOPK,
    MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID_RENORM,
    MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID,
} moebit_routing_method;

typedef enum moebit_scoring {
    MOEBIT_SCORING_SOFTMAX,
    MOEBIT_SCORING_SIGMOID,
    MOEBIT_SCORING_SQRTSOFTPLUS,
    MOEBIT_SCORING_NONE, /* the logits are the scores */
} moebit_scoring;

/* A field that is marked for other methods must stay at its default. */
typedef struct moebit_route_args {
    size_t size;
    const moebit_numerics *numerics;
    moebit_routing_method method;  /* default renormalize */
    int32_t top_k;                 /* required */
    int32_t n_group;               /* deepseek_v3, grouped_topk; default 1 */
    int32_t topk_group;            /* likewise */
    int32_t num_shared_experts;    /* S more slots with ids E, E + 1, ... and weight 1 */
    float routed_scaling_factor;   /* the methods that read routing_bias; default 1 */
    moebit_scoring scoring;        /* grouped_topk */
    moebit_precision logits_dtype; /* with a gate; default F32 */
    bool renormalize;              /* grouped_topk, sigmoid_renorm; default true */

    moebit_tensor logits;      /* float [T, E]; or the next two */
    moebit_tensor x;           /* float [T, H] */
    moebit_tensor gate_weight; /* float [E, H]; the product follows `accumulate` */
    moebit_tensor gate_bias;   /* optional: float [E] */
    /* Optional: float [E]; deepseek_v3, minimax2, grouped_topk and the two logit_bias methods. */
    moebit_tensor routing_bias;

    moebit_tensor topk_ids;     /* out: I32 or I64 [T, top_k + S] */
    moebit_tensor topk_weights; /* out: float [T, top_k + S] */

    float logit_scale;   /* multiplies the logits, gate_bias included; default 1 */
    float logit_softcap; /* then c tanh(logit / c); default 0, for none */
    /* grouped_topk: the 1 or 2 best keys of a group are its score; default 0: 2 if biased. */
    int32_t group_keys;
    float gate_norm_eps;            /* default 1e-6 */
    moebit_tensor gate_norm_weight; /* optional: float [H]; the gate reads this RMSNorm of x */
    moebit_tensor per_expert_scale; /* optional: float [E]; multiplies the routed weights last */
    /* Optional, grouped_topk: a token's ids are its row of the table, in that order. Where the row
     * or an id is out of range, the slot has id -1 and weight 0. */
    moebit_tensor hash_table; /* I32 or I64 [V, top_k] */
    moebit_tensor token_ids;  /* I32 or I64 [T] */
} moebit_route_args;

MOEBIT_API void moebit_route_defaults(moebit_route_args *args, size_t size);
MOEBIT_API moebit_status moebit_route(moebit_context *context, const moebit_route_args *args);

#endif
