/* The linear modules of a block, under the names that its family gives them. */
#ifndef MOEBIT_IO_CHECKPOINT_READER_H
#define MOEBIT_IO_CHECKPOINT_READER_H

#include "io/checkpoint/layer.h"

#define MOEBIT_PATH_SIZE (2 * MOEBIT_NAME_SIZE)

typedef struct moebit_reader {
    moebit_checkpoint *checkpoint;
    moebit_stored_layer *layer;
    const char *owner; /* comes before each name; "../" at its start or theirs leaves the block */
    bool needs_bias, allows_bias; /* in each module */
} moebit_reader;

const char *moebit_reader_path(const moebit_reader *r, const char *name,
                               char path[MOEBIT_PATH_SIZE]);

/* Any number of outputs or inputs will do for a 0. */
moebit_status moebit_read_linear(const moebit_reader *r, const char *names, int64_t outputs,
                                 int64_t inputs, moebit_linear *linear, moebit_error *error);

/* `count` experts of one width, apart or stacked; or with a count of 0 one that has no number. */
moebit_status moebit_read_experts(const moebit_reader *r, const moebit_expert_names *names,
                                  int32_t count, int64_t hidden, moebit_stored_expert *experts,
                                  moebit_error *error);

#endif
