#include "cli/cli.h"

#include "validate/maker.h"
#include "validate/text.h"

static moebit_status read_options(const cli_args *args, moebit_generate_options *options,
                                  moebit_error *error)
{
    moebit_generate_defaults(options, sizeof *options);
    options->shape = cli_text(args, "shape", options->shape);
    int64_t seed = 0;
    int data = 0;
    MOEBIT_PROPAGATE(cli_integer(args, "tokens", 0, MOEBIT_MAX_EXTENT, &options->tokens, error));
    MOEBIT_PROPAGATE(cli_integer(args, "seed", 0, INT64_MAX, &seed, error));
    MOEBIT_PROPAGATE(moebit_parse_word("--data", cli_text(args, "data", "gaussian"),
                                       moebit_data_names, &data, error));
    options->seed = (uint64_t)seed;
    options->data = (moebit_data)data;
    return MOEBIT_OK;
}

/* --format fills whichever of these keys the operation has and --set has left open. */
static moebit_status apply_format(const cli_args *args, moebit_file *file, moebit_error *error)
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

static moebit_status generate(const cli_args *args, moebit_context *context, moebit_file *file,
                              moebit_error *error)
{
    moebit_generate_options options;
    MOEBIT_PROPAGATE(read_options(args, &options, error));
    MOEBIT_PROPAGATE(cli_override(args, context, file, error));
    MOEBIT_PROPAGATE(apply_format(args, file, error));
    MOEBIT_PROPAGATE(moebit_case_generate(file, &options, error));
    MOEBIT_PROPAGATE(cli_save(args, file, error));
    if (!args->json)
        return MOEBIT_OK;
    return cli_print_json(json_pack("{s:o, s:s}", "file",
                                    cli_json_text(cli_text(args, "output", NULL)), "op",
                                    moebit_file_get(file, "op")),
                          error);
}

static cli_exit run(const cli_args *args)
{
    moebit_error error;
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
    .summary = "make inputs for moe, quantize, dequantize, dot, route, norm, finalize, layout or "
               "evaluate",
    .min_operands = 1,
    .max_operands = 1,
    .flags =
        (const cli_flag[]){
            {"output", "OUT", "the file to write"},
            {"shape", "NAME", "tiny (default), qwen3-30b, deepseek-ep8, gpt-oss-20b or H,I,E,K"},
            {"tokens", "N", "rows of the input (default 16)"},
            {"seed", "N", "default 0"},
            {"format", "F", "default nvfp4; mxfp4 for gpt-oss-20b"},
            {"data", "KIND",
             "gaussian (default), outliers, spread, cancelling, extreme, nonfinite"},
            {0}},
    .run = run,
};
