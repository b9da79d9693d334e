/* A judgement as a few lines, or as one JSON object. */
#ifndef MOEBIT_CLI_CHECK_REPORT_H
#define MOEBIT_CLI_CHECK_REPORT_H

#include "cli/cli.h"
#include "moebit/judge.h"

/* `op` is the case's, and decides what is advised. */
moebit_status cli_print_judgement(const cli_args *args, const char *path, const char *op,
                                  const moebit_judgement *judgement, moebit_error *error);

#endif
