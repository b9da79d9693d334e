#include "io/json.h"

#include <errno.h>
#include <stdlib.h>

/* A parsed value takes up to 80 times the memory of its text, so values are counted first. */
static moebit_status check_limits(const char *text, size_t bytes, moebit_error *error)
{
    size_t values = 0;
    int depth = 0;
    bool in_string = false;
    for (size_t i = 0; i < bytes && depth >= 0; i++) {
        char c = text[i];
        if (in_string) {
            i += c == '\\';
            in_string = c != '"';
            continue;
        }
        bool opens = c == '{' || c == '[';
        in_string = c == '"';
        depth += opens - (c == '}' || c == ']');
        values += opens || c == ',';
        if (depth > MOEBIT_MAX_JSON_DEPTH)
            return moebit_error_set(error, MOEBIT_INVALID, "JSON is nested deeper than %d levels",
                                    MOEBIT_MAX_JSON_DEPTH);
        if (values > MOEBIT_MAX_JSON_VALUES)
            return moebit_error_set(error, MOEBIT_INVALID, "JSON has more than %d values",
                                    MOEBIT_MAX_JSON_VALUES);
    }
    return MOEBIT_OK;
}

moebit_status moebit_json_parse(const char *text, size_t bytes, size_t flags, json_t **object,
                                moebit_error *error)
{
    *object = NULL;
    MOEBIT_PROPAGATE(check_limits(text, bytes, error));

    json_error_t cause;
    errno = 0;
    json_t *parsed = json_loadb(text, bytes, flags, &cause);
    /* Jansson reports most failed allocations as syntax errors, or not at all. */
    if (errno == ENOMEM && !parsed)
        return moebit_error_memory(error);
    if (!parsed)
        return moebit_error_set(error, MOEBIT_INVALID, "bad JSON at line %d, byte %d: %s",
                                cause.line, cause.position, cause.text);
    if (!json_is_object(parsed)) {
        json_decref(parsed);
        return moebit_error_set(error, MOEBIT_INVALID, "the JSON is an array, not an object");
    }
    *object = parsed;
    return MOEBIT_OK;
}

/* Not json_dumps, which leaves out part of a key if its buffer cannot grow. */
char *moebit_json_print(const json_t *value, size_t flags)
{
    size_t length = json_dumpb(value, NULL, 0, flags);
    char *text = length ? calloc(length + 1, 1) : NULL;
    if (text && json_dumpb(value, text, length, flags) == length)
        return text;
    free(text);
    return NULL;
}

json_t *moebit_shape_json(const moebit_entry *entry)
{
    json_t *shape = json_array();
    for (int axis = 0; axis < entry->rank; axis++) {
        if (json_array_append_new(shape, json_integer(entry->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
}
