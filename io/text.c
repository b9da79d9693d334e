#include "io/text.h"

#include "io/c_environment.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_KEY 48

int moebit_find_word(const char *const *words, const char *word)
{
    for (int i = 0; words[i]; i++)
        if (*words[i] && moebit_same_word(words[i], word))
            return i;
    return -1;
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

bool moebit_looks_like(const char *word, const char *known)
{
    size_t rows = strlen(word);
    size_t cols = strlen(known);
    size_t slips = (size_t)(cols > 2) + (cols > 7);
    if (rows > LONGEST_KEY || cols > LONGEST_KEY || rows > cols + slips || cols > rows + slips)
        return false;
    /* Edit distance, in which two exchanged neighbours count once. */
    int distance[LONGEST_KEY + 1][LONGEST_KEY + 1];
    for (size_t i = 0; i <= rows; i++) {
        int nearest = LONGEST_KEY;
        for (size_t j = 0; j <= cols; j++) {
            int best = (int)(i + j);
            if (i && j)
                best = least(distance[i - 1][j - 1] + (moebit_lower(word[i - 1]) != known[j - 1]),
                             least(distance[i - 1][j], distance[i][j - 1]) + 1);
            if (i > 1 && j > 1 && word[i - 1] == known[j - 2] && word[i - 2] == known[j - 1])
                best = least(best, distance[i - 2][j - 2] + 1);
            distance[i][j] = best;
            nearest = least(nearest, best);
        }
        if (nearest > (int)slips)
            return false;
    }
    return distance[rows][cols] <= (int)slips;
}

void moebit_list_append(char *list, size_t size, const char *word)
{
    size_t length = strlen(list);
    snprintf(list + length, size - length, "%s%s", length ? ", " : "", word);
}

int moebit_parse_integers(const char *text, int64_t min, int64_t max, int64_t *values, int capacity)
{
    for (int count = 0; count < capacity;) {
        char *end = NULL;
        errno = 0;
        long long value = strtoll(text, &end, 10);
        if (end == text || errno == ERANGE || value < min || value > max)
            return 0;
        values[count++] = value;
        text = moebit_skip_blanks(end);
        if (*text != ',')
            return *text ? 0 : count;
        text++;
        if (text[0] == '0' && text[1] >= '0' && text[1] <= '9') /* "1,024" is not 1 and 24 */
            return 0;
    }
    return 0;
}

moebit_status moebit_parse_integer(const char *what, const char *text, int64_t min, int64_t max,
                                   int64_t *value, moebit_error *error)
{
    if (moebit_parse_integers(text, min, max, value, 1) == 1)
        return MOEBIT_OK;
    return moebit_error_set(error, MOEBIT_INVALID,
                            "%s (\"%.60s\") is not a whole number from %" PRId64 " to %" PRId64,
                            what, text, min, max);
}

moebit_status moebit_parse_float(const char *what, const char *text, float *value,
                                 moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    char *end = NULL;
    errno = 0;
    *value = strtof(text, &end);
    bool overflowed = errno == ERANGE && isinf(*value);
    moebit_c_environment_leave(&saved);

    const char *fault = NULL;
    if (strchr(text, ','))
        fault = "has a comma; write a decimal point and no thousands separator";
    else if (end == text || *moebit_skip_blanks(end) || isnan(*value))
        fault = "is not a number";
    else if (overflowed)
        fault = "is too large for fp32";
    return fault ? moebit_error_set(error, MOEBIT_INVALID, "%s (\"%.60s\") %s", what, text, fault)
                 : MOEBIT_OK;
}

const char *moebit_float_text(float value, char text[MOEBIT_FLOAT_TEXT_SIZE])
{
    moebit_c_environment saved = moebit_c_environment_enter();
    for (int digits = 6; digits <= 9; digits++) {
        snprintf(text, MOEBIT_FLOAT_TEXT_SIZE, "%.*g", digits, (double)value);
        if (strtof(text, NULL) == value)
            break;
    }
    moebit_c_environment_leave(&saved);
    return text;
}

moebit_status moebit_parse_word(const char *what, const char *text, const char *const *words,
                                int *value, moebit_error *error)
{
    *value = moebit_find_word(words, text);
    if (*value >= 0)
        return MOEBIT_OK;
    char list[512] = "";
    for (int i = 0; words[i]; i++)
        if (*words[i])
            moebit_list_append(list, sizeof list, words[i]);
    return moebit_error_set(error, MOEBIT_INVALID, "%s (\"%.60s\") is not one of %s", what, text,
                            list);
}

moebit_status moebit_parse_flag(const char *what, const char *text, bool *value,
                                moebit_error *error)
{
    static const char *const words[] = {"0", "1", "false", "true", NULL};
    int index = 0;
    MOEBIT_PROPAGATE(moebit_parse_word(what, text, words, &index, error));
    *value = index % 2;
    return MOEBIT_OK;
}
