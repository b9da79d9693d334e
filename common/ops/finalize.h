/* Finalize as a step of the layer. */
#ifndef MOEBIT_COMMON_OPS_FINALIZE_H
#define MOEBIT_COMMON_OPS_FINALIZE_H

#include "common/options/unread.h"
#include "common/runtime/arguments.h"

typedef struct moebit_finalize_plan {
    moebit_finalize_args args;
    moebit_numerics numerics;
    int64_t tokens, hidden;
    int32_t ranks, slots;
    moebit_dtype rounding;

    /* What only the layer has; see moebit_finalize_job. */
    int32_t shared_slots;
    const float *bias;
    float *expert_norm_weight;
    moebit_routes routes;
} moebit_finalize_plan;

/* The first output that is asked for, which gives the width and the rounding. */
static inline const moebit_tensor *moebit_finalize_output(const moebit_finalize_args *args)
{
    if (moebit_present(&args->y))
        return &args->y;
    return moebit_present(&args->residual_out) ? &args->residual_out : &args->norm_out;
}

/* For a checked plan. */
static inline bool moebit_adds_by_arrival(const moebit_finalize_plan *plan)
{
    return plan->numerics.combine == MOEBIT_COMBINE_ATOMIC ||
           plan->numerics.combine == MOEBIT_COMBINE_SORTED;
}

/* Takes the plan's arguments, numerics and extents. Checks all but rows, row_map and weights, and
 * settles the variants, `combine` and the rounding. */
bool moebit_finalize_check(moebit_context *context, moebit_finalize_plan *plan);

/* A moebit_composition of a moebit_finalize_plan. */
void moebit_finalize_compose(moebit_context *context, const void *opaque);

#endif
