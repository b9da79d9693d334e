/* A checkpoint's files: its configuration, and its tensors by name. */
#ifndef MOEBIT_IO_CHECKPOINT_FOLDER_H
#define MOEBIT_IO_CHECKPOINT_FOLDER_H

#include "io/error.h"
#include "io/text.h"
#include "moebit/checkpoint.h"

#include <jansson.h>
#include <string.h>

#define MOEBIT_NAME_SIZE 512 /* holds a tensor's name, and what is appended in a search */

json_t *moebit_checkpoint_config_file(const moebit_checkpoint *checkpoint);
const struct moebit_family_rows *moebit_checkpoint_families(const moebit_checkpoint *checkpoint);

/* Fails if there is no index and the shards' numbers show that one is missing. */
moebit_status moebit_checkpoint_expect_whole(const moebit_checkpoint *checkpoint,
                                             moebit_error *error);

/* What ModelOpt writes beside config.json, or NULL. */
json_t *moebit_checkpoint_modelopt_file(const moebit_checkpoint *checkpoint);

/* Tensor names in the order of strcmp, valid as long as the checkpoint. */
typedef struct moebit_name_range {
    const char *const *begin, *const *end;
} moebit_name_range;

moebit_name_range moebit_checkpoint_names(const moebit_checkpoint *checkpoint, const char *prefix);

/* Opens the tensor's shard if this is its first use. `*entry` is NULL for an unknown name, and
 * otherwise valid as long as the checkpoint. */
moebit_status moebit_checkpoint_take(moebit_checkpoint *checkpoint, const char *name,
                                     const moebit_entry **entry, moebit_error *error);

/* A name that starts with `prefix` and was not taken since the last rewind, or NULL. */
const char *moebit_checkpoint_leftover(const moebit_checkpoint *checkpoint, const char *prefix);
void moebit_checkpoint_rewind(moebit_checkpoint *checkpoint);

/* Such a name that an open shard has and the index lacks, or NULL. */
const char *moebit_checkpoint_unindexed(const moebit_checkpoint *checkpoint, const char *prefix);

#endif
