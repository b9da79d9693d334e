/* moebit add: a kernel's results into a case. */
#include "cli/cli.h"

#include "moebit/case.h"
#include "moebit/case_inputs.h"
#include "validate/case/case_keys.h"

static moebit_status decline(moebit_file *file, const char *reason, moebit_error *error)
{
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        if (moebit_is_output_name(at->name))
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "a case that holds results cannot be declined");
    return moebit_case_set(file, MOEBIT_DECLINED_KEY, reason, error);
}

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0];
    const char *source = args->operand_count > 1 ? args->operands[1] : NULL;
    const char *reason = cli_text(args, "decline", NULL);
    const char *output = cli_text(args, "output", path);
    moebit_error error;
    moebit_file *file = NULL, *results = NULL;
    if (!source == !reason)
        return cli_finish(
            moebit_error_set(&error, MOEBIT_INVALID, "give either RESULTS or --decline"), &error);
    moebit_status status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK && source)
        status = cli_about(source, moebit_file_open(source, &results, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_about(path,
                           source ? moebit_case_set_results(file, results, &error)
                                  : decline(file, reason, &error),
                           &error);
    if (status == MOEBIT_OK)
        status = cli_save_case(args, file, output, &error);
    moebit_file_close(file);
    moebit_file_close(results);
    return cli_finish(status, &error);
}

const cli_command cli_add_command = {
    .name = "add",
    .synopsis = "CASE [RESULTS]",
    .summary = "put a kernel's results, from a safetensors file, into a case",
    .min_operands = 1,
    .max_operands = 2,
    .flags =
        (const cli_flag[]){{"output", "OUT", "the file to write (default CASE)"},
                           {"decline", "REASON",
                            "say that the kernel does not take this case, in place of RESULTS"},
                           {0}},
    .run = run,
};
