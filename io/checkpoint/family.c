#include "io/checkpoint/family.h"

#include "families.h" /* made by CMake from families.json */
#include "io/json.h"

#include <stdio.h>
#include <stdlib.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define unsupported(...) moebit_error_set(error, MOEBIT_UNSUPPORTED, "config.json: " __VA_ARGS__)
#define COMMON "_common"
#define ANY "*"

bool moebit_next_alternative(const char **list, char word[MOEBIT_WORD_SIZE])
{
    if (!*list)
        return false;
    size_t length = strcspn(*list, "|");
    size_t kept = length < MOEBIT_WORD_SIZE ? length : MOEBIT_WORD_SIZE - 1;
    memcpy(word, *list, kept);
    word[kept] = '\0';
    *list = (*list)[length] ? *list + length + 1 : NULL;
    return true;
}

bool moebit_is_alternative(const char *list, const char *word)
{
    for (char other[MOEBIT_WORD_SIZE]; moebit_next_alternative(&list, other);)
        if (strcmp(word, other) == 0)
            return true;
    return false;
}

moebit_status moebit_family_rows_create(moebit_family_rows *rows, moebit_error *error)
{
    size_t values = 0;
    return moebit_json_parse(family_text, sizeof family_text, JSON_DECODE_INT_AS_REAL, &values,
                             &rows->own, error);
}

moebit_status moebit_family_rows_add(moebit_family_rows *rows, const char *path,
                                     moebit_error *error)
{
    size_t values = 0;
    if (rows->added)
        return invalid("the checkpoint has a file of families already");
    return moebit_json_read(path, MOEBIT_MAX_CONFIG_BYTES, &values, &rows->added, error);
}

void moebit_family_rows_destroy(moebit_family_rows *rows)
{
    json_decref(rows->own);
    json_decref(rows->added);
}

static moebit_status append(moebit_family *family, json_t *row, moebit_error *error)
{
    if (family->count == MOEBIT_MAX_FAMILY_ROWS)
        return invalid("the family %.60s is like itself, or like more than %d rows", family->type,
                       MOEBIT_MAX_FAMILY_ROWS);
    family->rows[family->count++] = row;
    return MOEBIT_OK;
}

/* An added row that is like its own name changes ours. Ours are like ours only. */
/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static moebit_status inherit(moebit_family *family, moebit_family_rows rows, const char *name,
                             int depth, moebit_error *error)
{
    json_t *row = json_object_get(rows.added, name);
    if (!row) {
        rows.added = NULL;
        row = json_object_get(rows.own, name);
    }
    const json_t *like = json_object_get(row, "like");
    if (!json_is_object(row) || (like && !json_is_string(like)) || depth == MOEBIT_MAX_FAMILY_ROWS)
        return invalid("the family %.60s: %.60s is %s", family->type, name,
                       !row                              ? "no family"
                       : depth == MOEBIT_MAX_FAMILY_ROWS ? "like itself"
                                                         : "not an object with a string as `like`");
    const char *list = json_string_value(like);
    for (char other[MOEBIT_WORD_SIZE]; moebit_next_alternative(&list, other);) {
        moebit_family_rows visible = {rows.own, strcmp(other, name) ? rows.added : NULL};
        MOEBIT_PROPAGATE(inherit(family, visible, other, depth + 1, error));
    }
    return append(family, row, error);
}

/* Rows whose names start with an underscore are only parts of others. */
static const char *row_named(const moebit_family_rows *rows, const char *type)
{
    for (void *at = json_object_iter(rows->added); at; at = json_object_iter_next(rows->added, at))
        if (moebit_same_word(type, json_object_iter_key(at)))
            return json_object_iter_key(at);
    for (size_t i = 0; i < sizeof family_names / sizeof *family_names; i++)
        if (*family_names[i] != '_' && moebit_same_word(type, family_names[i]))
            return family_names[i];
    return NULL;
}

moebit_status moebit_family_find(const moebit_checkpoint *checkpoint, const moebit_config *config,
                                 moebit_family *family, moebit_error *error)
{
    const moebit_family_rows *rows = moebit_checkpoint_families(checkpoint);
    const json_t *stated = moebit_config_get(config, "model_type");
    if (stated && !json_is_string(stated))
        return invalid("config.json: model_type is not a string");
    /* Only gpt-oss's first release has none, and only it has these names. */
    moebit_name_range original = moebit_checkpoint_names(checkpoint, "block.");
    if (!stated && original.begin == original.end)
        return invalid("config.json: there is no model_type");
    const char *type = stated ? json_string_value(stated) : "gpt_oss";
    *family = (moebit_family){.type = row_named(rows, type)};
    /* transformers gives a text_config that states no type its owner's, with this ending. */
    char nested[MOEBIT_WORD_SIZE];
    snprintf(nested, sizeof nested, "%s_text", type);
    if (!family->type && !json_object_get(config->text, "model_type"))
        family->type = row_named(rows, nested);
    if (!family->type)
        return unsupported("model_type is \"%.60s\", a family that moebit does not know; describe "
                           "it in a file, as docs/reference/checkpoints.md shows",
                           type);
    MOEBIT_PROPAGATE(append(family, json_object_get(rows->own, COMMON), error));
    MOEBIT_PROPAGATE(inherit(family, *rows, family->type, 0, error));
    const char *lacking = json_string_value(moebit_family_get(family, "lacks"));
    return lacking ? unsupported("model_type is \"%.60s\", for which moebit lacks %.200s",
                                 family->type, lacking)
                   : MOEBIT_OK;
}

json_t *moebit_family_get(const moebit_family *family, const char *field)
{
    json_t *value = NULL;
    for (int i = family->count; i-- > 0 && !value;)
        value = json_object_get(family->rows[i], field);
    return value;
}

static const char *text_of(const json_t *value, char text[MOEBIT_WORD_SIZE])
{
    if (json_is_number(value))
        return moebit_float_text((float)json_number_value(value), text);
    return json_is_string(value)    ? json_string_value(value)
           : json_is_boolean(value) ? (json_is_true(value) ? "true" : "false")
           : json_is_null(value)    ? "null"
                                    : "a list or an object";
}

/* `cases` is the only value that the key may have, or the fields that follow from each value. An
 * absent key has the first. */
static moebit_status choose(moebit_family *family, const char *key, const json_t *stated,
                            json_t *cases, moebit_error *error)
{
    char texts[2][MOEBIT_WORD_SIZE], known[2 * MOEBIT_WORD_SIZE] = "";
    const char *value = stated ? text_of(stated, texts[0]) : NULL;
    if (!json_is_object(cases)) {
        moebit_list_append(known, sizeof known, text_of(cases, texts[1]));
        if (!value || moebit_same_word(value, known))
            return MOEBIT_OK;
    }
    json_t *chosen = value ? json_object_get(cases, ANY) : NULL;
    for (void *at = json_object_iter(cases); at; at = json_object_iter_next(cases, at)) {
        moebit_list_append(known, sizeof known, json_object_iter_key(at));
        if (value ? moebit_same_word(value, json_object_iter_key(at)) : !chosen)
            chosen = json_object_iter_value(at);
    }
    if (json_is_object(chosen))
        return append(family, chosen, error);
    if (chosen || !value)
        return invalid("the family %.60s: each case of %.60s must be an object", family->type, key);
    return moebit_error_set(error, json_is_null(stated) ? MOEBIT_INVALID : MOEBIT_UNSUPPORTED,
                            "config.json: %.60s is \"%.60s\"; for %.60s, moebit knows only %s", key,
                            value, family->type, known);
}

moebit_status moebit_family_settle(moebit_family *family, const moebit_config *config,
                                   moebit_error *error)
{
    const int count = family->count;
    for (int i = 0; i < count; i++) {
        json_t *settings = json_object_get(family->rows[i], "settings");
        if (settings && !json_is_object(settings))
            return invalid("the family %.60s: settings is not an object", family->type);
        for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
            const char *key = json_object_iter_key(at);
            bool replaced = false;
            for (int later = i + 1; later < count; later++)
                replaced |=
                    !!json_object_get(json_object_get(family->rows[later], "settings"), key);
            if (!replaced)
                MOEBIT_PROPAGATE(choose(family, key, moebit_config_get(config, key),
                                        json_object_iter_value(at), error));
        }
    }
    return MOEBIT_OK;
}
