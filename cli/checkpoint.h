/* What the commands that read a checkpoint share. */
#ifndef MOEBIT_CLI_CHECKPOINT_H
#define MOEBIT_CLI_CHECKPOINT_H

#include "cli/cli.h"
#include "moebit/case.h"
#include "moebit/checkpoint.h"

/* checkpoint.c. --layer, --prefix, --experts and --channels, as far as they are given. */
moebit_status cli_checkpoint_options(const cli_args *args, moebit_checkpoint_options *options,
                                     moebit_error *error);

/* Opens a folder, with the families of --family if that is given. */
moebit_status cli_open_checkpoint(const cli_args *args, const char *folder,
                                  moebit_checkpoint **checkpoint, moebit_error *error);

#define CLI_FAMILY_FLAG                                                            \
    {                                                                              \
        "family", "FILE", "JSON that describes a family that moebit does not know" \
    }

/* defects.c */

/* NULL if memory runs out. */
json_t *cli_defect_json(const moebit_defect *defect);

/* A line for each, but only a few of those that are alike. */
void cli_print_defects(const moebit_defects *defects, const char *indent);

/* prepared.c. Compares a case with the checkpoint that --checkpoint names, if it is given. Unless
 * the case matches and has results to judge, this prints its verdict and sets `*settled`.
 * `*checkpoint` starts as NULL and is kept between cases; the caller closes it. */
moebit_status cli_check_prepared(const cli_args *args, moebit_checkpoint **checkpoint,
                                 const char *path, const moebit_file *file, bool *settled,
                                 moebit_verdict *verdict, moebit_error *error);

/* Its flags. */
#define CLI_PREPARED_FLAGS                                                                   \
    {"checkpoint", "DIR", "first compare the weights and scales with those they came from"}, \
        CLI_FAMILY_FLAG, {"layer", "N", "its layer (default: the first with experts)"},      \
        {"prefix", "TEXT", "what precedes \"layers.\" in that layer's names"},               \
    {                                                                                        \
        "channels", "FIRST,COUNT", "the part of the intermediate size that the case holds"   \
    }

#endif
