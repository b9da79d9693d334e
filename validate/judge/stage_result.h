/* One stored result with what it should follow from. */
#ifndef MOEBIT_VALIDATE_JUDGE_STAGE_RESULT_H
#define MOEBIT_VALIDATE_JUDGE_STAGE_RESULT_H

#include "validate/judge/blocks.h"

typedef struct moebit_stage_result {
    moebit_judge_state *judge;
    moebit_file *inputs;
    const moebit_file *file; /* stored results in the library's own layout */
    const char *name;        /* "out.y" */
    const char *source;
    moebit_judge_step first, last; /* routing is always done, and counts only if it is the first */
    moebit_dtype dtype;            /* the narrowest that holds the stored values */
    moebit_tensor actual;          /* the stored values: F32 [rows, cols] */
    const float *magnitudes;       /* optional: what errors are relative to, if not the values */
    const struct moebit_row_error
        *row_errors;                /* by row: to the nearest variant, once that is known */
    struct moebit_fault_note *note; /* optional: where the model that is being tried may write */
    moebit_tensor row_map;          /* optional: where the kernel stored the row of each route */
    bool rounded_tokens;            /* x was computed, so a kernel's may be a few roundings off */
    int64_t tokens, rows, cols;
    bool *focus;        /* by token: those that a search looks at */
    bool focused;       /* whether only those are computed and measured */
    bool heaviest_only; /* and of each only the route with the largest weight */
} moebit_stage_result;

/* The format of a quantized result, or none. */
moebit_format moebit_result_format(const moebit_stage_result *result);
moebit_blocks moebit_result_blocks(const moebit_stage_result *result, const moebit_file *results);

/* The stage result's result in `results` as F32 [rows, cols]: decoded, and routes by rising id. */
moebit_tensor moebit_result_values(const moebit_stage_result *result, const moebit_file *results,
                                   moebit_pool *pool);

#define MOEBIT_ALL_NONFINITE 2.0f

typedef struct moebit_row_error {
    float distance; /* 1 plus the share of such elements, if only one side is finite somewhere */
    float peak;     /* the largest error beyond an element's own rounding, over the row's RMS */
    float slope;
    float rms;
    float octaves;  /* between the two norms, if neither is 0 */
    bool nonfinite; /* on one side only */
} moebit_row_error;

moebit_row_error moebit_measure_row(const moebit_stage_result *result, const float *expected,
                                    const float *actual, int64_t row);

static inline int64_t moebit_token_of(const moebit_stage_result *result, int64_t row)
{
    return row / (result->rows / result->tokens);
}

static inline bool moebit_in_focus(const moebit_stage_result *result, int64_t row)
{
    return !result->focused || result->focus[moebit_token_of(result, row)];
}

/* What a row is: "token", "route" or "row". */
const char *moebit_row_unit(const moebit_stage_result *result);

/* Whether every stored value of these rows is zero. */
bool moebit_stored_zeros(const moebit_stage_result *result, int64_t first, int64_t end);

/* The row with the largest distance. */
int64_t moebit_worst_row(const moebit_stage_result *result, const moebit_row_error *row_errors);

/* Sorts `values`. */
float moebit_median(float *values, int64_t count);

#endif
