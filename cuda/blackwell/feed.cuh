/* The warps that fill the stages: one draws tiles and streams their weights, two gather tokens. */
#ifndef MOEBIT_CUDA_BLACKWELL_FEED_CUH
#define MOEBIT_CUDA_BLACKWELL_FEED_CUH

#include "cuda/blackwell/copy.cuh"
#include "cuda/blackwell/stages.cuh"
#include "cuda/tiled/gather.cuh"

namespace moebit::blackwell
{

/* By a whole warp, each lane of which arrives once. */
template <typename Chunk, bool pads_e2m1>
__device__ __forceinline__ void copy_slabs(uint8_t *to, const uint8_t *from, int slabs,
                                           mbarrier &landed)
{
    constexpr slab_shape shape(Chunk::weights);
    if constexpr (pads_e2m1 && shape.piece_bytes == 8) {
#pragma unroll 8
        for (int at = 8 * lane_index(); at < shape.code_bytes(); at += 8 * MOEBIT_WARP)
            copy_8_bytes(shared_address(to + 2 * at), from + at);
        static_assert(scale_tile_bytes == 16 * MOEBIT_WARP && Chunk::slabs == 1);
        copy_16_bytes(shared_address(to + 2 * shape.code_bytes() + 16 * lane_index()),
                      from + shape.code_bytes() + 16 * lane_index());
        landed.arrive_after_copies();
    } else if (lane_index() == 0) {
        copy_in_bulk(to, from, slabs * shape.bytes(), landed);
    } else {
        landed.arrive();
    }
}

template <typename Chunk, typename Family>
__device__ __forceinline__ void stream_tile(const gemm_phase &phase, const tile &work,
                                            shared_state<Family> &shared,
                                            stage_position<Family> &position)
{
    constexpr slab_shape shape(Chunk::weights);
    const int64_t group = int64_t{work.expert} * phase.groups + work.group;
    const uint8_t *from = phase.weights + group * shape.slabs(phase.depth) * shape.bytes();
    const stage_position<Family> first = position;
    int chunks = 0;
    Chunk::each(phase.depth, [&](int slabs) {
        shared.empty[position.index].wait(position.parity ^ 1);
        copy_slabs<Chunk, Family::pads_e2m1>(shared.stages[position.index].weights, from, slabs,
                                             shared.full[position.index]);
        from += slabs * shape.bytes();
        chunks++;
        position.advance();
    });
    /* The next tile is drawn only once this one is under way, or one block would hoard them. */
    if (chunks <= Family::stages)
        shared.empty[first.index].wait(first.parity);
    __syncwarp();
}

template <typename Family>
__device__ __forceinline__ void stream_weights(const native_job &job, shared_state<Family> &shared)
{
    using tiles = schedule<Family::routes, 1>;
    const tiles plan(job.experts, shared.table);
    stage_position<Family> position;
    for (ring_position<queued_tiles> at;; at.advance()) {
        const tile work = plan.at(tiles::draw(job.experts));
        if (lane_index() == 0) {
            shared.tile_free[at.index].wait(at.parity ^ 1);
            shared.tiles[at.index] = work;
            shared.tile_posted[at.index].arrive();
        }
        if (work.phase < 0)
            break;
        with_chunk_of(job.weights, [&](auto chunk) {
            stream_tile<decltype(chunk)>(job.experts.phases[work.phase], work, shared, position);
        });
    }
    plan.finish();
    wait_for_own_copies();
}

/* Routes are gathered, multiplied and read back in eights. */
__device__ inline int tile_width(const tile &work)
{
    return (work.routes + 7) / 8 * 8;
}

/* Eight threads copy a row's 128 bytes, and one thread its scales. Rows are padded with zeros to
 * whole copies (operands.cu). */
template <typename Chunk, typename Family>
__device__ __forceinline__ void gather_tile(const experts_job &job, const tile &work,
                                            shared_state<Family> &shared,
                                            stage_position<Family> &position, int thread)
{
    constexpr int passes = Family::routes / 8, scale_passes = Family::routes / gather_threads;
    const gemm_phase &phase = job.phases[work.phase];
    const int own_row = thread / 8, piece = thread % 8, width = tile_width(work);
    const uint8_t *scales = reinterpret_cast<const uint8_t *>(phase.token_scales);
    unsigned rows[passes], scale_rows[scale_passes];
    find_rows(job, work, own_row, 8, rows);
    find_rows(job, work, thread, gather_threads, scale_rows);
    wait_for_h(job, work);

    int chunk = 0;
    Chunk::each(phase.depth, [&](int slabs) {
        auto &to = shared.stages[position.index];
        const uint32_t target =
            shared_address(to.tokens) + own_row * swizzle_row_bytes + (piece ^ own_row) * 16;
        const int first = chunk * swizzle_row_bytes + 16 * piece;
        const bool beyond = first >= phase.token_bytes;
        shared.empty[position.index].wait(position.parity ^ 1);
#pragma unroll
        for (int pass = 0; pass < passes; pass++)
            if (8 * pass < width)
                copy_16_bytes(target + pass * swizzle_block_bytes,
                              row_address(phase.tokens + (beyond ? 0 : first), rows[pass],
                                          phase.token_stride),
                              beyond);
#pragma unroll
        for (int i = 0; i < scale_passes * Chunk::slabs; i++) {
            const int pass = i / Chunk::slabs, slab = i % Chunk::slabs;
            const int row = pass * gather_threads + thread;
            if (row < width && slab < slabs)
                copy_4_bytes(shared_address(to.token_scales[slab]) + scale_word_offset(row),
                             row_address(scales + (chunk * Chunk::slabs + slab) * slab_scales,
                                         scale_rows[pass], phase.scale_stride));
        }
        shared.full[position.index].arrive_after_copies();
        chunk++;
        position.advance();
    });
}

template <typename Family>
__device__ __forceinline__ void gather_tokens(const native_job &job, shared_state<Family> &shared)
{
    const int thread = static_cast<int>(threadIdx.x) - unit_threads;
    stage_position<Family> position;
    shared.each_tile([&](const tile &work) {
        /* Both MX formats have the same tokens. */
        if (job.weights == MOEBIT_FORMAT_NVFP4)
            gather_tile<chunk_of<MOEBIT_FORMAT_NVFP4>>(job.experts, work, shared, position, thread);
        else
            gather_tile<chunk_of<MOEBIT_FORMAT_MXFP8>>(job.experts, work, shared, position, thread);
    });
    wait_for_own_copies();
}

} // namespace moebit::blackwell

#endif
