/* `bench --op exchange`. */
#ifndef MOEBIT_CLI_BENCH_EXCHANGE_H
#define MOEBIT_CLI_BENCH_EXCHANGE_H

#include "bench/bench.h"
#include "cli/ranks.h"

/* Prints a row for each count of tokens, and clears `identical` if any came out wrong. */
moebit_status cli_bench_exchange(const cli_args *args, const cli_ranks *ranks,
                                 const bench_options *options, const int64_t *tokens, int rows,
                                 bool *identical, moebit_error *error);

#endif
