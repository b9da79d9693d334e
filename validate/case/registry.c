#include "validate/case/registry.h"

#include "io/text.h"
#include "validate/ops/ops.h"

#include <string.h>

const moebit_operation *const moebit_operations[] = {
    &moebit_evaluate_operation,
    &moebit_quantize_operation,
    &moebit_dequantize_operation,
    &moebit_swizzle_operation,
    &moebit_unswizzle_operation,
    &moebit_weights_operation,
    &moebit_restore_weights_operation,
    &moebit_pack_topk_operation,
    &moebit_unpack_topk_operation,
    &moebit_permute_operation,
    &moebit_permute_rows_operation,
    &moebit_unpermute_rows_operation,
    &moebit_tile_operation,
    &moebit_dot_operation,
    &moebit_route_operation,
    &moebit_norm_operation,
    &moebit_finalize_operation,
    &moebit_moe_operation,
    &moebit_replicas_operation,
    &moebit_rebalance_operation,
    NULL,
};

const char *moebit_operation_label(const moebit_operation *operation)
{
    return operation->kind ? operation->kind : operation->name;
}

moebit_status moebit_find_operation(const char *name, const char *kind,
                                    const moebit_operation **operation, moebit_error *error)
{
    char names[256] = "";
    char kinds[256] = "";
    for (const moebit_operation *const *at = moebit_operations; *at; at++) {
        *operation = *at;
        if (at == moebit_operations || strcmp(at[-1]->name, (*at)->name) != 0)
            moebit_list_append(names, sizeof names, (*at)->name);
        if (!moebit_same_word((*at)->name, name))
            continue;
        if (!kind || !(*at)->kind || moebit_same_word((*at)->kind, kind))
            return MOEBIT_OK;
        moebit_list_append(kinds, sizeof kinds, (*at)->kind);
    }
    return moebit_error_set(error, MOEBIT_INVALID, "%s (\"%.60s\") is not one of %s",
                            *kinds ? "kind" : "op", *kinds ? kind : name, *kinds ? kinds : names);
}

bool moebit_is_case(const moebit_file *file)
{
    return moebit_file_get(file, "moebit") || moebit_file_get(file, "op");
}

moebit_status moebit_case_operation(const moebit_file *file, const moebit_operation **operation,
                                    moebit_error *error)
{
    const char *version = moebit_file_get(file, "moebit");
    const char *name = moebit_file_get(file, "op");
    const char *kind = moebit_file_get(file, "kind");
    if (!version || !name)
        return moebit_error_set(error, MOEBIT_INVALID, "not a case: the metadata has no %s",
                                version ? "key op" : (name ? "moebit=1" : "moebit=1 and no op"));
    if (!moebit_same_word(version, "1"))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the case has the version moebit=%.60s; this release reads 1",
                                version);
    MOEBIT_PROPAGATE(moebit_find_operation(name, kind, operation, error));
    if ((*operation)->kind && !kind)
        return moebit_error_set(error, MOEBIT_INVALID, "%s: the key kind is missing",
                                (*operation)->name);
    return MOEBIT_OK;
}

void moebit_list_fields(const moebit_operation *operation, moebit_fields *fields)
{
    fields->count = 0;
    for (int i = 0; i < MOEBIT_MAX_GROUPS && operation->groups[i].fields; i++) {
        const moebit_field *field = operation->groups[i].fields;
        for (; field->name && fields->count < MOEBIT_MAX_FIELDS; field++) {
            fields->at[fields->count] = *field;
            fields->at[fields->count++].offset += operation->groups[i].base;
        }
    }
}

static const moebit_field *find_field(const moebit_fields *fields, const char *name, bool key)
{
    for (int i = 0; i < fields->count; i++)
        if (moebit_is_key(&fields->at[i]) == key && strcmp(fields->at[i].name, name) == 0)
            return &fields->at[i];
    return NULL;
}

const moebit_field *moebit_find_key(const moebit_fields *fields, const char *name)
{
    return find_field(fields, name, true);
}

const moebit_field *moebit_find_tensor(const moebit_fields *fields, const char *name)
{
    return find_field(fields, name, false);
}

bool moebit_is_output_name(const char *name)
{
    return strncmp(name, MOEBIT_OUTPUT_PREFIX, strlen(MOEBIT_OUTPUT_PREFIX)) == 0;
}

uint32_t moebit_field_values(const moebit_field *field)
{
    if (field->type == MOEBIT_FIELD_FLAG)
        return MOEBIT_BIT(false) | MOEBIT_BIT(true);
    uint32_t values = 0;
    const char *const *names = moebit_choices(field->enumeration);
    for (int value = 0; names && names[value]; value++)
        values |= MOEBIT_BIT(value);
    return field->only ? values & field->only : values;
}

uint32_t moebit_recipes_of(moebit_format format)
{
    uint32_t recipes = 0;
    for (int value = 1; moebit_choices("recipe")[value]; value++)
        recipes |= moebit_recipe_applies((moebit_recipe)value, format) ? MOEBIT_BIT(value) : 0;
    return recipes;
}

bool moebit_reads_numerics(const moebit_operation *operation, const char *key)
{
    FOR_EACH_OPTION (option)
        if (moebit_same_word(option->key, key))
            return (operation->numerics & option->parts) != 0;
    return false;
}
