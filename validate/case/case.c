/* Creating, editing, generating and running cases. */
#include "moebit/case.h"

#include "common/runtime/sized.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/case_keys.h"
#include "validate/case/inputs.h"
#include "validate/case/runner.h"
#include "validate/generate/generator.h"

#include <inttypes.h>

#define DEFAULT_TOKENS 16
#define MINIATURE_WIDTH 256 /* a multiple of every block and tile */

moebit_status moebit_case_create(const char *op, const char *kind, moebit_file **file,
                                 moebit_error *error)
{
    const moebit_operation *operation = NULL;
    *file = NULL;
    MOEBIT_PROPAGATE(moebit_find_operation(op, kind, &operation, error));
    moebit_status status = moebit_file_create(file, error);
    const char *const keys[][2] = {
        {"moebit", "1"}, {"op", operation->name}, {"kind", operation->kind}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys && status == MOEBIT_OK; i++)
        status = moebit_file_set(*file, keys[i][0], keys[i][1], error);
    if (status != MOEBIT_OK) {
        moebit_file_close(*file);
        *file = NULL;
    }
    return status;
}

void moebit_generate_defaults(moebit_generate_options *options, size_t size)
{
    moebit_generate_options defaults = {
        .shape = "tiny", .tokens = DEFAULT_TOKENS, .data = MOEBIT_DATA_REALISTIC};
    moebit_sized_write(options, size, &defaults, sizeof defaults);
}

/* Makes and runs a small case with the same keys, so that keys which do not go together are
 * refused in the library's own words before a large file is made. */
static moebit_status try_miniature(moebit_generator generator, moebit_error *error)
{
    moebit_shape *shape = &generator.shape;
    shape->hidden = shape->hidden < MINIATURE_WIDTH ? shape->hidden : MINIATURE_WIDTH;
    shape->intermediate =
        shape->intermediate < MINIATURE_WIDTH ? shape->intermediate : MINIATURE_WIDTH;
    generator.tokens = 1;
    moebit_context *context = NULL;
    moebit_file *results = NULL;
    moebit_status status = moebit_file_alias(generator.file, &generator.file, error);
    if (status == MOEBIT_OK)
        status = moebit_make_case(&generator, error);
    if (status == MOEBIT_OK)
        status = moebit_open_reference(&context, error);
    if (status == MOEBIT_OK)
        status = moebit_case_run(context, generator.file, NULL, &results, error);
    moebit_file_close(results);
    moebit_file_close(generator.file);
    moebit_context_destroy(context);
    return status;
}

static moebit_status generate(moebit_file *file, const moebit_generate_options *options,
                              moebit_error *error)
{
    moebit_generate_options wanted;
    moebit_generate_defaults(&wanted, sizeof wanted);
    MOEBIT_PROPAGATE(moebit_sized_read(&wanted, sizeof wanted, options, error));
    if (wanted.tokens < 0 || wanted.tokens > MOEBIT_MAX_EXTENT / MOEBIT_MAX_SLOTS)
        return moebit_error_set(error, MOEBIT_INVALID, "tokens (%" PRId64 ") is not from 0 to %d",
                                wanted.tokens, MOEBIT_MAX_EXTENT / MOEBIT_MAX_SLOTS);
    if (!moebit_describe_data(wanted.data).exists)
        return moebit_error_set(error, MOEBIT_INVALID, "data (%d) is no moebit_data",
                                (int)wanted.data);
    moebit_generator generator = {.file = file,
                                  .seed = wanted.seed,
                                  .tokens = wanted.tokens,
                                  .poisoned = wanted.poisoned,
                                  .one_scale = wanted.one_scale};
    moebit_choose_data(&generator, wanted.data);
    MOEBIT_PROPAGATE(
        moebit_shape_parse(wanted.shape ? wanted.shape : "tiny", &generator.shape, error));
    MOEBIT_PROPAGATE(try_miniature(generator, error));
    return moebit_make_case(&generator, error);
}

moebit_status moebit_case_generate(moebit_file *file, const moebit_generate_options *options,
                                   moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = generate(file, options, error);
    moebit_c_environment_leave(&saved);
    return status;
}

void moebit_run_defaults(moebit_run_options *options, size_t size)
{
    moebit_run_options defaults = {0};
    moebit_sized_write(options, size, &defaults, sizeof defaults);
}

static moebit_status copy_case(const moebit_file *file, bool with_inputs, moebit_file *result,
                               moebit_error *error)
{
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        if (!moebit_describes_results(key))
            MOEBIT_PROPAGATE(moebit_file_set(result, key, moebit_file_get(file, key), error));
    if (!moebit_file_get(result, MOEBIT_PRESET_KEY))
        MOEBIT_PROPAGATE(moebit_file_set(result, MOEBIT_PRESET_KEY, "exact", error));
    for (const moebit_entry *at = NULL; with_inputs && (at = moebit_file_next(file, at));)
        if (!moebit_is_output_name(at->name))
            MOEBIT_PROPAGATE(moebit_file_link(result, at, error));
    return MOEBIT_OK;
}

moebit_status moebit_case_run(moebit_context *context, const moebit_file *file,
                              const moebit_run_options *options, moebit_file **result,
                              moebit_error *error)
{
    moebit_run_options wanted;
    moebit_run_defaults(&wanted, sizeof wanted);
    *result = NULL;
    MOEBIT_PROPAGATE(moebit_sized_read(&wanted, sizeof wanted, options, error));
    MOEBIT_PROPAGATE(moebit_case_check_inputs(file, error));
    moebit_runner_options runner = {.all_outputs = wanted.stages,
                                    .used_experts_only = wanted.results_only,
                                    .checks_default_scales = true,
                                    .comm = wanted.comm};
    MOEBIT_PROPAGATE(moebit_file_create(result, error));
    moebit_status status = copy_case(file, !wanted.results_only, *result, error);
    if (status == MOEBIT_OK)
        status = moebit_runner_execute(context, file, &runner, *result, error);
    if (status != MOEBIT_OK) {
        moebit_file_close(*result);
        *result = NULL;
    }
    return status;
}
