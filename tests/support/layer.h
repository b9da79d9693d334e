/* Small layers with random weights, and runs of them that keep every intermediate. */
#ifndef TESTS_SUPPORT_LAYER_H
#define TESTS_SUPPORT_LAYER_H

#include "tests/support/tensors.h"

enum {
    LAYER_EXPERTS = 4,
    LAYER_TOKENS = 5,
    LAYER_TOP_K = 3
};

typedef struct layer {
    moebit_weights_args weights;
    moebit_moe_args moe;
} layer;

typedef struct format_pair {
    moebit_format weights, activations;
    bool per_token_scale;
} format_pair;

enum {
    FORMAT_PAIRS = 12
};
extern const format_pair format_pairs[FORMAT_PAIRS]; /* NVFP4 x NVFP4 is the first */

/* In checkpoint terms, with biases and given routes, of which some are not local. */
layer new_layer(format_pair pair, moebit_activation activation);
layer new_sized_layer(format_pair pair, moebit_activation activation, int64_t hidden,
                      int64_t width);

/* Replaces the tokens and their routes. */
layer with_tokens(layer l, int64_t tokens);

int64_t hidden_size(const layer *l);
int64_t intermediate_size(const layer *l);

/* Fresh tensors for y and all intermediates. */
layer with_layer_outputs(layer l, const char *numerics);

/* Prepares the weights and runs the arguments as they are. */
void run_in_place(const layer *l);

/* The two above. */
layer run_layer(layer l, const char *numerics);

/* Stage by stage. */
void assert_same_layer(layer got, layer want);

#endif
