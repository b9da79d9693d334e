#include "cli/cli.h"

#include "io/json.h"
#include "io/safetensors.h"
#include "moebit/case_inputs.h"
#include "validate/case/keys.h"

static json_t *backend_json(const moebit_context_config *config)
{
    moebit_error error;
    moebit_context *context = NULL;
    const char *name = moebit_choice_name("backend", (int)config->backend);
    if (moebit_context_create(config, &context, &error) != MOEBIT_OK)
        return json_pack("{s:s, s:b, s:o}", "name", name, "available", false, "description",
                         cli_json_text(error.message));
    const moebit_context_config *settings = moebit_context_settings(context);
    bool on_cpu = config->backend == MOEBIT_BACKEND_CPU;
    json_t *entry =
        json_pack("{s:s, s:b, s:o, s:s, s:s*, s:o*}", "name", name, "available", true,
                  "description", cli_json_text(moebit_context_describe(context)), "native",
                  moebit_choice_name("preset", (int)moebit_context_native_preset(context)), "isa",
                  on_cpu ? moebit_choice_name("isa", (int)settings->isa) : NULL, "threads",
                  on_cpu ? json_integer(settings->threads) : NULL);
    moebit_context_destroy(context);
    return entry;
}

static const char *member(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static moebit_status show_machine(const cli_args *args, moebit_error *error)
{
    static const moebit_backend backends[] = {MOEBIT_BACKEND_REF, MOEBIT_BACKEND_CPU,
                                              MOEBIT_BACKEND_CUDA};
    json_t *entries = json_array();
    for (size_t i = 0; i < sizeof backends / sizeof *backends; i++) {
        moebit_context_config config = args->config;
        config.backend = backends[i];
        if (json_array_append_new(entries, backend_json(&config)) != 0) {
            json_decref(entries);
            return moebit_error_memory(error);
        }
    }
    if (args->json)
        return cli_print_json(
            json_pack("{s:s, s:o}", "version", moebit_version(), "backends", entries), error);
    cli_print("moebit %s", moebit_version());
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        if (member(entry, "native"))
            cli_print("%-5s %s; native preset %s", member(entry, "name"),
                      member(entry, "description"), member(entry, "native"));
        else
            cli_print("%-5s not available: %s", member(entry, "name"),
                      member(entry, "description"));
    }
    json_decref(entries);
    return MOEBIT_OK;
}

static json_t *file_json(const char *path, const moebit_file *file)
{
    json_t *metadata = json_object();
    json_t *tensors = json_object();
    int failed = 0;
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        failed |= json_object_set_new(metadata, key, json_string(moebit_file_get(file, key)));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        failed |= json_object_set_new(
            tensors, at->name,
            json_pack("{s:s, s:o}", "dtype", at->type, "shape", moebit_shape_json(at)));
    return json_pack("{s:o, s:s?, s:o, s:o}", "file", failed ? NULL : cli_json_text(path), "op",
                     moebit_file_get(file, "op"), "metadata", metadata, "tensors", tensors);
}

static moebit_status print_file(const char *path, const moebit_file *file, moebit_error *error)
{
    cli_print("%s", path);
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        cli_print("  %s = %s", key, moebit_file_get(file, key));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        char shape[MOEBIT_SHAPE_TEXT_SIZE];
        cli_print("  %-34s %-8s %s", at->name, at->type,
                  moebit_shape_text(at->rank, at->shape, shape));
    }
    moebit_settings settings;
    moebit_status status = moebit_settings_read(file, &settings, NULL);
    if (status == MOEBIT_OK && settings.operation->reads_whole_batch &&
        settings.operation->reads_whole_batch(file, settings.arguments, &settings.numerics))
        cli_print("Each row's result depends on the other rows.");
    moebit_settings_release(&settings);
    return status == MOEBIT_OUT_OF_MEMORY ? moebit_error_memory(error) : MOEBIT_OK;
}

static moebit_status show_file(const cli_args *args, const char *path, moebit_error *error)
{
    MOEBIT_PROPAGATE(
        cli_only_if(args, false, (const char *[]){"isa", NULL}, "without a file", error));
    moebit_file *file = NULL;
    moebit_status status = cli_about(path, moebit_file_open(path, &file, error), error);
    if (status != MOEBIT_OK)
        return status;
    moebit_error refusal;
    if (moebit_is_case(file) && moebit_case_check_inputs(file, &refusal) == MOEBIT_INVALID)
        cli_note("%s: warning: %s", path, refusal.message);
    if (args->json)
        status = cli_print_json(file_json(path, file), error);
    else
        status = print_file(path, file, error);
    moebit_file_close(file);
    return status;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    return cli_finish(args->operand_count ? show_file(args, args->operands[0], &error)
                                          : show_machine(args, &error),
                      &error);
}

const cli_command cli_info_command = {
    .name = "info",
    .synopsis = "[CASE]",
    .summary = "show the backends and devices, or what a file holds",
    .max_operands = 1,
    .run = run,
};
