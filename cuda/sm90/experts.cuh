/* The experts kernel: persistent blocks whose warpgroups decode weights and issue wgmma. */
#ifndef MOEBIT_CUDA_SM90_EXPERTS_CUH
#define MOEBIT_CUDA_SM90_EXPERTS_CUH

#include "cuda/epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace moebit::sm90 {

/* Few routes: small tiles keep every multiprocessor reading, and two blocks hide each other's gaps.
 * Many: 256 rows by 128 routes is the most that the registers hold. */
template <decoding kind> using narrow_tiling = tiling<kind, 32, 1, 11, 2>;
template <decoding kind> using wide_tiling = tiling<kind, 128, 2, 8, 1>;
constexpr int most_narrow_routes = 20; /* expected for an expert */

/* The weights of half a chunk. */
struct half_chunk {
    static constexpr int steps = chunk_steps / 2;
    fragment fragments[steps][unit_strips];

    template <decoding kind> __device__ __forceinline__ void decode(const lane_chunk<kind> &packed, int half)
    {
#pragma unroll
        for (int i = 0; i < steps * unit_strips; i++) {
            fragments[i / 2][i % 2] = packed.decode(i % 2, half * steps + i / 2);
#pragma unroll
            for (uint32_t &word : fragments[i / 2][i % 2].registers)
                pin(word);
        }
    }

    template <int n> __device__ __forceinline__ void issue(float (&sums)[unit_strips][n / 2], uint64_t tokens, int half) const
    {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps * unit_strips; i++) /* a step is 32 bytes further on */
            wgmma<n>(sums[i % 2], fragments[i / 2][i % 2], tokens + 2 * (half * steps + i / 2));
        wgmma_commit();
    }
};

/* All of K for n routes. Half a chunk is decoded while the half before it multiplies. Nothing is
 * in flight at the top of the loop: ptxas would reserve those registers for the whole kernel. */
template <int n, typename Tiling>
__device__ __forceinline__ void multiply(pipeline<Tiling> &pipe, ring_position<Tiling::stages> &stage, int chunks, float (&sums)[unit_strips][n / 2])
{
    const uint8_t *own_weights = pipe.weights[0] + threadIdx.x / MOEBIT_WARP * Tiling::unit_bytes;
    const auto pin_sums = [&] {
#pragma unroll
        for (int i = 0; i < n; i++)
            pin(sums[i % 2][i / 2]);
    };
    pipe.full[stage.index].wait(stage.parity);
    lane_chunk<Tiling::kind> packed(own_weights + stage.index * sizeof pipe.weights[0]);
    half_chunk first, second;
    first.decode(packed, 0);
    pin_sums();
#pragma unroll 1
    do {
        const int current = stage.index;
        const uint64_t tokens = token_descriptor(shared_address(pipe.tokens[current]));
        first.issue<n>(sums, tokens, 0);
        second.decode(packed, 1);
        second.issue<n>(sums, tokens, 1);
        stage.advance();
        if (--chunks > 0) {
            pipe.full[stage.index].wait(stage.parity);
            packed = lane_chunk<Tiling::kind>(own_weights + stage.index * sizeof pipe.weights[0]);
        }
        wgmma_wait<1>();
        first.decode(packed, 0);
        wgmma_wait<0>();
        if (lane_index() == 0)
            pipe.empty[current].arrive();
    } while (chunks > 0);
    pin_sums();
}

/* With the narrowest instruction from n up that covers the tile. Each width has its own epilogue,
 * since ptxas serialises the instructions if their sums meet in the same registers. */
template <int n, typename Tiling>
__device__ __forceinline__ void compute_tile(const experts_job &job, const tile &work, pipeline<Tiling> &pipe, ring_position<Tiling::stages> &stage)
{
    if (n == Tiling::routes || work.routes <= n) {
        const unit_epilogue<Tiling::kind, n> epilogue(job, work, work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP);
        float sums[unit_strips][n / 2] = {};
        multiply<n>(pipe, stage, job.phases[work.phase].chunks, sums);
        epilogue.finish(sums, pipe.exchange);
    } else if constexpr (n < Tiling::routes) {
        compute_tile<n < route_granule ? route_granule : n + route_granule>(job, work, pipe, stage);
    }
}

template <typename Tiling> __device__ __forceinline__ void compute_tiles(const experts_job &job, pipeline<Tiling> &pipe)
{
    ring_position<Tiling::stages> stage;
    tile work;
    for (ring_position<queued_tiles> at; pipe.next_tile(at, work); at.advance()) {
        compute_tile<Tiling::groups == 1 ? 8 : 32>(job, work, pipe, stage);
        pipe.tile_done[at.index].arrive_as_warp();
    }
}

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks_per_multiprocessor) experts_kernel(const __grid_constant__ experts_job job)
{
    extern __shared__ __align__(swizzle_block_bytes) uint8_t shared[];
    auto &pipe = *reinterpret_cast<pipeline<Tiling> *>(shared);
    pipe.init();
    const int helper = static_cast<int>(threadIdx.x) - Tiling::compute_threads;
    if (__shfl_sync(all_lanes, helper, 0) < 0) {
        if constexpr (Tiling::groups == 2)
            grow_registers<224>();
        compute_tiles(job, pipe);
    } else {
        if constexpr (Tiling::groups == 2)
            shrink_registers<56>();
        if (helper < gather_threads)
            gather_tokens(job, pipe, helper);
        else if (helper < gather_threads + MOEBIT_WARP)
            stream_weights(job, pipe);
        else if (lane_index() == 0)
            announce_tiles(job, pipe);
    }
}

template <typename Tiling> void run_tiled(moebit_context *context, const experts_job &job, int64_t routes)
{
    const int64_t tile_rows = routes / Tiling::routes + moebit_least(routes, job.experts);
    const int64_t tile_cols = moebit_ceil_div(job.phases[0].groups, Tiling::groups) + moebit_ceil_div(job.phases[1].groups, Tiling::groups);
    const int64_t blocks = moebit_least(tile_rows * tile_cols, state_of(context)->multiprocessors * Tiling::blocks_per_multiprocessor);
    launch(context, experts_kernel<Tiling>, {blocks, Tiling::threads, sizeof(pipeline<Tiling>), job.fused}, job);
}

template <decoding kind> void run(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (size.routes_per_expert <= most_narrow_routes)
        run_tiled<narrow_tiling<kind>>(context, job, size.routes);
    else
        run_tiled<wide_tiling<kind>>(context, job, size.routes);
}

} // namespace moebit::sm90

#endif
