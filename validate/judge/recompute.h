/* The judge computes a stage result under many hypotheses, each a choice of numerics and perhaps a
 * fault.
 */
#ifndef MOEBIT_VALIDATE_JUDGE_RECOMPUTE_H
#define MOEBIT_VALIDATE_JUDGE_RECOMPUTE_H

#include "validate/judge/layer.h"
#include "validate/judge/stage_result.h"

typedef struct moebit_recomputation moebit_recomputation;

typedef enum moebit_fault_trait {
    MOEBIT_FAULT_COSTLY = 1 << 0, /* tried only if nothing else reproduces the result */
    /* The rest say whether it makes a result wrong that is within the limits. */
    MOEBIT_FAULT_CONCLUSIVE = 1 << 1,   /* it always does */
    MOEBIT_FAULT_INCONCLUSIVE = 1 << 2, /* never: a right kernel may look the same */
    MOEBIT_FAULT_FLIPS_CODES = 1 << 3,  /* only in many rows, as chance flips the same rare codes */
    /* And these when it is worth trying or naming. */
    MOEBIT_FAULT_GROSS = 1 << 4,    /* it spoils a row altogether */
    MOEBIT_FAULT_WHOLE = 1 << 5,    /* it is named only if it reproduces the result */
    MOEBIT_FAULT_FITTED = 1 << 6,   /* likewise; it takes numbers from the stored result */
    MOEBIT_FAULT_RESCALES = 1 << 7, /* blocks only, so a row still resembles the right one */
} moebit_fault_trait;

/* A change to the computation: a model of a fault, or a perturbation of the noise. */
typedef struct moebit_fault_model {
    const char *id;
    uint32_t steps; /* a bit for each step that it changes */
    /* Either may be NULL. They return whether they changed anything. */
    bool (*before)(moebit_recomputation *run); /* edits the inputs of that step only */
    bool (*after)(moebit_recomputation *run);  /* edits its results */
    float parameter;
    const char *description;
    uint32_t traits; /* of moebit_fault_trait */
} moebit_fault_model;

/* What a model found out. Where it is not empty, it stands for the model's own words. */
typedef struct moebit_fault_note {
    const char *id, *stage;
    char description[256];
} moebit_fault_note;

typedef struct moebit_hypothesis {
    moebit_numerics numerics;
    const moebit_fault_model *model; /* or NULL */
} moebit_hypothesis;

/* One computation of a stage result. */
struct moebit_recomputation {
    moebit_judge_state *judge;
    const moebit_stage_result *result;
    moebit_hypothesis hypothesis;
    moebit_judge_step step;
    moebit_file *inputs;  /* of the current step */
    moebit_file *results; /* of all steps so far */
    moebit_pool pool;
    bool reweighted;             /* the current step needs its weights prepared anew */
    bool prepared_anew;          /* some step has had them */
    bool *unpredicted;           /* by token: the model says that it is wrong, but not how */
    moebit_tensor contributions; /* of moebit_split_sum */
    moebit_tensor values;        /* as the stored values; absent if the hypothesis does not apply */
};

/* Release the recomputation whether or not it gives values. */
bool moebit_recompute(const moebit_stage_result *result, const moebit_hypothesis *hypothesis,
                      moebit_recomputation *run);
void moebit_recomputation_release(moebit_recomputation *run);

/* Runs the current step again on `inputs`. False if the library refuses them. */
bool moebit_recompute_step(moebit_recomputation *run, const moebit_file *inputs,
                           moebit_file *results);

/* Replaces an input with a copy that may be written to: as it is, or widened. */
moebit_tensor moebit_edit(moebit_recomputation *run, const char *name);
moebit_tensor moebit_edit_wide(moebit_recomputation *run, const char *name);

/* The same for a result of the current step, which is always widened. */
moebit_tensor moebit_edit_result(moebit_recomputation *run, const char *name);

/* The layer's ids as I32 [T, K], or absent. */
moebit_tensor moebit_routed_ids(const moebit_stage_result *result, const moebit_numerics *numerics,
                                moebit_pool *pool);

/* score.c */

/* Means over the rows in focus; infinite if the hypothesis does not apply. */
typedef struct moebit_hypothesis_score {
    double distance;
    double root;         /* of the distances' square roots, which one bad row cannot swamp */
    bool circumstantial; /* some row was unpredicted, and not reproduced */
} moebit_hypothesis_score;

moebit_hypothesis_score moebit_score_of(const moebit_stage_result *result,
                                        const moebit_hypothesis *hypothesis);

/* Focuses on as many tokens as are cheap to compute: the worst, and some of the others. */
void moebit_focus_on(moebit_stage_result *result, const moebit_row_error *row_errors);

#endif
