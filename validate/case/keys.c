#include "validate/case/keys.h"

#include "io/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_VALUES 32

_Static_assert(sizeof(moebit_format) == sizeof(int32_t), "choices are stored as int32_t");

static size_t key_bytes(const moebit_field *key)
{
    return key->type == MOEBIT_FIELD_FLAG ? sizeof(bool) : sizeof(int32_t);
}

int moebit_key_get(const moebit_field *key, const void *arguments)
{
    const char *member = (const char *)arguments + key->offset;
    if (key->type == MOEBIT_FIELD_FLAG)
        return *(const bool *)member;
    int32_t value = 0;
    memcpy(&value, member, sizeof value);
    return value;
}

void moebit_key_put(const moebit_field *key, void *arguments, int value)
{
    char *member = (char *)arguments + key->offset;
    if (key->type == MOEBIT_FIELD_FLAG)
        *(bool *)member = value != 0;
    else
        memcpy(member, &(int32_t){value}, sizeof(int32_t));
}

static moebit_status parse_choice(const moebit_field *key, const char *text, int *value,
                                  moebit_error *error)
{
    static const char *const synonyms[][2] = {{"f32", "fp32"}, {"f16", "fp16"}};
    const char *offered[MAX_VALUES + 1] = {0};
    const char *const *names = moebit_choices(key->enumeration);
    uint32_t allowed = moebit_field_values(key);
    for (int i = 0; names && names[i] && i < MAX_VALUES; i++)
        offered[i] = allowed & MOEBIT_BIT(i) ? names[i] : "";
    for (int i = 0; i < 4; i++) {
        *value = moebit_find_word(offered, synonyms[i / 2][i % 2]);
        if (*value >= 0 && moebit_same_word(text, synonyms[i / 2][1 - i % 2]))
            return MOEBIT_OK;
    }
    return moebit_parse_word(key->name, text, offered, value, error);
}

moebit_status moebit_key_parse(const moebit_field *key, const char *text, void *arguments,
                               moebit_error *error)
{
    void *member = (char *)arguments + key->offset;
    if (key->type == MOEBIT_FIELD_FLAG)
        return moebit_parse_flag(key->name, text, member, error);
    if (key->type == MOEBIT_FIELD_CHOICE) {
        int value = 0;
        MOEBIT_PROPAGATE(parse_choice(key, text, &value, error));
        moebit_key_put(key, arguments, value);
        return MOEBIT_OK;
    }
    /* What Python makes of an optional number that is not given. */
    if (moebit_same_word(text, "none") && !(key->flags & MOEBIT_REQUIRED))
        return MOEBIT_OK;
    if (key->type == MOEBIT_FIELD_REAL)
        return moebit_parse_float(key->name, text, member, error);
    int64_t number = 0;
    MOEBIT_PROPAGATE(moebit_parse_integer(key->name, text, 0, INT32_MAX, &number, error));
    moebit_key_put(key, arguments, (int)number);
    return MOEBIT_OK;
}

bool moebit_is_numerics_key(const char *key)
{
    for (int i = 0; moebit_numerics_key(i); i++)
        if (strcmp(moebit_numerics_key(i), key) == 0)
            return true;
    return strcmp(key, MOEBIT_PRESET_KEY) == 0;
}

moebit_status moebit_numerics_parse(moebit_numerics *numerics, const char *key, const char *text,
                                    moebit_error *error)
{
    bool preset = strcmp(key, MOEBIT_PRESET_KEY) == 0;
    moebit_field field = {.name = key, .enumeration = preset ? "preset" : key};
    int value = 0;
    if (moebit_choices(field.enumeration)) {
        MOEBIT_PROPAGATE(parse_choice(&field, text, &value, error));
    } else {
        int64_t number = 0;
        MOEBIT_PROPAGATE(moebit_parse_integer(key, text, 0, MOEBIT_MAX_SPLIT_K, &number, error));
        value = (int)number;
    }
    if (preset)
        numerics->preset = (moebit_preset)value;
    else if (moebit_numerics_set(numerics, key, value) != MOEBIT_OK)
        return moebit_error_set(error, MOEBIT_INVALID, "%s cannot be \"%.60s\"", key, text);
    return MOEBIT_OK;
}

void moebit_complete_numerics(moebit_numerics *numerics)
{
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++)
        moebit_numerics_set(numerics, key, moebit_numerics_in_force(numerics, key));
}

static void *default_arguments(const moebit_operation *operation)
{
    void *arguments = calloc(1, operation->arguments_size);
    if (arguments)
        operation->defaults(arguments);
    return arguments;
}

moebit_status moebit_settings_read(const moebit_file *file, moebit_settings *settings,
                                   moebit_error *error)
{
    settings->arguments = settings->defaults = NULL;
    settings->as_stated = false;
    MOEBIT_PROPAGATE(moebit_case_operation(file, &settings->operation, error));
    moebit_list_fields(settings->operation, &settings->fields);
    moebit_numerics_defaults(&settings->numerics, sizeof settings->numerics);
    settings->arguments = default_arguments(settings->operation);
    settings->defaults = default_arguments(settings->operation);
    if (!settings->arguments || !settings->defaults)
        return moebit_error_memory(error);
    for (const char *name = NULL; (name = moebit_file_next_key(file, name));) {
        const char *text = moebit_file_get(file, name);
        const moebit_field *key = moebit_find_key(&settings->fields, name);
        if (key)
            MOEBIT_PROPAGATE(moebit_key_parse(key, text, settings->arguments, error));
        else if (moebit_is_numerics_key(name))
            MOEBIT_PROPAGATE(moebit_numerics_parse(&settings->numerics, name, text, error));
    }
    return MOEBIT_OK;
}

void moebit_settings_release(moebit_settings *settings)
{
    free(settings->arguments);
    free(settings->defaults);
    settings->arguments = settings->defaults = NULL;
}

static const char *key_text(const moebit_field *key, const void *arguments,
                            char text[MOEBIT_FLOAT_TEXT_SIZE])
{
    if (key->type == MOEBIT_FIELD_REAL)
        return moebit_float_text(*(const float *)((const char *)arguments + key->offset), text);
    if (key->type == MOEBIT_FIELD_CHOICE)
        return moebit_choice_name(key->enumeration, moebit_key_get(key, arguments));
    snprintf(text, MOEBIT_FLOAT_TEXT_SIZE, "%d", moebit_key_get(key, arguments));
    return text;
}

static moebit_status write_numerics(const moebit_numerics *numerics, moebit_file *file,
                                    moebit_error *error)
{
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        char number[16];
        int value = moebit_numerics_get(numerics, key);
        snprintf(number, sizeof number, "%d", value);
        const char *text = moebit_choices(key) ? moebit_choice_name(key, value) : number;
        MOEBIT_PROPAGATE(moebit_file_set(file, key, value ? text : NULL, error));
    }
    if (numerics->preset == MOEBIT_PRESET_EXACT && !moebit_file_get(file, MOEBIT_PRESET_KEY))
        return MOEBIT_OK;
    return moebit_file_set(file, MOEBIT_PRESET_KEY,
                           moebit_choice_name("preset", (int)numerics->preset), error);
}

moebit_status moebit_settings_write(const moebit_settings *settings, moebit_file *file,
                                    moebit_error *error)
{
    const char *defaults = settings->defaults;
    const char *arguments = settings->arguments;
    moebit_status status = write_numerics(&settings->numerics, file, error);
    for (int i = 0; i < settings->fields.count && status == MOEBIT_OK; i++) {
        const moebit_field *key = &settings->fields.at[i];
        if (!moebit_is_key(key))
            continue;
        char text[MOEBIT_FLOAT_TEXT_SIZE];
        if (key->flags & (MOEBIT_REQUIRED | MOEBIT_STATED) || moebit_file_get(file, key->name) ||
            memcmp(arguments + key->offset, defaults + key->offset, key_bytes(key)) != 0)
            status = moebit_file_set(file, key->name, key_text(key, arguments, text), error);
    }
    return status;
}
