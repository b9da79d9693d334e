/* Explaining flipped codes.
 *
 * A correct kernel's activations differ from ours by a few BF16 roundings. That changes nothing in
 * most elements of h, and a whole step in those that lie near a tie. Each such flip adds a known
 * multiple of a column of w2 to the result. So the flips can be fitted and taken out, and what is
 * left is held to the size of plain roundings. */
#ifndef MOEBIT_VALIDATE_JUDGE_FLIPS_FLIPS_H
#define MOEBIT_VALIDATE_JUDGE_FLIPS_FLIPS_H

#include "validate/judge/recompute.h"

#define MOEBIT_BLOCK_SCALES 7   /* that a block may have, ours first */
#define MOEBIT_OTHER_SCALES 2   /* beside ours, where scales are bytes */
#define MOEBIT_MOST_SHARING 512 /* elements whose scale is fitted */
#define MOEBIT_CODES                                                            \
    3 /* that an element may have under a scale: the nearest and its neighbours \
       */

/* Relative to the largest of a row, its terms and their products. Operands, rows and weights in
 * BF16 give 0.004 together. */
#define MOEBIT_ROUNDINGS 0.006

/* trace.c */

typedef struct moebit_other_scale {
    float scale;    /* 0 if there is none */
    float distance; /* in spreads, from our activations to some that get this scale */
} moebit_other_scale;

/* The intermediates of the tokens in focus, and how far a correct kernel's may lie from them. */
typedef struct moebit_trace {
    moebit_fault_model recorder; /* first: the recomputation leads back here through it */
    moebit_stage_result result;
    moebit_recomputation run;
    moebit_file *inputs[MOEBIT_STEP_NORM]; /* of each step that was run */
    int64_t routes, channels;
    int64_t *experts;  /* by route: its index in the stored weights, or -1 */
    float *units;      /* by route: from the activation to the decoded h */
    float *activation; /* [routes, channels] */
    moebit_blocks h;
    float *decoded;    /* h, without any global scale */
    float *sum_errors; /* [routes, columns of gemm1]: variances; NULL if gemm1 is given */
    float *spread;     /* [routes, channels]: a generous standard deviation of the activation */
    moebit_other_scale (*other_scales)[MOEBIT_OTHER_SCALES]; /* by block */
} moebit_trace;

/* Runs `result` on the tokens in `focus`. Release the trace whether or not it succeeds. */
bool moebit_trace_layer(moebit_trace *trace, const moebit_stage_result *result,
                        const moebit_numerics *numerics, bool *focus);
void moebit_trace_release(moebit_trace *trace);

/* Runs a step again with one input replaced, and gives a result as F32, or NULL. */
float *moebit_trace_with(moebit_trace *trace, moebit_judge_step step, const char *input,
                         moebit_tensor value, const char *output, moebit_pool *pool);

/* Whether h has a scale in fp32 that follows a maximum, and so moves with every rounding. */
bool moebit_has_moving_scale(const moebit_trace *trace);

/* The relative spread of that scale, or 0. */
float moebit_scale_spread(const moebit_trace *trace, int64_t route, int64_t channel);

/* choices.c */

/* An element of h that may be another. A cost is minus the logarithm of the odds against the
 * likeliest choice, and infinite for a choice that no correct kernel makes. */
typedef struct moebit_doubt {
    int64_t channel;
    float changes[MOEBIT_BLOCK_SCALES][MOEBIT_CODES];
    float costs[MOEBIT_BLOCK_SCALES][MOEBIT_CODES];
    float scale_costs[MOEBIT_BLOCK_SCALES];
    int32_t group;          /* in the first of those that share a doubtful scale: their number */
    int32_t scale;          /* likewise: the choice so far */
    float change, cost;     /* of the choice so far */
    float size;             /* the squared norm of `direction` */
    const float *direction; /* what a change of 1 adds to the row */
} moebit_doubt;

/* What correct kernels may add to a row. All but the cost are variances. */
typedef struct moebit_noise {
    double flips;          /* from the doubts */
    double cost;           /* what their choices cost on average */
    double spread;         /* of the activations, were they not quantized */
    double smooth;         /* from changes that are too small or too many to be fitted */
    double smooth_squares; /* the sum of the squares of that one's terms */
} moebit_noise;

/* Lists the doubts of a route, at most one for each channel, and adds to `noise`. `sizes` has the
 * squared norm of each channel's direction. A change whose square is below `least` is no doubt. */
int64_t moebit_list_doubts(const moebit_trace *trace, int64_t route, const float *sizes,
                           double least, moebit_doubt *doubts, moebit_noise *noise);

/* fit.c. Makes the choices that leave least of `error`, and takes them out of it. */
void moebit_fit_doubts(moebit_doubt *doubts, int64_t count, float *error, int64_t cols);

/* The same where the row is h itself, so that the directions are not needed. */
void moebit_match_doubts(moebit_doubt *doubts, int64_t count, float *error);

float moebit_dot_floats(const float *a, const float *b, int64_t count);

/* down.c */

/* How a change in h reaches the rows of GEMM2 or of the sum. */
typedef struct moebit_down {
    moebit_trace *trace;
    moebit_context *plain; /* keeps weights unpacked */
    int64_t cols;
    float *rows, *biases; /* [routes, cols]: GEMM2's rows, and the same for an h of zeros */
    float *factors;       /* by route: from its row to the result */
    float *matrix;        /* [cols, channels]: the w2 that was read last */
    float *sizes;         /* by channel: the squared norms of its columns */
    float *products;      /* by column of the result: the root sum of squares of its products */
} moebit_down;

/* False if the result is no weighted sum of GEMM2's rows. Release it in any case. */
bool moebit_down_open(moebit_down *down, moebit_trace *trace);
void moebit_down_release(moebit_down *down);

/* Reads the route's w2, and gives the factor from its products to the result; 0 if it has none. */
float moebit_down_read(moebit_down *down, int64_t route);

/* The w2 of a case's first expert, decoded without its global scale, or NULL. */
const float *moebit_read_w2(moebit_judge_state *judge, const moebit_file *inputs, int64_t rows,
                            int64_t cols);

#define MOEBIT_SETTLEMENTS 8

/* token_ties.c. Makes some of `settled`, which come zeroed, start from a likely choice of the codes
 * of x. That is for those of `tokens` that have ties; the others are cleared. Marks as `crowded`
 * those whose ties are too many and too large to be sure of. False if none has ties. `down` is NULL
 * if the rows are h. Close the inputs of `settled` in any case. */
bool moebit_settle_token_ties(const moebit_trace *trace, moebit_down *down, bool *tokens,
                              bool *crowded, moebit_stage_result settled[MOEBIT_SETTLEMENTS],
                              moebit_pool *pool);

/* locate.c. Adds to `text` the channels or the expert that most of a row's error comes from. */
void moebit_locate(moebit_down *down, int64_t row, const float *error, char *text, size_t size);

#endif
