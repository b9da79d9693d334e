/* A layer on which every correct kernel gives the same bits.
 *
 * The requantizer erases any error that crosses no rounding boundary. So the weights of w13 are
 * redrawn until every h is clear of the boundaries, and everything after h is exact: each output
 * is one element of h times powers of two. For a redraw to move one token only, a token is zero
 * outside its own one or two runs of 16 columns. */
#ifndef MOEBIT_VALIDATE_GENERATE_STRICT_STRICT_H
#define MOEBIT_VALIDATE_GENERATE_STRICT_STRICT_H

#include "validate/generate/data_kinds.h"
#include "validate/generate/matrix.h"
#include "validate/ops/moe/moe.h"

#define MOEBIT_RUN 16
#define MOEBIT_MAX_PATTERNS 64

/* A token as it is once quantized. Token t has pattern t % pattern_count. */
typedef struct moebit_pattern {
    int64_t starts[2];
    float values[2][MOEBIT_RUN];
} moebit_pattern;

typedef struct moebit_strict {
    moebit_generator *generator;
    moebit_layer_arguments *layer;
    moebit_format act_format;
    int64_t hidden, intermediate;
    int64_t experts; /* in the weights */
    int64_t halves;
    /* h keeps 8 bits, or its largest element becomes an fp32 scale. Rounding gate and up to BF16
     * would then show, so they are exact in BF16. */
    bool fine;
    bool narrow_sums;   /* the case says that slices of K are added in BF16 */
    bool pow2_scales;   /* of fp8_block activations */
    bool four_over_six; /* for h */
    bool on_grid;       /* the tokens, so that no other scale of a block has less error */
    float h_range; /* with per-token scales: the largest element times the largest block scale */
    float factor;  /* what the output is multiplied by, beyond powers of two */
    float x_decode, h_decode;

    int run_length, run_count, pattern_count;
    bool ballast; /* the first and last run of every token are large, and cancel */
    moebit_pattern patterns[MOEBIT_MAX_PATTERNS];

    moebit_matrix w13;
    float element_gain;  /* a weight's element is an E2M1 value times this */
    float (*globals)[3]; /* each expert's decode scales of gate, up and down */
    moebit_tensor bias;  /* F32, or absent */
} moebit_strict;

/* Whether a largest element becomes an fp32 scale. */
static inline bool moebit_has_float_scales(moebit_format format)
{
    return moebit_scales_type_of(format) == MOEBIT_SCALES_F32 && !moebit_has_global_scale(format);
}

/* tokens.c. Lays out the patterns and adds x. */
void moebit_make_strict_tokens(moebit_strict *strict);

/* weights.c */
void moebit_make_strict_weights(moebit_strict *strict);
void moebit_store_strict_weights(moebit_strict *strict); /* in the case's terms and layout */

/* search.c. Redraws the weights that one pattern meets in one expert. `gain` multiplies
 * its sums. */
void moebit_search_route(moebit_strict *strict, const moebit_pattern *pattern, int64_t expert,
                         float gain);

#endif
