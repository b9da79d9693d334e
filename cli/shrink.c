#include "cli/subject.h"

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0];
    moebit_error error;
    moebit_file *file = NULL;
    cli_subject subject = {0};
    moebit_fuzz_result result = {.size = sizeof result};
    moebit_status status = cli_protect(cli_text(args, "output", NULL), path, &error);
    if (status == MOEBIT_OK)
        status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_open_subject(args, file, &subject, &error);
    if (status == MOEBIT_OK)
        status = cli_about(
            path, moebit_shrink(subject.context, file, &subject.options, &result, &error), &error);
    cli_close_subject(&subject);
    if (status == MOEBIT_OK && !result.failing)
        status =
            moebit_error_set(&error, MOEBIT_INVALID,
                             "%s: the kernel does not fail, so there is nothing to shrink", path);
    if (status == MOEBIT_OK)
        status = cli_report_search(args, &result, 1, cli_text(args, "output", NULL), &error);
    moebit_file_close(result.failing);
    moebit_file_close(file);
    return cli_finish(status, &error);
}

const cli_command cli_shrink_command = {
    .name = "shrink",
    .synopsis = "CASE -o OUT",
    .summary = "cut a case on which a kernel fails down to few tokens, experts and columns",
    .min_operands = 1,
    .max_operands = 1,
    .flags = (const cli_flag[]){{"output", "OUT", "the file to write"}, CLI_SUBJECT_FLAGS, {0}},
    .run = run,
};
