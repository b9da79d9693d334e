/* moebit add: a kernel's results into a case. */
#include "cli/cli.h"

#include "moebit/case_inputs.h"

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0], *source = args->operands[1];
    const char *output = cli_text(args, "output", path);
    moebit_error error;
    moebit_file *file = NULL, *results = NULL;
    moebit_status status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_about(source, moebit_file_open(source, &results, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_about(path, moebit_case_set_results(file, results, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_save_case(args, file, output, &error);
    moebit_file_close(file);
    moebit_file_close(results);
    return cli_finish(status, &error);
}

const cli_command cli_add_command = {
    .name = "add",
    .synopsis = "CASE RESULTS",
    .summary = "put a kernel's results, from a safetensors file, into a case",
    .min_operands = 2,
    .max_operands = 2,
    .flags = (const cli_flag[]){{"output", "OUT", "the file to write (default CASE)"}, {0}},
    .run = run,
};
