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

    const moebit_finding *findings[MOEBIT_MAX_FINDINGS];
    int finding_count;
    const moebit_finding *decisive; /* the first with the worst verdict */
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    int cause_count;
} moebit_stage_walk;

void moebit_judge_stages(moebit_stage_walk *walk);

#endif
