/* Creating a context, and its memory calls. */
#include "common/runtime/arguments.h"

#include <stdio.h>
#include <stdlib.h>

void moebit_context_defaults(moebit_context_config *config, size_t size)
{
    const moebit_context_config defaults = {.device = -1};
    moebit_sized_write(config, size, &defaults, sizeof defaults);
}

static bool choose_backend(moebit_context *context)
{
    switch (context->config.backend) {
    case MOEBIT_BACKEND_REF:
        moebit_ref_backend(&context->backend);
        return true;
    case MOEBIT_BACKEND_CPU:
        moebit_cpu_backend(&context->backend);
        return true;
    case MOEBIT_BACKEND_CUDA:
#ifdef MOEBIT_HAVE_CUDA
        moebit_cuda_backend(&context->backend);
        return true;
#else
        return moebit_fail(context, MOEBIT_UNSUPPORTED, "this build has no cuda backend");
#endif
    }
    return moebit_invalid(context, "unknown backend");
}

static bool configure(moebit_context *context, const moebit_context_config *given)
{
    moebit_context_config *config = &context->config;
    moebit_context_defaults(config, sizeof *config);
    return (!given || moebit_adopt(context, config, sizeof *config, given)) &&
           moebit_expect_choice(context, "backend", (int)config->backend) &&
           moebit_expect_choice(context, "isa", (int)config->isa) &&
           moebit_expect_range(context, "threads", config->threads, 0, MOEBIT_MAX_THREADS) &&
           moebit_expect_range(context, "device", config->device, -1, INT32_MAX) &&
           choose_backend(context);
}

static moebit_status report(moebit_status status, const char *cause, moebit_error *error)
{
    if (error) {
        error->status = status;
        (void)snprintf(error->message, sizeof error->message, "%s", cause);
    }
    return status;
}

moebit_status moebit_context_create(const moebit_context_config *config, moebit_context **context,
                                    moebit_error *error)
{
    if (!context)
        return report(MOEBIT_INVALID, "context: nowhere to store it", error);
    *context = NULL;
    moebit_context *made = calloc(1, sizeof *made);
    if (!made)
        return report(MOEBIT_OUT_OF_MEMORY, "context: out of memory", error);
    made->operation = "context";
    if (configure(made, config) && made->backend.open)
        made->backend.open(made);
    if (moebit_ok(made)) {
        *context = made;
        return MOEBIT_OK;
    }
    const moebit_status status = report(made->status, made->message, error);
    free(made);
    return status;
}

void moebit_context_destroy(moebit_context *context)
{
    if (!context)
        return;
    moebit_begin(context, "destroy");
    context->backend.free(context, context->workspace.base);
    for (int i = 0; i < context->workspace.retired_count; i++)
        context->backend.free(context, context->workspace.retired[i]);
    moebit_end(context);
    if (context->backend.close)
        context->backend.close(context);
    free(context);
}

const moebit_context_config *moebit_context_settings(const moebit_context *context)
{
    return context ? &context->config : NULL;
}

const char *moebit_context_describe(const moebit_context *context)
{
    return context ? context->description : "";
}

moebit_preset moebit_context_native_preset(const moebit_context *context)
{
    return context ? context->native_preset : MOEBIT_PRESET_EXACT;
}

moebit_status moebit_context_set_stream(moebit_context *context, void *stream)
{
    if (moebit_begin(context, "set_stream"))
        context->config.stream = stream;
    return moebit_end(context);
}

void moebit_wait(moebit_context *context)
{
    if (moebit_ok(context) && context->backend.synchronize)
        context->backend.synchronize(context);
}

moebit_status moebit_synchronize(moebit_context *context)
{
    if (moebit_begin(context, "synchronize"))
        moebit_wait(context);
    return moebit_end(context);
}

moebit_status moebit_alloc(moebit_context *context, size_t bytes, void **memory)
{
    if (memory)
        *memory = NULL;
    if (moebit_begin(context, "alloc")) {
        if (memory)
            *memory = context->backend.alloc(context, bytes);
        else
            moebit_fail(context, MOEBIT_INVALID, "nowhere to store the address");
    }
    return moebit_end(context);
}

void moebit_free(moebit_context *context, void *memory)
{
    /* No moebit_begin(): clean-up after a failure must not erase its message. */
    if (context && memory)
        context->backend.free(context, memory);
}

moebit_status moebit_copy(moebit_context *context, void *to, const void *from, size_t bytes)
{
    if (moebit_begin(context, "copy") && bytes > 0) {
        if (to && from)
            context->backend.copy(context, to, from, bytes);
        else
            moebit_fail(context, MOEBIT_INVALID, "%zu bytes to or from NULL", bytes);
        moebit_wait(context);
    }
    return moebit_end(context);
}
