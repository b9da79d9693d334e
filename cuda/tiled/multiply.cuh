/* The BF16 chain on mma.sync. Every GPU has it, and for few routes it beats wgmma
 * on sm_90 too: decoding then takes most of the time, and no warp waits for another. */
#ifndef MOEBIT_CUDA_TILED_MULTIPLY_CUH
#define MOEBIT_CUDA_TILED_MULTIPLY_CUH

#include "cuda/tiled/pipeline.cuh"

namespace moebit
{

/* Two steps of eight tokens. */
__device__ __forceinline__ fragment load_token_fragments(uint32_t address)
{
    fragment b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.registers[0]), "=r"(b.registers[1]), "=r"(b.registers[2]),
                   "=r"(b.registers[3])
                 : "r"(address)
                 : "memory");
    return b;
}

#define MOEBIT_MMA(type)                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "      \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                       \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
        : "r"(a.registers[0]), "r"(a.registers[1]), "r"(a.registers[2]), "r"(a.registers[3]), \
          "r"(b[0]), "r"(b[1]))

template <bool fp16 = false>
__device__ __forceinline__ void mma(float *d, const fragment &a, const uint32_t *b)
{
    if constexpr (fp16)
        MOEBIT_MMA("f16");
    else
        MOEBIT_MMA("bf16");
}

struct mma_multiplier {
    static constexpr bool reads_token_words = false, checks = false;

    /* Its halves go to two chains, which may be one. */
    template <int n, decoding kind>
    static __device__ __forceinline__ void
    multiply_chunk(const lane_chunk<kind> &packed, uint32_t tokens,
                   float (&low)[unit_strips][n / 2], float (&high)[unit_strips][n / 2])
    {
        const int row = lane_index() % 8;
        const uint32_t own_piece = row * swizzle_row_bytes + (lane_index() / 8 ^ row) * 16;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            fragment b[n / 8];
#pragma unroll
            for (int j = 0; j < n / 8; j++)
                b[j] = load_token_fragments(tokens + j * swizzle_block_bytes +
                                            (own_piece ^ half * 64));
#pragma unroll
            for (int i = 0; i < 2 * unit_strips; i++) {
                const fragment a = packed.decode(i % 2, 2 * half + i / 2);
#pragma unroll
                for (int j = 0; j < n / 8; j++)
                    mma(&(half == 0 ? low : high)[i % 2][4 * j], a, &b[j].registers[i / 2 * 2]);
            }
        }
    }

    template <int n, typename Tiling>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, float (&sums)[unit_strips][n / 2])
    {
#pragma unroll 1
        for (int chunks = job.phases[work.phase].chunks; chunks > 0;
             chunks -= Tiling::stage_chunks, stage.advance()) {
            const uint8_t *weights = pipe.own_weights(stage.index);
            const uint32_t tokens = shared_address(pipe.tokens[stage.index]);
            const auto add = [&](int part) {
                multiply_chunk<n, Tiling::kind>(
                    {job.phases[0], weights + part * Tiling::group_bytes},
                    tokens + part * Tiling::token_bytes, sums, sums);
            };
            pipe.full[stage.index].wait(stage.parity);
            if (chunks >= Tiling::stage_chunks) {
#pragma unroll
                for (int part = 0; part < Tiling::stage_chunks; part++)
                    add(part);
            } else {
#pragma unroll 1
                for (int part = 0; part < chunks; part++)
                    add(part);
            }
            Tiling::Copier::fence();
            pipe.empty[stage.index].arrive();
        }
    }
};

} // namespace moebit

#endif
