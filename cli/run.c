#include "cli/ranks.h"

#include "moebit/case.h"
#include "validate/case/case_keys.h"
#include "validate/ops/moe/ranks.h"

#include <stdio.h>
#include <string.h>

static moebit_status print_summary(const cli_args *args, const moebit_file *result,
                                   moebit_error *error)
{
    json_t *names = json_array();
    for (const moebit_entry *at = NULL; (at = moebit_file_next(result, at));)
        if (moebit_is_output_name(at->name))
            names = cli_json_with(names, cli_json_text(at->name));
    return cli_print_json(
        json_pack("{s:o, s:s, s:o, s:o}", "file", cli_json_text(cli_text(args, "output", NULL)),
                  "backend", moebit_choice_name("backend", (int)args->config.backend), "numerics",
                  cli_json_text(moebit_file_get(result, "numerics")), "results", names),
        error);
}

/* The scheme and the number of ranks are numerics, so they become keys of the case. */
static moebit_status record_ranks(const cli_args *args, const cli_ranks *ranks, moebit_file *file,
                                  moebit_error *error)
{
    char count[16];
    snprintf(count, sizeof count, "%d", ranks->count);
    if (cli_has(args, "parallel"))
        MOEBIT_PROPAGATE(
            moebit_case_set(file, MOEBIT_PARALLEL_KEY, cli_text(args, "parallel", NULL), error));
    if (ranks->count != 0 && !moebit_file_get(file, MOEBIT_PARALLEL_KEY))
        return moebit_error_set(error, MOEBIT_INVALID, "ranks need a scheme: add --parallel NAME");
    if (ranks->count != 0)
        return moebit_case_set(file, MOEBIT_RANKS_KEY, count, error);
    if (cli_has(args, "parallel") && !moebit_file_get(file, MOEBIT_RANKS_KEY))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--parallel needs --ranks N, or mpirun with several processes");
    return MOEBIT_OK;
}

/* Results that moebit can make again are no loss. A kernel's are, or those with a source. */
static moebit_status protect_results(const cli_args *args, moebit_context *context,
                                     const moebit_file *file, moebit_error *error)
{
    const char *path = args->operands[0];
    bool holds = false, foreign = false;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        holds |= moebit_is_output_name(at->name);
    if (!holds || cli_has(args, "replace") ||
        cli_protect(cli_text(args, "output", NULL), path, NULL) == MOEBIT_OK)
        return MOEBIT_OK;
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        foreign |= moebit_describes_results(key);
    moebit_report report = {.size = sizeof report, .verdict = MOEBIT_VERDICT_WRONG};
    const moebit_status status =
        foreign ? MOEBIT_OK : moebit_case_check(context, file, &report, error);
    if (status != MOEBIT_OK && status != MOEBIT_INVALID)
        return status;
    if (status == MOEBIT_OK && report.verdict == MOEBIT_VERDICT_IDENTICAL)
        return MOEBIT_OK;
    return moebit_error_set(error, MOEBIT_INVALID,
                            "%.300s holds results that are not moebit's own, and they would be "
                            "lost; write to another file, or give --replace",
                            path);
}

static moebit_status compute(const cli_args *args, const cli_ranks *ranks, moebit_file *file,
                             moebit_error *error)
{
    const char *path = args->operands[0];
    const bool writes = cli_is_first_rank(ranks);
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.stages = cli_has(args, "stages");
    options.results_only = cli_has(args, "results-only");
    options.comm = ranks->comm;
    if (options.results_only)
        MOEBIT_PROPAGATE(cli_protect(cli_text(args, "output", NULL), path, error));
    MOEBIT_PROPAGATE(protect_results(args, ranks->context, file, error));
    MOEBIT_PROPAGATE(cli_about(path, cli_override(args, ranks->context, file, error), error));
    MOEBIT_PROPAGATE(cli_about(path, record_ranks(args, ranks, file, error), error));

    moebit_file *result = NULL;
    moebit_status status =
        cli_about(path, moebit_case_run(ranks->context, file, &options, &result, error), error);
    if (status == MOEBIT_OK && options.stages && moebit_file_get(result, MOEBIT_PARALLEL_KEY) &&
        moebit_file_get(result, MOEBIT_RANKS_KEY) && !moebit_file_find(result, "out.gemm2"))
        status = moebit_error_set(
            error, MOEBIT_INVALID,
            "--stages needs emulated ranks that compute the intermediates of the unsplit layer");
    if (status == MOEBIT_OK && writes)
        status = cli_save(args, result, error);
    if (status == MOEBIT_OK && writes && args->json)
        status = print_summary(args, result, error);
    moebit_file_close(result);
    return status;
}

static bool names_a_scheme(const cli_args *args, const moebit_file *file)
{
    static const char setting[] = MOEBIT_PARALLEL_KEY "=";
    bool named = moebit_file_get(file, MOEBIT_PARALLEL_KEY) != NULL;
    for (const cli_given *flag = args->flags; flag < args->flags + args->flag_count; flag++)
        if (strcmp(flag->name, "set") == 0 && strncmp(flag->value, setting, strlen(setting)) == 0)
            named = flag->value[strlen(setting)] != '\0';
    return named || cli_has(args, "parallel");
}

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0];
    moebit_error error;
    moebit_file *file = NULL;
    cli_ranks ranks = {0};
    moebit_status status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_open_ranks(args, names_a_scheme(args, file), &ranks, &error);
    if (status == MOEBIT_OK)
        status = compute(args, &ranks, file, &error);
    status = cli_close_ranks(&ranks, status, &error);
    moebit_file_close(file);
    return cli_finish(status, &error);
}

const cli_command cli_run_command = {
    .name = "run",
    .synopsis = "CASE -o OUT",
    .summary = "compute a case; OUT is CASE with its out.* tensors made anew",
    .min_operands = 1,
    .max_operands = 1,
    .flags =
        (const cli_flag[]){
            {"output", "OUT", "the file to write; may be CASE, unless the inputs are left out"},
            {"replace", NULL, "let OUT be CASE although that holds a kernel's results"},
            {"stages", NULL, "add the intermediates"},
            {"results-only", NULL, "leave the inputs out"},
            {"parallel", "SCHEME",
             "split the layer: ep, tep, tp, sp, ep_per_route, sp_per_route or hybrid"},
            CLI_RANK_FLAGS,
            {0}},
    .run = run,
};
