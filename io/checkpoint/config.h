/* The language model's part of config.json. */
#ifndef MOEBIT_IO_CHECKPOINT_CONFIG_H
#define MOEBIT_IO_CHECKPOINT_CONFIG_H

#include "io/checkpoint/folder.h"

typedef struct moebit_config {
    json_t *outer, *text; /* the second is nested in a multimodal model's, or NULL */
    json_t *of_layer;     /* its entry in per_layer_config, or NULL */
    int64_t layer;
} moebit_config;

/* In a checkpoint of several models, `prefix` chooses one. It may be NULL. */
moebit_config moebit_config_of(const moebit_checkpoint *checkpoint, const char *prefix);
moebit_config moebit_config_of_layer(moebit_config config, int64_t layer);

/* A key's value, which may be JSON's null; NULL if it is absent. */
json_t *moebit_config_get(const moebit_config *config, const char *key);

#endif
