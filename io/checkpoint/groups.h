/* The config_groups of compressed-tensors. `settings` is the quantization_config. */
#ifndef MOEBIT_IO_CHECKPOINT_GROUPS_H
#define MOEBIT_IO_CHECKPOINT_GROUPS_H

#include "io/checkpoint/folder.h"
#include "io/json.h"

#define MOEBIT_COMPRESSED_TENSORS "compressed-tensors"

/* As their namesakes in scheme.h. */
moebit_status moebit_groups_check(const json_t *settings, moebit_error *error);
const json_t *moebit_groups_block(const json_t *settings);
moebit_status moebit_groups_of_module(const json_t *settings, const char *path,
                                      moebit_format format, moebit_format *act_format,
                                      moebit_error *error);

/* One scale for a matrix is a case of one for each of its rows. */
static inline bool moebit_format_agrees(moebit_format stated, moebit_format found)
{
    return stated == found ||
           (stated == MOEBIT_FORMAT_FP8_TOKEN && found == MOEBIT_FORMAT_FP8_TENSOR);
}

#endif
