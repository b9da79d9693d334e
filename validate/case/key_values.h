/* Single keys of a case. One that is missing or cannot be read gives the fallback. */
#ifndef MOEBIT_VALIDATE_CASE_KEY_VALUES_H
#define MOEBIT_VALIDATE_CASE_KEY_VALUES_H

#include "moebit/file.h"

int64_t moebit_count_key(const moebit_file *file, const char *key); /* falls back to 0 */
float moebit_number_key(const moebit_file *file, const char *key, float fallback);
bool moebit_flag_key(const moebit_file *file, const char *key, bool fallback);
int moebit_choice_key(const moebit_file *file, const char *key, const char *enumeration,
                      int fallback);

/* Whether the file lacks the key or has this value, in any spelling. NULL agrees with no value. */
bool moebit_key_agrees(const moebit_file *file, const char *key, const char *wanted);

#endif
