#include "cli/subject.h"

#include <stdio.h>
#include <string.h>

#define MOST_KINDS 16
#define DEFAULT_KINDS 8

typedef struct failures {
    moebit_fuzz_result results[MOST_KINDS]; /* the first has the counts of all rounds */
    int count;
} failures;

/* Goes on after each failure, until there are `most` kinds. A command that hangs ends the search,
 * since every further round would take as long. */
static moebit_status collect(cli_subject *subject, const moebit_file *model, int64_t most,
                             failures *found, moebit_error *error)
{
    moebit_fuzz_options options = subject->options;
    moebit_fuzz_result *total = found->results;
    char known[MOST_KINDS * sizeof total->kind + 1] = "";
    for (int64_t end = options.first_round + options.rounds; options.rounds > 0;) {
        moebit_fuzz_result *next = &found->results[found->count];
        next->size = sizeof *next;
        moebit_status status = moebit_fuzz(subject->context, model, &options, next, error);
        /* The rounds that were left may all have been passed over. */
        if (status != MOEBIT_OK && !(found->count && next->skipped == options.rounds))
            return status;
        if (next != total) {
            total->passed += next->passed;
            total->skipped += next->skipped;
            total->undecided += next->undecided;
            total->repeated += next->repeated;
        }
        if (!next->failing || ++found->count == most || strcmp(next->kind, CLI_TIMED_OUT) == 0)
            break;
        snprintf(known + strlen(known), sizeof next->kind + 1, "%s\n", next->kind);
        options.known = known;
        options.first_round = next->round + 1;
        options.rounds = end - options.first_round;
    }
    return MOEBIT_OK;
}

static moebit_status search(const cli_args *args, moebit_file *model, cli_subject *subject,
                            failures *found, moebit_error *error)
{
    int64_t kinds = DEFAULT_KINDS;
    MOEBIT_PROPAGATE(cli_integer(args, "kinds", 1, MOST_KINDS, &kinds, error));
    moebit_fuzz_options *options = &subject->options;
    MOEBIT_PROPAGATE(cli_open_subject(args, model, subject, error));
    MOEBIT_PROPAGATE(cli_apply_format(args, model, error));
    MOEBIT_PROPAGATE(cli_seed(args, &options->seed, error));
    MOEBIT_PROPAGATE(cli_integer(args, "first", 0, INT32_MAX, &options->first_round, error));
    MOEBIT_PROPAGATE(cli_integer(args, "rounds", 1, INT32_MAX, &options->rounds, error));
    MOEBIT_PROPAGATE(cli_choice(args, "data", "data", &options->data, error));
    options->shape = cli_text(args, "shape", NULL);
    options->one_scale = cli_has(args, "one-scale");
    if (cli_has(args, "set") || cli_has(args, "format") || cli_has(args, "numerics"))
        options->any_keys = false;
    return collect(subject, model, kinds, found, error);
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    moebit_file *model = NULL;
    cli_subject subject = {0};
    failures found = {0};
    moebit_status status = moebit_case_create(args->operands[0], NULL, &model, &error);
    if (status == MOEBIT_OK)
        status = search(args, model, &subject, &found, &error);
    cli_close_subject(&subject);
    if (status == MOEBIT_OK)
        status = cli_report_search(args, found.results, found.count,
                                   cli_text(args, "output", "failing.safetensors"), &error);
    bool failed = found.count > 0;
    for (int i = 0; i < found.count; i++)
        moebit_file_close(found.results[i].failing);
    moebit_file_close(model);
    if (status == MOEBIT_OK && !failed && found.results->undecided)
        return CLI_UNDECIDED;
    return status == MOEBIT_OK && failed ? CLI_CHECK_FAILED : cli_finish(status, &error);
}

const cli_command cli_fuzz_command = {
    .name = "fuzz",
    .synopsis = "OP [-o OUT]",
    .summary = "search for inputs on which a command, a backend or a recipe differs",
    .min_operands = 1,
    .max_operands = 1,
    .flags =
        (const cli_flag[]){
            CLI_SUBJECT_FLAGS,
            {"output", "OUT", "where the shrunk case goes (default failing.safetensors)"},
            {"seed", "N", "default 0"},
            {"rounds", "N", "cases to draw (default 200)"},
            {"kinds", "N", "stop at this many kinds of failure (default 8)"},
            {"first", "N", "the round to begin with (default 0)"},
            {"shape", "NAME", "keep to this shape, as for gen (default: small ones are drawn)"},
            {"format", "F", "as for gen"},
            {"data", "KIND", "keep to this kind of data, as for gen"},
            {"one-scale", NULL, "as for gen"},
            {0}},
    .run = run,
};
