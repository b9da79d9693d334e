/* A model family is a row of families.json, or of a user's file in the same form. */
#ifndef MOEBIT_IO_CHECKPOINT_FAMILY_H
#define MOEBIT_IO_CHECKPOINT_FAMILY_H

#include "io/checkpoint/config.h"

#define MOEBIT_MAX_FAMILY_ROWS 64
#define MOEBIT_WORD_SIZE 100 /* holds a key, or a module's name within a block */

typedef struct moebit_family_rows {
    json_t *own, *added;
} moebit_family_rows;

moebit_status moebit_family_rows_create(moebit_family_rows *rows, moebit_error *error);
moebit_status moebit_family_rows_add(moebit_family_rows *rows, const char *path,
                                     moebit_error *error);
void moebit_family_rows_destroy(moebit_family_rows *rows);

/* A row with all that it is like. Of two that have a field, the later one holds. */
typedef struct moebit_family {
    const char *type;
    json_t *rows[MOEBIT_MAX_FAMILY_ROWS];
    int count;
} moebit_family;

/* By the exact model_type. It is valid as long as the checkpoint. */
moebit_status moebit_family_find(const moebit_checkpoint *checkpoint, const moebit_config *config,
                                 moebit_family *family, moebit_error *error);

/* Adds the fields that the configuration chooses among the family's `settings`, and refuses a value
 * for which the family has none. */
moebit_status moebit_family_settle(moebit_family *family, const moebit_config *config,
                                   moebit_error *error);

/* NULL if no row has the field. */
json_t *moebit_family_get(const moebit_family *family, const char *field);

/* Takes the first of the alternatives in "a|b|c". `*list` is NULL after the last. */
bool moebit_next_alternative(const char **list, char word[MOEBIT_WORD_SIZE]);
bool moebit_is_alternative(const char *list, const char *word);

#endif
