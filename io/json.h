/* Reading JSON within limits, and writing it. */
#ifndef MOEBIT_IO_JSON_H
#define MOEBIT_IO_JSON_H

#include "io/error.h"
#include "io/text.h"

#include <jansson.h>

#define MOEBIT_LFS_MESSAGE "this is a Git LFS pointer, not the file itself: run `git lfs pull`"

/* Parses one object, within the MOEBIT_MAX_JSON_ limits, which bound the
 * memory it takes. `*values` counts its values, over all the texts that share that limit. `flags`
 * are Jansson's. The caller releases `*object`. */
moebit_status moebit_json_parse(const char *text, size_t bytes, size_t flags, size_t *values,
                                json_t **object, moebit_error *error);

moebit_status moebit_json_check_limits(const char *text, size_t bytes, moebit_error *error);

/* json_file.c. The same for a file as Python and editors write it, with a byte order mark, Infinity
 * or NaN. Every number becomes a real, and NaN an empty list, which no setting takes. */
moebit_status moebit_json_read(const char *path, int most_bytes, size_t *values, json_t **object,
                               moebit_error *error);

/* A member that is a string, or "". */
const char *moebit_json_word(const json_t *object, const char *key);

/* Whether that member is the same word. */
bool moebit_json_says(const json_t *object, const char *key, const char *word);

/* These give NULL if memory runs out. The caller frees the text. */
char *moebit_json_print(const json_t *value, size_t flags);
json_t *moebit_shape_json(const moebit_entry *entry);

#endif
