/* From a stage result to its verdict, its causes and its description. */
#ifndef MOEBIT_JUDGE_ASSESSMENT_H
#define MOEBIT_JUDGE_ASSESSMENT_H

#include "validate/judge/recompute.h"

#define MOEBIT_MAX_CAUSES 5
#define MOEBIT_ROWS_FOR_STATISTICS 6

/* variants.c. Moves the hypothesis to the numerics nearest the stored result. A brief search tries
 * only the choices that matter most. */
moebit_hypothesis_score moebit_find_nearest(const moebit_stage_result *result,
                                            moebit_hypothesis *hypothesis, bool brief);
const char *moebit_numerics_text(moebit_judge_state *judge, const moebit_numerics *numerics);

/* ties.c. Where a near-tie in routing explains a token better, nudges its logits in the stage
 * result's inputs. Gives the number of such tokens. */
int64_t moebit_break_ties(moebit_stage_result *result, const moebit_hypothesis *nearest,
                          const moebit_row_error *row_errors);

/* verdict.c */

typedef struct moebit_assessment {
    moebit_numerics stated; /* where the search started */
    moebit_hypothesis nearest;
    moebit_verdict verdict;
    moebit_tensor expected;
    moebit_row_error *row_errors; /* by row */
    bool *wrong;                  /* by row */
    int64_t wrong_rows, ties;
    float median, worst;
    float slope;  /* the median row's */
    float noise;  /* the distance that a typical row of a correct result may have */
    bool suspect; /* within the limits, but a fault may explain it better */
    bool strict;  /* no correct kernel gives another value */
    bool spread;  /* in most rows, noise falls on all columns alike */
    bool truncated;
    char pattern[256]; /* a shape that the errors have, or "" */
} moebit_assessment;

/* Starts from `assessment->stated`. */
void moebit_assess(moebit_stage_result *result, moebit_assessment *assessment);

/* noise.c. Hands over the stage result's values under each perturbation. `of_ties` tells those that
 * only settle the ties of the tokens' quantizer. */
typedef void (*moebit_perturbation_visitor)(void *user, const float *moved, bool of_ties);
void moebit_perturb(const moebit_stage_result *result, const moebit_hypothesis *nearest,
                    moebit_perturbation_visitor visit, void *user);

/* The same for perturbations of about twice the size, which only rare rows of a correct kernel
 * need. */
void moebit_perturb_widely(const moebit_stage_result *result, const moebit_hypothesis *nearest,
                           moebit_perturbation_visitor visit, void *user);

/* Moves to the numerics that are nearest once the quantizer's ties lean one way, if those are
 * nearer. Otherwise the ties would choose the recipe, and not what tells recipes apart. Whether it
 * moved. */
bool moebit_lean_nearest(const moebit_stage_result *result, moebit_assessment *assessment);

/* On strict inputs, marks each row that differs at all. */
void moebit_hold_to_strict(const moebit_stage_result *result, moebit_assessment *assessment);

/* patterns.c. Marks the rows whose errors have a shape that noise has not. `floor` is the distance
 * that mere roundings reach. */
void moebit_find_patterns(const moebit_stage_result *result, moebit_assessment *assessment,
                          float floor);

/* factors.c. Tells in the pattern if the wrong tokens are the right `contributions` of
 * moebit_split_sum under other factors. */
void moebit_find_factors(const moebit_stage_result *result, moebit_assessment *assessment,
                         const moebit_tensor *contributions, const int32_t *ids);

/* report/misplaced.c. Adds to `text` if a wrong row holds right values from elsewhere. */
void moebit_say_misplaced(const moebit_stage_result *result, const moebit_assessment *assessment,
                          int64_t row, char *text, size_t size);

/* truncation.c. Whether the stored values were cut to BF16, and not rounded. */
bool moebit_is_truncated(const moebit_stage_result *result, const moebit_assessment *assessment);

/* Whether they come from additions in BF16, and those of the stated numerics do not. */
bool moebit_is_summed_in_bf16(const moebit_stage_result *result,
                              const moebit_assessment *assessment);

/* causes.c. `exact` says that other bits are a fault in themselves. Gives the number of causes,
 * likeliest first, and the traits of that one. */
int moebit_find_causes(moebit_stage_result *result, const moebit_assessment *assessment, bool exact,
                       moebit_cause causes[MOEBIT_MAX_CAUSES], uint32_t *first_traits);

/* finding.c */
moebit_finding *moebit_describe(const moebit_stage_result *result,
                                const moebit_assessment *assessment);

#endif
