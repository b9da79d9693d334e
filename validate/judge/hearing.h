/* Judging a case's stored results one after another, each from the one before. */
#ifndef MOEBIT_JUDGE_HEARING_H
#define MOEBIT_JUDGE_HEARING_H

#include "validate/judge/assessment.h"
#include "validate/judge/dumps.h"

#define MOEBIT_MAX_FINDINGS 16

typedef struct moebit_hearing {
    moebit_inquiry *inquiry;
    moebit_dumps dumps;
    moebit_numerics numerics; /* the case's, and then the nearest so far */
    bool condemned;           /* by a rule: any difference calls for causes */

    const moebit_finding *findings[MOEBIT_MAX_FINDINGS];
    int finding_count;
    const moebit_finding *decisive; /* the first with the worst verdict */
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    int cause_count;
} moebit_hearing;

void moebit_hear(moebit_hearing *hearing);

#endif
