/* What the files of the cuda backend share: its state, its stages and how kernels are launched. */
#ifndef MOEBIT_CUDA_CUDA_CUH
#define MOEBIT_CUDA_CUDA_CUH

#include "common/runtime/context.h"
#include "cuda/paths.cuh"

#include <cuda_runtime.h>

namespace moebit
{

constexpr unsigned all_lanes = 0xFFFFFFFFu;
constexpr int block_threads = 256;
constexpr int max_tiled_experts = 1024; /* the tile schedule keeps a table of them */
constexpr int count_stride = 32;        /* a cache line each, so that atomics do not queue */

struct tile_queue {
    unsigned next_tile;
    unsigned finished_blocks;
};

/* Zero between calls: the last block to use them clears them, which saves a launch. */
struct tile_counters {
    tile_queue queues[2]; /* GEMM2's own kernel starts to draw before GEMM1's has ended */
    alignas(128) int routes[max_tiled_experts * count_stride];
    taken_paths taken; /* never cleared */
};

namespace blackwell
{
struct native_state;
}

struct shard_lanes;

struct cuda_state {
    int capability; /* 90 for sm_90 */
    int multiprocessors;
    int most_block_bytes; /* of shared memory */
    int sole_block_bytes; /* so much that there is no room for a second block */
    bool starts_early;    /* its kernels were compiled with the wait for the previous one */
    bool uses_sm90;       /* its own instructions, as against the portable kernels */
    int caller_device;
    bool after_experts; /* the last launch was the layer's experts kernel */
    bool after_gate;    /* or the gate's */
    taken_paths taken;
    tile_counters *counters;
    shard_lanes *lanes;              /* null until sharded weights are used */
    blackwell::native_state *native; /* null unless the Blackwell kernels or their twins run */
};

inline cuda_state *state_of(const moebit_context *context)
{
    return static_cast<cuda_state *>(context->state);
}

inline cudaStream_t stream_of(const moebit_context *context)
{
    return static_cast<cudaStream_t>(context->config.stream);
}

inline void note(moebit_context *context, path which)
{
    state_of(context)->taken[which] |= moebit_running(context);
}

bool check(moebit_context *context, cudaError_t error, const char *action);

/* False after moebit_fail(), which names the `action`, while the stream is captured in a graph. */
bool expect_no_capture(moebit_context *context, const char *action);

template <typename T> T *take(moebit_context *context, int64_t count)
{
    return static_cast<T *>(moebit_take(context, count, sizeof(T)));
}

struct launch_shape {
    int64_t blocks;
    int threads = block_threads;
    size_t shared_bytes = 0;
    bool overlaps = false; /* may start early; the kernel calls wait_for_previous_kernel() */
};

void launch_kernel(moebit_context *context, const void *kernel, launch_shape shape,
                   void **arguments);

/* Does nothing while the workspace is being measured, or after a failure. */
template <typename... Parameters, typename... Arguments>
void launch(moebit_context *context, void (*kernel)(Parameters...), launch_shape shape,
            const Arguments &...arguments)
{
    [&](Parameters... converted) {
        void *addresses[] = {&converted...};
        launch_kernel(context, reinterpret_cast<const void *>(kernel), shape, addresses);
    }(arguments...);
}

/* For kernels that stride over their items. */
inline launch_shape cover(int64_t items, int per_block = block_threads)
{
    return {moebit_least(moebit_ceil_div(items, per_block), 1 << 22)};
}

/* Whether rows can be read and written `bytes` at a time. */
inline bool aligned(const void *data, int64_t stride_bytes, int bytes = 16)
{
    return reinterpret_cast<uintptr_t>(data) % bytes == 0 && stride_bytes % bytes == 0;
}

inline bool is_aligned_bf16(moebit_view view)
{
    return view.dtype == MOEBIT_DTYPE_BF16 && aligned(view.data, 2 * view.stride);
}

__device__ inline int64_t grid_thread()
{
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline int64_t grid_threads()
{
    return int64_t{gridDim.x} * blockDim.x;
}

__device__ inline int lane_index()
{
    return static_cast<int>(threadIdx.x % MOEBIT_WARP);
}

/* Of a value that all lanes share. The compiler then knows it, and can use uniform registers. */
__device__ inline int uniform(int value)
{
    return __shfl_sync(all_lanes, value, 0);
}

__device__ inline float butterfly_sum(float value, bool near_first = false)
{
#pragma unroll
    for (int round = 0; round < 5; round++)
        value += __shfl_xor_sync(all_lanes, value, near_first ? 1 << round : 16 >> round);
    return value;
}

__device__ inline float warp_max(float value)
{
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2)
        value = fmaxf(value, __shfl_xor_sync(all_lanes, value, offset));
    return value;
}

/* The sum over this lane and those before it. */
__device__ inline int running_sum(int value)
{
#pragma unroll
    for (int offset = 1; offset < MOEBIT_WARP; offset *= 2) {
        const int before = __shfl_up_sync(all_lanes, value, offset);
        value += lane_index() >= offset ? before : 0;
    }
    return value;
}

__device__ inline void prefetch_to_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_to_l1(const void *address)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void wait_for_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* A kernel's first pass through its code runs at the speed of memory. So the blocks that start
 * early call work(false), which must touch nothing that is in use, while they would be waiting. */
template <typename Work> __device__ __forceinline__ void rehearse_then_run(Work work)
{
    constexpr unsigned early_blocks = 256;
#pragma unroll 1
    for (int real = blockIdx.x >= early_blocks; real < 2; real++) {
        if (real)
            wait_for_previous_kernel();
        work(real != 0);
    }
}

template <int value_> struct known_index {
    static constexpr int value = value_;
};

/* Calls act(known_index<index>()), for an index from `low` to below `high`. */
template <int low, int high, typename Act>
__device__ __forceinline__ void with_known_index(int index, Act act)
{
    if constexpr (high - low == 1)
        act(known_index<low>());
    else if (index < (low + high) / 2)
        with_known_index<low, (low + high) / 2>(index, act);
    else
        with_known_index<(low + high) / 2, high>(index, act);
}

void fill_elementwise(moebit_backend_table *table);
void quantize(moebit_context *context, const moebit_quantize_job *job);
void route(moebit_context *context, const moebit_route_job *job);
void permute(moebit_context *context, const moebit_permute_job *job);
void gemm(moebit_context *context, const moebit_gemm_job *job);
bool splits(const moebit_context *context, const moebit_gemm_job *job);
void gemm_shards(moebit_context *context, const moebit_gemm_job *jobs, int32_t count,
                 void *const *streams);
void close_lanes(moebit_context *context);
void finalize(moebit_context *context, const moebit_finalize_job *job);
void norm(moebit_context *context, const moebit_norm_job *job);
size_t packed_bytes(const moebit_context *context, const moebit_matrices *matrices);
void pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
          const moebit_operand *plain);
bool fused_layer(moebit_context *context, const moebit_layer *layer);
bool fused_norm_quantize(moebit_context *context, const moebit_norm_job *norm,
                         const moebit_quantize_job *quantize);
bool fused_finalize_norm(moebit_context *context, const moebit_finalize_job *sum,
                         const moebit_norm_job *norm, bool keep_sum);

} // namespace moebit

#endif
