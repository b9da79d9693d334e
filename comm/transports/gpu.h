/* What the GPU's transports need of CUDA. Failures go through moebit_fail(). */
#ifndef MOEBIT_COMM_GPU_H
#define MOEBIT_COMM_GPU_H

#include "common/runtime/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Lets another process on this machine map an allocation. */
typedef struct moebit_ipc_handle {
    char bytes[64];
} moebit_ipc_handle;

void moebit_ipc_export(moebit_context *context, void *memory, moebit_ipc_handle *handle);
void *moebit_ipc_map(moebit_context *context, const moebit_ipc_handle *handle);
void moebit_ipc_unmap(void *memory);

bool moebit_stream_is_busy(moebit_context *context);

typedef struct moebit_gpu_span {
    void *to;
    const void *from;
    int64_t bytes;
} moebit_gpu_span;

/* Each is one launch on the context's stream, and reads a list in device memory. */
void moebit_copy_spans(moebit_context *context, const moebit_gpu_span *spans, int32_t count,
                       int64_t most_bytes);
/* Whoever sees a flag's new value sees all that the stream wrote before it. */
void moebit_raise_flags(moebit_context *context, uint64_t *const *flags, int32_t count,
                        uint64_t value);

#ifdef __cplusplus
}
#endif

#endif
