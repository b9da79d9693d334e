/* The kernel that `shrink` and `fuzz` test: a command, a backend, or other numerics. */
#ifndef MOEBIT_CLI_SUBJECT_H
#define MOEBIT_CLI_SUBJECT_H

#include "cli/child.h"
#include "cli/cli.h"
#include "moebit/fuzz.h"

#include <limits.h>
#include <time.h>

#define CLI_SUBJECT_FLAGS                                                                        \
    {"command", "CMD", "runs as `CMD IN OUT` and writes the out.* tensors of case IN to OUT"},   \
        {"against", "WHAT", "test a backend, or a KEY=VALUE such as recipe=vllm (default ref)"}, \
        {"exact", NULL, "demand of CMD the bits of the case's numerics"},                        \
        {"timeout", "SECONDS", "after which CMD counts as crashed (default 120)"},               \
    {                                                                                            \
        "trials", "N", "kernel runs to spend on shrinking (default 300)"                         \
    }

typedef struct cli_subject {
    moebit_context *context; /* computes what is expected */
    moebit_context *other;   /* --against BACKEND */
    char key[64];            /* --against KEY=VALUE */
    const char *value;
    char *script; /* --command */
    int64_t timeout;
    char directory[CLI_FOLDER_BYTES];
    int64_t runs;
    time_t last_heard;
    moebit_fuzz_options options;
} cli_subject;

/* `file` has the case's keys. Start the subject zeroed, and close it even after a failure. */
moebit_status cli_open_subject(const cli_args *args, moebit_file *file, cli_subject *subject,
                               moebit_error *error);
void cli_close_subject(cli_subject *subject);

/* Saves the first of `count` failing cases to `path` and the others beside it, and reports them, or
 * that there is none. The first result has the search's counts in either case. */
moebit_status cli_report_search(const cli_args *args, const moebit_fuzz_result *results, int count,
                                const char *path, moebit_error *error);

/* subject_command.c */
moebit_status cli_prepare_command(const char *command, cli_subject *subject, moebit_error *error);
moebit_status cli_run_subject_command(cli_subject *subject, const moebit_file *inputs,
                                      moebit_file **results, moebit_error *error);
void cli_clean_up_command(cli_subject *subject);

#endif
