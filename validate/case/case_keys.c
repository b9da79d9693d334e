#include "validate/case/case_keys.h"

#include "io/text.h"
#include "moebit/case.h"
#include "moebit/case_inputs.h"
#include "validate/case/keys.h"
#include "validate/case/names.h"
#include "validate/generate/data_kinds.h"
#include "validate/ops/unread.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDENTITY_KEYS = 3,
    RESULT_KEYS = 5
};
static const char *const general_keys[] = {"moebit",
                                           "op",
                                           "kind",
                                           "compare",
                                           "compare_matched",
                                           "matched_intermediate",
                                           "source",
                                           MOEBIT_DECLINED_KEY,
                                           MOEBIT_PRESET_KEY,
                                           MOEBIT_PARTIAL_KEY,
                                           MOEBIT_INPUTS_KEY,
                                           NULL};

static int general_index(const char *key)
{
    for (int i = 0; general_keys[i]; i++)
        if (strcmp(general_keys[i], key) == 0)
            return i;
    return -1;
}

bool moebit_describes_results(const char *key)
{
    int index = general_index(key);
    return index >= IDENTITY_KEYS && index < IDENTITY_KEYS + RESULT_KEYS;
}

moebit_status moebit_rule_parse(const char *key, const char *text, moebit_rule *rule,
                                moebit_error *error)
{
    *rule = (moebit_rule){0};
    if (!text || moebit_same_word(text, "bits"))
        return MOEBIT_OK;
    char name[16];
    size_t length = strcspn(text, ":");
    snprintf(name, sizeof name, "%.*s", (int)(length < sizeof name ? length : sizeof name), text);
    rule->tolerant = text[length] && moebit_same_word(name, "rel_l2");
    if (rule->tolerant)
        MOEBIT_PROPAGATE(moebit_parse_float(key, text + length + 1, &rule->bound, error));
    if (rule->tolerant && !(rule->bound < 1))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%s (\"%.60s\") would pass anything; the bound must be below 1",
                                key, text);
    if (!rule->tolerant || rule->bound < 0)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%s (\"%.60s\") is neither bits nor rel_l2:BOUND", key, text);
    return MOEBIT_OK;
}

const char *moebit_common_key(int index)
{
    const int options = MOEBIT_OPTION_COUNT;
    return index < options ? moebit_numerics_key(index) : general_keys[index - options];
}

bool moebit_is_known_key(const moebit_fields *fields, const char *name)
{
    return moebit_find_key(fields, name) || moebit_is_numerics_key(name) ||
           general_index(name) >= 0;
}

bool moebit_defines_format(const char *key, const char *value)
{
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    FOR_EACH_OPTION (option)
        if (strcmp(option->key, key) == 0 &&
            moebit_numerics_parse(&numerics, key, value, NULL) == MOEBIT_OK)
            return option->search == MOEBIT_SEARCH_HELD || option->need == MOEBIT_NEEDS_4OVER6 ||
                   numerics.scale_type || moebit_is_four_over_six((int)numerics.recipe) ||
                   moebit_is_four_over_six((int)numerics.requantize_recipe);
    return false;
}

const char *moebit_case_misspelling(const moebit_file *file, const char *name)
{
    const moebit_operation *operation = NULL;
    if (moebit_case_operation(file, &operation, NULL) != MOEBIT_OK)
        return NULL;
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    const bool tensor = moebit_file_find(file, name) != NULL;
    const bool known =
        tensor ? moebit_find_tensor(&fields, name) != NULL : moebit_is_known_key(&fields, name);
    return known ? NULL : moebit_meant_name(&fields, name, tensor);
}

static moebit_status check_value(const moebit_operation *operation, const moebit_field *field,
                                 const char *key, const char *value, moebit_error *error)
{
    if (field) {
        void *arguments = calloc(1, operation->arguments_size);
        moebit_status status = arguments ? moebit_key_parse(field, value, arguments, error)
                                         : moebit_error_memory(error);
        free(arguments);
        return status;
    }
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    if (moebit_is_numerics_key(key))
        return moebit_numerics_parse(&numerics, key, value, error);
    if (strcmp(key, "kind") == 0 && operation->kind)
        return moebit_find_operation(operation->name, value, &operation, error);
    if (general_index(key) < IDENTITY_KEYS)
        return moebit_error_set(error, MOEBIT_INVALID, "the key %s cannot be changed", key);
    if (strcmp(key, MOEBIT_PARTIAL_KEY) == 0)
        return moebit_parse_flag(key, value, &(bool){false}, error);
    if (strcmp(key, MOEBIT_INPUTS_KEY) == 0)
        return moebit_error_set(error, MOEBIT_INVALID, "only generating a case sets the key %s",
                                key);
    moebit_rule rule;
    return strncmp(key, "compare", strlen("compare")) == 0
               ? moebit_rule_parse(key, value, &rule, error)
               : MOEBIT_OK;
}

moebit_status moebit_case_set(moebit_file *file, const char *key, const char *value,
                              moebit_error *error)
{
    const moebit_operation *operation = NULL;
    MOEBIT_PROPAGATE(moebit_case_operation(file, &operation, error));
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    if (!value && !moebit_file_get(file, key) && moebit_file_find(file, key)) {
        moebit_file_remove(file, key);
        return MOEBIT_OK;
    }
    if (moebit_starts_with(key, MOEBIT_USER_PREFIX) || (!value && moebit_file_get(file, key)))
        return moebit_file_set(file, key, value, error);
    if (!moebit_is_known_key(&fields, key)) {
        const char *meant = moebit_meant_name(&fields, key, false);
        return moebit_error_set(error, MOEBIT_INVALID, "%s has no key \"%.60s\"%s%s%s",
                                moebit_operation_label(operation), key,
                                meant ? "; did you mean " : "", meant ? meant : "",
                                meant ? "?" : "");
    }
    if (value)
        MOEBIT_PROPAGATE(check_value(operation, moebit_find_key(&fields, key), key, value, error));
    return moebit_file_set(file, key, value, error);
}
