#include "validate/job.h"

#include "io/conventions.h"
#include "io/safetensors.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define MAX_EMPTY_EXTENT (1 << 20)

void moebit_job_refuse(moebit_job *job, const char *format, ...)
{
    if (!moebit_job_ok(job))
        return;
    char message[sizeof job->error->message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    job->status = moebit_error_set(job->error, MOEBIT_INVALID, "%s: %s",
                                   job->settings.operation->name, message);
}

bool moebit_job_has_rank(moebit_job *job, const char *name, const moebit_tensor *tensor,
                         int min_rank, int max_rank)
{
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    if (!moebit_present(tensor))
        moebit_job_refuse(job, "the tensor %s is missing", name);
    else if (tensor->rank < min_rank || tensor->rank > max_rank)
        moebit_job_refuse(job, "%s has the shape %s, but needs %d%s axes", name,
                          moebit_shape_text(tensor->rank, tensor->shape, shape), max_rank,
                          min_rank < max_rank ? " or one fewer" : "");
    return moebit_job_ok(job);
}

void moebit_job_stage(moebit_job *job, const char *name, moebit_tensor *tensor, unsigned flags)
{
    if (moebit_job_ok(job))
        job->status = moebit_staging_add(&job->staging, name, tensor, false, flags, job->error);
}

static void check_extents(moebit_job *job, const char *name, const moebit_tensor *tensor)
{
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank && moebit_job_ok(job); axis++) {
        int64_t extent = tensor->shape[axis];
        bool fits = extent >= 0 && extent <= MOEBIT_MAX_EXTENT;
        if (fits && axis < tensor->rank - 1)
            rows *= extent ? extent : 1;
        char shape[MOEBIT_SHAPE_TEXT_SIZE];
        if (!fits || rows > MOEBIT_MAX_EXTENT)
            moebit_job_refuse(job, "%s, of shape %s, is past the limit of %d rows or columns", name,
                              moebit_shape_text(tensor->rank, tensor->shape, shape),
                              MOEBIT_MAX_EXTENT);
    }
}

/* No data vouches for these extents, so a tiny file could ask for minutes and gigabytes. */
static void check_if_empty(moebit_job *job, const char *name, const moebit_tensor *tensor)
{
    if (!moebit_job_ok(job) || moebit_count_elements(tensor) > 0)
        return;
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank - 1; axis++)
        rows *= tensor->shape[axis] ? tensor->shape[axis] : 1;
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    if (rows > MAX_EMPTY_EXTENT || moebit_tensor_cols(tensor) > MAX_EMPTY_EXTENT)
        moebit_job_refuse(job,
                          "%s, of shape %s, is past the limit of %d rows or columns for a tensor "
                          "without elements",
                          name, moebit_shape_text(tensor->rank, tensor->shape, shape),
                          MAX_EMPTY_EXTENT);
}

moebit_tensor moebit_job_host_tensor(moebit_job *job, const char *name, moebit_tensor like)
{
    check_extents(job, name, &like);
    moebit_file *owner = moebit_is_output_name(name) ? job->result : job->spare;
    if (moebit_job_ok(job))
        job->status = moebit_file_add(owner, name, &like, job->error);
    return moebit_job_ok(job) ? like : (moebit_tensor){0};
}

static moebit_tensor staged_output(moebit_job *job, const char *name, moebit_tensor like,
                                   unsigned flags)
{
    moebit_tensor tensor = moebit_job_host_tensor(job, name, like);
    if (moebit_job_ok(job))
        job->status = moebit_staging_add(&job->staging, name, &tensor, true, flags, job->error);
    return tensor;
}

moebit_tensor moebit_job_scratch(moebit_job *job, const char *name, moebit_tensor like)
{
    return staged_output(job, name, like, MOEBIT_DENSE);
}

moebit_tensor moebit_job_output(moebit_job *job, const char *name, moebit_tensor like,
                                unsigned flags)
{
    const moebit_field *field = moebit_find_tensor(&job->settings.fields, name);
    flags |= field ? field->flags : 0;
    bool wanted = !(flags & MOEBIT_OPTIONAL) || job->options->all_outputs ||
                  (job->options->stored_outputs && moebit_file_find(job->file, name));
    return wanted && moebit_present(&like) ? staged_output(job, name, like, flags)
                                           : (moebit_tensor){0};
}

/* To I32 or F32. */
static void convert(moebit_job *job, const char *name, moebit_tensor *tensor, moebit_dtype dtype)
{
    moebit_tensor from = *tensor;
    tensor->dtype = dtype;
    *tensor = moebit_job_host_tensor(job, name, *tensor);
    for (int64_t i = 0; moebit_job_ok(job) && i < moebit_count_elements(&from); i++) {
        double value = moebit_element_value(&from, i);
        if (dtype == MOEBIT_DTYPE_F32)
            ((float *)tensor->data)[i] = (float)value;
        else if (value >= INT32_MIN && value <= INT32_MAX)
            ((int32_t *)tensor->data)[i] = (int32_t)value;
        else
            moebit_job_refuse(job, "%s holds %.0f, which does not fit 32 bits", name, value);
    }
}

static void read_input(moebit_job *job, const moebit_field *field)
{
    moebit_tensor *tensor = (moebit_tensor *)((char *)job->settings.arguments + field->offset);
    job->status = moebit_file_view(job->file, field->name, tensor, job->error);
    check_extents(job, field->name, tensor);
    check_if_empty(job, field->name, tensor);
    if ((field->flags & MOEBIT_BYTES) && tensor->dtype == MOEBIT_DTYPE_E4M3)
        tensor->dtype = MOEBIT_DTYPE_U8;
    if ((field->flags & MOEBIT_AS_I32) && tensor->dtype == MOEBIT_DTYPE_I64)
        convert(job, field->name, tensor, MOEBIT_DTYPE_I32);
    if ((field->flags & MOEBIT_AS_F32) && moebit_is_float(tensor->dtype) &&
        tensor->dtype != MOEBIT_DTYPE_F32)
        convert(job, field->name, tensor, MOEBIT_DTYPE_F32);
    if (!(field->flags & MOEBIT_ON_HOST))
        moebit_job_stage(job, field->name, tensor, field->flags);
}

static void read_field(moebit_job *job, const moebit_field *field)
{
    bool key = moebit_is_key(field);
    bool given = key ? moebit_file_get(job->file, field->name) != NULL
                     : moebit_file_find(job->file, field->name) != NULL;
    if (!given && (field->flags & MOEBIT_REQUIRED))
        moebit_job_refuse(job, "the %s %s is missing", key ? "key" : "tensor", field->name);
    else if (given && field->type == MOEBIT_FIELD_INPUT)
        read_input(job, field);
}

moebit_status moebit_job_run(moebit_context *context, const moebit_file *file,
                             const moebit_job_options *options, moebit_file *result,
                             moebit_error *error)
{
    if (!context)
        return moebit_error_set(error, MOEBIT_INVALID, "%s", moebit_last_error(NULL));
    moebit_job job = {.context = context,
                      .file = file,
                      .options = options,
                      .numerics = &job.settings.numerics,
                      .staging = {.context = context, .ordeal = options->ordeal},
                      .result = result,
                      .error = error};
    moebit_conventions saved = moebit_conventions_enter();
    job.status = moebit_settings_read(file, &job.settings, error);
    if (moebit_job_ok(&job))
        job.status = moebit_file_create(&job.spare, error);
    for (int i = 0; moebit_job_ok(&job) && i < job.settings.fields.count; i++)
        read_field(&job, &job.settings.fields.at[i]);
    if (moebit_job_ok(&job))
        job.settings.operation->run(&job, job.settings.arguments);
    if (moebit_job_ok(&job))
        job.status = moebit_staging_fetch(&job.staging, error);
    if (moebit_job_ok(&job) && job.staging.damaged)
        job.status = moebit_error_set(error, MOEBIT_DEVICE_ERROR,
                                      "bytes that are no output were written in or around %s",
                                      job.staging.damaged);
    moebit_staging_release(&job.staging);
    moebit_file_close(job.spare);
    moebit_settings_release(&job.settings);
    moebit_conventions_leave(&saved);
    return job.status;
}
