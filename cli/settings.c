#include "cli/cli.h"

#include "io/text.h"
#include "moebit/case.h"
#include "validate/case/keys.h"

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

/* A preset makes every choice, so the file's own choices go. */
static moebit_status replace_preset(moebit_file *file, const char *preset, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_case_set(file, MOEBIT_PRESET_KEY, preset, error));
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        if (moebit_file_get(file, key))
            cli_note("--numerics %s replaces the file's %s=%.60s", preset, key,
                     moebit_file_get(file, key));
        MOEBIT_PROPAGATE(moebit_file_set(file, key, NULL, error));
    }
    return MOEBIT_OK;
}

moebit_status cli_override(const cli_args *args, const moebit_context *context, moebit_file *file,
                           moebit_error *error)
{
    const char *preset = preset_name(cli_text(args, "numerics", NULL), context);
    if (preset)
        MOEBIT_PROPAGATE(replace_preset(file, preset, error));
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
    for (size_t i = 0; format && i < sizeof keys / sizeof *keys; i++)
        if (moebit_find_key(&fields, keys[i]) && !moebit_file_get(file, keys[i]))
            MOEBIT_PROPAGATE(moebit_case_set(file, keys[i], format, error));
    return MOEBIT_OK;
}

static void warn_if_misspelt(const moebit_file *file, const char *path, const char *name)
{
    const char *meant = moebit_case_misspelling(file, name);
    if (meant)
        cli_note("%s: warning: \"%.60s\" is ignored; did you mean %s?", path, name, meant);
}

void cli_warn_of_misspellings(const moebit_file *file, const char *path)
{
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        warn_if_misspelt(file, path, key);
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        warn_if_misspelt(file, path, at->name);
}

moebit_status cli_save(const cli_args *args, const moebit_file *file, moebit_error *error)
{
    const char *path = cli_text(args, "output", NULL);
    return cli_about(path, moebit_file_save(file, path, error), error);
}

moebit_status cli_make_folder(const char *path, moebit_error *error)
{
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "%s: cannot make the folder: %s", path,
                                strerror(errno));
    return MOEBIT_OK;
}
