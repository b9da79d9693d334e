/* The search for an MoE block by its layer. */
#ifndef MOEBIT_IO_CHECKPOINT_NAMES_H
#define MOEBIT_IO_CHECKPOINT_NAMES_H

#include "io/checkpoint/model.h"

typedef struct moebit_block {
    int64_t layer;
    char start[MOEBIT_NAME_SIZE]; /* of its tensors' names, as in "model.layers.3.mlp." */
    size_t layer_length;          /* of the part that names the layer, "model.layers.3." */
    char router[MOEBIT_WORD_SIZE];
} moebit_block;

/* Finds the block of a layer, or of the first that has one if `layer` is negative. */
moebit_status moebit_block_find(const moebit_checkpoint *checkpoint, const moebit_family *family,
                                int64_t layer, const char *prefix, moebit_block *block,
                                moebit_error *error);

/* Whether a tensor belongs to that layer, or to any if `layer` is negative, under that prefix. */
bool moebit_name_is_in_layer(const char *name, int64_t layer, const char *prefix);

#endif
