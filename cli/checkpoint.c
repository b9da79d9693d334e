#include "cli/checkpoint.h"

static moebit_status read_range(const cli_args *args, const char *name, int64_t range[2],
                                moebit_error *error)
{
    int count = 0;
    MOEBIT_PROPAGATE(cli_integers(args, name, 0, INT32_MAX, range, 2, &count, error));
    return count == 0 || (count == 2 && range[1] > 0)
               ? MOEBIT_OK
               : moebit_error_set(error, MOEBIT_INVALID,
                                  "--%s takes FIRST,COUNT, with a count of at least 1", name);
}

moebit_status cli_checkpoint_options(const cli_args *args, moebit_checkpoint_options *options,
                                     moebit_error *error)
{
    int64_t experts[2] = {0}, channels[2] = {0};
    moebit_checkpoint_defaults(options, sizeof *options);
    MOEBIT_PROPAGATE(read_range(args, "experts", experts, error));
    MOEBIT_PROPAGATE(read_range(args, "channels", channels, error));
    options->prefix = cli_text(args, "prefix", NULL);
    options->first_expert = (int32_t)experts[0];
    options->expert_count = (int32_t)experts[1];
    options->first_channel = channels[0];
    options->channel_count = channels[1];
    return cli_integer(args, "layer", 0, INT32_MAX, &options->layer, error);
}

moebit_status cli_open_checkpoint(const cli_args *args, const char *folder,
                                  moebit_checkpoint **checkpoint, moebit_error *error)
{
    const char *family = cli_text(args, "family", NULL);
    MOEBIT_PROPAGATE(cli_about(folder, moebit_checkpoint_open(folder, checkpoint, error), error));
    moebit_status status =
        family
            ? cli_about(family, moebit_checkpoint_add_families(*checkpoint, family, error), error)
            : MOEBIT_OK;
    if (status != MOEBIT_OK) {
        moebit_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}
