/* Running another program under a time limit. */
#ifndef MOEBIT_CLI_CHILD_H
#define MOEBIT_CLI_CHILD_H

#include "io/error.h"

#include <limits.h>

#define CLI_TIMED_OUT "the command timed out"
#define CLI_FOLDER_BYTES (PATH_MAX - 32) /* leaves room for a name in it */

/* A private folder for a child's files, or "" after a failure. From here on an interrupt ends the
 * running child, so that its files can be removed. */
moebit_status cli_prepare_children(char folder[CLI_FOLDER_BYTES], moebit_error *error);

typedef struct cli_child {
    char *const *words; /* the first is looked up in PATH */
    int output, errors; /* descriptors */
    int64_t timeout;    /* in seconds */
    int status;         /* with which it exited */
} cli_child;

/* MOEBIT_DEVICE_ERROR if the time ran out or a signal ended it, and MOEBIT_UNSUPPORTED if it
 * cannot be started. */
moebit_status cli_run_child(cli_child *child, moebit_error *error);

#endif
