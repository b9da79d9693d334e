/* Comparing text, alike in every locale. */
#ifndef MOEBIT_IO_WORDS_H
#define MOEBIT_IO_WORDS_H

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

#endif
