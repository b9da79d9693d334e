/* The config_groups of compressed-tensors. `settings` is the quantization_config. */
#ifndef MOEBIT_IO_CHECKPOINT_GROUPS_H
#define MOEBIT_IO_CHECKPOINT_GROUPS_H

#include "io/checkpoint/scheme.h"
#include "io/json.h"

#define MOEBIT_COMPRESSED_TENSORS "compressed-tensors"

/* As their namesakes in scheme.h. */
moebit_status moebit_groups_check(const json_t *settings, moebit_error *error);
const json_t *moebit_groups_block(const json_t *settings);
moebit_status moebit_groups_of_module(const json_t *settings, const char *path,
                                      moebit_format format, moebit_input_scheme *input,
                                      moebit_error *error);

#endif
