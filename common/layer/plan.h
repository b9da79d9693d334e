/* A checked call of the layer. */
#ifndef MOEBIT_COMMON_LAYER_PLAN_H
#define MOEBIT_COMMON_LAYER_PLAN_H

#include "common/balance/replicas.h"
#include "common/ops/finalize.h"
#include "common/ops/route.h"
#include "common/weights/weights.h"
#include "moebit/moe.h"

/* What a route's weight multiplies. */
typedef enum moebit_weight_site {
    MOEBIT_SITE_INPUT, /* as router_weight_on_input says */
    MOEBIT_SITE_ACTIVATION,
    MOEBIT_SITE_GEMM2, /* its scale, for an atomic sum */
    MOEBIT_SITE_ROW,   /* GEMM2's row, as router_weight_at says */
    MOEBIT_SITE_SUM,
} moebit_weight_site;

moebit_weight_site moebit_weight_site_of(const moebit_moe_args *args);

typedef struct moebit_moe_plan {
    moebit_moe_args args;
    moebit_numerics numerics;
    moebit_weight_site weight_site;
    bool rounds_before_bias2; /* within GEMM2, so that numerics.bias2 says `before` */
    int64_t tokens;
    int32_t top_k, slots; /* without and with the shared experts */
    int32_t num_experts;
    int32_t x_rows_per_token; /* of the quantized tokens */
    moebit_replica_tables replicas;
    moebit_route_plan route;       /* if args.route */
    moebit_finalize_plan finalize; /* if that stage runs */
} moebit_moe_plan;

static inline bool moebit_moe_runs(const moebit_moe_plan *plan, moebit_stage stage)
{
    return stage >= plan->args.first_stage && stage <= plan->args.last_stage;
}

/* Takes plan->args and fills in the rest. */
bool moebit_moe_check(moebit_context *context, moebit_moe_plan *plan);

/* A moebit_composition of a moebit_moe_plan. */
void moebit_moe_compose(moebit_context *context, const void *opaque);

/* block.c. The name of an argument that goes beyond one stack of experts, or NULL; and a
 * moebit_composition of moebit_moe_args that have one, which checks them too. */
const char *moebit_block_argument(const moebit_moe_args *args);
void moebit_block_compose(moebit_context *context, const void *opaque);

/* Likewise, but y gets the output of `shared` alone. */
void moebit_shared_compose(moebit_context *context, const void *opaque);

#endif
