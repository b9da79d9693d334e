/* An expert's scales and constants as the caller gives them. */
#ifndef MOEBIT_COMMON_WEIGHTS_GIVEN_SCALES_H
#define MOEBIT_COMMON_WEIGHTS_GIVEN_SCALES_H

#include "common/weights/weights.h"

enum {
    GATE,
    UP
};

/* What is given for one expert, in the caller's terms. */
typedef struct given_scales {
    float w13[2], w2[2];         /* global scales, or alphas, or trtllm's scalars */
    float input13[2], input2[2]; /* input scales, or encode multipliers */
    float up_scalar[2];          /* trtllm's output1_scale_scalar */
    float token_base[2];         /* or 0 */
    float alpha[2], beta[2], limit[2], situ_beta[2], situ_linear_beta[2];
} given_scales;

/* An entry for each expert that is kept, for the caller to free(); NULL on failure. */
given_scales *moebit_read_scales(moebit_context *context, const moebit_weights_source *source);

#endif
