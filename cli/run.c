#include "cli/cli.h"

#include "moebit/case.h"
#include "validate/registry.h"

static moebit_status print_summary(const cli_args *args, const moebit_file *result,
                                   moebit_error *error)
{
    json_t *names = json_array();
    for (const moebit_entry *at = NULL; (at = moebit_file_next(result, at));)
        if (moebit_is_output_name(at->name))
            json_array_append_new(names, cli_json_text(at->name));
    return cli_print_json(
        json_pack("{s:o, s:s, s:o, s:o}", "file", cli_json_text(cli_text(args, "output", NULL)),
                  "backend", moebit_choice_name("backend", (int)args->config.backend), "numerics",
                  cli_json_text(moebit_file_get(result, "numerics")), "results", names),
        error);
}

static moebit_status compute(const cli_args *args, moebit_context *context, moebit_file *file,
                             moebit_error *error)
{
    const char *path = args->operands[0];
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.stages = cli_has(args, "stages");
    options.results_only = cli_has(args, "results-only");
    cli_warn_of_misspellings(file, path);
    MOEBIT_PROPAGATE(cli_about(path, cli_override(args, context, file, error), error));

    moebit_file *result = NULL;
    moebit_status status =
        cli_about(path, moebit_case_run(context, file, &options, &result, error), error);
    if (status == MOEBIT_OK)
        status = cli_save(args, result, error);
    if (status == MOEBIT_OK && args->json)
        status = print_summary(args, result, error);
    moebit_file_close(result);
    return status;
}

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0];
    moebit_error error;
    moebit_file *file = NULL;
    moebit_context *context = NULL;
    moebit_status status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_open_context(args, &context, &error);
    if (status == MOEBIT_OK)
        status = compute(args, context, file, &error);
    moebit_context_destroy(context);
    moebit_file_close(file);
    return cli_finish(status, &error);
}

const cli_command cli_run_command = {
    .name = "run",
    .synopsis = "CASE -o OUT",
    .summary = "compute a case; OUT is CASE with its out.* tensors made anew",
    .min_operands = 1,
    .max_operands = 1,
    .flags = (const cli_flag[]){{"output", "OUT", "the file to write; may be CASE"},
                                {"stages", NULL, "add the intermediates"},
                                {"results-only", NULL, "leave the inputs out"},
                                {0}},
    .run = run,
};
