#include "cli/subject.h"

static moebit_status search(const cli_args *args, moebit_file *model, cli_subject *subject,
                            moebit_fuzz_result *result, moebit_error *error)
{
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
    return moebit_fuzz(subject->context, model, options, result, error);
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    moebit_file *model = NULL;
    cli_subject subject = {0};
    moebit_fuzz_result result = {.size = sizeof result};
    moebit_status status = moebit_case_create(args->operands[0], NULL, &model, &error);
    if (status == MOEBIT_OK)
        status = search(args, model, &subject, &result, &error);
    cli_close_subject(&subject);
    if (status == MOEBIT_OK)
        status = cli_report_search(args, &result, cli_text(args, "output", "failing.safetensors"),
                                   &error);
    bool failed = result.failing != NULL;
    moebit_file_close(result.failing);
    moebit_file_close(model);
    if (status == MOEBIT_OK && !failed && result.undecided)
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
            {"first", "N", "the round to begin with (default 0)"},
            {"shape", "NAME", "keep to this shape, as for gen (default: small ones are drawn)"},
            {"format", "F", "as for gen"},
            {"data", "KIND", "keep to this kind of data, as for gen"},
            {"one-scale", NULL, "as for gen"},
            {0}},
    .run = run,
};
