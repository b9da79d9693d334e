#include "cli/cli.h"

#include "io/text.h"
#include "moebit/case.h"
#include "moebit/case_inputs.h"
#include "validate/case/inputs.h"
#include "validate/case/key_values.h"
#include "validate/case/keys.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

typedef struct setting {
    char key[64];
    const char *value; /* NULL to remove the key */
} setting;

moebit_status cli_open_context(const cli_args *args, moebit_context **context, moebit_error *error)
{
    return moebit_context_create(&args->config, context, error);
}

static const char *preset_name(const char *name, const moebit_context *context)
{
    if (!context || !name || !moebit_same_word(name, "native"))
        return name;
    return moebit_choice_name("preset", (int)moebit_context_native_preset(context));
}

/* Reads the next --set from flag `*next` on. Its key is "" after the last. */
static moebit_status next_setting(const cli_args *args, const moebit_context *context, int *next,
                                  setting *found, moebit_error *error)
{
    while (*next < args->flag_count && strcmp(args->flags[*next].name, "set") != 0)
        ++*next;
    *found = (setting){0};
    if (*next == args->flag_count)
        return MOEBIT_OK;
    const char *text = args->flags[(*next)++].value;
    const char *sign = strchr(text, '=');
    if (!sign || sign == text)
        return moebit_error_set(error, MOEBIT_INVALID, "--set (\"%.60s\") is not KEY=VALUE", text);
    snprintf(found->key, sizeof found->key, "%.*s", (int)(sign - text), text);
    found->value = sign[1] ? sign + 1 : NULL;
    if (strcmp(found->key, MOEBIT_PRESET_KEY) == 0)
        found->value = preset_name(found->value, context);
    return MOEBIT_OK;
}

moebit_status cli_numerics(const cli_args *args, const moebit_context *context,
                           moebit_numerics *numerics, moebit_error *error)
{
    moebit_numerics_defaults(numerics, sizeof *numerics);
    setting at = {MOEBIT_PRESET_KEY, preset_name(cli_text(args, "numerics", "exact"), context)};
    for (int next = 0; *at.key;) {
        if (!moebit_is_numerics_key(at.key))
            return moebit_error_set(error, MOEBIT_INVALID,
                                    "--set: \"%s\" is not a key of the numerics", at.key);
        MOEBIT_PROPAGATE(moebit_numerics_parse(numerics, at.key, at.value ? at.value : "", error));
        MOEBIT_PROPAGATE(next_setting(args, context, &next, &at, error));
    }
    return MOEBIT_OK;
}

/* A preset makes every choice of rounding, so the file's own go. Its format stays. */
static moebit_status replace_preset(moebit_file *file, const char *preset, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_case_set(file, MOEBIT_PRESET_KEY, preset, error));
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        const char *value = moebit_file_get(file, key);
        if (!value || moebit_defines_format(key, value))
            continue;
        cli_note("--numerics %s replaces the file's %s=%.60s", preset, key, value);
        MOEBIT_PROPAGATE(moebit_file_set(file, key, NULL, error));
    }
    return MOEBIT_OK;
}

/* Input scales and a quantizer's keys belong to the activations that a layer had, and go with them.
 * What had no effect before stays, and is refused. */
static moebit_status replace_activations(const cli_args *args, moebit_file *file,
                                         moebit_error *error)
{
    bool sound = false, replaced = false;
    setting at = {"-", NULL};
    for (int next = 0; *at.key && moebit_file_find(file, "w13");) {
        MOEBIT_PROPAGATE(next_setting(args, NULL, &next, &at, error));
        if (strcmp(at.key, "act_format") != 0 && strcmp(at.key, "per_token_scale") != 0)
            continue;
        sound = replaced ? sound : moebit_case_check_inputs(file, NULL) == MOEBIT_OK;
        replaced = true;
        MOEBIT_PROPAGATE(moebit_case_set(file, at.key, at.value, error));
    }
    return sound ? moebit_remove_unread(file, NULL, error) : MOEBIT_OK;
}

moebit_status cli_override(const cli_args *args, const moebit_context *context, moebit_file *file,
                           moebit_error *error)
{
    const char *preset = preset_name(cli_text(args, "numerics", NULL), context);
    if (preset)
        MOEBIT_PROPAGATE(replace_preset(file, preset, error));
    MOEBIT_PROPAGATE(replace_activations(args, file, error));
    /* The kind comes first, since it decides which other keys there are. */
    for (int pass = 0; pass < 2; pass++) {
        setting at;
        for (int next = 0;;) {
            MOEBIT_PROPAGATE(next_setting(args, context, &next, &at, error));
            if (!*at.key)
                break;
            if (pass == 1 || strcmp(at.key, "kind") == 0)
                MOEBIT_PROPAGATE(moebit_case_set(file, at.key, at.value, error));
        }
    }
    return MOEBIT_OK;
}

moebit_status cli_apply_format(const cli_args *args, moebit_file *file, moebit_error *error)
{
    static const char *const keys[] = {"format", "a_format", "b_format"};
    const char *format = cli_text(args, "format", NULL);
    const moebit_operation *operation = NULL;
    int checked = 0;
    MOEBIT_PROPAGATE(cli_choice(args, "format", "format", &checked, error));
    MOEBIT_PROPAGATE(moebit_case_operation(file, &operation, error));
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    bool applied = !format;
    for (size_t i = 0; format && i < sizeof keys / sizeof *keys; i++) {
        if (!moebit_find_key(&fields, keys[i]) || !moebit_key_agrees(file, keys[i], format))
            continue;
        MOEBIT_PROPAGATE(moebit_case_set(file, keys[i], format, error));
        applied = true;
    }
    return applied ? MOEBIT_OK
                   : moebit_error_set(error, MOEBIT_INVALID,
                                      "--format has no effect, since %s has no format that is open",
                                      moebit_operation_label(operation));
}

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A folder may also hold the cases and pages of earlier runs, which may be replaced. */
static bool belongs_to_checkpoint(const char *name, const char *path)
{
    if (!moebit_ends_with(name, ".safetensors"))
        return moebit_ends_with(name, ".json");
    moebit_file *file = NULL;
    bool is_case = moebit_file_open(path, &file, NULL) == MOEBIT_OK && moebit_is_case(file);
    moebit_file_close(file);
    return !is_case;
}

moebit_status cli_protect(const char *output, const char *input, moebit_error *error)
{
    struct stat written, read;
    if (!output || !input || stat(output, &written) != 0 || stat(input, &read) != 0)
        return MOEBIT_OK;
    bool same = S_ISREG(read.st_mode) && same_file(&written, &read);
    DIR *folder = opendir(input);
    for (const struct dirent *at = NULL; folder && !same && (at = readdir(folder));)
        same = fstatat(dirfd(folder), at->d_name, &read, 0) == 0 && same_file(&written, &read) &&
               belongs_to_checkpoint(at->d_name, output);
    if (folder)
        closedir(folder);
    return same ? moebit_error_set(error, MOEBIT_INVALID,
                                   "%.300s is an input, and would be lost; write to another file",
                                   output)
                : MOEBIT_OK;
}

moebit_status cli_save(const cli_args *args, const moebit_file *file, moebit_error *error)
{
    const char *path = cli_text(args, "output", NULL);
    return cli_about(path, moebit_file_save(file, path, error), error);
}

moebit_status cli_save_case(const cli_args *args, const moebit_file *file, const char *path,
                            moebit_error *error)
{
    MOEBIT_PROPAGATE(cli_about(path, moebit_file_save(file, path, error), error));
    if (!args->json)
        return MOEBIT_OK;
    return cli_print_json(json_pack("{s:o, s:o}", "file", cli_json_text(path), "op",
                                    cli_json_text(moebit_file_get(file, "op"))),
                          error);
}

moebit_status cli_make_folder(const char *path, moebit_error *error)
{
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s: cannot make the folder: %s", path,
                                strerror(errno));
    return MOEBIT_OK;
}
