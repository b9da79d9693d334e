/* Reading JSON within limits, and writing it. */
#ifndef MOEBIT_IO_JSON_H
#define MOEBIT_IO_JSON_H

#include "io/error.h"

#include <jansson.h>

/* Parses one object, within MOEBIT_MAX_JSON_VALUES and MOEBIT_MAX_JSON_DEPTH, which bound the
 * memory it takes. `flags` are Jansson's. The caller releases `*object`. */
moebit_status moebit_json_parse(const char *text, size_t bytes, size_t flags, json_t **object,
                                moebit_error *error);

/* These give NULL if memory runs out. The caller frees the text. */
char *moebit_json_print(const json_t *value, size_t flags);
json_t *moebit_shape_json(const moebit_entry *entry);

#endif
