/* One run of a case on one context. A job remembers its first failure and then does nothing, so
 * an operation checks only before it calls the library. */
#ifndef MOEBIT_VALIDATE_JOB_H
#define MOEBIT_VALIDATE_JOB_H

#include "validate/elements.h"
#include "validate/keys.h"
#include "validate/staging.h"

typedef struct moebit_job_options {
    bool all_outputs;       /* the optional ones too */
    bool stored_outputs;    /* the optional ones that the case holds */
    bool used_experts_only; /* prepare no others */
    moebit_ordeal ordeal;
    /* If not NULL, a layer's weights are kept here for later runs, and the caller destroys them. */
    moebit_weights **prepared;
    struct moebit_comm *comm; /* as in moebit_run_options */
} moebit_job_options;

typedef struct moebit_job {
    moebit_context *context;
    const moebit_file *file;
    const moebit_job_options *options;
    const moebit_numerics *numerics;
    moebit_settings settings;
    moebit_staging staging;
    moebit_file *result;
    moebit_file *spare; /* owns host tensors that are no result */
    moebit_status status;
    moebit_error *error;
} moebit_job;

/* Adds the case's outputs to `result`. A damaged guard is a MOEBIT_DEVICE_ERROR. */
moebit_status moebit_job_run(moebit_context *context, const moebit_file *file,
                             const moebit_job_options *options, moebit_file *result,
                             moebit_error *error);

static inline bool moebit_job_ok(const moebit_job *job)
{
    return job->status == MOEBIT_OK;
}

/* Fails the job as bad input. */
void moebit_job_refuse(moebit_job *job, const char *format, ...) MOEBIT_FORMAT_STRING(2);

/* Whether the tensor has from `min_rank` to `max_rank` axes; if not, the job fails. */
bool moebit_job_has_rank(moebit_job *job, const char *name, const moebit_tensor *tensor,
                         int min_rank, int max_rank);

/* Makes a call on the job's context, unless the job has failed. */
#define MOEBIT_JOB_CALL(job, function, ...)                                           \
    do {                                                                              \
        if (moebit_job_ok(job))                                                       \
            (job)->status = moebit_context_status(                                    \
                (job)->context, function((job)->context, __VA_ARGS__), (job)->error); \
    } while (0)

/* For inputs that are MOEBIT_ON_HOST. */
void moebit_job_stage(moebit_job *job, const char *name, moebit_tensor *tensor, unsigned flags);

/* A result of the type and shape of `like`, in the context's memory. It is absent if `like` is, or
 * if it is MOEBIT_OPTIONAL and not wanted. `flags` add to those of its field. */
moebit_tensor moebit_job_output(moebit_job *job, const char *name, moebit_tensor like,
                                unsigned flags);

/* The same in host memory, zeroed. A name without "out." is no result. */
moebit_tensor moebit_job_host_tensor(moebit_job *job, const char *name, moebit_tensor like);

/* Context memory that is no result. */
moebit_tensor moebit_job_scratch(moebit_job *job, const char *name, moebit_tensor like);

/* MOEBIT_DENSE for swizzled scales. */
static inline unsigned moebit_layout_flags(moebit_scale_layout layout)
{
    return layout == MOEBIT_SCALE_LAYOUT_LINEAR ? 0 : MOEBIT_DENSE;
}

/* A tensor without data that has the rows and columns of `tensor`. */
static inline moebit_tensor moebit_matrix_like(const moebit_tensor *tensor, moebit_dtype dtype)
{
    return moebit_tensor_2d(NULL, dtype, moebit_tensor_rows(tensor), moebit_tensor_cols(tensor));
}

#endif
