/* moebit lint: a checkpoint's unusable and treacherous scales. */
#include "cli/checkpoint.h"

#include <inttypes.h>

static moebit_status find(const cli_args *args, moebit_defects **defects, moebit_error *error)
{
    moebit_checkpoint_options options;
    MOEBIT_PROPAGATE(cli_checkpoint_options(args, &options, error));
    moebit_checkpoint *checkpoint = NULL;
    moebit_status status = moebit_checkpoint_open(args->operands[0], &checkpoint, error);
    if (status == MOEBIT_OK)
        status = moebit_checkpoint_lint(checkpoint, &options, defects, error);
    moebit_checkpoint_close(checkpoint);
    return cli_about(args->operands[0], status, error);
}

static moebit_status report(const cli_args *args, const moebit_defects *defects,
                            moebit_error *error)
{
    for (int64_t i = 0; args->json && i < defects->count; i++)
        MOEBIT_PROPAGATE(cli_print_json(cli_defect_json(defects->items[i]), error));
    if (!args->json)
        cli_print_defects(defects, "");
    cli_note("%s: %" PRId64 " finding%s in %" PRId64 " quantized module%s", args->operands[0],
             defects->count, defects->count == 1 ? "" : "s", defects->examined,
             defects->examined == 1 ? "" : "s");
    return MOEBIT_OK;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    moebit_defects *defects = NULL;
    moebit_status status = find(args, &defects, &error);
    if (status == MOEBIT_OK)
        status = report(args, defects, &error);
    bool found = status == MOEBIT_OK && defects->count > 0;
    moebit_defects_destroy(defects);
    return found ? CLI_CHECK_FAILED : cli_finish(status, &error);
}

static const cli_flag flags[] = {
    {"layer", "N", "only this layer, and so only its shards (default: all)"},
    {"prefix", "TEXT", "only layers with this before \"layers.\" in their names"},
    {0},
};

const cli_command cli_lint_command = {
    .name = "lint",
    .synopsis = "DIR",
    .summary = "find NaN, zero, missing and unequal scales in a checkpoint",
    .min_operands = 1,
    .max_operands = 1,
    .flags = flags,
    .run = run,
};
