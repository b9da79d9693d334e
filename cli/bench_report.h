/* What `moebit bench` prints for an operation on one rank. */
#ifndef MOEBIT_CLI_BENCH_REPORT_H
#define MOEBIT_CLI_BENCH_REPORT_H

#include "bench/sweep.h"
#include "cli/cli.h"

/* Indexed by bench_operation and ended by NULL. */
extern const char *const cli_bench_operations[];

/* In text, the first row comes with a heading. */
moebit_status cli_report_bench_row(const cli_args *args, const moebit_context *context,
                                   const bench_options *options, const bench_row *row, bool first,
                                   moebit_error *error);

/* All the layers of a sweep, in its order. */
moebit_status cli_report_sweep(const cli_args *args, const moebit_context *context,
                               const bench_sweep *sweep, moebit_error *error);

#endif
