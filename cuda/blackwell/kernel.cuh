/* The native experts kernel and quantizers, for either family on its instructions or their twins.
 *
 * Persistent blocks draw tiles of 128 rows as in tiled/schedule.cuh. A Family says how a tile is
 * multiplied, by the warps that are not in feed.cuh. */
#ifndef MOEBIT_CUDA_BLACKWELL_KERNEL_CUH
#define MOEBIT_CUDA_BLACKWELL_KERNEL_CUH

#include "cuda/blackwell/feed.cuh"
#include "cuda/blackwell/finish.cuh"
#include "cuda/quantize_kernel.cuh"

namespace moebit::blackwell
{

template <typename Family, typename Instructions>
__global__ void __launch_bounds__(Family::threads, 1)
    experts_kernel(const __grid_constant__ native_job job)
{
    extern __shared__ __align__(swizzle_block_bytes) uint8_t memory[];
    auto &shared = *reinterpret_cast<shared_state<Family> *>(memory);
    if (threadIdx.x == 0) {
        shared.init();
        fence_async_proxy();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    Instructions core(job.setup);
    Family::start(core, shared);
    const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / MOEBIT_WARP, 0);
    if (warp == weights_warp)
        stream_weights(core, job, shared);
    else if (warp >= unit_warps && warp < weights_warp)
        gather_tokens(job, shared);
    else
        Family::compute(core, job, shared, warp);
}

template <typename Family, typename Instructions>
void run_experts(moebit_context *context, const experts_job &experts, int64_t routes)
{
    constexpr int shared_bytes = sizeof(shared_state<Family>);
    static_assert(shared_bytes <= Family::shared_bytes);
    const cuda_state &state = *state_of(context);
    if (shared_bytes > state.most_block_bytes) { /* twins on a GPU of the other family */
        moebit_fail(context, MOEBIT_UNSUPPORTED,
                    "the %s need %d bytes of shared memory, and this GPU has %d",
                    state.native->kernels.name, shared_bytes, state.most_block_bytes);
        return;
    }
    const int64_t tile_rows = routes / Family::routes + moebit_least(routes, experts.experts);
    const int64_t blocks = moebit_least(
        tile_rows * (experts.phases[0].groups + experts.phases[1].groups), state.multiprocessors);
    void *twin_memory = take<uint8_t>(context, blocks * Instructions::bytes);
    native_job job = {experts,
                      kernel_format(experts.gemm.b.plain.format),
                      is_padded(experts.gemm.b),
                      make_setup(&state.native->report, twin_memory),
                      {}};
    if (experts.gemm.plan.promoted) /* the gatherers count bytes */
        job.experts.phases[0].scale_stride *= sizeof(float);
    if constexpr (Family::pads_e2m1)
        if (job.padded && moebit_running(context))
            Family::template map_weights<Instructions>(context, job);
    job.setup.planted = state.native->planted;
    launch(context, experts_kernel<Family, Instructions>,
           {blocks, Family::threads, shared_bytes, true}, job);
}

template <typename Conversion> struct converting_encoder {
    template <moebit_recipe recipe>
    static __device__ __forceinline__ uint32_t codes(const vector &x, float factor)
    {
        static_assert(recipe != MOEBIT_RECIPE_VLLM_NORM);
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < vector_size; i += 2)
            word |= Conversion::e2m1_pair(scale_element(x.at[i], factor),
                                          scale_element(x.at[i + 1], factor))
                    << 4 * i;
        return word;
    }
};

template <typename Family, typename Promoting, typename Instructions>
kernel_set kernels_of(const char *name)
{
    return {name, run_experts<Family, Instructions>, run_experts<Promoting, Instructions>,
            choose_fp4_kernel<converting_encoder<Instructions>>};
}

} // namespace moebit::blackwell

#endif
