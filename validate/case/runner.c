#include "validate/case/runner.h"

#include "io/c_environment.h"
#include "io/safetensors.h"
#include "validate/case/key_values.h"
#include "validate/ops/moe/ranks.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define MAX_EMPTY_EXTENT (1 << 20)

void moebit_runner_refuse(moebit_runner *runner, const char *format, ...)
{
    if (!moebit_runner_ok(runner))
        return;
    char message[sizeof runner->error->message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    runner->status = moebit_error_set(runner->error, MOEBIT_INVALID, "%s: %s",
                                      runner->settings.operation->name, message);
}

bool moebit_runner_has_rank(moebit_runner *runner, const char *name, const moebit_tensor *tensor,
                            int min_rank, int max_rank)
{
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    if (!moebit_present(tensor))
        moebit_runner_refuse(runner, "the tensor %s is missing", name);
    else if (tensor->rank < min_rank || tensor->rank > max_rank)
        moebit_runner_refuse(runner, "%s has the shape %s, but needs %d%s axes", name,
                             moebit_shape_text(tensor->rank, tensor->shape, shape), max_rank,
                             min_rank < max_rank ? " or one fewer" : "");
    return moebit_runner_ok(runner);
}

void moebit_runner_stage(moebit_runner *runner, const char *name, moebit_tensor *tensor,
                         unsigned flags)
{
    if (moebit_runner_ok(runner))
        runner->status =
            moebit_staging_add(&runner->staging, name, tensor, false, flags, runner->error);
}

static void check_extents(moebit_runner *runner, const char *name, const moebit_tensor *tensor)
{
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank && moebit_runner_ok(runner); axis++) {
        int64_t extent = tensor->shape[axis];
        bool fits = extent >= 0 && extent <= MOEBIT_MAX_EXTENT;
        if (fits && axis < tensor->rank - 1)
            rows *= extent ? extent : 1;
        char shape[MOEBIT_SHAPE_TEXT_SIZE];
        if (!fits || rows > MOEBIT_MAX_EXTENT)
            moebit_runner_refuse(runner, "%s, of shape %s, is past the limit of %d rows or columns",
                                 name, moebit_shape_text(tensor->rank, tensor->shape, shape),
                                 MOEBIT_MAX_EXTENT);
    }
}

/* No data vouches for these extents, so a tiny file could ask for minutes and gigabytes. */
static void check_if_empty(moebit_runner *runner, const char *name, const moebit_tensor *tensor)
{
    if (!moebit_runner_ok(runner) || moebit_count_elements(tensor) > 0)
        return;
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank - 1; axis++)
        rows *= tensor->shape[axis] ? tensor->shape[axis] : 1;
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    if (rows > MAX_EMPTY_EXTENT || moebit_tensor_cols(tensor) > MAX_EMPTY_EXTENT)
        moebit_runner_refuse(
            runner,
            "%s, of shape %s, is past the limit of %d rows or columns for a tensor "
            "without elements",
            name, moebit_shape_text(tensor->rank, tensor->shape, shape), MAX_EMPTY_EXTENT);
}

moebit_tensor moebit_runner_host_tensor(moebit_runner *runner, const char *name, moebit_tensor like)
{
    check_extents(runner, name, &like);
    moebit_file *owner = moebit_is_output_name(name) ? runner->result : runner->spare;
    if (moebit_runner_ok(runner))
        runner->status = moebit_file_add(owner, name, &like, runner->error);
    return moebit_runner_ok(runner) ? like : (moebit_tensor){0};
}

static moebit_tensor staged_output(moebit_runner *runner, const char *name, moebit_tensor like,
                                   unsigned flags)
{
    moebit_tensor tensor = moebit_runner_host_tensor(runner, name, like);
    if (moebit_runner_ok(runner))
        runner->status =
            moebit_staging_add(&runner->staging, name, &tensor, true, flags, runner->error);
    return tensor;
}

moebit_tensor moebit_runner_scratch(moebit_runner *runner, const char *name, moebit_tensor like)
{
    return staged_output(runner, name, like, MOEBIT_DENSE);
}

moebit_tensor moebit_runner_output(moebit_runner *runner, const char *name, moebit_tensor like,
                                   unsigned flags)
{
    const moebit_field *field = moebit_find_tensor(&runner->settings.fields, name);
    flags |= field ? field->flags : 0;
    bool wanted = !(flags & MOEBIT_OPTIONAL) || runner->options->all_outputs ||
                  (runner->options->stored_outputs && moebit_file_find(runner->file, name));
    return wanted && moebit_present(&like) ? staged_output(runner, name, like, flags)
                                           : (moebit_tensor){0};
}

/* To I32 or F32. */
static void convert(moebit_runner *runner, const char *name, moebit_tensor *tensor,
                    moebit_dtype dtype)
{
    moebit_tensor from = *tensor;
    tensor->dtype = dtype;
    *tensor = moebit_runner_host_tensor(runner, name, *tensor);
    for (int64_t i = 0; moebit_runner_ok(runner) && i < moebit_count_elements(&from); i++) {
        double value = moebit_element_value(&from, i);
        if (dtype == MOEBIT_DTYPE_F32)
            ((float *)tensor->data)[i] = (float)value;
        else if (value >= INT32_MIN && value <= INT32_MAX)
            ((int32_t *)tensor->data)[i] = (int32_t)value;
        else
            moebit_runner_refuse(runner, "%s holds %.0f, which does not fit 32 bits", name, value);
    }
}

/* Whether these are the scales of a format that has them in 16 bits. The case names the format of
 * `a_scale` in a_format, that of `shared_w2_scale` in shared_format or else in format, and so on.
 */
static bool holds_short_scales(const moebit_runner *runner, const moebit_field *field)
{
    if (!(field->flags & MOEBIT_BYTES))
        return false;
    char key[64];
    snprintf(key, sizeof key, "%.*s_format", (int)strcspn(field->name, "_"), field->name);
    int format = moebit_choice_key(runner->file, key, "format",
                                   moebit_choice_key(runner->file, "format", "format", 0));
    bool of_tokens = moebit_file_get(runner->file, "act_format") && strchr("xh", field->name[0]);
    return !of_tokens && moebit_dtype_size(moebit_format_describe(format)->scale_dtype) == 2;
}

static void read_input(moebit_runner *runner, const moebit_field *field)
{
    moebit_tensor *tensor = (moebit_tensor *)((char *)runner->settings.arguments + field->offset);
    runner->status = moebit_file_view(runner->file, field->name, tensor, runner->error);
    check_extents(runner, field->name, tensor);
    check_if_empty(runner, field->name, tensor);
    if ((field->flags & MOEBIT_BYTES) && tensor->dtype == MOEBIT_DTYPE_E4M3)
        tensor->dtype = MOEBIT_DTYPE_U8;
    if ((field->flags & MOEBIT_AS_I32) && tensor->dtype == MOEBIT_DTYPE_I64)
        convert(runner, field->name, tensor, MOEBIT_DTYPE_I32);
    if ((field->flags & MOEBIT_AS_F32) && moebit_is_float(tensor->dtype) &&
        tensor->dtype != MOEBIT_DTYPE_F32 && !holds_short_scales(runner, field))
        convert(runner, field->name, tensor, MOEBIT_DTYPE_F32);
    if (!(field->flags & MOEBIT_ON_HOST))
        moebit_runner_stage(runner, field->name, tensor, field->flags);
}

static void read_field(moebit_runner *runner, const moebit_field *field)
{
    bool key = moebit_is_key(field);
    bool given = key ? moebit_file_get(runner->file, field->name) != NULL
                     : moebit_file_find(runner->file, field->name) != NULL;
    if (!given && (field->flags & MOEBIT_REQUIRED))
        moebit_runner_refuse(runner, "the %s %s is missing", key ? "key" : "tensor", field->name);
    else if (given && field->type == MOEBIT_FIELD_INPUT)
        read_input(runner, field);
}

moebit_status moebit_runner_execute(moebit_context *context, const moebit_file *file,
                                    const moebit_runner_options *options, moebit_file *result,
                                    moebit_error *error)
{
    if (!context)
        return moebit_error_set(error, MOEBIT_INVALID, "%s", moebit_last_error(NULL));
    moebit_runner runner = {
        .context = context,
        .file = file,
        .options = options,
        .numerics = &runner.settings.numerics,
        .staging = {.context = context, .buffer_checks = options->buffer_checks},
        .result = result,
        .error = error};
    moebit_c_environment saved = moebit_c_environment_enter();
    runner.status = moebit_settings_read(file, &runner.settings, error);
    /* A user's case was refused for the overrides that it does not read. The judge's variants may
     * have some, which the core takes as part of a whole preset. The scheme hybrid changes the
     * preset, and so must know the overrides. */
    if (moebit_runner_ok(&runner) &&
        moebit_choice_key(file, MOEBIT_PARALLEL_KEY, "scheme", -1) != MOEBIT_SCHEME_HYBRID)
        moebit_complete_numerics(&runner.settings.numerics);
    if (moebit_runner_ok(&runner))
        runner.status = moebit_file_create(&runner.spare, error);
    for (int i = 0; moebit_runner_ok(&runner) && i < runner.settings.fields.count; i++)
        read_field(&runner, &runner.settings.fields.at[i]);
    if (moebit_runner_ok(&runner))
        runner.settings.operation->run(&runner, runner.settings.arguments);
    if (moebit_runner_ok(&runner))
        runner.status = moebit_staging_fetch(&runner.staging, error);
    if (moebit_runner_ok(&runner) && runner.staging.damaged)
        runner.status = moebit_error_set(error, MOEBIT_DEVICE_ERROR,
                                         "bytes that are no output were written in or around %s",
                                         runner.staging.damaged);
    moebit_staging_release(&runner.staging);
    moebit_file_close(runner.spare);
    moebit_settings_release(&runner.settings);
    moebit_c_environment_leave(&saved);
    return runner.status;
}
