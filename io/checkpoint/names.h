/* Where each family keeps the parts of an MoE block, and the search for a block by its layer. */
#ifndef MOEBIT_IO_CHECKPOINT_NAMES_H
#define MOEBIT_IO_CHECKPOINT_NAMES_H

#include "io/checkpoint/folder.h"

/* Modules' names, relative to the block. Those from `shared` on may be NULL. */
typedef struct moebit_block_names {
    const char *layers; /* before the layer's index */
    const char *block;  /* after it and a dot */
    const char *router;
    const char *gate, *up, *down; /* after "experts.e." or `shared` */
    const char *shared;
    const char *fused_up, *fused_down; /* one for all experts, used if it is there */
    const char *foreign;               /* a tensor in the block that is no part of the layer */
    const char *model_type;            /* if config.json has none */
} moebit_block_names;

typedef struct moebit_block {
    const moebit_block_names *names;
    int64_t layer;
    char start[MOEBIT_NAME_SIZE]; /* of its tensors' names, as in "model.layers.3.mlp." */
} moebit_block;

/* Finds the block of a layer, or of the first that has one if `layer` is negative. */
moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, int64_t layer,
                                const char *prefix, moebit_block *block, moebit_error *error);

/* Whether a tensor belongs to that layer, or to any if `layer` is negative, under that prefix. */
bool moebit_name_is_in_layer(const char *name, int64_t layer, const char *prefix);

#endif
