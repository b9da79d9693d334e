/* A context holds a backend, its workspace and the last error. One thread uses it at a time;
 * separate contexts are independent. */
#ifndef MOEBIT_CONTEXT_H
#define MOEBIT_CONTEXT_H

#include "moebit/base.h"
#include "moebit/numerics.h"

typedef struct moebit_context moebit_context;

typedef enum moebit_backend {
    MOEBIT_BACKEND_CPU,
    MOEBIT_BACKEND_REF,
    MOEBIT_BACKEND_CUDA,
} moebit_backend;

typedef enum moebit_isa {
    MOEBIT_ISA_AUTO, /* the best that the processor has */
    MOEBIT_ISA_C,
    MOEBIT_ISA_AVX2,
    MOEBIT_ISA_AVX512, /* with VNNI */
    /* cuda only, for testing: the Blackwell kernels on sm_90 or later, instructions emulated. */
    MOEBIT_ISA_SM100_TWINS,
    MOEBIT_ISA_SM120_TWINS,
} moebit_isa;

typedef struct moebit_context_config {
    size_t size;
    moebit_backend backend; /* default cpu */
    moebit_isa isa;         /* cuda knows auto, c for its portable kernels, and the twins */
    int32_t threads;        /* cpu only: up to MOEBIT_MAX_THREADS; default 0, OpenMP's choice */
    int32_t device;         /* cuda only; default -1, the current device */
    void *stream;           /* cuda only: a cudaStream_t; default the null stream */
} moebit_context_config;

#define MOEBIT_MAX_THREADS 1024

MOEBIT_API void moebit_context_defaults(moebit_context_config *config, size_t size);

/* `config` may be NULL. On failure `*context` is NULL. */
MOEBIT_API moebit_status moebit_context_create(const moebit_context_config *config,
                                               moebit_context **context, moebit_error *error);

/* Destroy the context's weights first. NULL is allowed. */
MOEBIT_API void moebit_context_destroy(moebit_context *context);

/* Why the last call failed, or "". Valid until the next call on the context. */
MOEBIT_API const char *moebit_last_error(const moebit_context *context);

/* The configuration with its automatic choices made. Owned by the context. */
MOEBIT_API const moebit_context_config *moebit_context_settings(const moebit_context *context);

/* One line on the processor or GPU in use. Owned by the context. */
MOEBIT_API const char *moebit_context_describe(const moebit_context *context);

/* The preset that this context runs fastest. */
MOEBIT_API moebit_preset moebit_context_native_preset(const moebit_context *context);

/* Bytes of workspace held. It grows on demand and is freed with the context, so a captured CUDA
 * graph stays valid as long as the context lives. */
MOEBIT_API size_t moebit_context_workspace_bytes(const moebit_context *context);

/* Later calls run on `stream`. They share one workspace, so the caller orders them after the
 * context's earlier work. */
MOEBIT_API moebit_status moebit_context_set_stream(moebit_context *context, void *stream);

/* Waits for the context's stream and reports its errors. */
MOEBIT_API moebit_status moebit_synchronize(moebit_context *context);

/* Memory that the context's operations can use, aligned to 256 bytes. The caller frees it. */
MOEBIT_API moebit_status moebit_alloc(moebit_context *context, size_t bytes, void **memory);
MOEBIT_API void moebit_free(moebit_context *context, void *memory);

/* Copies between host memory and the context's, either way, after earlier calls, and waits. */
MOEBIT_API moebit_status moebit_copy(moebit_context *context, void *to, const void *from,
                                     size_t bytes);

#endif
