/* The two warps that bring a tile's tokens into shared memory.
 *
 * Eight threads copy a row's 128 bytes, so a pass covers eight rows. The loop has to be this lean:
 * with a predicate for each pass, these warps are slower than the tensor cores. */
#ifndef MOEBIT_CUDA_TILED_GATHER_CUH
#define MOEBIT_CUDA_TILED_GATHER_CUH

#include "cuda/tiled/pipeline.cuh"

namespace moebit
{

/* Places beyond the tile's routes repeat its last, and reach only sums that nobody reads. */
template <int count>
__device__ __forceinline__ void find_rows(const experts_job &job, const tile &work, int first,
                                          int step, unsigned (&rows)[count])
{
#pragma unroll
    for (int i = 0; i < count; i++)
        rows[i] = tile_route(job, work, min(first + i * step, work.routes - 1));
    const unsigned routes_per_row = job.phases[work.phase].routes_per_row;
    if (routes_per_row > 1)
#pragma unroll
        for (unsigned &row : rows)
            row /= routes_per_row;
}

/* In place. The compiler would keep the first address and an offset, and add them for each copy. */
__device__ __forceinline__ void move_on(const uint8_t *&address, int bytes)
{
    asm volatile("add.s64 %0, %0, %1;" : "+l"(address) : "l"(int64_t{bytes}));
}

/* copy_16_bytes() as two instructions. ptxas moves all addresses that have a single use through
 * one register, and each copy then waits for the one before. */
__device__ __forceinline__ void copy_or_clear(uint32_t to, const void *from, bool zeros)
{
    asm volatile("{\n.reg .pred zeros;\nsetp.ne.b32 zeros, %2, 0;\n"
                 "@!zeros cp.async.cg.shared.global [%0], [%1], 16;\n"
                 "@zeros cp.async.cg.shared.global [%0], [%1], 16, 0;\n}" ::"r"(to),
                 "l"(from), "r"(int{zeros})
                 : "memory");
}

/* Of 16 routes a computing lane has 2 q, 2 q + 1, 2 q + 8 and 2 q + 9, and reads them as one. */
__device__ __forceinline__ int scale_place(int route)
{
    return (route & ~14) | (route & 6) << 1 | (route & 8) >> 2;
}

__device__ __forceinline__ void wait_for_h(const experts_job &job, const tile &work)
{
    if (work.awaited_tiles > 0)
        while (load_acquire(&job.first_phase_done[work.expert]) < work.awaited_tiles)
            __nanosleep(20);
}

template <int n, typename Tiling>
__device__ __forceinline__ void gather_tile(const experts_job &job, const tile &work,
                                            pipeline<Tiling> &pipe,
                                            ring_position<Tiling::stages> &stage, int thread)
{
    if constexpr (n < Tiling::routes)
        if (work.routes > n)
            return gather_tile<wider(n)>(job, work, pipe, stage, thread);
    const gemm_phase &phase = job.phases[work.phase];
    const int own_row = thread / 8, piece = thread % 8;
    const uint32_t first_target =
        shared_address(pipe.tokens) + own_row * swizzle_row_bytes + (piece ^ own_row) * 16;
    constexpr int word_passes = (n + gather_threads - 1) / gather_threads;
    unsigned rows[n / 8], word_rows[word_passes] = {};
    find_rows(job, work, own_row, 8, rows);
    const bool has_words = Tiling::scales_tokens && phase.token_scales;
    if (has_words)
        find_rows(job, work, thread, gather_threads, word_rows);
    const uint8_t *from[n / 8], *words_from[word_passes];
#pragma unroll
    for (int pass = 0; pass < n / 8; pass++)
        from[pass] = phase.tokens + 16 * piece + uint64_t{rows[pass]} * phase.token_stride;
#pragma unroll
    for (int pass = 0; pass < word_passes; pass++)
        words_from[pass] = reinterpret_cast<const uint8_t *>(
            phase.token_scales + uint64_t{word_rows[pass]} * phase.scale_stride);
    wait_for_h(job, work);

    const int own_bytes = phase.token_bytes - 16 * piece, chunks = phase.chunks;
    typename Tiling::Order order(phase);
#pragma unroll 1
    for (int done = 0, reached = 0; done < chunks;
         done += Tiling::stage_chunks, reached = order.chunk, order.advance(), stage.advance()) {
#pragma unroll
        for (const uint8_t *&address : from)
            move_on(address, (order.chunk - reached) * swizzle_row_bytes);
        if (Tiling::scales_tokens)
#pragma unroll
            for (const uint8_t *&address : words_from)
                move_on(address, (order.chunk - reached) * 4);
        pipe.wait_until_empty(stage);
#pragma unroll
        for (int part = 0; part < Tiling::stage_chunks; part++) {
            const int chunk = order.chunk + part;
            const uint32_t target =
                first_target + stage.index * sizeof pipe.tokens[0] + part * Tiling::token_bytes;
#pragma unroll
            for (int pass = 0; pass < n / 8; pass++)
                (Tiling::stage_chunks == 1 ? copy_or_clear : copy_16_bytes)(
                    target + pass * swizzle_block_bytes, from[pass] + part * swizzle_row_bytes,
                    chunk * swizzle_row_bytes >= own_bytes);
            float *words = pipe.token_scales[stage.index] + part * Tiling::routes;
            if (has_words && (part == 0 || chunk < chunks))
#pragma unroll
                for (int i = 0; i < word_passes; i++)
                    if (i * gather_threads + thread < n)
                        copy_4_bytes(
                            shared_address(words + i * gather_threads + scale_place(thread)),
                            words_from[i] + 4 * part);
        }
        pipe.full[stage.index].arrive_after_copies();
    }
}

template <typename Tiling>
__device__ __forceinline__ void gather_tokens(const experts_job &job, pipeline<Tiling> &pipe,
                                              int thread)
{
    ring_position<Tiling::stages> stage;
    tile work;
    for (ring_position<queued_tiles> at; pipe.next_tile(job, at, work); at.advance())
        gather_tile<Tiling::least_routes>(job, work, pipe, stage, thread);
    wait_for_own_copies();
}

} // namespace moebit

#endif
