/* The fields of moebit_numerics by name. */
#include "common/options/presets.h"

#define FIELD(name)                            \
    {                                          \
#name, offsetof(moebit_numerics, name) \
    }

static const struct field {
    const char *key;
    size_t offset;
} fields[] = {
    FIELD(accumulate),    FIELD(instruction),     FIELD(promotion),
    FIELD(split_k),       FIELD(recipe),          FIELD(requantize_recipe),
    FIELD(error_metric),  FIELD(error_domain),    FIELD(error_sum),
    FIELD(scale_max),     FIELD(scale_type),      FIELD(router_sigmoid),
    FIELD(router_exp),    FIELD(division),        FIELD(softmax),
    FIELD(naive_softmax), FIELD(score_type),      FIELD(bias_type),
    FIELD(weights_type),  FIELD(normalize),       FIELD(sum_order),
    FIELD(scale_folding), FIELD(gemm1_out),       FIELD(sigmoid),
    FIELD(tanh),          FIELD(activation_form), FIELD(intermediate),
    FIELD(bias2),         FIELD(input_scales),    FIELD(router_weight_at),
    FIELD(combine),       FIELD(combine_dtype),   FIELD(atomic_order),
    FIELD(shared_sum),    FIELD(rank_sum),        FIELD(norm_tree),
    FIELD(norm_mean),     FIELD(rsqrt),           FIELD(subnormals),
};

enum {
    FIELD_COUNT = sizeof fields / sizeof *fields
};

_Static_assert(sizeof(moebit_accumulate) == sizeof(int32_t), "fields are read as 32-bit integers");

static int32_t read_field(const moebit_numerics *numerics, const struct field *field)
{
    int32_t value;
    memcpy(&value, (const char *)numerics + field->offset, sizeof value);
    return value;
}

static void write_field(moebit_numerics *numerics, const struct field *field, int32_t value)
{
    memcpy((char *)numerics + field->offset, &value, sizeof value);
}

static const struct field *find_field(const moebit_numerics *numerics, const char *key)
{
    for (int i = 0; numerics && key && i < FIELD_COUNT; i++)
        if (strcmp(fields[i].key, key) == 0 && fields[i].offset < numerics->size)
            return &fields[i];
    return NULL;
}

static bool is_value_of(const struct field *field, int value)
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
    return index >= 0 && index < FIELD_COUNT ? fields[index].key : NULL;
}

int moebit_numerics_get(const moebit_numerics *numerics, const char *key)
{
    const struct field *field = find_field(numerics, key);
    return field ? read_field(numerics, field) : -1;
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
    const struct field *field = find_field(numerics, key);
    if (!field || !is_value_of(field, value))
        return MOEBIT_INVALID;
    write_field(numerics, field, value);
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
    for (const struct field *field = fields; field < fields + FIELD_COUNT; field++) {
        const int32_t value = read_field(numerics, field);
        if (!is_value_of(field, value))
            return moebit_invalid(context, "%d is not a value of %s", value, field->key);
        if (value == 0)
            write_field(numerics, field, read_field(&preset, field));
    }
    return true;
}
