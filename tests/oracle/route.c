/* The routing methods on given logits, by sorting. */
#include "tests/oracle/oracle.h"

#include <math.h>
#include <mpfr.h>
#include <stdlib.h>

typedef struct ranked {
    float key, score;
    int index;
} ranked;

static int64_t place_in_total_order(float key)
{
    int64_t magnitude = bits_of(key) & 0x7fffffff;
    return signbit(key) ? -1 - magnitude : magnitude;
}

static int best_first(const void *left, const void *right)
{
    const ranked *a = left, *b = right;
    int64_t lead = place_in_total_order(b->key) - place_in_total_order(a->key);
    return lead ? (lead > 0) - (lead < 0) : a->index - b->index;
}

static float stored_as(moebit_precision precision, float value)
{
    if (precision == MOEBIT_PRECISION_BF16)
        value = round_to(&BF16, value);
    return float_of(encode(&F32, value));
}

static float divide(const moebit_numerics *n, float a, float b)
{
    return n->division == MOEBIT_ACCURACY_APPROX ? flushed(flushed(a) * rcp_approx(b)) : a / b;
}

static float sigmoid(const moebit_numerics *n, float x)
{
    switch (n->router_sigmoid ? n->router_sigmoid : MOEBIT_ROUTER_SIGMOID_EXACT) {
    case MOEBIT_ROUTER_SIGMOID_TANH:
        return 0.5f * oracle_function(MOEBIT_FUNCTION_TANH, 0.5f * x) + 0.5f;
    case MOEBIT_ROUTER_SIGMOID_TANH_APPROX:
        return fmaf(oracle_function(MOEBIT_FUNCTION_TANH_APPROX, 0.5f * x), 0.5f, 0.5f);
    case MOEBIT_ROUTER_SIGMOID_EXP:
        return divide(n, 1, 1 + exp_approx(-x));
    case MOEBIT_ROUTER_SIGMOID_EXACT:
        return 1 / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -x));
    }
    oracle_unknown("router_sigmoid", (int)n->router_sigmoid);
}

static float sqrt_softplus(float x)
{
    MPFR_DECL_INIT(y, 160);
    mpfr_set_flt(y, x, MPFR_RNDN);
    if (x < 1000) { /* above, it is x to every digit */
        mpfr_exp(y, y, MPFR_RNDN);
        mpfr_log1p(y, y, MPFR_RNDN);
    }
    return sqrtf(mpfr_get_flt(y, MPFR_RNDN));
}

static float logit_of(const moebit_route_args *args, int64_t token, int expert)
{
    float logit = get(args->logits, token, expert), cap = args->logit_softcap;
    if (args->logit_scale != 1)
        logit = stored_as(MOEBIT_PRECISION_F32, logit * args->logit_scale);
    if (cap == 0)
        return logit;
    return stored_as(MOEBIT_PRECISION_F32,
                     cap * oracle_function(MOEBIT_FUNCTION_TANH, logit / cap));
}

/* The table's row instead of a choice, from experts that are still in their own order. */
static ranked *look_up(const moebit_route_args *args, int64_t token, const ranked *experts,
                       int count)
{
    ranked *chosen = scratch((size_t)args->top_k * sizeof *chosen);
    float row = get(args->token_ids, 0, token);
    for (int k = 0; k < args->top_k; k++) {
        float id = row >= 0 && row < (float)rows_of(args->hash_table)
                       ? get(args->hash_table, (int64_t)row, k)
                       : -1;
        chosen[k] = id >= 0 && id < (float)count ? experts[(int)id] : (ranked){0, 0, -1};
    }
    return chosen;
}

static float sum_of_scores(const ranked *experts, int count, moebit_sum_order order)
{
    float lanes[32] = {0};
    for (int i = 0; i < count; i++)
        lanes[order == MOEBIT_SUM_ORDER_SLOT ? 0 : i % 32] += experts[i].score;
    return butterfly(lanes, false);
}

static void softmax(const moebit_numerics *n, ranked *experts, int count, moebit_sum_order order)
{
    float largest = -INFINITY;
    for (int i = 0; i < count; i++)
        largest = fmaxf(largest, experts[i].score);
    for (int i = 0; i < count; i++) {
        float x = experts[i].score - largest;
        experts[i].score = n->router_exp == MOEBIT_ACCURACY_APPROX
                               ? exp_approx(x)
                               : oracle_function(MOEBIT_FUNCTION_EXP, x);
    }
    float sum = sum_of_scores(experts, count, order);
    for (int i = 0; i < count; i++)
        experts[i].score = n->softmax == MOEBIT_SOFTMAX_RECIPROCAL
                               ? experts[i].score * divide(n, 1, sum)
                               : divide(n, experts[i].score, sum);
}

static void mask_groups(const moebit_route_args *args, ranked *experts, int count)
{
    int size = count / args->n_group;
    bool two_keys = args->method == MOEBIT_ROUTING_DEEPSEEK_V3 || args->routing_bias.dtype;
    if (args->group_keys)
        two_keys = args->group_keys == 2;
    ranked *groups = scratch((size_t)args->n_group * sizeof *groups);
    for (int g = 0; g < args->n_group; g++) {
        ranked *members = experts + g * size;
        qsort(members, (size_t)size, sizeof *members, best_first);
        float score = two_keys && size > 1 ? members[0].key + members[1].key : members[0].key;
        groups[g] = (ranked){stored_as(args->numerics->score_type, score), 0, g};
    }
    qsort(groups, (size_t)args->n_group, sizeof *groups, best_first);
    for (int place = args->topk_group; place < args->n_group; place++)
        for (int i = 0; i < size; i++)
            experts[groups[place].index * size + i].key = -INFINITY;
}

static float normalized(const moebit_numerics *n, moebit_normalize usual, float s, float sum,
                        float c)
{
    moebit_normalize order = n->normalize ? n->normalize : usual;
    if (order == MOEBIT_NORMALIZE_FACTOR_FIRST)
        return s * divide(n, c, sum + 1e-20f);
    if (order == MOEBIT_NORMALIZE_DIVIDE_FIRST)
        return divide(n, s, sum <= 0 ? 1 : sum) * c;
    return divide(n, s * c, sum + 1e-20f);
}

static float weight_of(const moebit_route_args *args, moebit_routing_method method, float s,
                       float sum)
{
    const moebit_numerics *n = args->numerics;
    float c = args->routed_scaling_factor;
    switch (method) {
    case MOEBIT_ROUTING_LLAMA4:
    case MOEBIT_ROUTING_TOPK_SIGMOID:
        return sigmoid(n, s);
    case MOEBIT_ROUTING_RENORMALIZE_NAIVE:
        return normalized(n, MOEBIT_NORMALIZE_DIVIDE_FIRST, s, sum, 1);
    case MOEBIT_ROUTING_SIGMOID_RENORM:
        return args->renormalize ? divide(n, s, fmaxf(sum, 1e-20f)) : s;
    case MOEBIT_ROUTING_DEEPSEEK_V3:
    case MOEBIT_ROUTING_MINIMAX2:
    case MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID_RENORM:
        return normalized(n, MOEBIT_NORMALIZE_SCALE_FIRST, s, sum, c);
    case MOEBIT_ROUTING_GROUPED_TOPK:
        return args->renormalize ? normalized(n, MOEBIT_NORMALIZE_DIVIDE_FIRST, s, sum, c) : s * c;
    case MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID:
        return s * c;
    case MOEBIT_ROUTING_DEFAULT:
    case MOEBIT_ROUTING_RENORMALIZE:
    case MOEBIT_ROUTING_TOPK:
    case MOEBIT_ROUTING_SIGMOID:
        return s;
    }
    oracle_unknown("routing_method", (int)method);
}

static bool is_one_of(moebit_routing_method method, unsigned set)
{
    return set >> method & 1;
}

#define METHOD(name) (1u << MOEBIT_ROUTING_##name)

static void route_token(const moebit_route_args *args, int64_t token, ranked *experts, int count)
{
    const moebit_numerics *n = args->numerics;
    moebit_routing_method method = args->method;
    if (method == MOEBIT_ROUTING_RENORMALIZE_NAIVE &&
        n->naive_softmax == MOEBIT_NAIVE_SOFTMAX_CHOSEN)
        method = MOEBIT_ROUTING_RENORMALIZE;
    unsigned general = METHOD(GROUPED_TOPK), by_sigmoid = args->scoring == MOEBIT_SCORING_SIGMOID;
    unsigned on_logits = METHOD(LOGIT_BIAS_SIGMOID_RENORM) | METHOD(LOGIT_BIAS_SIGMOID);
    bool roots = is_one_of(method, general) && args->scoring == MOEBIT_SCORING_SQRTSOFTPLUS;
    bool softmaxes = is_one_of(method, METHOD(DEFAULT) | METHOD(RENORMALIZE_NAIVE) |
                                           general * (args->scoring == MOEBIT_SCORING_SOFTMAX));
    bool sigmoids =
        is_one_of(method, METHOD(DEEPSEEK_V3) | METHOD(SIGMOID_RENORM) | METHOD(MINIMAX2) |
                              METHOD(SIGMOID) | general * by_sigmoid);
    bool biased = args->routing_bias.dtype &&
                  is_one_of(method, METHOD(DEEPSEEK_V3) | METHOD(MINIMAX2) | general | on_logits);

    for (int e = 0; e < count; e++)
        experts[e] = (ranked){0, logit_of(args, token, e), e};
    if (softmaxes)
        softmax(n, experts, count, MOEBIT_SUM_ORDER_BUTTERFLY);
    for (int e = 0; e < count; e++) {
        float s = experts[e].score;
        if (softmaxes || sigmoids)
            s = stored_as(n->score_type, sigmoids ? sigmoid(n, s) : s);
        if (roots)
            s = stored_as(n->score_type, sqrt_softplus(s));
        experts[e].key = experts[e].score = s;
        if (biased)
            experts[e].key = stored_as(n->score_type,
                                       s + stored_as(n->bias_type, get(args->routing_bias, 0, e)));
    }
    if (args->n_group > 1 && is_one_of(method, METHOD(DEEPSEEK_V3) | general))
        mask_groups(args, experts, count);
    if (args->hash_table.dtype)
        experts = look_up(args, token, experts, count);
    else
        qsort(experts, (size_t)count, sizeof *experts, best_first);
    for (int k = 0; is_one_of(method, on_logits) && k < args->top_k; k++)
        experts[k].score = stored_as(n->score_type, sigmoid(n, experts[k].score));

    if (method == MOEBIT_ROUTING_RENORMALIZE)
        softmax(n, experts, args->top_k, n->sum_order);
    float sum = sum_of_scores(experts, args->top_k, n->sum_order);
    for (int k = 0; k < args->top_k + args->num_shared_experts; k++) {
        bool routed = k < args->top_k;
        set(args->topk_ids, token, k, (float)(routed ? experts[k].index : count + k - args->top_k));
        float weight = !routed;
        if (routed && experts[k].index >= 0) {
            weight = weight_of(args, method, experts[k].score, sum);
            if (args->per_expert_scale.dtype)
                weight *= get(args->per_expert_scale, 0, experts[k].index);
        }
        set(args->topk_weights, token, k, stored_as(n->weights_type, weight));
    }
}

void oracle_route(const moebit_route_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("routing_method", (int)args->method);
    oracle_require("scoring", (int)args->scoring);
    int count = (int)cols_of(args->logits);
    ranked *experts = scratch((size_t)count * sizeof *experts);
    for (int64_t token = 0; token < rows_of(args->logits); token++)
        route_token(args, token, experts, count);
}
