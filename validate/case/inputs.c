/* Refusing, removing or setting aside the keys and tensors that have no effect on a case. */
#include "validate/case/inputs.h"

#include "common/numerics/recipe_nvfp4.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/case_keys.h"
#include "validate/case/key_values.h"
#include "validate/case/names.h"
#include "validate/generate/data_kinds.h"
#include "validate/ops/unread.h"

#include <inttypes.h>
#include <stdlib.h>

/* Called for each such name. `user` is the walk's. */
typedef moebit_status visit(void *user, const moebit_unread *found, moebit_error *error);

static bool is_users(const char *name)
{
    return moebit_starts_with(name, MOEBIT_USER_PREFIX);
}

static moebit_unread unknown(const moebit_fields *fields, const char *name, bool tensor)
{
    moebit_unread found = {.name = name, .tensor = tensor};
    const char *kind = tensor ? "tensor" : "key";
    const char *meant = moebit_meant_name(fields, name, tensor);
    if (!meant &&
        (tensor ? moebit_is_known_key(fields, name) : moebit_find_tensor(fields, name) != NULL))
        snprintf(found.message, sizeof found.message, "%.60s must be a %s, not a %s", name,
                 tensor ? "key" : "tensor", kind);
    else if (meant)
        snprintf(found.message, sizeof found.message, "there is no %s \"%.60s\"; did you mean %s?",
                 kind, name, meant);
    else
        snprintf(found.message, sizeof found.message,
                 "there is no %s \"%.60s\"; begin the names of your own data with \"%s\"", kind,
                 name, MOEBIT_USER_PREFIX);
    return found;
}

static moebit_status visit_unknown(const moebit_file *file, const moebit_fields *fields, visit *act,
                                   void *user, moebit_error *error)
{
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));) {
        if (is_users(key) || moebit_is_known_key(fields, key) ||
            moebit_is_note(fields, key, moebit_file_get(file, key)))
            continue;
        const moebit_unread found = unknown(fields, key, false);
        MOEBIT_PROPAGATE(act(user, &found, error));
    }
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        if (is_users(at->name) || moebit_is_output_name(at->name) ||
            moebit_find_tensor(fields, at->name))
            continue;
        const moebit_unread found = unknown(fields, at->name, true);
        MOEBIT_PROPAGATE(act(user, &found, error));
    }
    return MOEBIT_OK;
}

/* Only whether a tensor is there, and its type, count here. */
static void note_tensors(const moebit_file *file, moebit_settings *settings)
{
    for (int i = 0; i < settings->fields.count; i++) {
        const moebit_field *field = &settings->fields.at[i];
        const moebit_entry *entry = moebit_file_find(file, field->name);
        if (entry && field->type == MOEBIT_FIELD_INPUT)
            ((moebit_tensor *)((char *)settings->arguments + field->offset))->dtype = entry->dtype;
    }
}

/* `act` may change any file but `file`. */
static moebit_status walk(const moebit_file *file, visit *act, void *user, moebit_error *error)
{
    moebit_settings settings;
    moebit_file *left = NULL;
    moebit_status status = moebit_settings_read(file, &settings, error);
    if (status == MOEBIT_OK)
        status = visit_unknown(file, &settings.fields, act, user, error);
    if (status == MOEBIT_OK)
        status = moebit_file_alias(file, &left, error);
    if (status == MOEBIT_OK)
        note_tensors(file, &settings);
    settings.as_stated = true;
    for (moebit_unread found; status == MOEBIT_OK && moebit_take_unread(left, &settings, &found);) {
        status = act(user, &found, error);
        if (!found.tensor)
            (void)moebit_file_set(left, found.name, NULL, NULL);
    }
    moebit_file_close(left);
    moebit_settings_release(&settings);
    return status;
}

static moebit_status refuse(void *op, const moebit_unread *found, moebit_error *error)
{
    return moebit_error_set(error, MOEBIT_INVALID,
                            "%.20s: %s (`moebit upgrade` sets aside all that 1.0 ignored)",
                            (const char *)op, found->message);
}

moebit_status moebit_case_check_inputs(const moebit_file *file, moebit_error *error)
{
    return walk(file, refuse, (void *)moebit_file_get(file, "op"), error);
}

typedef struct edit {
    moebit_file *file;
    const moebit_file *stated; /* for removing */
} edit;

static moebit_status take_out(moebit_file *file, const moebit_unread *found, moebit_error *error)
{
    if (found->tensor) {
        moebit_file_remove(file, found->name);
        return MOEBIT_OK;
    }
    const bool required = strcmp(found->name, "activation") == 0 &&
                          moebit_same_word(moebit_file_get(file, "op"), "moe");
    return moebit_file_set(file, found->name, required ? "silu" : NULL, error);
}

static moebit_status set_aside(void *user, const moebit_unread *found, moebit_error *error)
{
    moebit_file *file = ((const edit *)user)->file;
    char *name = NULL;
    if (asprintf(&name, MOEBIT_USER_PREFIX "%s", found->name) < 0)
        return moebit_error_memory(error);
    moebit_status status = MOEBIT_OK;
    if (found->tensor ? moebit_file_find(file, name) != NULL : moebit_file_get(file, name) != NULL)
        status = moebit_error_set(error, MOEBIT_INVALID, "%.100s is there already", name);
    else if (found->tensor)
        status = moebit_file_rename(file, found->name, name, error);
    else
        status = moebit_file_set(file, name, moebit_file_get(file, found->name), error);
    free(name);
    return status == MOEBIT_OK ? take_out(file, found, error) : status;
}

static moebit_status remove_drawn(void *user, const moebit_unread *found, moebit_error *error)
{
    const edit *job = user;
    if (found->tensor || !job->stated || !moebit_file_get(job->stated, found->name))
        return take_out(job->file, found, error);
    /* The factor of a strict case has gone into its weights, and its constants into tensors. */
    const bool in_weights = strcmp(found->name, "routed_scaling_factor") == 0 &&
                            moebit_file_get(job->file, MOEBIT_INPUTS_KEY) &&
                            moebit_file_find(job->file, "topk_weights");
    const bool in_tensor = moebit_file_find(job->file, found->name) != NULL;
    return in_weights || in_tensor ? set_aside(user, found, error) : MOEBIT_OK;
}

static moebit_status edit_unread(edit job, visit *act, moebit_error *error)
{
    moebit_file *before = NULL;
    MOEBIT_PROPAGATE(moebit_file_alias(job.file, &before, error));
    moebit_status status = walk(before, act, &job, error);
    moebit_file_close(before);
    return status;
}

moebit_status moebit_remove_unread(moebit_file *file, const moebit_file *stated,
                                   moebit_error *error)
{
    return edit_unread((edit){file, stated}, remove_drawn, error);
}

static moebit_status remove_override(void *user, const moebit_unread *found, moebit_error *error)
{
    const edit *job = user;
    const bool kept = job->stated && moebit_file_get(job->stated, found->name);
    return moebit_is_numerics_key(found->name) && !kept ? take_out(job->file, found, error)
                                                        : MOEBIT_OK;
}

moebit_status moebit_remove_unread_overrides(moebit_file *file, const moebit_file *stated,
                                             moebit_error *error)
{
    return edit_unread((edit){file, stated}, remove_override, error);
}

static bool is_nvfp4(const moebit_file *file, const char *key)
{
    return moebit_choice_key(file, key, "format", 0) == MOEBIT_FORMAT_NVFP4;
}

/* The NVFP4 scale that the case leaves at its default of 1, or NULL. */
static const char *default_scale(const moebit_file *file)
{
    const char *op = moebit_file_get(file, "op");
    const int recipe = moebit_choice_key(file, "recipe", "recipe", 0);
    bool per_token = false;
    if (moebit_file_get(file, "per_token_scale"))
        (void)moebit_parse_flag("", moebit_file_get(file, "per_token_scale"), &per_token, NULL);
    if (!op || !is_nvfp4(file, "format"))
        return NULL;
    if (moebit_same_word(op, "moe") && is_nvfp4(file, "act_format") && !per_token &&
        moebit_file_find(file, "w13_global_scale") && !moebit_file_find(file, "w2_input_scale"))
        return "w2_input_scale";
    if ((moebit_same_word(op, "quantize") || moebit_same_word(op, "norm")) &&
        !moebit_nvfp4_derives_global((moebit_recipe)recipe) &&
        moebit_number_key(file, "per_token_base", 0) == 0 &&
        !moebit_file_find(file, "global_scale") && !moebit_file_find(file, "global_decode_scale"))
        return "global_scale";
    return NULL;
}

moebit_status moebit_state_default_scale(moebit_file *file, moebit_error *error)
{
    const char *name = default_scale(file);
    if (!name)
        return MOEBIT_OK;
    moebit_tensor one = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    MOEBIT_PROPAGATE(moebit_file_add(file, name, &one, error));
    *(float *)one.data = 1;
    return MOEBIT_OK;
}

/* Release 1.0 took a router's width for the number of experts, even if the weights had fewer. */
static moebit_status state_experts(moebit_file *file, moebit_error *error)
{
    const moebit_entry *logits = moebit_file_find(file, "logits");
    const moebit_entry *router = logits ? logits : moebit_file_find(file, "gate_weight");
    const moebit_entry *w13 = moebit_file_find(file, "w13");
    const moebit_entry *keep = moebit_file_find(file, "keep");
    if (!router || !router->rank || !w13 || moebit_count_key(file, "num_experts") ||
        moebit_count_key(file, "num_redundant_experts") || moebit_file_find(file, "expert_map") ||
        moebit_file_find(file, "physical_to_logical") ||
        moebit_file_find(file, "logical_to_physical"))
        return MOEBIT_OK;
    const int64_t experts = router->shape[logits ? router->rank - 1 : 0];
    if (experts <= (keep ? keep : w13)->shape[0] - moebit_count_key(file, "num_shared_experts"))
        return MOEBIT_OK;
    char count[24];
    snprintf(count, sizeof count, "%" PRId64, experts);
    return moebit_file_set(file, "num_experts", count, error);
}

moebit_status moebit_case_upgrade(moebit_file *file, moebit_error *error)
{
    MOEBIT_PROPAGATE(edit_unread((edit){file, NULL}, set_aside, error));
    MOEBIT_PROPAGATE(moebit_state_default_scale(file, error));
    return state_experts(file, error);
}
