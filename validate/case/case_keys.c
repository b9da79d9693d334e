#include "validate/case/case_keys.h"

#include "io/text.h"
#include "moebit/case.h"
#include "validate/case/keys.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDENTITY_KEYS = 3,
    RESULT_KEYS = 4
};
static const char *const general_keys[] = {
    "moebit",          "op", "kind", "compare", "compare_matched", "matched_intermediate", "source",
    MOEBIT_PRESET_KEY, NULL};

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
    if (!rule->tolerant || rule->bound < 0)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%s (\"%.60s\") is neither bits nor rel_l2:BOUND", key, text);
    return MOEBIT_OK;
}

static const char *resembled_key(const moebit_fields *fields, const char *name)
{
    for (int i = 0; i < fields->count; i++)
        if (moebit_is_key(&fields->at[i]) && moebit_looks_like(name, fields->at[i].name))
            return fields->at[i].name;
    for (int i = 0; moebit_numerics_key(i); i++)
        if (moebit_looks_like(name, moebit_numerics_key(i)))
            return moebit_numerics_key(i);
    for (int i = 0; general_keys[i]; i++)
        if (moebit_looks_like(name, general_keys[i]))
            return general_keys[i];
    return NULL;
}

static bool is_known_key(const moebit_fields *fields, const char *name)
{
    return moebit_find_key(fields, name) || moebit_is_numerics_key(name) ||
           general_index(name) >= 0;
}

/* What vLLM calls a layer's tensors. Most are optional here, so a case would run without them. */
static const char *tensor_of_vllm(const char *name)
{
    static const char *const names[][2] = {
        {"hidden_states", "x"},
        {"router_logits", "logits"},
        {"e_score_correction_bias", "routing_bias"},
        {"w13_weight", "w13"},
        {"w13_weight_scale", "w13_scale"},
        {"w13_weight_scale_inv", "w13_scale"},
        {"w13_weight_scale_2", "w13_global_scale"},
        {"w13_weight_global_scale", "w13_global_scale"},
        {"w13_input_global_scale", "w13_input_scale"},
        {"w2_weight", "w2"},
        {"w2_weight_scale", "w2_scale"},
        {"w2_weight_scale_inv", "w2_scale"},
        {"w2_weight_scale_2", "w2_global_scale"},
        {"w2_weight_global_scale", "w2_global_scale"},
        {"w2_input_global_scale", "w2_input_scale"},
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(name, names[i][0]) == 0)
            return names[i][1];
    return NULL;
}

const char *moebit_case_misspelling(const moebit_file *file, const char *name)
{
    const moebit_operation *operation = NULL;
    if (moebit_case_operation(file, &operation, NULL) != MOEBIT_OK)
        return NULL;
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    if (!moebit_file_find(file, name))
        return is_known_key(&fields, name) ? NULL : resembled_key(&fields, name);
    if (moebit_find_tensor(&fields, name))
        return NULL;
    const char *expected = tensor_of_vllm(name);
    if (expected && moebit_find_tensor(&fields, expected))
        return expected;
    for (int i = 0; i < fields.count; i++)
        if (!moebit_is_key(&fields.at[i]) && moebit_looks_like(name, fields.at[i].name))
            return fields.at[i].name;
    return NULL;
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
    if (!is_known_key(&fields, key)) {
        const char *meant = resembled_key(&fields, key);
        return moebit_error_set(error, MOEBIT_INVALID, "%s has no key \"%.60s\"%s%s%s",
                                moebit_operation_label(operation), key,
                                meant ? "; did you mean " : "", meant ? meant : "",
                                meant ? "?" : "");
    }
    if (value)
        MOEBIT_PROPAGATE(check_value(operation, moebit_find_key(&fields, key), key, value, error));
    return moebit_file_set(file, key, value, error);
}
