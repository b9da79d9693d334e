#ifndef MOEBIT_VALIDATE_CASE_INPUTS_H
#define MOEBIT_VALIDATE_CASE_INPUTS_H

#include "moebit/case_inputs.h"

/* Removes what has no effect from a generated case, but not the keys that `stated` has too.
 * That may be NULL. */
moebit_status moebit_remove_unread(moebit_file *file, const moebit_file *stated,
                                   moebit_error *error);

/* Removes the overrides of the numerics that the case does not read, but none that `stated` has
 * too. That may be NULL. */
moebit_status moebit_remove_unread_overrides(moebit_file *file, const moebit_file *stated,
                                             moebit_error *error);

/* Adds the NVFP4 scale of 1 that the case leaves out, so that it runs whatever its values are. */
moebit_status moebit_state_default_scale(moebit_file *file, moebit_error *error);

#endif
