/* Names that a case's operation does not know. */
#ifndef MOEBIT_VALIDATE_CASE_NAMES_H
#define MOEBIT_VALIDATE_CASE_NAMES_H

#include "validate/case/registry.h"

#define MOEBIT_USER_PREFIX "user."

/* The operation's own name for a key or tensor that is misspelt or another project's, or NULL. */
const char *moebit_meant_name(const moebit_fields *fields, const char *name, bool tensor);

/* Whether an unknown key is a remark for people, and not an option that someone expects to hold. */
bool moebit_is_note(const moebit_fields *fields, const char *key, const char *value);

#endif
