/* A claim is one stored result with what it should follow from. */
#ifndef MOEBIT_JUDGE_CLAIM_H
#define MOEBIT_JUDGE_CLAIM_H

#include "validate/judge/blocks.h"

typedef struct moebit_claim {
    moebit_inquiry *inquiry;
    moebit_file *inputs;
    const moebit_file *stored; /* results in the library's own layout */
    const char *name;          /* "out.y" */
    const char *source;
    moebit_step first, last;       /* routing is always done, and counts only if it is the first */
    moebit_dtype dtype;            /* the narrowest that holds the stored values */
    moebit_tensor theirs;          /* the stored values: F32 [rows, cols] */
    const float *magnitudes;       /* optional: what errors are relative to, if not the values */
    const struct moebit_gap *gaps; /* by row: to the nearest variant, once that is known */
    moebit_tensor row_map;         /* optional: where the kernel stored the row of each route */
    int64_t tokens, rows, cols;
    bool *focus;  /* by token: those that a search looks at */
    bool focused; /* whether only those are computed and measured */
} moebit_claim;

/* The format of a quantized result, or none. */
moebit_format moebit_result_format(const moebit_claim *claim);
moebit_blocks moebit_result_blocks(const moebit_claim *claim, const moebit_file *results);

/* The claim's result in `results` as F32 [rows, cols]: decoded, and routes by rising id. */
moebit_tensor moebit_claim_values(const moebit_claim *claim, const moebit_file *results,
                                  moebit_pool *pool);

#define MOEBIT_ALL_NONFINITE 2.0f

typedef struct moebit_gap {
    float distance; /* 1 plus the share of such elements, if only one side is finite somewhere */
    float peak;     /* the largest error beyond an element's own rounding, over the row's RMS */
    float slope;
    float rms;
    float octaves;  /* between the two norms, if neither is 0 */
    bool nonfinite; /* on one side only */
} moebit_gap;

moebit_gap moebit_row_gap(const moebit_claim *claim, const float *ours, const float *theirs,
                          int64_t row);

static inline int64_t moebit_token_of(const moebit_claim *claim, int64_t row)
{
    return row / (claim->rows / claim->tokens);
}

static inline bool moebit_in_focus(const moebit_claim *claim, int64_t row)
{
    return !claim->focused || claim->focus[moebit_token_of(claim, row)];
}

/* What a row is: "token", "route" or "row". */
const char *moebit_row_unit(const moebit_claim *claim);

/* Whether every stored value of these rows is zero. */
bool moebit_stored_zeros(const moebit_claim *claim, int64_t first, int64_t end);

/* The row with the largest distance. */
int64_t moebit_worst_row(const moebit_claim *claim, const moebit_gap *gaps);

/* Sorts `values`. */
float moebit_median(float *values, int64_t count);

#endif
