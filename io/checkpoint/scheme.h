/* What a checkpoint's configuration says of its quantization. */
#ifndef MOEBIT_IO_CHECKPOINT_SCHEME_H
#define MOEBIT_IO_CHECKPOINT_SCHEME_H

#include "io/checkpoint/folder.h"
#include "io/checkpoint/linear.h"

/* Refuses a checkpoint whose scheme moebit can compute for no module. */
moebit_status moebit_scheme_check(const moebit_checkpoint *checkpoint, moebit_error *error);

/* The rows and columns that share an FP8 scale, if the configuration states them. */
bool moebit_scheme_block(const moebit_checkpoint *checkpoint, int64_t block[2]);

/* Holds a module whose tensors are in `format` against the configuration. */
moebit_status moebit_scheme_of_module(const moebit_checkpoint *checkpoint, const char *path,
                                      moebit_format format, moebit_input_scheme *input,
                                      moebit_error *error);

/* The error for a module whose tensors are not as `stated`. */
moebit_status moebit_scheme_contradiction(const char *path, moebit_format format,
                                          const char *stated, moebit_error *error);

/* One scale for a matrix is a case of one for each of its rows. Only the tensors tell which
 * INT4 format it is. */
static inline bool moebit_format_agrees(moebit_format stated, moebit_format found)
{
    return stated == found || (moebit_is_int4(stated) && moebit_is_int4(found)) ||
           (stated == MOEBIT_FORMAT_FP8_TOKEN && found == MOEBIT_FORMAT_FP8_TENSOR);
}

#endif
