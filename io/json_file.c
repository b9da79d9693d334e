/* JSON files that people and Python write. */
#include "io/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Python writes Infinity and NaN, which JSON lacks. `strict` has room for 4 bytes for every 3. */
static size_t make_strict(const char *text, size_t bytes, char *strict)
{
    const char *end = text + bytes;
    char *out = strict;
    bool in_string = false;
    for (text += moebit_starts_with(text, "\xef\xbb\xbf") ? 3 : 0; text < end;) {
        if (!in_string &&
            (moebit_starts_with(text, "Infinity") || moebit_starts_with(text, "NaN"))) {
            out = stpcpy(out, *text == 'I' ? "1e308" : "[]");
            text += strlen(*text == 'I' ? "Infinity" : "NaN");
            continue;
        }
        if (*text == '"')
            in_string = !in_string;
        else if (*text == '\\' && text + 1 < end)
            *out++ = *text++;
        *out++ = *text++;
    }
    return (size_t)(out - strict);
}

static moebit_status parse_stream(FILE *stream, size_t bytes, size_t *values, json_t **object,
                                  moebit_error *error)
{
    char *text = calloc(bytes + 1, 1);
    char *strict = malloc(bytes + bytes / 3 + 1);
    moebit_status status = MOEBIT_OK;
    if (!text || !strict)
        status = moebit_error_memory(error);
    else if (fread(text, 1, bytes, stream) != bytes)
        status = moebit_error_set(error, MOEBIT_IO_ERROR, "cannot be read to its end");
    else if (moebit_starts_with(text, "version http"))
        status = moebit_error_set(error, MOEBIT_INVALID, MOEBIT_LFS_MESSAGE);
    else if (moebit_starts_with(text, "\xff\xfe") || moebit_starts_with(text, "\xfe\xff"))
        status = moebit_error_set(error, MOEBIT_INVALID, "the text is UTF-16; save it as UTF-8");
    else
        bytes = make_strict(text, bytes, strict);
    free(text);
    if (status == MOEBIT_OK)
        status = moebit_json_parse(strict, bytes, JSON_DECODE_INT_AS_REAL, values, object, error);
    free(strict);
    return status;
}

moebit_status moebit_json_read(const char *path, int most_bytes, size_t *values, json_t **object,
                               moebit_error *error)
{
    struct stat about;
    *object = NULL;
    if (stat(path, &about) != 0)
        return moebit_error_system(error, "cannot open");
    if (!S_ISREG(about.st_mode) || about.st_size > most_bytes)
        return moebit_error_set(error, MOEBIT_INVALID, "not a regular file of at most %d bytes",
                                most_bytes);
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return moebit_error_system(error, "cannot open");
    moebit_status status = parse_stream(stream, (size_t)about.st_size, values, object, error);
    fclose(stream);
    return status;
}
