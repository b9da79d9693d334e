/* A model folder as transformers saves it: config.json and safetensors files, sharded or not. */
#ifndef MOEBIT_IO_CHECKPOINT_H
#define MOEBIT_IO_CHECKPOINT_H

#include "io/error.h"

#include <jansson.h>

typedef struct moebit_checkpoint moebit_checkpoint;

/* Reads the configuration and the names of the tensors. On failure `*checkpoint` is NULL. */
moebit_status moebit_checkpoint_open(const char *directory, moebit_checkpoint **checkpoint,
                                     moebit_error *error);

/* NULL is allowed. */
void moebit_checkpoint_close(moebit_checkpoint *checkpoint);

/* The language model's value for a key of config.json; NULL if it is absent or null. */
const json_t *moebit_checkpoint_setting(const moebit_checkpoint *checkpoint, const char *key);

/* The tensor name after `name`, the first if that is NULL, and NULL after the last. */
const char *moebit_checkpoint_next(const moebit_checkpoint *checkpoint, const char *name);

/* Opens the tensor's shard if this is its first use. `*entry` is NULL for an unknown name, and
 * otherwise valid as long as the checkpoint. */
moebit_status moebit_checkpoint_take(moebit_checkpoint *checkpoint, const char *name,
                                     const moebit_entry **entry, moebit_error *error);

/* A name that starts with `prefix` and was never taken, or NULL. */
const char *moebit_checkpoint_leftover(const moebit_checkpoint *checkpoint, const char *prefix);

#endif
