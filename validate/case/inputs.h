#ifndef MOEBIT_VALIDATE_CASE_INPUTS_H
#define MOEBIT_VALIDATE_CASE_INPUTS_H

#include "moebit/case_inputs.h"

/* Removes what has no effect from a generated case, but not the keys that `stated` has too.
 * That may be NULL. */
moebit_status moebit_remove_unread(moebit_file *file, const moebit_file *stated,
                                   moebit_error *error);

#endif
