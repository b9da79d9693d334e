/* Causes of a layer's result that are told from its looks. Each function gives their number. */
#ifndef MOEBIT_VALIDATE_JUDGE_FAULTS_GUESSES_H
#define MOEBIT_VALIDATE_JUDGE_FAULTS_GUESSES_H

#include "validate/judge/assessment.h"

/* For a result that is all zeros, which many models would give. There are up to five. */
int moebit_guess_at_zeros(const moebit_stage_result *result, moebit_cause *causes);

/* For finite values that owe nothing to the case. There is at most one. */
int moebit_guess_at_foreign_values(const moebit_stage_result *result,
                                   const moebit_assessment *assessment, moebit_cause *causes);

/* stream_k.c. For errors of the size that partial sums in BF16 leave. There is at most one. */
int moebit_guess_at_stream_k(const moebit_stage_result *result, const moebit_assessment *assessment,
                             moebit_cause *causes);

#endif
