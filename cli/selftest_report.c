#include "cli/selftest.h"

#include "bench/bench.h"
#include "io/safetensors.h"
#include "io/text.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

/* Seconds since the last call. */
static double lap(cli_selftest *test)
{
    double before = test->reported_at;
    test->reported_at = bench_now_us() * 1e-6;
    return test->reported_at - before;
}

static const char *outcome_name(bool passed)
{
    return passed ? "passed" : "failed";
}

/* Adds the subject to a line of JSON, and prints that. */
static moebit_status print_about(const moebit_subject *subject, json_t *line, moebit_error *error)
{
    const moebit_context_config *config = moebit_context_settings(subject->context);
    json_t *more =
        json_pack("{s:s, s:s}", "backend", moebit_choice_name("backend", (int)config->backend),
                  "isa", moebit_choice_name("isa", (int)config->isa));
    const bool complete = json_object_update(line, more) == 0;
    json_decref(more);
    if (!complete)
        json_decref(line);
    return cli_print_json(complete ? line : NULL, error);
}

static json_t *checksums_json(const uint32_t *crcs)
{
    json_t *all = json_object();
    for (int i = 0; i < MOEBIT_CHECKSUM_COUNT; i++) {
        const char *name = moebit_choice_name("function", (int)moebit_checksums[i].function);
        if (json_object_set_new(all, name, json_sprintf("%08" PRIx32, crcs[i])) != 0) {
            json_decref(all);
            return NULL;
        }
    }
    return all;
}

void cli_report_panel(cli_selftest *test)
{
    for (int i = 0; i < test->panel.count && !test->args->json; i++) {
        const moebit_subject *subject = &test->panel.subjects[i];
        cli_print("%-16s %s%s%s", subject->name, moebit_context_describe(subject->context),
                  subject->planted ? "; planted: accumulate=" : "",
                  subject->planted ? subject->planted : "");
    }
    lap(test);
}

moebit_status cli_report_checksums(cli_selftest *test, const char *name,
                                   const moebit_subject *subject, const uint32_t *crcs,
                                   moebit_error *error)
{
    char list[256] = "";
    bool passed = true;
    for (int i = 0; i < MOEBIT_CHECKSUM_COUNT; i++) {
        const moebit_checksum *checksum = &moebit_checksums[i];
        char item[64];
        snprintf(item, sizeof item, "%s %08" PRIx32 "%s",
                 moebit_choice_name("function", (int)checksum->function), crcs[i],
                 crcs[i] == checksum->recorded ? "" : " (not the H100's)");
        moebit_list_append(list, sizeof list, item);
        passed &= crcs[i] == checksum->recorded;
    }
    test->failed |= !passed;
    double seconds = lap(test);
    if (test->args->json)
        return print_about(subject,
                           json_pack("{s:s, s:s, s:o}", "suite", name, "outcome",
                                     outcome_name(passed), "crcs", checksums_json(crcs)),
                           error);
    cli_print("%-16s %-6s %5.1f s  %s: %s", name, passed ? "ok" : "FAILED", seconds, subject->name,
              list);
    return MOEBIT_OK;
}

static void describe_case(const moebit_round *round, char *text, size_t size)
{
    const moebit_file *file = round->generator.file;
    char item[256];
    snprintf(text, size, "%s data%s", moebit_choice_name("data", (int)round->generator.data),
             round->strided ? ", strided" : "");
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));) {
        snprintf(item, sizeof item, "%s=%s", key, moebit_file_get(file, key));
        moebit_list_append(text, size, item);
    }
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        char shape[MOEBIT_SHAPE_TEXT_SIZE];
        snprintf(item, sizeof item, "%s %s %s", at->name, at->type,
                 moebit_shape_text(at->rank, at->shape, shape));
        moebit_list_append(text, size, item);
    }
}

static moebit_status save_case(const char *path, moebit_file *file, const moebit_file *expected,
                               moebit_error *error)
{
    for (const moebit_entry *at = NULL; expected && (at = moebit_file_next(expected, at));)
        MOEBIT_PROPAGATE(moebit_file_link(file, at, error));
    return cli_about(path, moebit_file_save(file, path, error), error);
}

static void describe_replay(const cli_selftest *test, const char *suite, int64_t number,
                            const moebit_subject *subject, char *text, size_t size)
{
    const moebit_context_config *config = moebit_context_settings(subject->context);
    char processor[64] = "";
    if (config->backend == MOEBIT_BACKEND_CPU)
        snprintf(processor, sizeof processor, " --isa %s --threads %d",
                 moebit_choice_name("isa", (int)config->isa), config->threads);
    else if (config->backend == MOEBIT_BACKEND_CUDA && config->isa != MOEBIT_ISA_AUTO)
        snprintf(processor, sizeof processor, " --isa %s",
                 moebit_choice_name("isa", (int)config->isa));
    snprintf(text, size,
             "moebit selftest --op %s --seed %" PRIu64 " --first %" PRId64
             " --rounds 1 --backend %s%s%s%s",
             suite, test->seed, number, moebit_choice_name("backend", (int)config->backend),
             processor, subject->planted ? " --plant " : "",
             subject->planted ? subject->planted : "");
}

moebit_status cli_report_round(cli_selftest *test, const cli_suite_tally *tally, int64_t number,
                               const moebit_round *round, const moebit_round_result *finding,
                               moebit_error *error)
{
    const char *suite = tally->suite.name;
    bool failed = finding->outcome == MOEBIT_DISAGREED;
    bool first_unsupported =
        finding->outcome == MOEBIT_NOT_OFFERED && tally->outcomes[MOEBIT_NOT_OFFERED] == 1;
    if (!failed && !first_unsupported && !cli_has(test->args, "verbose"))
        return MOEBIT_OK;
    char description[4096];
    describe_case(round, description, sizeof description);
    if (!failed) {
        cli_note("%s round %" PRId64 ": %s", suite, number, description);
        if (finding->outcome != MOEBIT_AGREED)
            cli_note("  refused by %s: %s", finding->subject->name, finding->cause.message);
        return MOEBIT_OK;
    }

    char replay[256];
    describe_replay(test, suite, number, finding->subject, replay, sizeof replay);
    char path[PATH_MAX] = "";
    const char *directory = cli_text(test->args, "save", NULL);
    if (directory) {
        MOEBIT_PROPAGATE(cli_make_folder(directory, error));
        snprintf(path, sizeof path, "%s/%s-%" PRIu64 "-%" PRId64 ".safetensors", directory, suite,
                 test->seed, number);
        MOEBIT_PROPAGATE(save_case(path, round->generator.file, finding->expected, error));
    }
    if (test->args->json)
        return print_about(finding->subject,
                           json_pack("{s:s, s:s, s:I, s:o, s:s, s:o}", "suite", suite, "outcome",
                                     outcome_name(false), "round", (json_int_t)number, "detail",
                                     cli_json_text(finding->cause.message), "replay", replay,
                                     "file", cli_json_text(directory ? path : NULL)),
                           error);
    cli_print("%s round %" PRId64 " on %s: %s", suite, number, finding->subject->name,
              finding->cause.message);
    cli_print("  case:   %s", description);
    cli_print("  replay: %s", replay);
    if (directory)
        cli_print("  saved:  %s", path);
    return MOEBIT_OK;
}

moebit_status cli_report_suite(cli_selftest *test, const cli_suite_tally *tally, moebit_gaps gaps,
                               moebit_error *error)
{
    const int *outcomes = tally->outcomes;
    bool incomplete = tally->must_cover && gaps.missing && !outcomes[MOEBIT_DISAGREED];
    bool passed = !outcomes[MOEBIT_DISAGREED] && !(incomplete && !outcomes[MOEBIT_NOT_OFFERED]);
    test->failed |= !passed;
    test->unsupported |= outcomes[MOEBIT_NOT_OFFERED] > 0;
    double seconds = lap(test);
    if (test->args->json)
        return cli_print_json(
            json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:i}", "suite", tally->suite.name,
                      "outcome", outcome_name(passed), "agreed", outcomes[MOEBIT_AGREED],
                      "differed", outcomes[MOEBIT_DISAGREED], "invalid", outcomes[MOEBIT_REFUSED],
                      "unsupported", outcomes[MOEBIT_NOT_OFFERED], "covered",
                      gaps.items - gaps.missing, "items", gaps.items),
            error);

    static const char *const words[] = {"agree", "invalid on all", "unsupported", "differ"};
    char summary[256] = "";
    char item[64];
    for (int outcome = 0; outcome < MOEBIT_OUTCOME_COUNT; outcome++) {
        snprintf(item, sizeof item, "%d %s", outcomes[outcome], words[outcome]);
        if (outcomes[outcome] || outcome == MOEBIT_AGREED)
            moebit_list_append(summary, sizeof summary, item);
    }
    snprintf(item, sizeof item, "; %d of %d items covered", gaps.items - gaps.missing, gaps.items);
    cli_print("%-16s %-6s %5.1f s  %s%s", tally->suite.name, passed ? "ok" : "FAILED", seconds,
              summary, gaps.items ? item : "");
    if (incomplete)
        cli_print("  never reached: %s", gaps.list);
    return MOEBIT_OK;
}
