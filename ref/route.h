/* The arithmetic of routing. Every method is a score, a key, the largest keys, and weights from the
 * chosen scores; each backend supplies the selection and the sums.
 *
 * A butterfly sum deals the terms to 32 lanes in turn, each adding its own from 0 in order, and
 * then adds lanes 16, 8, 4, 2 and 1 apart. */
#ifndef MOEBIT_REF_ROUTE_H
#define MOEBIT_REF_ROUTE_H

#include "common/jobs/route.h"
#include "common/numerics/activation.h"

/* Unsigned comparison then orders +NaN > +Inf > +0 > -0 > -Inf > -NaN. */
MOEBIT_INLINE uint32_t moebit_key_rank(float key)
{
    const uint32_t bits = moebit_bits(key);
    return bits & MOEBIT_SIGN_BIT ? ~bits : bits | MOEBIT_SIGN_BIT;
}

/* Distinct for distinct indices, larger for the better key, and for the lower index on a tie. */
MOEBIT_INLINE uint64_t moebit_candidate(float key, int32_t index)
{
    return (uint64_t)moebit_key_rank(key) << 32 | (uint32_t)(INT32_MAX - index);
}

MOEBIT_INLINE int32_t moebit_candidate_index(uint64_t candidate)
{
    return INT32_MAX - (int32_t)(uint32_t)candidate;
}

/* The best candidate below `bound` among keys[first], keys[first + step], ..., or 0. */
MOEBIT_INLINE uint64_t moebit_best_below(const float *keys, int32_t first, int32_t end,
                                         int32_t step, uint64_t bound)
{
    uint64_t best = 0;
    for (int32_t i = first; i < end; i += step) {
        const uint64_t candidate = moebit_candidate(keys[i], i);
        best = candidate < bound && candidate > best ? candidate : best;
    }
    return best;
}

MOEBIT_INLINE float moebit_route_round(bool to_bf16, float x)
{
    return moebit_canonical(to_bf16 ? moebit_round_bf16(x) : x);
}

MOEBIT_INLINE float moebit_route_finish_logit(const moebit_route_job *job, float logit,
                                              int32_t expert)
{
    if (moebit_has(job->gate_bias))
        logit = moebit_canonical(logit + moebit_load(job->gate_bias, 0, expert));
    if (job->bf16_logits)
        logit = moebit_route_round(true, logit);
    if (job->logit_scale != 1)
        logit = moebit_canonical(logit * job->logit_scale);
    if (job->logit_softcap != 0)
        logit =
            moebit_canonical(moebit_tanh_exact(logit / job->logit_softcap) * job->logit_softcap);
    return logit;
}

MOEBIT_INLINE float moebit_route_logit(const moebit_route_job *job, int64_t token, int32_t expert)
{
    return moebit_route_finish_logit(job, moebit_load(job->logits, token, expert), expert);
}

MOEBIT_INLINE float moebit_route_divide(const moebit_route_job *job, float a, float b)
{
    return job->division == MOEBIT_ACCURACY_APPROX ? moebit_mul_ftz(a, moebit_rcp_approx(b))
                                                   : a / b;
}

MOEBIT_INLINE float moebit_route_exp(const moebit_route_job *job, float logit, float largest)
{
    return job->exp == MOEBIT_ACCURACY_APPROX ? moebit_exp_approx(logit - largest)
                                              : moebit_exp(logit - largest);
}

MOEBIT_INLINE float moebit_route_share(const moebit_route_job *job, float p, float sum)
{
    return job->softmax == MOEBIT_SOFTMAX_RECIPROCAL ? p * moebit_route_divide(job, 1, sum)
                                                     : moebit_route_divide(job, p, sum);
}

MOEBIT_INLINE float moebit_route_sigmoid(const moebit_route_job *job, float logit)
{
    switch (job->sigmoid) {
    case MOEBIT_ROUTER_SIGMOID_TANH:
        return moebit_sigmoid_from_tanh(moebit_tanh_exact(0.5f * logit));
    case MOEBIT_ROUTER_SIGMOID_TANH_APPROX:
        return moebit_logistic(MOEBIT_SIGMOID_TANH_APPROX, logit);
    case MOEBIT_ROUTER_SIGMOID_EXP:
        return moebit_route_divide(job, 1, 1 + moebit_exp_approx(-logit));
    case MOEBIT_ROUTER_SIGMOID_EXACT:
        break;
    }
    return moebit_logistic(MOEBIT_SIGMOID_EXACT, logit);
}

/* `value` is the logit, or for a softmax its exponential, of which `sum` is the total. */
MOEBIT_INLINE float moebit_route_score(const moebit_route_job *job, float value, float sum)
{
    switch (job->score) {
    case MOEBIT_SCORE_SIGMOID:
        return moebit_route_round(job->bf16_scores, moebit_route_sigmoid(job, value));
    case MOEBIT_SCORE_SOFTMAX:
        return moebit_route_round(job->bf16_scores, moebit_route_share(job, value, sum));
    case MOEBIT_SCORE_SQRTSOFTPLUS:
        return moebit_route_round(job->bf16_scores, sqrtf(moebit_softplus(value)));
    case MOEBIT_SCORE_LOGIT:
    case MOEBIT_SCORE_LATE_SIGMOID:
        break;
    }
    return value;
}

MOEBIT_INLINE float moebit_route_key(const moebit_route_job *job, float score, int32_t expert)
{
    if (!moebit_has(job->routing_bias))
        return score;
    const float bias =
        moebit_route_round(job->bf16_bias, moebit_load(job->routing_bias, 0, expert));
    return moebit_route_round(job->bf16_scores, score + bias);
}

/* From a group's two best keys. */
MOEBIT_INLINE float moebit_route_score_of_keys(const moebit_route_job *job, float best,
                                               float second)
{
    if (job->group_keys == 1 || job->experts == job->groups)
        return best;
    return moebit_route_round(job->bf16_scores, best + second);
}

MOEBIT_INLINE float moebit_route_group_score(const moebit_route_job *job, const float *keys,
                                             int32_t group)
{
    const int32_t size = job->experts / job->groups;
    const uint64_t best = moebit_best_below(keys, group * size, (group + 1) * size, 1, UINT64_MAX);
    const uint64_t second =
        size == 1 ? best : moebit_best_below(keys, group * size, (group + 1) * size, 1, best);
    return moebit_route_score_of_keys(job, keys[moebit_candidate_index(best)],
                                      keys[moebit_candidate_index(second)]);
}

/* -1 if the token or the table's entry is out of range. */
MOEBIT_INLINE int32_t moebit_route_hashed(const moebit_route_job *job, int64_t token, int32_t slot)
{
    const int64_t row = moebit_load_index(job->token_ids, 0, token);
    if (row < 0 || row >= job->hash_rows)
        return -1;
    const int64_t id = moebit_load_index(job->hash_table, row, slot);
    return id >= 0 && id < job->experts ? (int32_t)id : -1;
}

/* What the sum over the chosen adds for one of them. */
MOEBIT_INLINE float moebit_route_term(const moebit_route_job *job, const float *scores,
                                      const int32_t *ids, int32_t slot)
{
    if (ids[slot] < 0)
        return 0;
    const float score = scores[ids[slot]];
    if (job->score == MOEBIT_SCORE_LATE_SIGMOID)
        return moebit_route_round(job->bf16_scores, moebit_route_sigmoid(job, score));
    return job->weight_rule == MOEBIT_WEIGHT_SOFTMAX ? moebit_route_exp(job, score, scores[ids[0]])
                                                     : score;
}

MOEBIT_INLINE float moebit_route_normalize(const moebit_route_job *job, float score, float sum)
{
    switch (job->normalize) {
    case MOEBIT_NORMALIZE_SCALE_FIRST:
        return moebit_route_divide(job, score * job->factor, sum + 1e-20f);
    case MOEBIT_NORMALIZE_FACTOR_FIRST:
        return score * moebit_route_divide(job, job->factor, sum + 1e-20f);
    case MOEBIT_NORMALIZE_DIVIDE_FIRST:
        break;
    }
    return moebit_route_divide(job, score, sum <= 0 ? 1.0f : sum) * job->factor;
}

MOEBIT_INLINE float moebit_route_weight(const moebit_route_job *job, int32_t id, float term,
                                        float sum)
{
    if (id < 0)
        return 0;
    float weight = term;
    switch (job->weight_rule) {
    case MOEBIT_WEIGHT_SCORE:
        break;
    case MOEBIT_WEIGHT_SIGMOID:
        weight = moebit_route_sigmoid(job, term);
        break;
    case MOEBIT_WEIGHT_SOFTMAX:
        weight = moebit_route_share(job, term, sum);
        break;
    case MOEBIT_WEIGHT_SCALED:
        weight = term * job->factor;
        break;
    case MOEBIT_WEIGHT_NORMALIZED:
        weight = moebit_route_normalize(job, term, sum);
        break;
    case MOEBIT_WEIGHT_FLOORED_SUM:
        weight = moebit_route_divide(job, term, moebit_max(sum, 1e-20f));
        break;
    }
    if (moebit_has(job->expert_scale))
        weight *= moebit_load(job->expert_scale, 0, id);
    return moebit_route_round(job->bf16_weights, weight);
}

MOEBIT_INLINE void moebit_route_put(const moebit_route_job *job, int64_t token, int32_t slot,
                                    int32_t id, float weight)
{
    moebit_store_index(job->ids, token, slot, id);
    moebit_store(job->weights, token, slot, weight);
}

#endif
