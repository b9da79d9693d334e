/* The fields of moebit_numerics by name. */
#include "common/options/overrides.h"
#include "common/options/presets.h"

/* The judge asks for every option in each of its computations, so most rows get no strcmp. */
static const moebit_option *find_field(const moebit_numerics *numerics, const char *key)
{
    if (!numerics || !key || !*key)
        return NULL;
    FOR_EACH_OPTION (option)
        if (memcmp(option->key, key, 2) == 0 && strcmp(option->key, key) == 0)
            return option->offset < numerics->size ? option : NULL;
    return NULL;
}

static bool is_value_of(const moebit_option *field, int value)
{
    if (field->offset == offsetof(moebit_numerics, split_k))
        return value >= 0 && value <= MOEBIT_MAX_SPLIT_K;
    return value == 0 || moebit_choice_name(field->key, value)[0] != '?';
}

void moebit_numerics_defaults(moebit_numerics *numerics, size_t size)
{
    static const moebit_numerics defaults;
    moebit_sized_write(numerics, size, &defaults, sizeof defaults);
}

const char *moebit_numerics_key(int index)
{
#define KEY(field, ...) \
    [(offsetof(moebit_numerics, field) - MOEBIT_FIRST_OPTION) / sizeof(int32_t)] = #field,
    static const char *const keys[MOEBIT_OPTION_COUNT] = {MOEBIT_OPTIONS(KEY)};
    return index >= 0 && index < MOEBIT_OPTION_COUNT ? keys[index] : NULL;
}

int moebit_numerics_get(const moebit_numerics *numerics, const char *key)
{
    const moebit_option *field = find_field(numerics, key);
    return field ? moebit_option_get(numerics, field) : -1;
}

int moebit_numerics_in_force(const moebit_numerics *numerics, const char *key)
{
    const int override = moebit_numerics_get(numerics, key);
    if (override > 0)
        return override;
    const moebit_preset preset = numerics ? numerics->preset : MOEBIT_PRESET_EXACT;
    if (moebit_choice_name("preset", (int)preset)[0] == '?')
        return -1;
    const moebit_numerics choices = moebit_preset_choices(preset);
    return moebit_numerics_get(&choices, key);
}

moebit_status moebit_numerics_set(moebit_numerics *numerics, const char *key, int value)
{
    const moebit_option *field = find_field(numerics, key);
    if (!field || !is_value_of(field, value))
        return MOEBIT_INVALID;
    moebit_option_set(numerics, field, value);
    return MOEBIT_OK;
}

bool moebit_resolve(moebit_context *context, const moebit_numerics *given,
                    moebit_numerics *numerics)
{
    moebit_numerics_defaults(numerics, sizeof *numerics);
    if ((given && !moebit_adopt(context, numerics, sizeof *numerics, given)) ||
        !moebit_expect_choice(context, "preset", (int)numerics->preset))
        return false;
    const moebit_numerics preset = moebit_preset_choices(numerics->preset);
    FOR_EACH_OPTION (field) {
        const int32_t value = moebit_option_get(numerics, field);
        if (!is_value_of(field, value))
            return moebit_invalid(context, "%d is not a value of %s", value, field->key);
        if (value == 0)
            moebit_option_set(numerics, field, moebit_option_get(&preset, field));
    }
    return true;
}

bool moebit_has_overrides(const moebit_numerics *given)
{
    FOR_EACH_OPTION (field)
        if (given && field->offset < given->size && moebit_option_get(given, field) != 0)
            return true;
    return false;
}

bool moebit_expect_overrides_read(moebit_context *context, const moebit_numerics *given,
                                  const moebit_numerics *resolved, moebit_option_mask read)
{
    if (!moebit_has_overrides(given))
        return true;
    moebit_numerics stated = {.size = sizeof stated, .preset = resolved->preset};
    bool complete = true;
    FOR_EACH_OPTION (field) {
        if (field->offset >= given->size)
            continue;
        moebit_option_set(&stated, field, moebit_option_get(given, field));
        complete &= moebit_option_get(given, field) == moebit_option_get(resolved, field);
    }
    moebit_unread unread = {0};
    if (!complete)
        moebit_unread_override(&stated, read, &unread);
    return moebit_expect_read(context, &unread);
}
