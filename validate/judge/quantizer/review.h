/* A quantizer on its own is judged block by block, in two steps: which recipe's rule gave the
 * scale, and whether each element is the nearest for the scale that was stored. */
#ifndef MOEBIT_VALIDATE_JUDGE_QUANTIZER_REVIEW_H
#define MOEBIT_VALIDATE_JUDGE_QUANTIZER_REVIEW_H

#include "validate/judge/assessment.h"

typedef struct moebit_review {
    moebit_numerics numerics; /* with the recipe that fits best */
    bool *wrong;              /* by row */
    int64_t wrong_rows;
    const char *detail;
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    int cause_count;
} moebit_review;

/* False if the result is of another kind, or of 4-over-6, whose scales follow no rule. */
bool moebit_review_quantizer(const moebit_stage_result *result, const moebit_numerics *stated,
                             moebit_review *review);

#endif
