/* Faults of how a router scores and chooses, put into a plain router of the judge's own. */
#include "validate/judge/faults/faults.h"

#include "common/options/routing_methods.h"
#include "ref/route.h"

typedef enum flaw {
    MASKS_WITH_ZERO,
    IGNORES_GROUPS,
    OTHER_GROUP_SCORE,
    UNBIASED_GROUPS,
    BIASED_WEIGHTS,
    CANCELS_BIAS,
    BIASED_LOGITS,
    SOFTMAX,
    SIGMOID,
    SOFTPLUS,
    DROPS_LAST,
} flaw;

typedef struct router {
    flaw flaw;
    moebit_score score;
    int64_t experts, top_k, groups, kept_groups;
    bool two_keys; /* make a group's score */
    bool normalizes;
    float factor, logit_scale;
    const float *bias; /* or NULL */
    float *scores, *keys, *group_scores;
} router;

static float score_of(const router *r, float logit)
{
    if (r->score == MOEBIT_SCORE_SOFTMAX)
        return expf(logit);
    const moebit_route_job job = {
        .score = r->score == MOEBIT_SCORE_LATE_SIGMOID ? MOEBIT_SCORE_SIGMOID : r->score,
        .sigmoid = MOEBIT_ROUTER_SIGMOID_EXACT,
    };
    float score = moebit_route_score(&job, logit, 1);
    return r->flaw == SOFTPLUS ? score * score : score;
}

/* The first of the largest, but for `other`. A NaN never wins. */
static int64_t largest(const float *keys, int64_t count, int64_t other)
{
    int64_t best = other == 0 && count > 1;
    for (int64_t i = 0; i < count; i++)
        if (i != other && (keys[i] > keys[best] || isnan(keys[best])))
            best = i;
    return best;
}

static void score_experts(const router *r, const float *logits)
{
    bool softmax = r->score == MOEBIT_SCORE_SOFTMAX, early = r->flaw == BIASED_LOGITS;
    float top = softmax ? logits[largest(logits, r->experts, -1)] : 0, sum = 0;
    for (int64_t i = 0; i < r->experts; i++)
        sum += r->scores[i] =
            score_of(r, (logits[i] - top) * r->logit_scale + (early ? r->bias[i] : 0));
    for (int64_t i = 0; i < r->experts; i++) {
        r->scores[i] /= softmax ? sum : 1;
        r->keys[i] = r->scores[i] + (r->bias && !early ? r->bias[i] : 0);
    }
}

static void mask_groups(const router *r)
{
    int64_t size = r->experts / r->groups;
    for (int64_t group = 0; group < r->groups; group++) {
        const float *keys = (r->flaw == UNBIASED_GROUPS ? r->scores : r->keys) + group * size;
        int64_t best = largest(keys, size, -1);
        r->group_scores[group] =
            keys[best] + (r->two_keys && size > 1 ? keys[largest(keys, size, best)] : 0);
    }
    for (int64_t i = 0; i < r->kept_groups; i++)
        r->group_scores[largest(r->group_scores, r->groups, -1)] = NAN;
    for (int64_t i = 0; i < r->experts; i++)
        if (!isnan(r->group_scores[i / size]))
            r->keys[i] = r->flaw == MASKS_WITH_ZERO ? 0 : -INFINITY;
}

static void route_token(const router *r, const float *logits, int32_t *ids, float *weights)
{
    score_experts(r, logits);
    if (r->groups > 1 && r->flaw != IGNORES_GROUPS)
        mask_groups(r);
    float sum = 0;
    for (int64_t slot = 0; slot < r->top_k; slot++) {
        int64_t id = largest(r->keys, r->experts, -1);
        float key = r->keys[id];
        r->keys[id] = NAN;
        ids[slot] = (int32_t)id;
        sum += weights[slot] = r->flaw == BIASED_WEIGHTS                       ? key
                               : r->flaw == CANCELS_BIAS                       ? key - r->bias[id]
                               : r->flaw == DROPS_LAST && slot == r->top_k - 1 ? 0
                                                                               : r->scores[id];
    }
    for (int64_t slot = 0; slot < r->top_k; slot++)
        weights[slot] = weights[slot] / (r->normalizes ? sum : 1) * r->factor;
}

/* False if the case's method cannot have the flaw. */
static bool read_method(const moebit_recomputation *run, router *r)
{
    const moebit_file *inputs = run->inputs;
    int method = moebit_choice_key(inputs, "routing_method", "routing_method", 0);
    moebit_method_traits traits = moebit_method_traits_of(method);
    bool general = traits.reads & MOEBIT_METHOD_SCORING;
    int scoring = moebit_choice_key(inputs, "scoring", "scoring", MOEBIT_SCORING_SOFTMAX);
    moebit_score right = traits.weight_rule == MOEBIT_WEIGHT_SOFTMAX     ? MOEBIT_SCORE_SOFTMAX
                         : traits.weight_rule == MOEBIT_WEIGHT_SIGMOID   ? MOEBIT_SCORE_SIGMOID
                         : !general || scoring == MOEBIT_SCORING_SOFTMAX ? traits.score
                         : scoring == MOEBIT_SCORING_NONE                ? MOEBIT_SCORE_LOGIT
                         : scoring == MOEBIT_SCORING_SQRTSOFTPLUS        ? MOEBIT_SCORE_SQRTSOFTPLUS
                                                                         : MOEBIT_SCORE_SIGMOID;
    r->score = r->flaw == SOFTMAX   ? MOEBIT_SCORE_SOFTMAX
               : r->flaw == SIGMOID ? MOEBIT_SCORE_SIGMOID
                                    : right;
    r->groups = traits.reads & MOEBIT_METHOD_GROUPS ? moebit_count_key(inputs, "n_group") : 0;
    r->kept_groups = (int64_t)moebit_number_key(inputs, "topk_group", 1);
    int64_t keys = moebit_count_key(inputs, "group_keys");
    r->two_keys = (keys ? keys == 2 : !general || r->bias) != (r->flaw == OTHER_GROUP_SCORE);
    r->normalizes = traits.weight_rule != MOEBIT_WEIGHT_SCORE &&
                    traits.weight_rule != MOEBIT_WEIGHT_SIGMOID &&
                    moebit_flag_key(inputs, "renormalize", true);
    r->factor = moebit_number_key(inputs, "routed_scaling_factor", 1);
    r->logit_scale = moebit_number_key(inputs, "logit_scale", 1);
    if (r->groups > 1 && r->experts % r->groups != 0)
        return false;
    switch (r->flaw) {
    case MASKS_WITH_ZERO:
    case UNBIASED_GROUPS:
        return r->groups > 1 && r->bias;
    case IGNORES_GROUPS:
    case OTHER_GROUP_SCORE:
        return r->groups > 1;
    case BIASED_WEIGHTS:
    case CANCELS_BIAS:
    case BIASED_LOGITS:
        return r->bias != NULL;
    case SOFTMAX:
    case SIGMOID:
        return r->score != right;
    case SOFTPLUS:
        return right == MOEBIT_SCORE_SQRTSOFTPLUS;
    case DROPS_LAST:
        break;
    }
    return r->normalizes && r->top_k > 1;
}

static bool route_with_flaw(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    moebit_tensor logits = moebit_logits_of(judge, &run->pool, run->inputs);
    router r = {(flaw)moebit_parameter_of(run), .experts = moebit_tensor_cols(&logits),
                .top_k = moebit_count_key(run->inputs, "top_k"),
                .bias = moebit_widened(judge, &run->pool, moebit_input(run, "routing_bias")).data};
    if (!logits.data || !read_method(run, &r))
        return false;
    moebit_tensor ids = moebit_edit_result(run, "out.topk_ids");
    moebit_tensor weights = moebit_edit_result(run, "out.topk_weights");
    r.scores = moebit_pool_take(judge, &run->pool, 3 * r.experts, sizeof(float));
    if (!r.scores)
        return false;
    r.keys = r.scores + r.experts;
    r.group_scores = r.keys + r.experts;
    for (int64_t token = 0, slots = moebit_tensor_cols(&ids); token < run->result->tokens; token++)
        route_token(&r, (float *)logits.data + token * r.experts,
                    (int32_t *)ids.data + token * slots, (float *)weights.data + token * slots);
    return true;
}

#define FLAW(id, flaw, text)                                                        \
    {                                                                               \
        id, MOEBIT_AT(ROUTE), NULL, route_with_flaw, flaw, text, MOEBIT_FAULT_WHOLE \
    }

const moebit_fault_model moebit_router_faults[] = {
    FLAW("R7", DROPS_LAST, "the last routed slot is dropped before the weights are normalized"),
    FLAW("R9", MASKS_WITH_ZERO,
         "groups are masked with 0 and not -inf, so their experts win over negative keys"),
    FLAW("R9", IGNORES_GROUPS, "the groups are ignored"),
    FLAW("R9", OTHER_GROUP_SCORE,
         "a group's score is its largest key where the sum of two is meant, or the reverse"),
    FLAW("R9", UNBIASED_GROUPS, "the groups are chosen without the routing bias"),
    FLAW("R10", BIASED_WEIGHTS, "the routing bias stays in the weights"),
    FLAW("R10", CANCELS_BIAS,
         "the weights are taken as (score + bias) - bias, which cancels small scores to 0"),
    FLAW("R10", BIASED_LOGITS, "the routing bias is added to the logits, not to the scores"),
    FLAW("R11", SOFTMAX, "the scores are a softmax"),
    FLAW("R11", SIGMOID, "the scores are sigmoids"),
    FLAW("R11", SOFTPLUS, "the scores are a softplus without its square root"),
    {0},
};
