/* Every routing method, described once. */
#ifndef MOEBIT_COMMON_OPTIONS_ROUTING_METHODS_H
#define MOEBIT_COMMON_OPTIONS_ROUTING_METHODS_H

#include "moebit/route.h"

typedef enum moebit_score {
    MOEBIT_SCORE_LOGIT,
    MOEBIT_SCORE_SIGMOID,
    MOEBIT_SCORE_SOFTMAX,
    MOEBIT_SCORE_SQRTSOFTPLUS,
    MOEBIT_SCORE_LATE_SIGMOID, /* the logit for choosing, and its sigmoid for weighting */
} moebit_score;

typedef enum moebit_weight_rule {
    MOEBIT_WEIGHT_SCORE,
    MOEBIT_WEIGHT_SIGMOID,
    MOEBIT_WEIGHT_SOFTMAX,     /* over the chosen */
    MOEBIT_WEIGHT_SCALED,      /* s * c */
    MOEBIT_WEIGHT_NORMALIZED,  /* as `normalize` says */
    MOEBIT_WEIGHT_FLOORED_SUM, /* s / max(sum, 1e-20) */
} moebit_weight_rule;

/* The arguments that only some methods read. */
enum {
    MOEBIT_METHOD_GROUPS = 1 << 0, /* n_group and topk_group */
    MOEBIT_METHOD_BIAS = 1 << 1,
    MOEBIT_METHOD_FACTOR = 1 << 2,
    MOEBIT_METHOD_RENORMALIZE = 1 << 3,
    MOEBIT_METHOD_SCORING = 1 << 4, /* and group_keys and hash_table */
};

typedef struct moebit_method_traits {
    moebit_score score;
    moebit_weight_rule weight_rule;
    unsigned reads;
} moebit_method_traits;

/* X(value, name, score, weight rule, the arguments that it reads) */
#define MOEBIT_ROUTING_METHODS(X)                                                           \
    X(DEFAULT, "default", SOFTMAX, SCORE, 0)                                                \
    X(RENORMALIZE, "renormalize", LOGIT, SOFTMAX, 0)                                        \
    X(DEEPSEEK_V3, "deepseek_v3", SIGMOID, NORMALIZED,                                      \
      MOEBIT_METHOD_GROUPS | MOEBIT_METHOD_BIAS | MOEBIT_METHOD_FACTOR)                     \
    X(LLAMA4, "llama4", LOGIT, SIGMOID, 0)                                                  \
    X(RENORMALIZE_NAIVE, "renormalize_naive", SOFTMAX, NORMALIZED, 0)                       \
    X(TOPK, "topk", LOGIT, SCORE, 0)                                                        \
    X(SIGMOID_RENORM, "sigmoid_renorm", SIGMOID, FLOORED_SUM, MOEBIT_METHOD_RENORMALIZE)    \
    X(MINIMAX2, "minimax2", SIGMOID, NORMALIZED, MOEBIT_METHOD_BIAS | MOEBIT_METHOD_FACTOR) \
    X(SIGMOID, "sigmoid", SIGMOID, SCORE, 0)                                                \
    X(TOPK_SIGMOID, "topk_sigmoid", LOGIT, SIGMOID, 0)                                      \
    X(GROUPED_TOPK, "grouped_topk", SOFTMAX, NORMALIZED,                                    \
      MOEBIT_METHOD_GROUPS | MOEBIT_METHOD_BIAS | MOEBIT_METHOD_FACTOR |                    \
          MOEBIT_METHOD_RENORMALIZE | MOEBIT_METHOD_SCORING)                                \
    X(LOGIT_BIAS_SIGMOID_RENORM, "logit_bias_sigmoid_renorm", LATE_SIGMOID, NORMALIZED,     \
      MOEBIT_METHOD_BIAS | MOEBIT_METHOD_FACTOR)                                            \
    X(LOGIT_BIAS_SIGMOID, "logit_bias_sigmoid", LATE_SIGMOID, SCALED,                       \
      MOEBIT_METHOD_BIAS | MOEBIT_METHOD_FACTOR)

#define MOEBIT_METHOD_CASE(value, name, score_name, rule, arguments) \
    case MOEBIT_ROUTING_##value:                                     \
        traits.score = MOEBIT_SCORE_##score_name;                    \
        traits.weight_rule = MOEBIT_WEIGHT_##rule;                   \
        traits.reads = arguments;                                    \
        break;

/* A switch, so that the compiler names a method that lacks its row. */
static inline moebit_method_traits moebit_method_traits_of(moebit_routing_method method)
{
    moebit_method_traits traits = {MOEBIT_SCORE_LOGIT, MOEBIT_WEIGHT_SCORE, 0};
    switch (method) {
        MOEBIT_ROUTING_METHODS(MOEBIT_METHOD_CASE) /* NOLINT(bugprone-branch-clone) */
    }
    return traits;
}

static inline bool moebit_method_reads(moebit_routing_method method, unsigned arguments)
{
    return (moebit_method_traits_of(method).reads & arguments) != 0;
}

#endif
