/* From a stage result to its verdict, its causes and its description. */
#ifndef MOEBIT_JUDGE_ASSESSMENT_H
#define MOEBIT_JUDGE_ASSESSMENT_H

#include "validate/judge/recompute.h"

#define MOEBIT_MAX_CAUSES 5
#define MOEBIT_ROWS_FOR_STATISTICS 6
#define MOEBIT_FAR_OCTAVES 4 /* a scale that is so far off saturates h */

/* score.c. The elements of w2 that a token of a layer meets; 0 for any other result. */
double moebit_weights_of_a_token(const moebit_stage_result *result);

/* Whether one token takes so long that a search has to choose what it tries. */
bool moebit_is_large(const moebit_stage_result *result);

/* variants.c. Moves the hypothesis to the numerics nearest the stored result. A brief search tries
 * only the choices that matter most. */
moebit_hypothesis_score moebit_find_nearest(const moebit_stage_result *result,
                                            moebit_hypothesis *hypothesis, bool brief);

/* In a large layer, moves it to roundings of the activation that pass the screen, if any do. */
bool moebit_find_roundings(const moebit_stage_result *result, moebit_hypothesis *hypothesis);

/* The nearest numerics, less the choices that bring the result nearer by no more than chance. */
moebit_numerics moebit_without_noise(const moebit_stage_result *result,
                                     const moebit_numerics *start, const moebit_numerics *nearest);

/* Whether a preset is moebit's own, or that of a kernel which has a layer in the case's formats. */
bool moebit_preset_suits(const moebit_stage_result *result, moebit_preset preset);

/* A preset with what the case holds put back. False if the two do not go together. */
bool moebit_preset_as_stated(const moebit_judge_state *judge, moebit_preset preset,
                             moebit_numerics *numerics);

/* Whether the tokens' quantizer, or the intermediate's, chooses between scales for 4 and 6. */
bool moebit_is_4over6(const moebit_numerics *numerics, bool of_intermediate);
const char *moebit_numerics_text(moebit_judge_state *judge, const moebit_numerics *numerics);

/* ties.c. Where a near-tie in routing explains a token better, nudges its logits in the stage
 * result's inputs. Gives the number of such tokens. */
int64_t moebit_break_ties(moebit_stage_result *result, const moebit_hypothesis *nearest,
                          const moebit_row_error *row_errors);

/* verdict.c */

/* What a correct kernel may leave in a row, as distances. */
typedef struct moebit_allowance {
    float distance;
    float excess;  /* what is left, or the cost of the flips, over its limit: the larger */
    float cost;    /* the second of those, or the same for their slope */
    float unseen;  /* how far the activations may have moved without being told from noise */
    float lumps;   /* the part of it that may lie in one direction */
    float flipped; /* what flipped codes typically add, before they are taken out */
    int64_t flips; /* that were taken out */
    bool changed;  /* also by a scale that has moved */
    bool peaked;   /* some element's error is too large on its own */
    bool examined; /* for flipped codes */
    bool crowded;  /* its token has too many ties to be sure of */
} moebit_allowance;

static inline bool moebit_is_within(const moebit_allowance *allowance)
{
    return allowance->excess <= 1 && !allowance->peaked;
}

typedef struct moebit_assessment {
    moebit_numerics stated; /* where the search started */
    moebit_hypothesis nearest;
    moebit_numerics named; /* the same without the choices that are noise */
    moebit_verdict verdict;
    moebit_tensor expected;
    moebit_row_error *row_errors; /* by row */
    moebit_tensor explained;      /* `expected` with the flipped codes that were found */
    moebit_row_error *left;       /* by row: against that */
    moebit_allowance *allowances; /* by row */
    bool *wrong;                  /* by row */
    int64_t wrong_rows, ties, flips;
    float median, worst; /* of `row_errors` */
    float worst_left;
    float slope;  /* the median row's */
    float noise;  /* the distance that a typical row of a correct result may have */
    float hidden; /* the furthest that a fault could have moved a row that passes */
    bool suspect; /* within the limits, but a fault may explain it better */
    bool strict;  /* no correct kernel gives another value */
    bool spread;  /* in most rows, noise falls on all columns alike */
    bool truncated;
    bool cut_short;    /* more rows may be wrong than were examined */
    bool same_bits;    /* as the nearest variant */
    char pattern[256]; /* a shape that the errors have, or "" */
    char origin[128];  /* the channels or the expert that they come from, or "" */
} moebit_assessment;

/* Starts from `assessment->stated`. */
void moebit_assess(moebit_stage_result *result, moebit_assessment *assessment);

/* flips/explain.c. Fills in `explained`, `left` and the allowances. False if the result is of a
 * kind whose flipped codes cannot be told apart. `floor` is the distance that needs no explaining.
 */
bool moebit_explain(const moebit_stage_result *result, moebit_assessment *assessment, float floor);

/* noise.c. Fills in the allowances of any other result, by disturbing its computation. */
void moebit_measure_slack(const moebit_stage_result *result, moebit_assessment *assessment,
                          float floor);

bool moebit_is_lone_quantizer(const moebit_stage_result *result);

/* Moves to the numerics that are nearest once the quantizer's ties lean one way, if those are
 * nearer. Otherwise the ties would choose the recipe, and not what tells recipes apart. Whether it
 * moved. */
bool moebit_lean_nearest(const moebit_stage_result *result, moebit_assessment *assessment);

bool moebit_is_promised_strict(const moebit_stage_result *result);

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
