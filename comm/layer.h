/* A checked call of the layer across ranks. */
#ifndef MOEBIT_COMM_LAYER_H
#define MOEBIT_COMM_LAYER_H

#include "comm/reduce.h"
#include "comm/routes.h"
#include "comm/scheme.h"
#include "common/layer/plan.h"

/* What travels with a token. */
enum {
    MOEBIT_SENT_X,
    MOEBIT_SENT_X_SCALE,
    MOEBIT_SENT_X_TOKEN_SCALE,
    MOEBIT_SENT_IDS,
    MOEBIT_SENT_WEIGHTS,
    MOEBIT_SENT_COUNT
};

typedef struct moebit_layer_call {
    moebit_reduction reduction;
    moebit_rank_share rank_share;
    moebit_moe_plan plan; /* the caller's arguments, pointing to copies of what they point to */
    moebit_route_args route;
    moebit_replicas_args replicas;
    void *shard_streams[MOEBIT_MAX_SHARDS];
    bool shared_apart;       /* the call came with `shared` */
    moebit_range experts;    /* the ids of this rank's */
    moebit_weights unshared; /* the same weights, taking the shared experts for routed ones */

    /* Only for the schemes that dispatch. */
    moebit_range tokens; /* those of the caller's that this rank sends */
    moebit_tensor
        own[MOEBIT_SENT_COUNT]; /* their rows; ids and weights have the shared slots too */
    moebit_tensor sent[MOEBIT_SENT_COUNT];
    moebit_dispatch_plan dispatch_plan;
} moebit_layer_call;

/* layer.c. An expert_map for `unshared` that has the rank's routed experts, and `shared` further
 * ids after all routed ones. Without `any`, it has none. */
moebit_tensor moebit_map_experts(moebit_comm *comm, const moebit_layer_call *call, bool any,
                                 int32_t shared);

/* hybrid.c. Takes the copied arguments of a call, and settles its path and numerics. */
bool moebit_choose_hybrid_path(const moebit_comm *comm, moebit_layer_call *call);

/* shared_settings.c. What the ranks must have in common, of a checked call. */
void moebit_agree_on_layer(moebit_comm *comm, moebit_layer_call *call);

/* dispatch.c. Routes and quantizes the rank's tokens, and posts them. */
void moebit_dispatch_tokens(moebit_comm *comm, moebit_layer_call *call);

/* The layer on the tokens in `rows`, which are ordered as `own` is, without its outputs. */
moebit_moe_args moebit_expert_args(moebit_comm *comm, const moebit_layer_call *call,
                                   const moebit_tensor *rows);

/* combine.c. The steps after the dispatch. */
moebit_comm_step *const *moebit_combine_steps(const moebit_rank_share *rank_share);

/* Whether the rows of GEMM2 still lack their bias, which is added to them in fp32. */
static inline bool moebit_adds_bias_late(const moebit_layer_call *call)
{
    return call->plan.numerics.bias2 == MOEBIT_ORDER_AFTER && call->plan.args.weights->w2_bias;
}

#endif
