#ifndef MOEBIT_VALIDATE_CASE_INPUTS_H
#define MOEBIT_VALIDATE_CASE_INPUTS_H

#include "moebit/case_inputs.h"

/* Removes what has no effect from a generated case, but not the keys that `stated` has too.
 * That may be NULL. */
moebit_status moebit_remove_unread(moebit_file *file, const moebit_file *stated,
                                   moebit_error *error);

/* For a quantize case whose values NVFP4's default global scale would lose: the first refuses it,
 * and the second states that scale. */
moebit_status moebit_expect_global_scale(const moebit_file *file, moebit_error *error);
moebit_status moebit_state_global_scale(moebit_file *file, moebit_error *error);

#endif
