/* One run of a case on one context. A runner remembers its first failure and then does nothing, so
 * an operation checks only before it calls the library. */
#ifndef MOEBIT_VALIDATE_CASE_RUNNER_H
#define MOEBIT_VALIDATE_CASE_RUNNER_H

#include "validate/case/elements.h"
#include "validate/case/keys.h"
#include "validate/case/staging.h"

typedef struct moebit_runner_options {
    bool all_outputs;       /* the optional ones too */
    bool stored_outputs;    /* the optional ones that the case holds */
    bool used_experts_only; /* prepare no others */
    /* A scale that a case leaves out is 1. With this, the core refuses a 1 that loses the values.
     */
    bool checks_default_scales;
    moebit_buffer_checks buffer_checks;
    /* If not NULL, a layer's weights are kept here for later runs, and the caller destroys them. */
    moebit_weights **prepared;
    moebit_weights **prepared_parts; /* likewise two: the shared expert's, and the latent ones */
    struct moebit_comm *comm;        /* as in moebit_run_options */
} moebit_runner_options;

typedef struct moebit_runner {
    moebit_context *context;
    const moebit_file *file;
    const moebit_runner_options *options;
    const moebit_numerics *numerics;
    moebit_settings settings;
    moebit_staging staging;
    moebit_file *result;
    moebit_file *spare; /* owns host tensors that are no result */
    moebit_status status;
    moebit_error *error;
} moebit_runner;

/* Adds the case's outputs to `result`. A damaged guard is a MOEBIT_DEVICE_ERROR. */
moebit_status moebit_runner_execute(moebit_context *context, const moebit_file *file,
                                    const moebit_runner_options *options, moebit_file *result,
                                    moebit_error *error);

static inline bool moebit_runner_ok(const moebit_runner *runner)
{
    return runner->status == MOEBIT_OK;
}

/* Fails the runner as bad input. */
void moebit_runner_refuse(moebit_runner *runner, const char *format, ...) MOEBIT_FORMAT_STRING(2);

/* Whether the tensor has from `min_rank` to `max_rank` axes; if not, the runner fails. */
bool moebit_runner_has_rank(moebit_runner *runner, const char *name, const moebit_tensor *tensor,
                            int min_rank, int max_rank);

/* Makes a call on the runner's context, unless the runner has failed. */
#define MOEBIT_RUNNER_CALL(runner, function, ...)                                              \
    do {                                                                                       \
        if (moebit_runner_ok(runner))                                                          \
            (runner)->status = moebit_context_status(                                          \
                (runner)->context, function((runner)->context, __VA_ARGS__), (runner)->error); \
    } while (0)

/* A scale of 1 in host memory. */
static inline moebit_tensor moebit_unit_scale(void)
{
    static const float one = 1;
    return moebit_tensor_1d(&one, MOEBIT_DTYPE_F32, 1);
}

/* For inputs that are MOEBIT_ON_HOST. */
void moebit_runner_stage(moebit_runner *runner, const char *name, moebit_tensor *tensor,
                         unsigned flags);

/* A result of the type and shape of `like`, in the context's memory. It is absent if `like` is, or
 * if it is MOEBIT_OPTIONAL and not wanted. `flags` add to those of its field. */
moebit_tensor moebit_runner_output(moebit_runner *runner, const char *name, moebit_tensor like,
                                   unsigned flags);

/* The same in host memory, zeroed. A name without "out." is no result. */
moebit_tensor moebit_runner_host_tensor(moebit_runner *runner, const char *name,
                                        moebit_tensor like);

/* Context memory that is no result. */
moebit_tensor moebit_runner_scratch(moebit_runner *runner, const char *name, moebit_tensor like);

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
