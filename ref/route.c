#include "ref/route.h"
#include "ref/ref.h"

static float add_up(const float *terms, int32_t count, moebit_sum_order order)
{
    float lanes[MOEBIT_WARP] = {0};
    for (int32_t i = 0; i < count; i++)
        lanes[order == MOEBIT_SUM_ORDER_SLOT ? 0 : i % MOEBIT_WARP] += terms[i];
    return order == MOEBIT_SUM_ORDER_SLOT ? lanes[0] : moebit_ref_butterfly(lanes, false);
}

static void score_experts(const moebit_route_job *job, int64_t token, float *scores)
{
    float largest = -INFINITY;
    for (int32_t e = 0; e < job->experts; e++) {
        scores[e] = moebit_route_logit(job, token, e);
        largest = moebit_max(largest, scores[e]);
    }
    float sum = 0;
    if (job->score == MOEBIT_SCORE_SOFTMAX) {
        for (int32_t e = 0; e < job->experts; e++)
            scores[e] = moebit_route_exp(job, scores[e], largest);
        sum = add_up(scores, job->experts, MOEBIT_SUM_ORDER_BUTTERFLY);
    }
    for (int32_t e = 0; e < job->experts; e++)
        scores[e] = moebit_route_score(job, scores[e], sum);
}

static void drop_weak_groups(const moebit_route_job *job, float *keys, float *group_scores)
{
    for (int32_t group = 0; group < job->groups; group++)
        group_scores[group] = moebit_route_group_score(job, keys, group);
    uint64_t last_kept = UINT64_MAX;
    for (int32_t kept = 0; kept < job->groups_kept; kept++)
        last_kept = moebit_best_below(group_scores, 0, job->groups, 1, last_kept);
    for (int32_t e = 0; e < job->experts; e++) {
        const int32_t group = e / (job->experts / job->groups);
        if (moebit_candidate(group_scores[group], group) < last_kept)
            keys[e] = -INFINITY;
    }
}

void moebit_ref_route_token(const moebit_route_job *job, int64_t token, float *scratch)
{
    float *scores = scratch;
    float *keys = scores + job->experts;
    float *group_scores = keys + job->experts;
    float *terms = group_scores + job->groups;

    score_experts(job, token, scores);
    for (int32_t e = 0; e < job->experts; e++)
        keys[e] = moebit_route_key(job, scores[e], e);
    if (job->groups > 1)
        drop_weak_groups(job, keys, group_scores);

    int32_t ids[MOEBIT_MAX_SLOTS];
    uint64_t chosen = UINT64_MAX;
    for (int32_t slot = 0; slot < job->top_k; slot++) {
        if (moebit_has(job->hash_table)) {
            ids[slot] = moebit_route_hashed(job, token, slot);
        } else {
            chosen = moebit_best_below(keys, 0, job->experts, 1, chosen);
            ids[slot] = moebit_candidate_index(chosen);
        }
        terms[slot] = moebit_route_term(job, scores, ids, slot);
    }
    const float sum = add_up(terms, job->top_k, job->sum_order);
    for (int32_t slot = 0; slot < job->top_k; slot++)
        moebit_route_put(job, token, slot, ids[slot],
                         moebit_route_weight(job, ids[slot], terms[slot], sum));
    for (int32_t shared = 0; shared < job->shared; shared++)
        moebit_route_put(job, token, job->top_k + shared, job->experts + shared, 1);
}

void moebit_ref_route(moebit_context *context, const moebit_route_job *job)
{
    float *scratch = moebit_take(context, moebit_route_scratch(job), sizeof *scratch);
    if (!moebit_running(context))
        return;
    for (int64_t token = 0; token < job->tokens; token++)
        moebit_ref_route_token(job, token, scratch);
}
