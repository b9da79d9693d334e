#include "comm/transports/gpu.h"

#include "cuda/cuda.cuh"

#include <string.h>

using namespace moebit;

static_assert(sizeof(moebit_ipc_handle) == sizeof(cudaIpcMemHandle_t));

void moebit_ipc_export(moebit_context *context, void *memory, moebit_ipc_handle *handle)
{
    cudaIpcMemHandle_t made;
    if (check(context, cudaIpcGetMemHandle(&made, memory), "share memory with other processes"))
        memcpy(handle, &made, sizeof made);
}

void *moebit_ipc_map(moebit_context *context, const moebit_ipc_handle *handle)
{
    cudaIpcMemHandle_t given;
    memcpy(&given, handle, sizeof given);
    void *memory = nullptr;
    check(context, cudaIpcOpenMemHandle(&memory, given, cudaIpcMemLazyEnablePeerAccess),
          "map the memory of a rank, which must be another process on this machine");
    return memory;
}

void moebit_ipc_unmap(void *memory)
{
    if (memory && cudaIpcCloseMemHandle(memory) != cudaSuccess)
        (void)cudaGetLastError();
}

bool moebit_stream_is_busy(moebit_context *context)
{
    const cudaError_t error = cudaStreamQuery(stream_of(context));
    if (error != cudaErrorNotReady)
        check(context, error, "finish the queued work");
    return error == cudaErrorNotReady;
}

template <typename Unit>
static __device__ void copy_span(const moebit_gpu_span &span, int64_t first, int64_t step)
{
    for (int64_t i = first; i < span.bytes / static_cast<int64_t>(sizeof(Unit)); i += step)
        static_cast<Unit *>(span.to)[i] = static_cast<const Unit *>(span.from)[i];
}

/* Neighbouring blocks serve different spans, so that all links are busy from the start. */
static __global__ void copy_spans_kernel(const moebit_gpu_span *spans, unsigned count)
{
    const moebit_gpu_span span = spans[blockIdx.x % count];
    const int64_t first = int64_t{blockIdx.x / count} * blockDim.x + threadIdx.x;
    const int64_t step = int64_t{gridDim.x / count} * blockDim.x;
    const uintptr_t bits = reinterpret_cast<uintptr_t>(span.to) |
                           reinterpret_cast<uintptr_t>(span.from) |
                           static_cast<uintptr_t>(span.bytes);
    if (bits % sizeof(uint4) == 0)
        copy_span<uint4>(span, first, step);
    else
        copy_span<uint8_t>(span, first, step);
}

void moebit_copy_spans(moebit_context *context, const moebit_gpu_span *spans, int32_t count,
                       int64_t most_bytes)
{
    constexpr int64_t block_bytes = 4 * block_threads * sizeof(uint4), most_blocks = 1024;
    const int64_t blocks = moebit_least(moebit_ceil_div(most_bytes, block_bytes), most_blocks);
    launch(context, copy_spans_kernel, {blocks * count}, spans, static_cast<unsigned>(count));
}

static __global__ void raise_flags_kernel(uint64_t *const *flags, uint64_t value)
{
    __threadfence_system();
    *static_cast<volatile uint64_t *>(flags[threadIdx.x]) = value;
}

void moebit_raise_flags(moebit_context *context, uint64_t *const *flags, int32_t count,
                        uint64_t value)
{
    launch(context, raise_flags_kernel, {1, count}, flags, value);
}
