/* moebit_case_check, for a caller that computes the same layer again. */
#ifndef MOEBIT_VALIDATE_JUDGE_CHECK_H
#define MOEBIT_VALIDATE_JUDGE_CHECK_H

#include "moebit/case.h"
#include "moebit/weights.h"

/* `prepared` is as in moebit_runner_options. A case that is split over ranks does not use it. */
moebit_status moebit_check_reusing(moebit_context *context, const moebit_file *file,
                                   moebit_weights **prepared, moebit_report *report,
                                   moebit_error *error);

#endif
