#include "validate/case/key_values.h"

#include "io/text.h"
#include "moebit/numerics.h"

int64_t moebit_count_key(const moebit_file *file, const char *key)
{
    const char *text = moebit_file_get(file, key);
    int64_t value = 0;
    return text && moebit_parse_integer(key, text, 0, INT32_MAX, &value, NULL) == MOEBIT_OK ? value
                                                                                            : 0;
}

float moebit_number_key(const moebit_file *file, const char *key, float fallback)
{
    const char *text = moebit_file_get(file, key);
    float value = 0;
    return text && moebit_parse_float(key, text, &value, NULL) == MOEBIT_OK ? value : fallback;
}

bool moebit_flag_key(const moebit_file *file, const char *key, bool fallback)
{
    const char *text = moebit_file_get(file, key);
    bool value = false;
    return text && moebit_parse_flag(key, text, &value, NULL) == MOEBIT_OK ? value : fallback;
}

int moebit_choice_key(const moebit_file *file, const char *key, const char *enumeration,
                      int fallback)
{
    const char *text = moebit_file_get(file, key);
    int value = text ? moebit_find_word(moebit_choices(enumeration), text) : -1;
    return value < 0 ? fallback : value;
}

bool moebit_key_agrees(const moebit_file *file, const char *key, const char *wanted)
{
    const char *value = moebit_file_get(file, key);
    float first = 0, second = 0;
    if (!value || !wanted)
        return !value;
    if (moebit_parse_float(key, value, &first, NULL) == MOEBIT_OK &&
        moebit_parse_float(key, wanted, &second, NULL) == MOEBIT_OK)
        return first == second;
    return moebit_same_word(wanted, value);
}
