/* Putting a kernel's results into a case. */
#include "moebit/case_inputs.h"

#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/case_keys.h"
#include "validate/case/registry.h"

/* The result that a tensor of this name is, with or without its prefix, or NULL. */
static const char *result_named(const moebit_fields *fields, const char *name)
{
    name = moebit_is_output_name(name) ? moebit_bare_name(name) : name;
    for (int i = 0; i < fields->count; i++)
        if (fields->at[i].type == MOEBIT_FIELD_OUTPUT &&
            strcmp(moebit_bare_name(fields->at[i].name), name) == 0)
            return fields->at[i].name;
    return NULL;
}

moebit_status moebit_refuse_result(const moebit_operation *operation, const char *name,
                                   moebit_error *error)
{
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    char known[512] = "";
    for (int i = 0; i < fields.count; i++)
        if (fields.at[i].type == MOEBIT_FIELD_OUTPUT)
            moebit_list_append(known, sizeof known, fields.at[i].name);
    return moebit_error_set(error, MOEBIT_INVALID, "%s has no result named %.100s, only %s",
                            moebit_operation_label(operation), name, known);
}

/* Where results have their prefix, the file may be the whole case, with its inputs. */
static bool is_input(const moebit_file *file, const char *name, bool prefixed)
{
    return prefixed && !moebit_is_output_name(name) &&
           (moebit_file_find(file, name) || strncmp(name, "user.", strlen("user.")) == 0);
}

moebit_status moebit_case_set_results(moebit_file *file, const moebit_file *results,
                                      moebit_error *error)
{
    const moebit_operation *operation = NULL;
    MOEBIT_PROPAGATE(moebit_case_operation(file, &operation, error));
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    bool prefixed = false;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));)
        prefixed |= moebit_is_output_name(at->name);
    if (!moebit_file_next(results, NULL))
        return moebit_error_set(error, MOEBIT_INVALID, "there are no results to add");
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));)
        if (!is_input(file, at->name, prefixed) && !result_named(&fields, at->name))
            return moebit_refuse_result(operation, at->name, error);

    bool replaced = false;
    for (int i = 0; i < fields.count; i++) {
        if (fields.at[i].type != MOEBIT_FIELD_OUTPUT)
            continue;
        replaced |= moebit_file_find(file, fields.at[i].name) != NULL;
        moebit_file_remove(file, fields.at[i].name);
    }
    MOEBIT_PROPAGATE(moebit_file_set(file, MOEBIT_DECLINED_KEY, NULL, error));
    for (int i = 0; replaced && moebit_common_key(i); i++)
        if (moebit_describes_results(moebit_common_key(i)))
            MOEBIT_PROPAGATE(moebit_file_set(file, moebit_common_key(i), NULL, error));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));) {
        moebit_entry entry = *at;
        entry.name = result_named(&fields, at->name);
        if (!is_input(file, at->name, prefixed))
            MOEBIT_PROPAGATE(moebit_file_link(file, &entry, error));
    }
    return MOEBIT_OK;
}
