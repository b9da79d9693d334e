#include "cli/selftest.h"

#include "io/text.h"

#include <stdio.h>
#include <string.h>

#define CHECKSUMS "approximations"
#define FAILURES_SHOWN 5    /* in a suite, which then stops */
#define COVERAGE_PATIENCE 8 /* times a suite's rounds may be spent on reaching every value */
#define PATH_PATIENCE 100   /* further rounds of each tuned suite, for reaching every path */

static moebit_status open_subject(const cli_args *args, moebit_backend backend, moebit_isa isa,
                                  int32_t threads, moebit_subject *subject, moebit_error *error)
{
    cli_args own = *args;
    own.config.backend = backend;
    own.config.isa = isa;
    own.config.threads = args->config.threads ? args->config.threads : threads;
    MOEBIT_PROPAGATE(cli_open_context(&own, &subject->context, error));
    isa = moebit_context_settings(subject->context)->isa;
    bool has_isa = backend != MOEBIT_BACKEND_REF && isa != MOEBIT_ISA_AUTO;
    snprintf(subject->name, sizeof subject->name, "%s%s%s",
             moebit_choice_name("backend", (int)backend), has_isa ? "/" : "",
             has_isa ? moebit_choice_name("isa", (int)isa) : "");
    return MOEBIT_OK;
}

static bool is_wanted(const cli_args *args, moebit_backend backend)
{
    return !cli_has(args, "backend") || args->config.backend == backend;
}

/* The portable kernels, then the GPU's own unless --isa c leaves those out. */
static moebit_status open_gpu(const cli_args *args, moebit_panel *panel, moebit_error *error)
{
    const moebit_isa paths[] = {MOEBIT_ISA_C, MOEBIT_ISA_AUTO};
    for (int i = 0; i < (args->config.isa == MOEBIT_ISA_C ? 1 : 2); i++) {
        MOEBIT_PROPAGATE(open_subject(args, MOEBIT_BACKEND_CUDA, paths[i], 0,
                                      &panel->subjects[panel->count], error));
        panel->count++;
    }
    return MOEBIT_OK;
}

static bool asks_for_twins(const cli_args *args)
{
    return args->config.isa == MOEBIT_ISA_SM100_TWINS || args->config.isa == MOEBIT_ISA_SM120_TWINS;
}

/* The twins are slow, so they are checked alone. */
static moebit_status open_twins(const cli_args *args, moebit_panel *panel, moebit_error *error)
{
    if (!is_wanted(args, MOEBIT_BACKEND_CUDA))
        return moebit_error_set(error, MOEBIT_INVALID, "--isa %s needs --backend cuda",
                                moebit_choice_name("isa", (int)args->config.isa));
    MOEBIT_PROPAGATE(open_subject(args, MOEBIT_BACKEND_CPU, 0, 0, &panel->fast, error));
    MOEBIT_PROPAGATE(
        open_subject(args, MOEBIT_BACKEND_CUDA, args->config.isa, 0, panel->subjects, error));
    panel->count = 1;
    return MOEBIT_OK;
}

/* What the user names must be there. The lesser instruction sets run on one thread, so that thread
 * counts are compared too. */
static moebit_status open_panel(const cli_args *args, moebit_panel *panel, moebit_error *error)
{
    MOEBIT_PROPAGATE(open_subject(args, MOEBIT_BACKEND_REF, 0, 0, &panel->reference, error));
    if (asks_for_twins(args))
        return open_twins(args, panel, error);
    MOEBIT_PROPAGATE(
        open_subject(args, MOEBIT_BACKEND_CPU, args->config.isa, 0, &panel->fast, error));
    if (is_wanted(args, MOEBIT_BACKEND_REF))
        panel->subjects[panel->count++] = panel->reference;
    if (is_wanted(args, MOEBIT_BACKEND_CPU)) {
        moebit_isa best = moebit_context_settings(panel->fast.context)->isa;
        /* The backend refuses what is no instruction set of this processor. */
        for (moebit_isa isa = 0; !args->config.isa && moebit_choices("isa")[isa]; isa++)
            if (isa != MOEBIT_ISA_AUTO && isa != best &&
                open_subject(args, MOEBIT_BACKEND_CPU, isa, 1, &panel->subjects[panel->count],
                             error) == MOEBIT_OK)
                panel->count++;
        panel->subjects[panel->count++] = panel->fast;
    }
    if (!is_wanted(args, MOEBIT_BACKEND_CUDA))
        return MOEBIT_OK;
    moebit_status status = open_gpu(args, panel, error);
    if (status != MOEBIT_UNSUPPORTED || cli_has(args, "backend"))
        return status;
    cli_note("cuda is left out: %s", error->message);
    return MOEBIT_OK;
}

static void close_panel(moebit_panel *panel)
{
    for (int i = 0; i < panel->count; i++) {
        moebit_context *context = panel->subjects[i].context;
        if (context != panel->reference.context && context != panel->fast.context)
            moebit_context_destroy(context);
    }
    moebit_context_destroy(panel->reference.context);
    moebit_context_destroy(panel->fast.context);
}

static moebit_status run_checksums(cli_selftest *test, moebit_error *error)
{
    const moebit_panel *panel = &test->panel;
    for (const moebit_subject *at = panel->subjects; at < panel->subjects + panel->count; at++) {
        /* The instruction sets share this code. */
        if (moebit_context_settings(at->context)->backend == MOEBIT_BACKEND_CPU &&
            at->context != panel->fast.context)
            continue;
        uint32_t crcs[MOEBIT_CHECKSUM_COUNT];
        for (int i = 0; i < MOEBIT_CHECKSUM_COUNT; i++)
            MOEBIT_PROPAGATE(
                moebit_compute_checksum(at->context, &moebit_checksums[i], &crcs[i], error));
        MOEBIT_PROPAGATE(cli_report_checksums(test, CHECKSUMS, at, crcs, error));
    }
    return MOEBIT_OK;
}

static moebit_status run_round(cli_selftest *test, cli_suite_tally *tally, int64_t number,
                               moebit_error *error)
{
    moebit_round round;
    moebit_round_result finding = {0};
    moebit_status status = moebit_draw_round(&tally->suite, test->seed, number, &round, error);
    if (status == MOEBIT_OK)
        status = moebit_cross_check(&test->panel, &round, &finding, error);
    if (status == MOEBIT_OK && finding.outcome == MOEBIT_AGREED)
        status = moebit_cover(&tally->coverage, &round, finding.expected, error);
    if (status == MOEBIT_OK) {
        tally->outcomes[finding.outcome]++;
        status = cli_report_round(test, tally, number, &round, &finding, error);
    }
    moebit_file_close(finding.expected);
    moebit_file_close(round.generator.file);
    return status;
}

/* Left to itself, a sweep goes on until it has had every value. */
static moebit_status run_suite(cli_selftest *test, const moebit_selftest_group *suite,
                               moebit_error *error)
{
    cli_suite_tally tally = {.suite = *suite, .must_cover = !suite->tuned && !test->rounds};
    int64_t rounds = test->rounds ? test->rounds : suite->rounds;
    int64_t most = tally.must_cover ? COVERAGE_PATIENCE * rounds + 500 : rounds;
    for (int64_t done = 0; done < most && tally.outcomes[MOEBIT_DISAGREED] < FAILURES_SHOWN;
         done++) {
        if (done >= rounds && !moebit_find_gaps(&tally.coverage, suite->operation).missing)
            break;
        MOEBIT_PROPAGATE(run_round(test, &tally, test->first_round + done, error));
    }
    return cli_report_suite(test, &tally,
                            suite->tuned ? (moebit_gaps){0}
                                         : moebit_find_gaps(&tally.coverage, suite->operation),
                            error);
}

/* The tuned suites go on in turn, from beyond their own rounds, until every path has been taken. */
static moebit_status run_paths(cli_selftest *test, moebit_error *error)
{
    cli_suite_tally tally = {.must_cover = true};
    moebit_gaps gaps = moebit_find_untaken_paths(&test->panel);
    for (int64_t done = 0; done < PATH_PATIENCE && gaps.missing && !test->failed; done++) {
        for (int i = 0; moebit_selftest_group_at(i, &tally.suite); i++)
            if (tally.suite.tuned)
                MOEBIT_PROPAGATE(
                    run_round(test, &tally, test->first_round + tally.suite.rounds + done, error));
        test->failed |= tally.outcomes[MOEBIT_DISAGREED] > 0;
        gaps = moebit_find_untaken_paths(&test->panel);
    }
    tally.suite.name = "paths";
    return gaps.items ? cli_report_suite(test, &tally, gaps, error) : MOEBIT_OK;
}

/* --op names a suite, an operation with all its suites, or "tuned". */
static bool is_selected(const cli_args *args, const moebit_selftest_group *suite, int only_flag)
{
    if (!cli_has(args, "op"))
        return true;
    for (int i = 0; i < args->flag_count; i++) {
        const char *word = args->flags[i].value;
        if (strcmp(args->flags[i].name, "op") != 0 || (only_flag >= 0 && i != only_flag))
            continue;
        const char *family = suite->tuned       ? "tuned"
                             : suite->operation ? suite->operation->name
                                                : "";
        if (moebit_same_word(word, suite->name) || moebit_same_word(word, family))
            return true;
    }
    return false;
}

static const moebit_selftest_group checksum_suite = {.name = CHECKSUMS};

static moebit_status check_selection(const cli_args *args, moebit_error *error)
{
    for (int flag = 0; flag < args->flag_count; flag++) {
        char names[512] = CHECKSUMS ", layout, tuned";
        bool known = is_selected(args, &checksum_suite, flag);
        moebit_selftest_group suite;
        for (int i = 0; moebit_selftest_group_at(i, &suite); i++) {
            known |= is_selected(args, &suite, flag);
            moebit_list_append(names, sizeof names, suite.name);
        }
        if (!known && strcmp(args->flags[flag].name, "op") == 0)
            return moebit_error_set(error, MOEBIT_INVALID, "--op (\"%.60s\") is not one of %s",
                                    args->flags[flag].value, names);
    }
    return MOEBIT_OK;
}

static moebit_status run_all(cli_selftest *test, moebit_error *error)
{
    const cli_args *args = test->args;
    moebit_numerics numerics;
    MOEBIT_PROPAGATE(cli_seed(args, &test->seed, error));
    MOEBIT_PROPAGATE(cli_integer(args, "first", 0, INT32_MAX, &test->first_round, error));
    MOEBIT_PROPAGATE(cli_integer(args, "rounds", 1, INT32_MAX, &test->rounds, error));
    MOEBIT_PROPAGATE(check_selection(args, error));
    const char *planted = cli_text(args, "plant", NULL);
    moebit_numerics_defaults(&numerics, sizeof numerics);
    if (planted)
        MOEBIT_PROPAGATE(moebit_numerics_parse(&numerics, "accumulate", planted, error));

    MOEBIT_PROPAGATE(open_panel(args, &test->panel, error));
    test->panel.subjects[test->panel.count - 1].planted = planted;
    cli_report_panel(test);
    if (is_selected(args, &checksum_suite, -1))
        MOEBIT_PROPAGATE(run_checksums(test, error));
    moebit_selftest_group suite;
    bool whole = !test->rounds;
    for (int i = 0; moebit_selftest_group_at(i, &suite); i++) {
        if (is_selected(args, &suite, -1))
            MOEBIT_PROPAGATE(run_suite(test, &suite, error));
        else
            whole &= !suite.tuned;
    }
    return whole ? run_paths(test, error) : MOEBIT_OK;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    cli_selftest test = {.args = args};
    moebit_status status = run_all(&test, &error);
    close_panel(&test.panel);
    if (status != MOEBIT_OK)
        return cli_finish(status, &error);
    if (!args->json)
        cli_print("%s", test.failed ? "FAILED" : "no bit differs");
    if (test.failed)
        return CLI_CHECK_FAILED;
    return test.unsupported ? CLI_UNSUPPORTED : CLI_FINE;
}

const cli_command cli_selftest_command = {
    .name = "selftest",
    .synopsis = "",
    .summary = "cross-check every backend on this machine against the reference",
    .flags =
        (const cli_flag[]){
            {"op", "NAME", "only this operation, `approximations` or `tuned`; may be repeated"},
            {"seed", "N", "default 0"},
            {"rounds", "N", "cases of each suite (default: enough to cover every option)"},
            {"first", "N", "the round to begin with (default 0)"},
            {"save", "DIR", "write failing cases there, with the expected results"},
            {"plant", "ACCUMULATE", "make the last backend use this model, which must be caught"},
            {"verbose", NULL, "show every case"},
            {0}},
    .run = run,
};
