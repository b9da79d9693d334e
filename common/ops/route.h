/* Routing as a step of the layer. */
#ifndef MOEBIT_COMMON_OPS_ROUTE_H
#define MOEBIT_COMMON_OPS_ROUTE_H

#include "common/runtime/arguments.h"

typedef struct moebit_route_plan {
    moebit_route_args args;
    moebit_numerics numerics;
    int64_t tokens;
    int32_t experts;
    bool factor_on_output; /* the layer reads routed_scaling_factor itself */
} moebit_route_plan;

/* Takes args, factor_on_output and the resolved numerics; checks everything but the outputs. */
bool moebit_route_check(moebit_context *context, moebit_route_plan *plan);

/* For a checked plan: the tokens have rows in the hash table, and those rows name experts. */
bool moebit_route_check_hashed_ids(moebit_context *context, const moebit_route_plan *plan);

/* Computes the logits of these tokens if there is a gate, and returns a job without outputs. */
moebit_route_job moebit_route_prepare(moebit_context *context, const moebit_route_plan *plan,
                                      int64_t first_token, int64_t tokens);

#endif
