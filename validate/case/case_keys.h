/* The keys that every case may have. */
#ifndef MOEBIT_VALIDATE_CASE_CASE_KEYS_H
#define MOEBIT_VALIDATE_CASE_CASE_KEYS_H

#include "io/error.h"

/* Whether the key speaks of the stored results, and so is void once they are made anew. */
bool moebit_describes_results(const char *key);

/* A `compare` rule. */
typedef struct moebit_rule {
    bool tolerant;
    float bound; /* of the relative L2 distance */
} moebit_rule;

/* A NULL `text` means bits. */
moebit_status moebit_rule_parse(const char *key, const char *text, moebit_rule *rule,
                                moebit_error *error);

#endif
