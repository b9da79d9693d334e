/* Words and numbers as people write them, read alike in every locale. Blanks around a value and
 * the case of its letters do not matter. */
#ifndef MOEBIT_IO_TEXT_H
#define MOEBIT_IO_TEXT_H

#include "io/error.h"

#include <stdbool.h>
#include <string.h>

static inline int moebit_lower(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

static inline const char *moebit_skip_blanks(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

/* Blanks around a word and the case of its letters do not matter. */
static inline bool moebit_same_word(const char *a, const char *b)
{
    a = moebit_skip_blanks(a);
    for (b = moebit_skip_blanks(b); *a && moebit_lower(*a) == moebit_lower(*b); a++)
        b++;
    return !*moebit_skip_blanks(a) && !*moebit_skip_blanks(b);
}

/* Reads no more of `text` than the prefix is long. */
static inline bool moebit_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool moebit_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text);
    return length >= strlen(suffix) && strcmp(text + length - strlen(suffix), suffix) == 0;
}

/* The index of `word` in a list that ends with NULL, or -1. */
int moebit_find_word(const char *const *words, const char *word);

/* Whether `word` is a slip of the fingers away from `known`. */
bool moebit_looks_like(const char *word, const char *known);

/* Adds `word` to a list with commas, as far as there is room. */
void moebit_list_append(char *list, size_t size, const char *word);

/* Reads up to `capacity` integers between commas. Gives their count, or 0 for bad text. */
int moebit_parse_integers(const char *text, int64_t min, int64_t max, int64_t *values,
                          int capacity);

/* `what` names the value in the message. */
moebit_status moebit_parse_integer(const char *what, const char *text, int64_t min, int64_t max,
                                   int64_t *value, moebit_error *error);
moebit_status moebit_parse_float(const char *what, const char *text, float *value,
                                 moebit_error *error);
moebit_status moebit_parse_flag(const char *what, const char *text, bool *value,
                                moebit_error *error);

/* One of `words`; entries that are "" are not offered. */
moebit_status moebit_parse_word(const char *what, const char *text, const char *const *words,
                                int *value, moebit_error *error);

/* Text that moebit_parse_float reads back as the same value. */
#define MOEBIT_FLOAT_TEXT_SIZE 32
const char *moebit_float_text(float value, char text[MOEBIT_FLOAT_TEXT_SIZE]);

#endif
