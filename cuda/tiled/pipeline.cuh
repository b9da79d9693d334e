/* A block's shared memory, and the roles of the warps that do not compute.
 *
 * One warp draws tiles and streams their weights. Two gather the tokens. One
 * tells other blocks when a tile of h is written, so that no computing warp waits for a fence. */
#ifndef MOEBIT_CUDA_TILED_PIPELINE_CUH
#define MOEBIT_CUDA_TILED_PIPELINE_CUH

#include "cuda/tiled/barrier.cuh"
#include "cuda/tiled/decode.cuh"
#include "cuda/tiled/schedule.cuh"

#include <type_traits>

namespace moebit
{

constexpr int warpgroup_threads = 128;
constexpr int gather_threads = 64;
constexpr int queued_tiles = 4;
constexpr int draw_ahead = 2; /* stages before a tile's end, to hide the atomic's latency */

/* Tokens lie in rows of 128 bytes, whose 16-byte pieces are swizzled by the row in blocks of 8. */
constexpr int swizzle_row_bytes = 128;
constexpr int swizzle_block_bytes = 8 * swizzle_row_bytes;

/* A multiplier names an `order` if it does not take the chunks in turn. Its stages have one. */
template <typename Multiplier, int stage_chunks, typename = void> struct order_of {
    using type = chunks_in_turn<stage_chunks>;
};

template <typename Multiplier>
struct order_of<Multiplier, 1, std::void_t<typename Multiplier::order>> {
    using type = typename Multiplier::order;
};

/* A tile is up to `routes` by `groups` groups of rows, one for each computing warpgroup. There are
 * as many stages as fit in `stage_kib` KiB. A stage of several chunks spreads its barriers' cost,
 * and lets a warp load one chunk while it decodes another. */
template <decoding kind_, typename Multiplier_, typename Copier_, int least_routes_, int routes_,
          int groups_, int stage_kib, int blocks_, int stage_chunks_ = 1>
struct tiling {
    using Multiplier = Multiplier_;
    using Copier = Copier_;
    using Order = typename order_of<Multiplier, stage_chunks_>::type;
    static constexpr decoding kind = kind_;
    static constexpr int least_routes = least_routes_, routes = routes_, groups = groups_;
    static constexpr int blocks_per_multiprocessor = blocks_;
    static constexpr bool scales_tokens = Multiplier::reads_token_words;
    static constexpr int compute_threads = groups * warpgroup_threads;
    static constexpr int threads = compute_threads + warpgroup_threads;
    static constexpr int unit_bytes = unit_chunk_bytes(packing_of(kind));
    static constexpr int group_bytes = group_units * unit_bytes;
    static constexpr int token_bytes = routes * swizzle_row_bytes;
    static constexpr int stage_chunks = stage_chunks_;
    static constexpr int stages =
        stage_kib * 1024 / (stage_chunks * (groups * group_bytes + token_bytes));
};

template <typename Tiling> struct pipeline {
    static constexpr int group_bytes = Tiling::stage_chunks * Tiling::group_bytes;
    static constexpr int token_words = Tiling::stage_chunks * Tiling::routes;

    alignas(swizzle_block_bytes)
        uint8_t tokens[Tiling::stages][Tiling::stage_chunks * Tiling::token_bytes];
    alignas(16) uint8_t weights[Tiling::stages][Tiling::groups * group_bytes];
    float token_scales[Tiling::scales_tokens ? Tiling::stages : 1][token_words];
    mbarrier full[Tiling::stages], empty[Tiling::stages];

    tile tiles[queued_tiles];
    mbarrier tile_posted[queued_tiles], tile_done[queued_tiles], tile_free[queued_tiles];
    schedule_table table;
    float exchange[Tiling::compute_threads];

    __device__ __forceinline__ void init()
    {
        /* Every thread arrives for itself: it costs no time, and racecheck can then follow. */
        const int i = static_cast<int>(threadIdx.x);
#pragma unroll 1
        for (int stage = 0; i == 0 && stage < Tiling::stages; stage++) {
            full[stage].init(Tiling::Copier::arrivals + gather_threads);
            empty[stage].init(Tiling::compute_threads);
        }
#pragma unroll 1
        for (int at = 0; i == MOEBIT_WARP && at < queued_tiles; at++) {
            tile_posted[at].init(1);
            tile_done[at].init(Tiling::compute_threads);
            tile_free[at].init(1);
        }
        if (Tiling::scales_tokens) /* for tokens that have none */
            for (int at = i; at < Tiling::stages * token_words; at += Tiling::threads)
                token_scales[at / token_words][at % token_words] = 1;
        Tiling::Copier::fence();
        __syncthreads();
    }

    /* Of the stage's first chunk; the next is Tiling::group_bytes further on. */
    __device__ __forceinline__ const uint8_t *own_weights(int stage, int warp = threadIdx.x /
                                                                                MOEBIT_WARP) const
    {
        return weights[stage] + warp * Tiling::unit_bytes +
               warp / group_units * (group_bytes - Tiling::group_bytes);
    }

    __device__ __forceinline__ void wait_until_empty(ring_position<Tiling::stages> stage)
    {
        if (Tiling::groups > 1 && Tiling::stages > 4) /* a stage is refilled long before its turn */
            empty[stage.index].wait_idly(stage.parity ^ 1, 256);
        else
            empty[stage.index].wait(stage.parity ^ 1);
    }

    /* False after the last. A place in the queue is reused only once its tile is computed, which
     * is after every warp has read it. */
    __device__ __forceinline__ bool next_tile(const experts_job &job,
                                              ring_position<queued_tiles> at, tile &work)
    {
        tile_posted[at.index].wait(at.parity);
        work = tiles[at.index];
        work.phase = uniform(work.phase);
        work.routes = uniform(work.routes);
        if (job.part == experts_part::second)
            wait_for_previous_kernel(); /* for h; the weights are on their way meanwhile */
        return work.phase >= 0;
    }
};

template <typename Tiling>
__device__ __forceinline__ void stream_weights(const experts_job &job, pipeline<Tiling> &pipe)
{
    using tiles = schedule<Tiling::routes, Tiling::groups>;
    unsigned drawn = tiles::draw(job);
    tiles::prefetch(job);
    if (job.part != experts_part::second) {
        Tiling::Copier::prefetch(job.phases[0].weights, job.speculated_bytes);
        wait_for_previous_kernel();
    }
    let_next_kernel_start();
    const tiles plan(job, pipe.table);

    ring_position<Tiling::stages> stage;
    for (ring_position<queued_tiles> at;; at.advance()) {
        const tile work = plan.at(drawn);
        if (lane_index() == 0) {
            pipe.tile_free[at.index].wait(at.parity ^ 1);
            pipe.tiles[at.index] = work;
            pipe.tile_posted[at.index].arrive();
        }
        if (work.phase < 0)
            break;
        const gemm_phase &phase = job.phases[work.phase];
        const int groups = min(Tiling::groups, phase.groups - work.group), chunks = phase.chunks;
        const int64_t group_stride = int64_t{chunks} * Tiling::group_bytes;
        const uint8_t *from =
            phase.weights + (int64_t{work.expert} * phase.groups + work.group) * group_stride;
        /* The next tile is drawn only once this one is under way, or a block that waits for h
         * would hoard tiles while others have none. */
        const int stages = (chunks + Tiling::stage_chunks - 1) / Tiling::stage_chunks;
        const int draw_at = max(stages - draw_ahead, Tiling::stages);
        const ring_position<Tiling::stages> first_stage = stage;
        typename Tiling::Order order(phase);
#pragma unroll 1
        for (int i = 0; i < stages; i++, order.advance(), stage.advance()) {
            const int count = Tiling::stage_chunks == 1
                                  ? 1
                                  : min(Tiling::stage_chunks, chunks - i * Tiling::stage_chunks);
            pipe.wait_until_empty(stage);
            Tiling::Copier::template copy<pipeline<Tiling>::group_bytes, Tiling::groups>(
                pipe.weights[stage.index], from + int64_t{order.chunk} * Tiling::group_bytes,
                group_stride, groups, count * Tiling::group_bytes, pipe.full[stage.index]);
            if (i == draw_at)
                drawn = tiles::draw(job);
            __syncwarp();
        }
        if (stages <= draw_at) {
            pipe.empty[first_stage.index].wait(first_stage.parity);
            drawn = tiles::draw(job);
        }
    }
    plan.finish();
    wait_for_own_copies();
}

template <typename Tiling>
__device__ __forceinline__ void announce_tiles(const experts_job &job, pipeline<Tiling> &pipe)
{
    tile work;
    for (ring_position<queued_tiles> at; pipe.next_tile(job, at, work); at.advance()) {
        if (lane_index() == 0) {
            pipe.tile_done[at.index].wait_idly(at.parity, 2 * Tiling::routes);
            if (job.part == experts_part::both && work.phase != 1)
                increment_release(&job.first_phase_done[work.expert]);
            pipe.tile_free[at.index].arrive();
        }
        __syncwarp();
    }
}

} // namespace moebit

#endif
