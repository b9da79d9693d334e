/* One chain along all of K, on wgmma. */
#ifndef MOEBIT_CUDA_SM90_MULTIPLY_CUH
#define MOEBIT_CUDA_SM90_MULTIPLY_CUH

#include "cuda/sm90/wgmma.cuh"

namespace moebit::sm90
{

/* The weights of half a chunk. */
struct half_chunk {
    static constexpr int steps = chunk_steps / 2;
    fragment fragments[steps][unit_strips];

    template <decoding kind>
    __device__ __forceinline__ void decode(const lane_chunk<kind> &packed, int half)
    {
#pragma unroll
        for (int i = 0; i < steps * unit_strips; i++) {
            fragments[i / 2][i % 2] = packed.decode(i % 2, half * steps + i / 2);
#pragma unroll
            for (uint32_t &word : fragments[i / 2][i % 2].registers)
                pin(word);
        }
    }

    template <int n, bool fp8>
    __device__ __forceinline__ void issue(float (&sums)[unit_strips][n / 2], uint64_t tokens,
                                          int half) const
    {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps * unit_strips; i++)
            wgmma<n, fp8>(sums[i % 2], fragments[i / 2][i % 2],
                          advanced(tokens, step_bytes * (half * steps + i / 2)));
        wgmma_commit();
    }
};

struct wgmma_multiplier {
    static constexpr bool reads_token_words = false, checks = false;

    /* All of K for n routes. Half a chunk is decoded while the half before it multiplies. Nothing
     * is in flight at the top of the loop: ptxas would reserve those registers for the whole
     * kernel. */
    template <int n, typename Tiling>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, float (&sums)[unit_strips][n / 2])
    {
        int chunks = job.phases[work.phase].chunks;
        constexpr bool fp8 = Tiling::kind == decoding::fp8;
        const auto pin_sums = [&] {
#pragma unroll
            for (int i = 0; i < n; i++)
                pin(sums[i % 2][i / 2]);
        };
        const int warp = uniform(threadIdx.x / MOEBIT_WARP);
        const uint64_t first_tokens = token_descriptor(shared_address(pipe.tokens));
        pipe.full[stage.index].wait(stage.parity);
        lane_chunk<Tiling::kind> packed(job.phases[0], pipe.own_weights(stage.index, warp));
        half_chunk first, second;
        first.decode(packed, 0);
        pin_sums();
#pragma unroll 1
        do {
            const int current = stage.index;
            const uint64_t tokens = advanced(first_tokens, current * sizeof pipe.tokens[0]);
            stage.advance();
            const auto add = [&](int part, bool last) {
                const uint64_t own = advanced(tokens, part * Tiling::token_bytes);
                first.issue<n, fp8>(sums, own, 0);
                second.decode(packed, 1);
                second.issue<n, fp8>(sums, own, 1);
                if (--chunks > 0) {
                    if (last)
                        pipe.full[stage.index].wait(stage.parity);
                    packed = {job.phases[0], last ? pipe.own_weights(stage.index, warp)
                                                  : pipe.own_weights(current, warp) +
                                                        (part + 1) * Tiling::group_bytes};
                }
                wgmma_wait<1>();
                first.decode(packed, 0);
                wgmma_wait<0>();
            };
#pragma unroll
            for (int part = 0; part < Tiling::stage_chunks; part++)
                if (part == 0 || chunks > 0)
                    add(part, part == Tiling::stage_chunks - 1);
            pipe.empty[current].arrive(); /* no fence: all that was read has been multiplied */
        } while (chunks > 0);
        pin_sums();
    }
};

} // namespace moebit::sm90

#endif
