#include "cli/cli.h"

#include "io/json.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LINE_BYTES 8192
#define ESCAPE_BYTES 4 /* \xff */

/* The length of the well-formed UTF-8 character at `text`, or 0. */
static size_t character_bytes(const unsigned char *text, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = text[0];
    if (*code < 0x80)
        return 1;
    if (*code < 0xc0 || *code > 0xf4)
        return 0;
    size_t length = 2 + (*code >= 0xe0) + (*code >= 0xf0);
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (text[i] & 0x3fU);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

/* The controls of ASCII and Latin-1, and those that end a line or reverse its direction. */
static bool is_control(uint32_t code)
{
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x61c || code == 0x200e ||
           code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

/* `escaped` has room for ESCAPE_BYTES for each byte of `text`, and one more. */
static char *escape(const char *text, bool keep_controls, char *escaped)
{
    char *end = escaped;
    while (*text) {
        uint32_t code = 0;
        size_t length = character_bytes((const unsigned char *)text, &code);
        if (length && (keep_controls || !is_control(code))) {
            memcpy(end, text, length);
            end += length;
            text += length;
        } else {
            end += snprintf(end, ESCAPE_BYTES + 1, "\\x%02x", (unsigned char)*text++);
        }
    }
    *end = '\0';
    return escaped;
}

static void print_line(FILE *stream, const char *prefix, const char *format, va_list arguments)
{
    char line[LINE_BYTES];
    char escaped[ESCAPE_BYTES * LINE_BYTES];
    bool cut = vsnprintf(line, sizeof line, format, arguments) >= LINE_BYTES;
    fprintf(stream, "%s%s%s\n", prefix, escape(line, false, escaped), cut ? "..." : "");
    fflush(stream);
}

void cli_print(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, "", format, arguments);
    va_end(arguments);
}

void cli_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, "moebit: ", format, arguments);
    va_end(arguments);
}

cli_exit cli_finish(moebit_status status, const moebit_error *error)
{
    if (status == MOEBIT_OK)
        return CLI_FINE;
    cli_note("%s", error->message);
    return status == MOEBIT_UNSUPPORTED || status == MOEBIT_DEVICE_ERROR ? CLI_UNSUPPORTED
                                                                         : CLI_BAD_INPUT;
}

json_t *cli_json_text(const char *text)
{
    if (!text)
        return json_null();
    char *escaped = malloc(ESCAPE_BYTES * strlen(text) + 1);
    json_t *value = escaped ? json_string(escape(text, true, escaped)) : NULL;
    free(escaped);
    return value;
}

json_t *cli_json_with(json_t *list, json_t *item)
{
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}

moebit_status cli_print_json(json_t *value, moebit_error *error)
{
    char *line =
        value ? moebit_json_print(value, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9)) : NULL;
    json_decref(value);
    if (!line)
        return moebit_error_memory(error);
    puts(line);
    fflush(stdout);
    free(line);
    return MOEBIT_OK;
}
