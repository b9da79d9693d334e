/* The state of `moebit selftest`, and what it prints. */
#ifndef MOEBIT_CLI_SELFTEST_H
#define MOEBIT_CLI_SELFTEST_H

#include "cli/cli.h"
#include "validate/selftest/selftest.h"

typedef struct cli_selftest {
    const cli_args *args;
    moebit_panel panel;
    uint64_t seed;
    int64_t first_round;
    int64_t rounds; /* 0 for each suite's own */
    double reported_at;
    bool failed;
    bool unsupported;
} cli_selftest;

typedef struct cli_suite_tally {
    moebit_selftest_group suite;
    bool must_cover;
    int outcomes[MOEBIT_OUTCOME_COUNT];
    moebit_coverage coverage;
} cli_suite_tally;

/* These also set `failed` and `unsupported`. */
void cli_report_panel(cli_selftest *test);
moebit_status cli_report_checksums(cli_selftest *test, const char *name,
                                   const moebit_subject *subject, const uint32_t *crcs,
                                   moebit_error *error);
moebit_status cli_report_round(cli_selftest *test, const cli_suite_tally *tally, int64_t number,
                               const moebit_round *round, const moebit_round_result *finding,
                               moebit_error *error);
moebit_status cli_report_suite(cli_selftest *test, const cli_suite_tally *tally, moebit_gaps gaps,
                               moebit_error *error);

#endif
