/* Every key and tensor of a case changes its results, or is refused. The exceptions are names that
 * begin with "user." and keys that hold notes. Part of the library moebit_tools. */
#ifndef MOEBIT_CASE_INPUTS_H
#define MOEBIT_CASE_INPUTS_H

#include "moebit/file.h"

/* Refuses the first key or tensor that would have no effect, by name and with the mend. Running,
 * checking and judging a case begin with this; opening one does not. */
MOEBIT_API moebit_status moebit_case_check_inputs(const moebit_file *file, moebit_error *error);

/* Gives the prefix "user." to all that the above refuses. Release 1.0 ignored those, so one of its
 * cases then has the results that it had there. It also states the NVFP4 scales of 1
 * that moebit_case_run may refuse to assume. After a failure, close the file. */
MOEBIT_API moebit_status moebit_case_upgrade(moebit_file *file, moebit_error *error);

/* Replaces the case's results with the tensors of `results`. If some of those begin with "out.",
 * the case's inputs may be among the others, and are passed over. The case borrows them, so close
 * it before `results`. */
MOEBIT_API moebit_status moebit_case_set_results(moebit_file *file, const moebit_file *results,
                                                 moebit_error *error);

/* Whether this value of a numerics key says what is computed, and not only how it is rounded. A
 * choice of another preset keeps such keys. */
MOEBIT_API bool moebit_defines_format(const char *key, const char *value);

#endif
