/* Judging a case's stored results one after another, each from the one before. */
#ifndef MOEBIT_VALIDATE_JUDGE_STAGES_H
#define MOEBIT_VALIDATE_JUDGE_STAGES_H

#include "validate/judge/assessment.h"
#include "validate/judge/stored_results.h"

#define MOEBIT_MAX_FINDINGS 16

typedef struct moebit_stage_walk {
    moebit_judge_state *judge;
    moebit_stored_results loaded;
    moebit_numerics numerics; /* the case's, and then the nearest so far */
    bool exact_required;      /* by a rule: any difference calls for causes */

    bool staged;              /* a layer's intermediates are stored */
    moebit_numerics *kernels; /* the presets that give every value so far */
    int kernel_count;

    const moebit_finding *findings[MOEBIT_MAX_FINDINGS];
    int finding_count;
    const moebit_finding *decisive; /* the first with the worst verdict */
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    int cause_count;
} moebit_stage_walk;

void moebit_judge_stages(moebit_stage_walk *walk);

/* identify.c. Finds the kernels that give the layer's last result from its inputs, and moves the
 * walk's numerics to the first. */
void moebit_identify(moebit_stage_walk *walk, const moebit_stage_result *result);

/* Drops those that do not give this result too, unless none does. */
void moebit_narrow_kernels(moebit_stage_walk *walk, const moebit_stage_result *result);

/* Their titles and presets; or "under" and the numerics, if no other preset is needed or fits. */
const char *moebit_kernels_text(const moebit_stage_walk *walk);

#endif
