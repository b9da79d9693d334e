/* The keys that every case may have. */
#ifndef MOEBIT_VALIDATE_CASE_CASE_KEYS_H
#define MOEBIT_VALIDATE_CASE_CASE_KEYS_H

#include "validate/case/registry.h"

/* Set if the results are known to lack the operation's output. */
#define MOEBIT_PARTIAL_KEY "partial"

/* Why a kernel does not take the case, in place of its results. */
#define MOEBIT_DECLINED_KEY "declined"

/* Those of the numerics and then the rest, from 0; NULL after the last. */
const char *moebit_common_key(int index);

/* Whether it is one of those, or of `fields`. */
bool moebit_is_known_key(const moebit_fields *fields, const char *name);

/* results.c. Fails, with the names of the results that the operation has. */
moebit_status moebit_refuse_result(const moebit_operation *operation, const char *name,
                                   moebit_error *error);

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
