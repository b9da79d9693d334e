/* Whether, where and why someone else's results are wrong, without a tolerance from the caller.
 * Part of the library moebit_tools. */
#ifndef MOEBIT_JUDGE_H
#define MOEBIT_JUDGE_H

#include "moebit/case.h"

typedef struct moebit_judge_options {
    size_t size;
    bool exact;     /* demand the bits of the case's numerics, whatever `compare` says */
    bool no_causes; /* skip the search for the causes of a wrong result */
    /* Optional; called after each computation. `task` is static. */
    void (*progress)(void *user, const char *task, int64_t computations);
    void *user;
} moebit_judge_options;

MOEBIT_API void moebit_judge_defaults(moebit_judge_options *options, size_t size);

/* One stored result, held against the nearest legitimate variant. A row is a token, or a route
 * between the GEMMs. Its distance is |stored - computed| over the larger of their L2 norms. */
typedef struct moebit_finding {
    const char *result; /* without "out." */
    const char *source; /* the stored result that it was computed from, or "inputs" */
    moebit_verdict verdict;
    const char *numerics; /* the nearest variant: a preset, then any "key=value" */
    const char *detail;   /* how it differs and, if it is wrong, where */
    int64_t rows, cols;
    int64_t wrong_rows;
    double median, worst; /* of the rows' distances */
    double slope;         /* <stored, computed> / <computed, computed> */
    /* The largest error in each cell of a grid over the rows and columns, in units of its row's
     * RMS; infinite where only one side is finite. */
    const float *errors;
    int32_t grid_rows, grid_cols;
} moebit_finding;

/* A catalogued fault that brings the computed result nearer to the stored one. */
typedef struct moebit_cause {
    const char *id;    /* "L1" */
    const char *stage; /* where it was put in */
    const char *description;
    double distance;     /* the mean that is left, over the rows that were examined */
    bool reproduces;     /* what is left is within the noise; otherwise it explains only a part */
    bool circumstantial; /* it tells which tokens are wrong, but not their values */
} moebit_cause;

/* Made by the library, which owns all that it points to. */
typedef struct moebit_judgement {
    moebit_verdict verdict;
    const char *stage;    /* the first wrong or undecided result, without "out."; else NULL */
    const char *numerics; /* those that give the bits, or else the nearest */
    const char *detail;
    const moebit_finding *const *findings; /* in the order of the stages; none if identical */
    int32_t finding_count;
    const moebit_cause *const *causes; /* likeliest first */
    int32_t cause_count;
} moebit_judgement;

/* A case with a `compare` rule must also pass moebit_case_check. A result is searched for a
 * legitimate variant that explains it. `options` may be NULL. A wrong result is a verdict and not
 * a failure; on failure `*judgement` is NULL. */
MOEBIT_API moebit_status moebit_judge(moebit_context *context, const moebit_file *file,
                                      const moebit_judge_options *options,
                                      moebit_judgement **judgement, moebit_error *error);

/* NULL is allowed. */
MOEBIT_API void moebit_judgement_destroy(moebit_judgement *judgement);

/* Writes one self-contained page on `count` judgements, each under its title. For a case that was
 * not judged, pass one that is zero but for its `detail`. */
MOEBIT_API moebit_status moebit_judgement_save_html(const moebit_judgement *const *judgements,
                                                    const char *const *titles, size_t count,
                                                    const char *path, moebit_error *error);

#endif
