/* The experts kernel: persistent blocks, each with computing warpgroups and one that feeds them. */
#ifndef MOEBIT_CUDA_TILED_KERNEL_CUH
#define MOEBIT_CUDA_TILED_KERNEL_CUH

#include "cuda/tiled/epilogue.cuh"
#include "cuda/tiled/gather.cuh"
#include "cuda/tiled/rows.cuh"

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
        if (work.routes > 0)
            Tiling::Multiplier::template multiply<n>(job, work, pipe, stage, sums);
        epilogue.scale(sums, scaled);
    } else if constexpr (n < most) {
        multiply_tile<wider(n), most>(job, work, pipe, stage, epilogue, scaled);
    }
}

/* Wide tiles share an epilogue, since fetching one for each width would cost more than it saves. */
template <int n, typename Tiling>
__device__ __forceinline__ void compute_tile(const experts_job &job, const tile &work,
                                             pipeline<Tiling> &pipe,
                                             ring_position<Tiling::stages> &stage)
{
    constexpr int most = Tiling::routes > MOEBIT_WARP ? Tiling::routes : n;
    using Requantizer =
        std::conditional_t<Tiling::Multiplier::checks, void, requantizer<Tiling::kind>>;
    const auto make_epilogue = [&] {
        return unit_epilogue<Requantizer, most>(
            job, work,
            uniform(work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP));
    };
    if constexpr (Tiling::Multiplier::checks && most > MOEBIT_WARP) {
        /* These have no register to spare for what an epilogue loads ahead. */
        float sums[unit_strips][most / 2] = {};
        if (work.routes > 0)
            Tiling::Multiplier::template multiply<most>(job, work, pipe, stage, sums);
        make_epilogue().finish(sums, pipe.exchange);
    } else if (most == Tiling::routes || work.routes <= most) {
        const auto epilogue = make_epilogue();
        float scaled[unit_strips][most / 2];
        multiply_tile<n, most>(job, work, pipe, stage, epilogue, scaled);
        epilogue.finish_scaled(scaled, pipe.exchange);
    } else if constexpr (most < Tiling::routes) {
        compute_tile<wider(n)>(job, work, pipe, stage);
    }
}

template <typename Tiling>
__device__ __forceinline__ bool is_beyond_rows(const experts_job &job, const tile &work)
{
    const int group = work.group + static_cast<int>(threadIdx.x) / warpgroup_threads;
    return uniform(group) >= job.phases[work.phase].groups;
}

/* A warpgroup without rows leaves its issue slots to the others. */
template <typename Tiling>
__device__ __forceinline__ void pass_over_tile(const experts_job &job, const tile &work,
                                               pipeline<Tiling> &pipe,
                                               ring_position<Tiling::stages> &stage)
{
#pragma unroll 1
    for (int chunks = job.phases[work.phase].chunks; chunks > 0;
         chunks -= Tiling::stage_chunks, stage.advance()) {
        pipe.full[stage.index].wait(stage.parity);
        pipe.empty[stage.index].arrive();
    }
}

template <typename Tiling>
__device__ __forceinline__ void compute_tiles(const experts_job &job, pipeline<Tiling> &pipe)
{
    ring_position<Tiling::stages> stage;
    ring_position<queued_tiles> at;
    /* See rehearse_then_run(). A rehearsal can outlast routing, so it is left to the last blocks, a
     * phase each. They bring the code into L2 for all. */
    constexpr unsigned rehearsing_blocks = 24;
    const unsigned from_end = gridDim.x - 1 - blockIdx.x;
    const unsigned phases = job.part != experts_part::both ? 1 : job.activated ? 3 : 2;
    for (bool real = !job.is_layer() || from_end >= rehearsing_blocks;; real = true) {
        tile work = {};
        work.phase = static_cast<int>(from_end % phases);
        if (real && !pipe.next_tile(job, at, work))
            return;
        if (real && is_beyond_rows<Tiling>(job, work))
            pass_over_tile(job, work, pipe, stage);
        else if (work.phase != rows_phase)
            compute_tile<Tiling::Multiplier::checks ? Tiling::routes : Tiling::least_routes>(
                job, work, pipe, stage);
        if constexpr (requantizer<Tiling::kind>::scales_rows && !Tiling::Multiplier::checks)
            if (work.phase == rows_phase)
                requantize_rows<
                    std::conditional_t<Tiling::kind == decoding::nvfp4, nvfp4_row, fp8_row>,
                    Tiling::compute_threads / MOEBIT_WARP>(job, work);
        __syncwarp(); /* or ptxas may take the warp for diverged, and use no uniform register */
        if (real) {
            pipe.tile_done[at.index].arrive();
            at.advance();
        }
    }
}

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks_per_multiprocessor)
    experts_kernel(const __grid_constant__ experts_job job)
{
    /* Wide tiles need more than an even share of the registers, which sm_80 cannot give. */
#if __CUDA_ARCH__ >= 1000
    constexpr bool moves_registers = true;
#else
    constexpr bool moves_registers = Tiling::groups > 1;
#endif
    constexpr int helper_registers = 56;
    constexpr int compute_registers =
        (512 / Tiling::blocks_per_multiprocessor - helper_registers) / Tiling::groups / 8 * 8;
    extern __shared__ __align__(swizzle_block_bytes) uint8_t shared[];
    /* Or ptxas would find the address again in every loop, from a register that is slow to read. */
    auto &pipe = *static_cast<pipeline<Tiling> *>(__cvta_shared_to_generic(
        static_cast<unsigned>(uniform(static_cast<int>(shared_address(shared))))));
    pipe.init();
    const int helper = static_cast<int>(threadIdx.x) - Tiling::compute_threads;
    if (uniform(helper) < 0) {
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
        else
            announce_tiles(job, pipe);
    }
}

template <typename Tiling>
void run_tiled(moebit_context *context, const experts_job &job, int64_t routes)
{
    const cuda_state &state = *state_of(context);
    const int multiprocessors = state.multiprocessors;
    const int64_t tile_rows = moebit_least(routes, routes / Tiling::routes + job.experts);
    const int64_t first_tiles = tile_rows * moebit_ceil_div(job.phases[0].groups, Tiling::groups);
    const int64_t second_tiles = tile_rows * moebit_ceil_div(job.phases[1].groups, Tiling::groups);
    const int64_t tiles = moebit_most(first_tiles, second_tiles / 2); /* GEMM2's are shorter */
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
