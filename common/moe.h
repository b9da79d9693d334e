/* A checked call of the layer. */
#ifndef MOEBIT_COMMON_MOE_H
#define MOEBIT_COMMON_MOE_H

#include "common/finalize.h"
#include "common/replicas.h"
#include "common/route.h"
#include "common/weights.h"
#include "moebit/moe.h"

/* What a route's weight multiplies. */
typedef enum moebit_weighing {
    MOEBIT_WEIGHS_INPUT, /* as router_weight_on_input says */
    MOEBIT_WEIGHS_ACTIVATION,
    MOEBIT_WEIGHS_GEMM2,
    MOEBIT_WEIGHS_SUM,
} moebit_weighing;

moebit_weighing moebit_weighing_of(const moebit_moe_args *args);

typedef struct moebit_moe_plan {
    moebit_moe_args args;
    moebit_numerics numerics;
    moebit_weighing weighing;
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

#endif
