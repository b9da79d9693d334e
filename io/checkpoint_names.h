/* Where each family keeps the parts of an MoE block, and the search for a block by its layer. */
#ifndef MOEBIT_IO_CHECKPOINT_NAMES_H
#define MOEBIT_IO_CHECKPOINT_NAMES_H

#include "io/checkpoint.h"

/* Names are relative to the block. All but `block` and `router` may be NULL. */
typedef struct moebit_block_names {
    const char *block;            /* after "layers.L." */
    const char *router;           /* before ".weight" */
    const char *gate, *up, *down; /* between "experts.e." or `shared`, and ".weight" */
    const char *shared;
    const char *fused_up, *fused_down; /* one tensor for all experts, used if it is there */
} moebit_block_names;

/* Finds the block of a layer, or of the first that has one if `index` is negative, and writes what
 * its names start with. */
moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, int64_t index,
                                const char *prefix, const moebit_block_names **names, char *start,
                                size_t start_size, moebit_error *error);

#endif
