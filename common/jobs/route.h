/* The jobs that ref/route.h defines. */
#ifndef MOEBIT_COMMON_JOBS_ROUTE_H
#define MOEBIT_COMMON_JOBS_ROUTE_H

#include "common/numerics/typed.h"
#include "common/options/routing_methods.h"

typedef struct moebit_route_job {
    int64_t tokens;
    int32_t experts, top_k, shared;
    int32_t groups, groups_kept;
    int32_t group_keys; /* how many of a group's largest keys make its score: 1 or 2 */
    moebit_score score;
    moebit_weight_rule weight_rule;
    float factor;
    float logit_scale, logit_softcap;

    moebit_router_sigmoid sigmoid;
    moebit_accuracy exp, division;
    moebit_softmax softmax;
    moebit_normalize normalize;
    moebit_sum_order sum_order; /* over the chosen; a softmax over all is always a butterfly */
    bool bf16_logits, bf16_scores, bf16_bias, bf16_weights;

    moebit_view logits;
    moebit_view gate_bias, routing_bias, expert_scale; /* optional, one row */
    moebit_view hash_table, token_ids;                 /* optional; the second is one row */
    int64_t hash_rows;
    moebit_view ids, weights;
} moebit_route_job;

/* Floats of scratch for a token: scores, keys, group scores, and the chosen scores and ids. */
MOEBIT_HOST_INLINE int64_t moebit_route_scratch(const moebit_route_job *job)
{
    return 2 * (int64_t)job->experts + job->groups + 2 * (int64_t)job->top_k;
}

#endif
