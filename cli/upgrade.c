/* moebit upgrade: a case of release 1.0 that is refused now, with the meaning that it had then. */
#include "cli/cli.h"

#include "moebit/case_inputs.h"

static cli_exit run(const cli_args *args)
{
    const char *path = args->operands[0];
    moebit_error error;
    moebit_file *file = NULL;
    moebit_status status = cli_about(path, moebit_file_open(path, &file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_about(path, moebit_case_upgrade(file, &error), &error);
    if (status == MOEBIT_OK)
        status = cli_save_case(args, file, cli_text(args, "output", NULL), &error);
    moebit_file_close(file);
    return cli_finish(status, &error);
}

const cli_command cli_upgrade_command = {
    .name = "upgrade",
    .synopsis = "CASE -o OUT",
    .summary = "rename the keys and tensors that have no effect to user.NAME",
    .min_operands = 1,
    .max_operands = 1,
    .flags = (const cli_flag[]){{"output", "OUT", "the file to write; may be CASE"}, {0}},
    .run = run,
};
