#include "cli/cli.h"

#include "io/safetensors.h"
#include "moebit/suite.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

static moebit_status read_options(const cli_args *args, moebit_generate_options *options,
                                  moebit_error *error)
{
    moebit_generate_defaults(options, sizeof *options);
    options->shape = cli_text(args, "shape", options->shape);
    int data = (int)options->data;
    MOEBIT_PROPAGATE(cli_integer(args, "tokens", 0, MOEBIT_MAX_EXTENT, &options->tokens, error));
    MOEBIT_PROPAGATE(cli_seed(args, &options->seed, error));
    MOEBIT_PROPAGATE(cli_choice(args, "data", "data", &data, error));
    if (cli_has(args, "strict") && cli_has(args, "data") && data != MOEBIT_DATA_STRICT)
        return moebit_error_set(error, MOEBIT_INVALID, "--strict and --data exclude each other");
    options->data = cli_has(args, "strict") ? MOEBIT_DATA_STRICT : (moebit_data)data;
    options->poisoned = cli_has(args, "poison");
    options->one_scale = cli_has(args, "one-scale");
    return MOEBIT_OK;
}

static moebit_status generate(const cli_args *args, moebit_context *context, moebit_file *file,
                              moebit_error *error)
{
    moebit_generate_options options;
    MOEBIT_PROPAGATE(read_options(args, &options, error));
    MOEBIT_PROPAGATE(cli_override(args, context, file, error));
    MOEBIT_PROPAGATE(cli_apply_format(args, file, error));
    MOEBIT_PROPAGATE(moebit_case_generate(file, &options, error));
    return cli_save_case(args, file, cli_text(args, "output", NULL), error);
}

typedef struct selection {
    const cli_args *args;
    const moebit_file *keys; /* or NULL */
    moebit_file *unread;     /* those that no case has had yet */
    uint64_t seed;
    int written;
} selection;

static moebit_status save_suite_case(selection *chosen, int index, const moebit_file *file,
                                     moebit_error *error)
{
    const char *folder = cli_text(chosen->args, "suite", NULL);
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%02d-%s.safetensors", folder, index,
                 moebit_suite_name(index)) >= (int)sizeof path)
        return moebit_error_set(error, MOEBIT_INVALID, "the path after --suite is too long");
    for (const char *key = NULL; chosen->keys && (key = moebit_file_next_key(file, key));)
        MOEBIT_PROPAGATE(moebit_file_set(chosen->unread, key, NULL, error));
    if (chosen->written++ == 0)
        MOEBIT_PROPAGATE(cli_make_folder(folder, error));
    MOEBIT_PROPAGATE(cli_about(path, moebit_file_save(file, path, error), error));
    if (chosen->args->json)
        return cli_print_json(json_pack("{s:o, s:s, s:s}", "file", cli_json_text(path), "op",
                                        moebit_file_get(file, "op"), "purpose",
                                        moebit_suite_purpose(index)),
                              error);
    cli_print("%s: %s", path, moebit_suite_purpose(index));
    return MOEBIT_OK;
}

static moebit_status write_selection(selection *chosen, moebit_error *error)
{
    for (int index = 0; index < moebit_suite_count(); index++) {
        moebit_file *file = NULL;
        moebit_status status = moebit_suite_case_for(
            chosen->keys, index, chosen->seed, cli_has(chosen->args, "one-scale"), &file, error);
        if (status == MOEBIT_UNSUPPORTED) {
            cli_note("%s is left out: %s", moebit_suite_name(index), error->message);
            continue;
        }
        if (file && (!chosen->keys || moebit_suite_is_plain(chosen->keys, file)))
            status = save_suite_case(chosen, index, file, error);
        moebit_file_close(file);
        MOEBIT_PROPAGATE(status);
    }
    const char *key = chosen->keys ? moebit_file_next_key(chosen->unread, NULL) : NULL;
    if (!chosen->written)
        return moebit_error_set(error, MOEBIT_INVALID, "the suite has no case with these keys");
    return key ? moebit_error_set(error, MOEBIT_INVALID,
                                  "%.60s has no effect on any of these cases", key)
               : MOEBIT_OK;
}

static moebit_status choose_keys(const cli_args *args, moebit_file **keys, moebit_file **copy,
                                 moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_case_create(args->operands[0], NULL, keys, error));
    MOEBIT_PROPAGATE(cli_override(args, NULL, *keys, error));
    MOEBIT_PROPAGATE(cli_apply_format(args, *keys, error));
    return moebit_file_alias(*keys, copy, error);
}

static moebit_status write_suite(const cli_args *args, moebit_error *error)
{
    static const char *const fixed[] = {"output", "shape",  "tokens",  "data",
                                        "strict", "poison", "numerics"};
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)
        if (cli_has(args, fixed[i]))
            return moebit_error_set(error, MOEBIT_INVALID, "--suite takes no --%s", fixed[i]);
    MOEBIT_PROPAGATE(cli_only_if(args, args->operand_count > 0,
                                 (const char *[]){"format", "set", NULL},
                                 "to the suite of one operation, as in gen moe --suite", error));
    selection chosen = {.args = args};
    moebit_file *keys = NULL;
    moebit_status status = cli_seed(args, &chosen.seed, error);
    if (status == MOEBIT_OK && args->operand_count)
        status = choose_keys(args, &keys, &chosen.unread, error);
    chosen.keys = keys;
    if (status == MOEBIT_OK)
        status = write_selection(&chosen, error);
    moebit_file_close(chosen.unread);
    moebit_file_close(keys);
    return status;
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
    if (cli_has(args, "suite"))
        return cli_finish(write_suite(args, &error), &error);
    if (!args->operand_count || !cli_has(args, "output"))
        return cli_finish(
            moebit_error_set(
                &error, MOEBIT_INVALID,
                "%s is missing; usage: moebit gen OP -o OUT, or moebit gen --suite DIR",
                args->operand_count ? "-o OUT" : "an argument"),
            &error);
    moebit_file *file = NULL;
    moebit_context *context = NULL;
    moebit_status status = moebit_case_create(args->operands[0], NULL, &file, &error);
    if (status == MOEBIT_OK)
        status = cli_open_context(args, &context, &error);
    if (status == MOEBIT_OK)
        status = generate(args, context, file, &error);
    moebit_context_destroy(context);
    moebit_file_close(file);
    return cli_finish(status, &error);
}

const cli_command cli_gen_command = {
    .name = "gen",
    .synopsis = "OP -o OUT",
    .summary = "make inputs for moe, quantize, dot or another operation",
    .min_operands = 0,
    .max_operands = 1,
    .flags =
        (const cli_flag[]){
            {"output", "OUT", "the file to write"},
            {"shape", "NAME", "tiny (default), qwen3-30b, deepseek-ep8, gpt-oss-20b or H,I,E,K"},
            {"tokens", "N", "rows of the input (default 16)"},
            {"seed", "N", "default 0"},
            {"format", "F", "default nvfp4; mxfp4 for gpt-oss-20b"},
            {"data", "KIND",
             "realistic (default), gaussian, edges, outliers, spread, cancelling, extreme, "
             "nonfinite"},
            {"strict", NULL, "inputs on which every correct moe or dot kernel gives the same bits"},
            {"poison", NULL, "fill padding that must not be read with NaN"},
            {"one-scale", NULL,
             "give an expert's gate and up one global scale, as most kernels need"},
            {"suite", "DIR",
             "write the cases that trigger the known faults; OP, --format and --set choose among "
             "them"},
            {0}},
    .run = run,
};
