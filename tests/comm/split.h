/* A whole layer, and running it across the ranks. */
#ifndef TESTS_COMM_SPLIT_H
#define TESTS_COMM_SPLIT_H

#include "tests/comm/finalize_args.h"
#include "tests/support/layer.h"

enum {
    EXPERTS = 11, /* routed; no count of ranks above 1 that is tested divides it */
    TOP_K = 4
};

typedef struct whole_layer {
    moebit_weights_args weights;
    moebit_moe_args moe;     /* without route, finalize and y */
    moebit_route_args route; /* used if it has logits */
    moebit_finalize_args finalize;
    int64_t tokens, hidden;
} whole_layer;

void multiply_experts(moebit_weights_args *w, int count);

/* With given routes, some of them -1, and an input scale of its own for every expert. */
whole_layer new_whole_layer(format_pair pair, int shared, int64_t tokens, const char *numerics);

/* On one rank, into the outputs of `finalize`. */
void run_unsplit(const whole_layer *l);

moebit_parallel scheme_of(moebit_scheme scheme);

static inline bool has_own_tokens(moebit_scheme scheme)
{
    return scheme == MOEBIT_SCHEME_EP || scheme == MOEBIT_SCHEME_EP_PER_ROUTE;
}

/* The tokens that a rank is given. Of their own, the second rank has none and the last has most. */
moebit_range tokens_of(moebit_scheme scheme, int64_t tokens, int rank);

/* Starts one rank's part, and keeps its outputs in `got`. Destroy the weights after the wait. */
moebit_status start_split(const whole_layer *l, moebit_parallel parallel, int rank,
                          moebit_weights **weights, moebit_finalize_args *got);

/* Every rank must get its rows of the outputs of `finalize`. */
void assert_split_gives(const whole_layer *l, moebit_parallel parallel);

#endif
