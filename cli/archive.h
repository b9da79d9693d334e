/* What `moebit report` leaves: a safetensors file whose tensors are the bytes of other files. For
 * each step there is its log, STEP.txt, and its cases, STEP/NAME.safetensors. The key
 * `steps` lists those that were to run, with a space after each, and STEP has the outcome of one
 * that ended. */
#ifndef MOEBIT_CLI_ARCHIVE_H
#define MOEBIT_CLI_ARCHIVE_H

#include "io/error.h"
#include "moebit/file.h"

#define CLI_ARCHIVE_KEY "moebit_report"
#define CLI_ARCHIVE_VERSION "1"
#define CLI_ARCHIVE_STEPS_KEY "steps"

#define CLI_STEP_PASSED "passed"
#define CLI_STEP_FAILED "FAILED"
#define CLI_STEP_INCOMPLETE "not all of it could run here"
#define CLI_STEP_SKIPPED "skipped"

/* Adds, and prints, the text of `log` without paths or the names of the user and the host. What
 * lies in `folder` keeps the name that it has in the archive. */
moebit_status cli_archive_log(moebit_file *archive, const char *step, const char *log,
                              const char *folder, moebit_error *error);

/* Adds the cases in folder/step, if there are any. */
moebit_status cli_archive_cases(moebit_file *archive, const char *step, const char *folder,
                                moebit_error *error);

void cli_print_log(const moebit_entry *log);

#endif
