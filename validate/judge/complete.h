#ifndef MOEBIT_VALIDATE_JUDGE_COMPLETE_H
#define MOEBIT_VALIDATE_JUDGE_COMPLETE_H

#include "moebit/case_inputs.h"

/* Refuses a case on which a verdict would claim more than was examined: one with inputs that have
 * no effect, without its operation's output, or without an element to compare. */
moebit_status moebit_expect_complete(const moebit_file *file, moebit_error *error);

#endif
