/* The experts kernel: persistent blocks, each with computing warpgroups and one that feeds them. */
#ifndef MOEBIT_CUDA_TILED_KERNEL_CUH
#define MOEBIT_CUDA_TILED_KERNEL_CUH

#include "cuda/tiled/epilogue.cuh"
#include "cuda/tiled/gather.cuh"

namespace moebit
{

/* With the narrowest width from n to `most` that covers the tile. Each has sums of its own, since
 * ptxas serialises wgmma instructions whose sums meet in the same registers. */
template <int n, int most, typename Tiling, typename Epilogue>
__device__ __forceinline__ void
multiply_tile(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
              ring_position<Tiling::stages> &stage, const Epilogue &epilogue,
              float (&scaled)[unit_strips][most / 2])
{
    if (n == most || work.routes <= n) {
        float sums[unit_strips][n / 2] = {};
        if (!Tiling::rehearses || work.routes > 0)
            Tiling::Multiplier::template multiply<n>(job, work, pipe, stage, sums);
        epilogue.scale(sums, scaled);
    } else if constexpr (n < most) {
        multiply_tile<wider(n), most>(job, work, pipe, stage, epilogue, scaled);
    }
}

/* An epilogue for each width is quicker, but takes long to compile, so some tilings share one. */
template <int n, typename Tiling>
__device__ __forceinline__ void compute_tile(const experts_job &job, const tile &work,
                                             pipeline<Tiling> &pipe,
                                             ring_position<Tiling::stages> &stage)
{
    constexpr bool shares =
        Tiling::routes > MOEBIT_WARP &&
        (Tiling::scales_tokens || Tiling::groups == 1 || Tiling::least_routes >= 64);
    constexpr int most = shares ? Tiling::routes : n;
    if (most == Tiling::routes || work.routes <= most) {
        using Requantizer =
            std::conditional_t<Tiling::Multiplier::checks, void, requantizer<Tiling::kind>>;
        const unit_epilogue<Requantizer, most> epilogue(
            job, work, work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP);
        float scaled[unit_strips][most / 2];
        multiply_tile<n, most>(job, work, pipe, stage, epilogue, scaled);
        epilogue.finish_scaled(scaled, pipe.exchange);
    } else if constexpr (most < Tiling::routes) {
        compute_tile<wider(n)>(job, work, pipe, stage);
    }
}

template <typename Tiling>
__device__ __forceinline__ void compute_tiles(const experts_job &job, pipeline<Tiling> &pipe)
{
    ring_position<Tiling::stages> stage;
    ring_position<queued_tiles> at;
    int rehearsals = !Tiling::rehearses || !job.is_layer() ? 0
                     : job.part == experts_part::both      ? 2
                                                           : 1;
    for (;;) {
        tile work = {};
        const bool real = rehearsals == 0;
        if (!real)
            work.phase = job.part == experts_part::both && rehearsals == 1;
        else if (job.part == experts_part::second) /* for what comes with h */
            wait_for_previous_kernel();
        if (real && !pipe.next_tile(at, work))
            return;
        compute_tile<Tiling::Multiplier::checks ? Tiling::routes : Tiling::least_routes>(
            job, work, pipe, stage);
        if (real) {
            pipe.tile_done[at.index].arrive();
            at.advance();
        } else {
            rehearsals--;
        }
    }
}

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks_per_multiprocessor)
    experts_kernel(const __grid_constant__ experts_job job)
{
    /* Such tiles need more than an even share of the registers, which only sm_90a can give. */
    constexpr bool moves_registers = Tiling::groups > 1;
    constexpr int helper_registers = 56;
    constexpr int compute_registers = (512 - helper_registers) / Tiling::groups / 8 * 8;
    extern __shared__ __align__(swizzle_block_bytes) uint8_t shared[];
    auto &pipe = *reinterpret_cast<pipeline<Tiling> *>(shared);
    pipe.init();
    const int helper = static_cast<int>(threadIdx.x) - Tiling::compute_threads;
    if (__shfl_sync(all_lanes, helper, 0) < 0) {
        if constexpr (moves_registers)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(compute_registers));
        compute_tiles(job, pipe);
    } else {
        if constexpr (moves_registers)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(helper_registers));
        if (helper < gather_threads)
            gather_tokens(job, pipe, helper);
        else if (helper < gather_threads + MOEBIT_WARP)
            stream_weights(job, pipe);
        else if (lane_index() == 0)
            announce_tiles(job, pipe);
    }
}

template <typename Tiling>
void run_tiled(moebit_context *context, const experts_job &job, int64_t routes)
{
    const cuda_state &state = *state_of(context);
    const int multiprocessors = state.multiprocessors;
    const int64_t tile_rows = routes / Tiling::routes + moebit_least(routes, job.experts);
    const int64_t first_tiles = tile_rows * moebit_ceil_div(job.phases[0].groups, Tiling::groups);
    const int64_t second_tiles = tile_rows * moebit_ceil_div(job.phases[1].groups, Tiling::groups);
    const int64_t tiles = moebit_most(first_tiles, second_tiles);
    /* Two tiles on one multiprocessor are slower than on two, so a second block needs a reason. */
    const int share = tiles <= multiprocessors ? 1 : Tiling::blocks_per_multiprocessor;
    const int64_t blocks = moebit_least(first_tiles + second_tiles, multiprocessors * share);
    const size_t shared_bytes =
        moebit_most(sizeof(pipeline<Tiling>), share == 1 ? state.sole_block_bytes : 0);
    launch(context, experts_kernel<Tiling>, {blocks, Tiling::threads, shared_bytes, job.is_layer()},
           job);
}

} // namespace moebit

#endif
