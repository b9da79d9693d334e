#include "io/json.h"

#include "io/c_environment.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define LEAST_TOKEN_ROOM 32
#define QUOTES 3 /* a token is measured with them and with the separator before it */

/* A parsed value takes up to 80 times the memory of its text, so values are counted first. */
static moebit_status measure(const char *text, size_t bytes, size_t *values, size_t *longest_token,
                             moebit_error *error)
{
    size_t start = 0;
    int depth = 0;
    bool in_string = false;
    *longest_token = 0;
    for (size_t i = 0; i < bytes; i++) {
        char c = text[i];
        *longest_token = i - start > *longest_token ? i - start : *longest_token;
        if (*longest_token > MOEBIT_MAX_JSON_STRING_BYTES + QUOTES)
            return invalid("JSON has a string or number of more than %d bytes",
                           MOEBIT_MAX_JSON_STRING_BYTES);
        if (in_string) {
            i += c == '\\';
            in_string = c != '"';
            continue;
        }
        bool opens = c == '{' || c == '[', closes = c == '}' || c == ']';
        in_string = c == '"';
        start = opens || closes || c == ',' || c == ':' || (unsigned char)c <= ' ' ? i : start;
        depth += opens - closes;
        *values += opens || c == ',';
        if (depth < 0)
            return invalid("bad JSON at byte %zu: a bracket closes nothing", i + 1);
        if (depth > MOEBIT_MAX_JSON_DEPTH)
            return invalid("JSON is nested deeper than %d levels", MOEBIT_MAX_JSON_DEPTH);
        if (*values > MOEBIT_MAX_JSON_VALUES)
            return invalid("JSON has more than %d values", MOEBIT_MAX_JSON_VALUES);
    }
    return MOEBIT_OK;
}

moebit_status moebit_json_check_limits(const char *text, size_t bytes, moebit_error *error)
{
    return measure(text, bytes, &(size_t){0}, &(size_t){0}, error);
}

/* When Jansson 2.14 cannot grow its buffer for a token, it drops a character, aborts or reads out
 * of bounds. It keeps that buffer, so it is given ["<filler>",<text>]: the buffer then grows only
 * within the filler, which is cut short if that fails. */
enum {
    OPENING,
    FILLER,
    COMMA,
    TEXT,
    CLOSING,
    PIECES
};

typedef struct feed {
    const char *starts[PIECES]; /* NULL for the filler */
    size_t left[PIECES];
    int piece;
} feed;

static size_t give(void *buffer, size_t room, void *user)
{
    feed *source = user;
    while (source->piece < PIECES && source->left[source->piece] == 0)
        source->piece++;
    if (source->piece == PIECES || (source->piece <= COMMA && errno == ENOMEM))
        return 0;
    const char **start = &source->starts[source->piece];
    size_t count = source->left[source->piece] < room ? source->left[source->piece] : room;
    if (*start) {
        memcpy(buffer, *start, count);
        *start += count;
    } else {
        memset(buffer, ' ', count);
    }
    source->left[source->piece] -= count;
    return count;
}

moebit_status moebit_json_parse(const char *text, size_t bytes, size_t flags, size_t *values,
                                json_t **object, moebit_error *error)
{
    *object = NULL;
    size_t longest = 0, room = LEAST_TOKEN_ROOM;
    MOEBIT_PROPAGATE(measure(text, bytes, values, &longest, error));
    while (room < longest + LEAST_TOKEN_ROOM / 2)
        room *= 2;
    /* The buffer doubles, so just over half of it is enough to fill. */
    feed source = {{"[\"", NULL, "\",", text, "]"}, {2, room / 2 + 2, 2, bytes, 1}, OPENING};
    int64_t lead = (int64_t)(source.left[OPENING] + source.left[FILLER] + source.left[COMMA]);

    json_error_t cause;
    moebit_c_environment saved = moebit_c_environment_enter();
    errno = 0;
    json_t *parsed = json_load_callback(give, &source, flags, &cause);
    bool short_of_memory = errno == ENOMEM;
    moebit_c_environment_leave(&saved);
    /* Jansson reports most failed allocations as syntax errors, or not at all. */
    if (!parsed && short_of_memory)
        return moebit_error_memory(error);
    if (!parsed && cause.position - lead > (int64_t)bytes)
        return invalid("bad JSON: it ends before its object does");
    if (!parsed)
        return invalid("bad JSON at line %d, byte %" PRId64 ": %s", cause.line,
                       cause.position - lead, cause.text);
    if (json_array_size(parsed) == 2 && json_is_object(json_array_get(parsed, 1)))
        *object = json_incref(json_array_get(parsed, 1));
    json_decref(parsed);
    return *object ? MOEBIT_OK : invalid("the JSON is not an object");
}

const char *moebit_json_word(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool moebit_json_says(const json_t *object, const char *key, const char *word)
{
    return moebit_same_word(moebit_json_word(object, key), word);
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
