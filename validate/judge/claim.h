/* A claim is one stored result with what it should follow from. The judge computes it under many
 * hypotheses, each a choice of numerics and perhaps a fault. */
#ifndef MOEBIT_JUDGE_CLAIM_H
#define MOEBIT_JUDGE_CLAIM_H

#include "validate/judge/blocks.h"

#define MOEBIT_MAX_CAUSES 5
#define MOEBIT_ROWS_FOR_STATISTICS 6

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

typedef struct moebit_trial moebit_trial;

/* A change to the computation: a model of a fault, or a probe of the noise. */
typedef struct moebit_model {
    const char *id;
    uint32_t steps; /* a bit for each step that it changes */
    /* Either may be NULL. They return whether they changed anything. */
    bool (*before)(moebit_trial *trial); /* edits the inputs of that step only */
    bool (*after)(moebit_trial *trial);  /* edits its results */
    float parameter;
    const char *description;
    bool costly; /* tried only if nothing else reproduces the result */
} moebit_model;

typedef struct moebit_hypothesis {
    moebit_numerics numerics;
    const moebit_model *model; /* or NULL */
} moebit_hypothesis;

/* One computation of a claim. */
struct moebit_trial {
    moebit_inquiry *inquiry;
    const moebit_claim *claim;
    moebit_hypothesis hypothesis;
    moebit_step step;
    moebit_file *inputs;  /* of the current step */
    moebit_file *results; /* of all steps so far */
    moebit_pool pool;
    bool reweighted;      /* the current step needs its weights prepared anew */
    bool *excused;        /* by token: the model says that it is wrong, but not how */
    moebit_tensor terms;  /* of moebit_split_sum */
    moebit_tensor values; /* as claim->theirs; absent if the hypothesis does not apply */
};

/* trial.c. Release the trial whether or not it gives values. */
bool moebit_try(const moebit_claim *claim, const moebit_hypothesis *hypothesis,
                moebit_trial *trial);
void moebit_trial_release(moebit_trial *trial);

/* Runs the current step again on `inputs`. False if the library refuses them. */
bool moebit_trial_run(moebit_trial *trial, const moebit_file *inputs, moebit_file *results);

/* Replaces an input with a copy that may be written to: as it is, or widened. */
moebit_tensor moebit_edit(moebit_trial *trial, const char *name);
moebit_tensor moebit_edit_wide(moebit_trial *trial, const char *name);

/* The same for a result of the current step, which is always widened. */
moebit_tensor moebit_edit_result(moebit_trial *trial, const char *name);

/* The results of a step of the layer, ended by NULL. Without "out." they are the next inputs. */
const char *const *moebit_step_results(moebit_step step);

/* Makes the results of `step` what the layer starts from. */
void moebit_feed(moebit_inquiry *inquiry, moebit_file *inputs, const moebit_file *results,
                 moebit_step step);

void moebit_put_numerics(moebit_inquiry *inquiry, moebit_file *file,
                         const moebit_numerics *numerics);

/* Copies the keys that split a layer over ranks, or removes them if `from` is NULL. */
void moebit_put_ranks(moebit_inquiry *inquiry, moebit_file *file, const moebit_file *from);

/* The index in the stored weights of an expert id, or -1. */
int64_t moebit_place_of(moebit_inquiry *inquiry, const moebit_file *inputs, int64_t id);

/* The same for a row between the GEMMs, in a case whose routing is given. */
int64_t moebit_expert_of(moebit_inquiry *inquiry, const moebit_file *inputs, int64_t route);

/* One more than the largest id that the weights may hold. */
int64_t moebit_expert_count(moebit_inquiry *inquiry, const moebit_file *inputs);

/* measure.c */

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

/* Means over the rows in focus; infinite if the hypothesis does not apply. */
typedef struct moebit_score {
    double distance;
    double root;         /* of the distances' square roots, which one bad row cannot swamp */
    bool circumstantial; /* some row was excused, and not reproduced */
} moebit_score;

moebit_score moebit_score_of(const moebit_claim *claim, const moebit_hypothesis *hypothesis);

/* Focuses on as many tokens as are cheap to compute: the worst, and some of the others. */
void moebit_focus_on(moebit_claim *claim, const moebit_gap *gaps);

/* The row with the largest distance. */
int64_t moebit_worst_row(const moebit_claim *claim, const moebit_gap *gaps);

/* Sorts `values`. */
float moebit_median(float *values, int64_t count);

/* variants.c. Moves the hypothesis to the numerics nearest the stored result. A brief search tries
 * only the choices that matter most. */
moebit_score moebit_find_nearest(const moebit_claim *claim, moebit_hypothesis *hypothesis,
                                 bool brief);
const char *moebit_numerics_text(moebit_inquiry *inquiry, const moebit_numerics *numerics);

/* ties.c. Where a near-tie in routing explains a token better, nudges its logits in the claim's
 * inputs. Gives the number of such tokens. */
int64_t moebit_break_ties(moebit_claim *claim, const moebit_hypothesis *nearest,
                          const moebit_gap *gaps);

/* The router's logits as F32 [T, E], or absent. */
moebit_tensor moebit_logits_of(moebit_inquiry *inquiry, moebit_pool *pool,
                               const moebit_file *inputs);

/* verdict.c */

typedef struct moebit_assessment {
    moebit_numerics stated; /* where the search started */
    moebit_hypothesis nearest;
    moebit_verdict verdict;
    moebit_tensor ours;
    moebit_gap *gaps; /* by row */
    bool *wrong;      /* by row */
    int64_t wrong_rows, ties;
    float median, worst;
    float slope;  /* the median row's */
    float noise;  /* the distance that a typical row of a correct result may have */
    bool suspect; /* within the limits, but a fault may explain it better */
    bool strict;  /* no correct kernel gives another value */
    bool spread;  /* in most rows, noise falls on all columns alike */
    bool truncated;
    char pattern[128]; /* a shape that the errors have, or "" */
} moebit_assessment;

/* Starts from `assessment->stated`. */
void moebit_assess(moebit_claim *claim, moebit_assessment *assessment);

/* probes.c. Hands over the claim's values under each probe. `of_ties` tells those that only
 * settle the ties of the tokens' quantizer. */
typedef void (*moebit_probe_visitor)(void *user, const float *moved, bool of_ties);
void moebit_probe(const moebit_claim *claim, const moebit_hypothesis *nearest,
                  moebit_probe_visitor visit, void *user);

/* The same for probes of about twice the size, which only rare rows of a correct kernel need. */
void moebit_probe_widely(const moebit_claim *claim, const moebit_hypothesis *nearest,
                         moebit_probe_visitor visit, void *user);

/* On strict inputs, marks each row that differs at all. */
void moebit_hold_to_strict(const moebit_claim *claim, moebit_assessment *assessment);

/* patterns.c. Marks the rows whose errors have a shape that noise has not. `floor` is the distance
 * that mere roundings reach. */
void moebit_find_patterns(const moebit_claim *claim, moebit_assessment *assessment, float floor);

/* last_bits.c. Whether the stored values were cut to BF16, and not rounded. */
bool moebit_is_truncated(const moebit_claim *claim, const moebit_assessment *assessment);

/* Whether they come from additions in BF16, and those of the stated numerics do not. */
bool moebit_is_summed_in_bf16(const moebit_claim *claim, const moebit_assessment *assessment);

/* causes.c. `exact` says that other bits are a fault in themselves. Gives the number of causes,
 * likeliest first. */
int moebit_find_causes(moebit_claim *claim, const moebit_assessment *assessment, bool exact,
                       moebit_cause causes[MOEBIT_MAX_CAUSES]);

/* finding.c */
moebit_finding *moebit_describe(const moebit_claim *claim, const moebit_assessment *assessment);

#endif
