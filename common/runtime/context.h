/* The context as the library sees it: the call in progress, its first error and its workspace. */
#ifndef MOEBIT_COMMON_RUNTIME_CONTEXT_H
#define MOEBIT_COMMON_RUNTIME_CONTEXT_H

#include "common/runtime/backend.h"
#include "common/runtime/fp_state.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOEBIT_ALIGNMENT 256
#define MOEBIT_MESSAGE_BYTES 384
#define MOEBIT_MAX_RETIRED 128 /* each workspace is at least half as large again as the last */

typedef struct moebit_workspace {
    uint8_t *base;
    size_t capacity;
    size_t used; /* restore an earlier value to give scratch back */
    size_t peak;
    bool measuring;
    void *retired[MOEBIT_MAX_RETIRED];
    int retired_count;
} moebit_workspace;

struct moebit_context {
    moebit_context_config config;
    moebit_backend_table backend;
    void *state; /* the backend's */
    moebit_preset native_preset;
    char description[MOEBIT_MESSAGE_BYTES];

    const char *operation;
    moebit_status status;
    char message[MOEBIT_MESSAGE_BYTES];
    moebit_fp_state caller_fp_state;
    moebit_workspace workspace;
};

/* These two surround every public call. moebit_begin() returns false for a NULL context, which
 * moebit_end() reports as invalid. */
bool moebit_begin(moebit_context *context, const char *operation);
moebit_status moebit_end(moebit_context *context);

/* Keeps the call's first failure. Returns false, so that checks chain with &&. */
#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
bool moebit_fail(moebit_context *context, moebit_status status, const char *format, ...);

static inline bool moebit_ok(const moebit_context *context)
{
    return context->status == MOEBIT_OK;
}

/* Waits for the backend's queued work, unless the call has failed. */
void moebit_wait(moebit_context *context);

/* A composition of stages. It is called twice: once to measure its workspace, once to run. */
typedef void moebit_composition(moebit_context *context, const void *plan);
void moebit_reserve(moebit_context *context, moebit_composition *compose, const void *plan);
void moebit_execute(moebit_context *context, moebit_composition *compose, const void *plan);

/* Scratch until the call ends, aligned to MOEBIT_ALIGNMENT. Never NULL, but not yet memory while
 * the workspace is being measured. */
void *moebit_take(moebit_context *context, int64_t count, size_t element_bytes);

static inline bool moebit_running(const moebit_context *context)
{
    return !context->workspace.measuring && moebit_ok(context);
}

#define MOEBIT_RUN(context, stage, job)                                    \
    do {                                                                   \
        if (moebit_running(context) && (job)->rows > 0 && (job)->cols > 0) \
            (context)->backend.stage(context, job);                        \
    } while (0)

#ifdef __cplusplus
}
#endif

#endif
