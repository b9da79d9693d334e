/* What a checkpoint's configuration says of its quantization. */
#ifndef MOEBIT_IO_CHECKPOINT_SCHEME_H
#define MOEBIT_IO_CHECKPOINT_SCHEME_H

#include "io/checkpoint/folder.h"

/* Refuses a checkpoint whose scheme moebit can compute for no module. */
moebit_status moebit_scheme_check(const moebit_checkpoint *checkpoint, moebit_error *error);

/* The rows and columns that share an FP8 scale, if the configuration states them. */
bool moebit_scheme_block(const moebit_checkpoint *checkpoint, int64_t block[2]);

/* Holds a module whose tensors are in `format` against the configuration. `*act_format` is that of
 * its input: bf16 if only weights are quantized, and none if the configuration does not say. */
moebit_status moebit_scheme_of_module(const moebit_checkpoint *checkpoint, const char *path,
                                      moebit_format format, moebit_format *act_format,
                                      moebit_error *error);

#endif
