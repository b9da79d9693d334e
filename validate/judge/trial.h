/* The judge computes a claim under many hypotheses, each a choice of numerics and perhaps a fault.
 */
#ifndef MOEBIT_JUDGE_TRIAL_H
#define MOEBIT_JUDGE_TRIAL_H

#include "validate/judge/claim.h"
#include "validate/judge/layer.h"

typedef struct moebit_trial moebit_trial;

/* A change to the computation: a model of a fault, or a probe of the noise. */
typedef struct moebit_fault_model {
    const char *id;
    uint32_t steps; /* a bit for each step that it changes */
    /* Either may be NULL. They return whether they changed anything. */
    bool (*before)(moebit_trial *trial); /* edits the inputs of that step only */
    bool (*after)(moebit_trial *trial);  /* edits its results */
    float parameter;
    const char *description;
    bool costly; /* tried only if nothing else reproduces the result */
} moebit_fault_model;

typedef struct moebit_hypothesis {
    moebit_numerics numerics;
    const moebit_fault_model *model; /* or NULL */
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

/* Release the trial whether or not it gives values. */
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

/* The layer's ids as I32 [T, K], or absent. */
moebit_tensor moebit_routed_ids(const moebit_claim *claim, const moebit_numerics *numerics,
                                moebit_pool *pool);

/* score.c */

/* Means over the rows in focus; infinite if the hypothesis does not apply. */
typedef struct moebit_trial_score {
    double distance;
    double root;         /* of the distances' square roots, which one bad row cannot swamp */
    bool circumstantial; /* some row was excused, and not reproduced */
} moebit_trial_score;

moebit_trial_score moebit_score_of(const moebit_claim *claim, const moebit_hypothesis *hypothesis);

/* Focuses on as many tokens as are cheap to compute: the worst, and some of the others. */
void moebit_focus_on(moebit_claim *claim, const moebit_gap *gaps);

#endif
