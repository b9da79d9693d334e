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

/* As one instruction. The compiler would keep a 64-bit product for each row, and spill. */
__device__ __forceinline__ const void *row_address(const uint8_t *base, unsigned row,
                                                   unsigned stride)
{
    const void *address;
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(base));
    return address;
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
    unsigned rows[n / 8], scale_rows[(n + gather_threads - 1) / gather_threads];
    find_rows(job, work, own_row, 8, rows);
    const bool has_words = Tiling::scales_tokens && phase.token_scales;
    if (has_words)
        find_rows(job, work, thread, gather_threads, scale_rows);
    wait_for_h(job, work);

    constexpr int unrolled = n > MOEBIT_WARP ? 1 : Tiling::stage_chunks;
    const unsigned stride = phase.token_stride;
    const int row_bytes = phase.token_bytes, chunks = phase.chunks;
    typename Tiling::Order order(phase);
#pragma unroll 1
    for (int done = 0; done < chunks;
         done += Tiling::stage_chunks, order.advance(), stage.advance()) {
        pipe.wait_until_empty(stage);
#pragma unroll unrolled
        for (int part = 0; part < Tiling::stage_chunks; part++) {
            const int chunk = order.chunk + part, first = chunk * swizzle_row_bytes + 16 * piece;
            const uint8_t *from = phase.tokens + (first < row_bytes ? first : 0);
            const uint32_t target =
                first_target + stage.index * sizeof pipe.tokens[0] + part * Tiling::token_bytes;
#pragma unroll
            for (int pass = 0; pass < n / 8; pass++)
                copy_16_bytes(target + pass * swizzle_block_bytes,
                              row_address(from, rows[pass], stride), first >= row_bytes);
            float *words = pipe.token_scales[stage.index] + part * Tiling::routes;
            if (has_words && (part == 0 || chunk < chunks))
#pragma unroll
                for (int i = 0; i * gather_threads < n; i++)
                    if (i * gather_threads + thread < n)
                        copy_4_bytes(
                            shared_address(words + i * gather_threads + scale_place(thread)),
                            phase.token_scales + uint64_t{scale_rows[i]} * phase.scale_stride +
                                chunk);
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
