/* The warps that fill the stages: one draws tiles and streams their weights, two gather tokens. */
#ifndef MOEBIT_CUDA_BLACKWELL_FEED_CUH
#define MOEBIT_CUDA_BLACKWELL_FEED_CUH

#include "cuda/blackwell/copy.cuh"
#include "cuda/blackwell/stages.cuh"
#include "cuda/tiled/gather.cuh"

namespace moebit::blackwell
{

/* As one instruction. The compiler would keep a 64-bit product for each row, and spill. */
__device__ __forceinline__ const void *row_address(const uint8_t *base, unsigned row,
                                                   unsigned stride)
{
    const void *address;
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(base));
    return address;
}

/* By one thread. Each slab is counted at its size in global memory, even if it is padded. */
template <typename Chunk, typename Family, typename Instructions>
__device__ __forceinline__ void stream_tile(Instructions &core, const native_job &job,
                                            const tile &work, shared_state<Family> &shared,
                                            stage_position<Family> &position)
{
    constexpr slab_shape shape(Chunk::weights, Chunk::padded);
    const gemm_phase &phase = job.experts.phases[work.phase];
    int64_t slab = (int64_t{work.expert} * phase.groups + work.group) * shape.slabs(phase.depth);
    const stage_position<Family> first = position;
    int chunks = 0;
    Chunk::each(phase.depth, [&](int slabs) {
        uint8_t *to = shared.stages[position.index].weights;
        mbarrier &landed = shared.full[position.index];
        int mapped = 0;
        shared.empty[position.index].wait(position.parity ^ 1);
        if constexpr (Family::pads_e2m1 && Chunk::padded) {
            core.copy_box(to, job.maps[work.phase], static_cast<int>(slab), landed);
            mapped = shape.code_bytes();
        }
        arrive_expecting(landed, slabs * shape.bytes());
        copy_in_bulk(to + 2 * mapped, phase.weights + slab * shape.bytes() + mapped,
                     slabs * shape.bytes() - mapped, landed);
        slab += slabs;
        chunks++;
        position.advance();
    });
    /* The next tile is drawn only once this one is under way, or one block would hoard them. */
    if (chunks <= Family::stages)
        shared.empty[first.index].wait(first.parity);
}

template <typename Family, typename Instructions>
__device__ __forceinline__ void stream_weights(Instructions &core, const native_job &job,
                                               shared_state<Family> &shared)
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
            if (work.phase >= 0)
                Family::formats::with_chunk(job, [&](auto chunk) {
                    stream_tile<decltype(chunk)>(core, job, work, shared, position);
                });
        }
        __syncwarp();
        if (work.phase < 0)
            break;
    }
    plan.finish();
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
            if (scales && row < width && slab < slabs)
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
        Family::formats::with_chunk(job, [&](auto chunk) {
            gather_tile<decltype(chunk)>(job.experts, work, shared, position, thread);
        });
    });
    wait_for_own_copies();
}

} // namespace moebit::blackwell

#endif
