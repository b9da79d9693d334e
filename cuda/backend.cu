/* The device, its memory and its launches. */
#include "cuda/blackwell/blackwell.cuh"

#include <iterator>
#include <stdio.h>
#include <stdlib.h>

namespace moebit
{

constexpr int least_capability = 80;
constexpr int chunk_tokens = 8192;

struct device_state : cuda_state {
    const void *large_kernels[8]; /* the last to be allowed all the shared memory */
    unsigned large_kernel_count;
};

bool check(moebit_context *context, cudaError_t error, const char *action)
{
    if (error == cudaSuccess)
        return true;
    (void)cudaGetLastError(); /* so that the caller's next check does not find it again */
    return moebit_fail(
        context, error == cudaErrorMemoryAllocation ? MOEBIT_OUT_OF_MEMORY : MOEBIT_DEVICE_ERROR,
        "cannot %s: %s", action, cudaGetErrorString(error));
}

/* The limit belongs to the kernel, so contexts on other threads must all set the same one. */
static bool allow_shared_memory(moebit_context *context, const void *kernel)
{
    device_state *state = static_cast<device_state *>(state_of(context));
    for (const void *known : state->large_kernels)
        if (known == kernel)
            return true;
    if (!check(context,
               cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    state->most_block_bytes),
               "reserve shared memory"))
        return false;
    state->large_kernels[state->large_kernel_count++ % std::size(state->large_kernels)] = kernel;
    return true;
}

void launch_kernel(moebit_context *context, const void *kernel, launch_shape shape,
                   void **arguments)
{
    if (!moebit_running(context) || shape.blocks == 0)
        return;
    cuda_state *state = state_of(context);
    state->after_experts = state->after_gate = false;
    if (shape.shared_bytes > 48 * 1024 && !allow_shared_memory(context, kernel))
        return;
    cudaLaunchAttribute early_start = {};
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream_of(context);
    config.attrs = &early_start;
    config.numAttrs = shape.overlaps && state->starts_early ? 1 : 0;
    check(context, cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

static void enter(moebit_context *context)
{
    cuda_state *state = state_of(context);
    state->after_experts = state->after_gate = false;
    state->caller_device = context->config.device;
    if (check(context, cudaGetDevice(&state->caller_device), "ask for the current device") &&
        state->caller_device != context->config.device)
        check(context, cudaSetDevice(context->config.device), "select the device");
    blackwell::report_fault(context);
}

static void leave(moebit_context *context)
{
    if (state_of(context)->caller_device != context->config.device)
        check(context, cudaSetDevice(state_of(context)->caller_device), "restore the device");
}

bool expect_no_capture(moebit_context *context, const char *action)
{
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    return check(context, cudaStreamIsCapturing(stream_of(context), &capture),
                 "query the stream") &&
           (capture == cudaStreamCaptureStatusNone ||
            moebit_fail(context, MOEBIT_INVALID,
                        "cannot %s while a graph is captured; run or reserve the call beforehand",
                        action));
}

static void *device_alloc(moebit_context *context, size_t bytes)
{
    if (!expect_no_capture(context, "allocate"))
        return nullptr;
    char action[64];
    (void)snprintf(action, sizeof action, "allocate %zu bytes on the GPU", bytes);
    void *memory = nullptr;
    return check(context, cudaMalloc(&memory, bytes > 0 ? bytes : 1), action) ? memory : nullptr;
}

static void device_free(moebit_context *, void *memory)
{
    if (memory && cudaFree(memory) != cudaSuccess)
        (void)cudaGetLastError();
}

static void copy(moebit_context *context, void *to, const void *from, size_t bytes)
{
    check(context, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)), "copy");
}

static void fill(moebit_context *context, void *to, int byte, size_t width, size_t rows,
                 size_t stride)
{
    const cudaStream_t stream = stream_of(context);
    state_of(context)->after_experts = state_of(context)->after_gate = false;
    check(context,
          stride == width || rows == 1 ? cudaMemsetAsync(to, byte, width * rows, stream)
                                       : cudaMemset2DAsync(to, stride, byte, width, rows, stream),
          "fill memory");
}

static void synchronize(moebit_context *context)
{
    if (!expect_no_capture(context, "wait for results"))
        return;
    check(context, cudaStreamSynchronize(stream_of(context)), "finish the queued work");
    blackwell::report_fault(context);
}

/* Which paths other GPUs reach has not been tried. */
static void list_paths(moebit_context *context, void (*note)(void *, const char *, bool),
                       void *opaque)
{
    cuda_state &state = *state_of(context);
    if (state.capability != 90 || state.native)
        return;
    taken_paths by_kernels = {};
    (void)moebit_copy(context, &by_kernels, &state.counters->taken, sizeof by_kernels);
    (void)moebit_synchronize(context);
#define MOEBIT_NOTE(value, name) \
    note(opaque, name, state.taken[path::value] || by_kernels[path::value]);
    MOEBIT_PORTABLE_PATHS(MOEBIT_NOTE)
    if (state.uses_sm90) {
        MOEBIT_SM90_PATHS(MOEBIT_NOTE)
    }
}

static bool find_device(moebit_context *context, cudaDeviceProp *properties)
{
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess || count == 0) {
        (void)cudaGetLastError();
        return moebit_fail(context, MOEBIT_UNSUPPORTED, "no CUDA device: %s",
                           cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error));
    }
    int *device = &context->config.device;
    if (*device >= count)
        return moebit_fail(context, MOEBIT_INVALID, "device (%d) must be below %d", *device, count);
    if ((*device < 0 && !check(context, cudaGetDevice(device), "ask for the current device")) ||
        !check(context, cudaGetDeviceProperties(properties, *device), "query the device"))
        return false;
    return properties->major * 10 >= least_capability ||
           moebit_fail(context, MOEBIT_UNSUPPORTED,
                       "%s is sm_%d%d; the cuda backend needs sm_%d or later", properties->name,
                       properties->major, properties->minor, least_capability);
}

static void close_device(moebit_context *context)
{
    device_free(context, state_of(context)->counters);
    close_lanes(context);
    blackwell::close(context);
    free(context->state);
}

static void describe_device(moebit_context *context, const cudaDeviceProp &properties)
{
    const cuda_state &state = *state_of(context);
    const char *kernels = state.native ? state.native->kernels.name : "portable kernels";
    context->native_preset = state.native ? MOEBIT_PRESET_BLACKWELL : MOEBIT_PRESET_HOPPER;
    (void)snprintf(context->description, sizeof context->description,
                   "%s, sm_%d, %d multiprocessors, %zu MiB%s%s", properties.name, state.capability,
                   state.multiprocessors, properties.totalGlobalMem >> 20,
                   state.uses_sm90 ? "" : ", ", state.uses_sm90 ? "" : kernels);
}

static void open_device(moebit_context *context)
{
    cudaDeviceProp properties;
    if (!find_device(context, &properties))
        return;
    context->state = calloc(1, sizeof(device_state));
    cuda_state *state = state_of(context);
    if (!state) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    state->capability = properties.major * 10 + properties.minor;
    state->multiprocessors = properties.multiProcessorCount;
    state->most_block_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
    state->sole_block_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor / 2);
    context->config.threads = 1;
    /* Any other is an instruction set of the processor. */
    const moebit_isa isa = context->config.isa;
    if (isa != MOEBIT_ISA_C && isa != MOEBIT_ISA_SM100_TWINS && isa != MOEBIT_ISA_SM120_TWINS)
        context->config.isa = MOEBIT_ISA_AUTO;
#ifdef MOEBIT_HAVE_SM90
    state->uses_sm90 = state->capability == 90 && context->config.isa == MOEBIT_ISA_AUTO;
#endif

    enter(context);
    state->counters = static_cast<tile_counters *>(device_alloc(context, sizeof(tile_counters)));
    if (state->counters) {
        fill(context, state->counters, 0, sizeof(tile_counters), 1, 0);
        synchronize(context);
    }
    if (moebit_ok(context))
        blackwell::open(context);
    leave(context);
    if (moebit_ok(context))
        describe_device(context, properties);
    else
        close_device(context);
}

} // namespace moebit

void moebit_cuda_backend(moebit_backend_table *table)
{
    *table = {};
    table->open = moebit::open_device;
    table->close = moebit::close_device;
    table->enter = moebit::enter;
    table->leave = moebit::leave;
    table->device_memory = true;
    table->chunk_tokens = moebit::chunk_tokens;
    table->alloc = moebit::device_alloc;
    table->free = moebit::device_free;
    table->copy = moebit::copy;
    table->fill = moebit::fill;
    table->synchronize = moebit::synchronize;
    table->packed_bytes = moebit::packed_bytes;
    table->pack = moebit::pack;
    table->quantize = moebit::quantize;
    table->finalize = moebit::finalize;
    table->norm = moebit::norm;
    table->route = moebit::route;
    table->permute = moebit::permute;
    table->gemm = moebit::gemm;
    table->splits = moebit::splits;
    table->gemm_shards = moebit::gemm_shards;
    table->fused_layer = moebit::fused_layer;
    table->fused_norm_quantize = moebit::fused_norm_quantize;
    table->fused_finalize_norm = moebit::fused_finalize_norm;
    table->list_paths = moebit::list_paths;
    moebit::fill_elementwise(table);
}
