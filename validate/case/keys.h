/* Between a case's metadata and an operation's arguments. */
#ifndef MOEBIT_VALIDATE_CASE_KEYS_H
#define MOEBIT_VALIDATE_CASE_KEYS_H

#include "validate/case/registry.h"

#define MOEBIT_PRESET_KEY "numerics"

/* A case's keys, read. */
typedef struct moebit_settings {
    const moebit_operation *operation;
    moebit_fields fields;
    moebit_numerics numerics;
    void *arguments; /* their tensors are absent */
    void *defaults;  /* as the arguments were before the keys were read */
    bool as_stated;  /* by a user, and not varied by the judge */
} moebit_settings;

/* Missing keys keep their defaults. Release the settings whether or not this succeeds. */
moebit_status moebit_settings_read(const moebit_file *file, moebit_settings *settings,
                                   moebit_error *error);
void moebit_settings_release(moebit_settings *settings);

/* Makes the file's keys say what the settings do. */
moebit_status moebit_settings_write(const moebit_settings *settings, moebit_file *file,
                                    moebit_error *error);

moebit_status moebit_key_parse(const moebit_field *key, const char *text, void *arguments,
                               moebit_error *error);

/* The value of a choice or flag. */
int moebit_key_get(const moebit_field *key, const void *arguments);
void moebit_key_put(const moebit_field *key, void *arguments, int value);

/* Whether `key` is "numerics" or one of its fields, and setting either from text. */
bool moebit_is_numerics_key(const char *key);
moebit_status moebit_numerics_parse(moebit_numerics *numerics, const char *key, const char *text,
                                    moebit_error *error);

/* States each choice of the preset that does not depend on the operation. */
void moebit_complete_numerics(moebit_numerics *numerics);

#endif
