/* fp8_block on the FP8 wgmma: each 128 columns are a chain from zero, promoted with their scales.
 */
#include "cuda/sm90/bulk_copy.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tiled/kernel.cuh"

namespace moebit::sm90
{

struct strip_chunk {
    fragment steps[chunk_steps];

    __device__ __forceinline__ strip_chunk(const uint8_t *chunk, int strip)
    {
#pragma unroll
        for (int step = 0; step < chunk_steps; step++)
            *reinterpret_cast<uint4 *>(steps[step].registers) = *reinterpret_cast<const uint4 *>(
                chunk + fp8_fragment_offset(strip, step, lane_index()));
    }

    template <int n>
    __device__ __forceinline__ void issue(float (&chain)[n / 2], uint64_t tokens) const
    {
#pragma unroll
        for (float &sum : chain)
            pin(sum);
        wgmma_fence();
        wgmma<n, true, false>(chain, steps[0], tokens);
#pragma unroll
        for (int step = 1; step < chunk_steps; step++)
            wgmma<n, true>(chain, steps[step], tokens + 2 * step);
        wgmma_commit();
    }
};

/* One warpgroup promotes while the other multiplies. */
struct fp8_multiplier {
    template <int n>
    static __device__ __forceinline__ void promote(float (&sums)[n / 2], float (&chain)[n / 2],
                                                   const float2 (&token_scales)[n / 8],
                                                   float weight_scale)
    {
#pragma unroll
        for (int i = 0; i < n / 2; i++) {
            pin(chain[i]);
            sums[i] =
                fmaf((i % 2 == 0 ? token_scales[i / 4].x : token_scales[i / 4].y) * weight_scale,
                     chain[i], sums[i]);
        }
    }

    template <int n, typename Tiling>
    static __device__ __forceinline__ void multiply(pipeline<Tiling> &pipe,
                                                    ring_position<Tiling::stages> &stage,
                                                    int chunks, float (&sums)[unit_strips][n / 2])
    {
        float chain[n / 2] = {};
        __builtin_assume(chunks > 0);
#pragma unroll 1
        for (; chunks > 0; chunks--, stage.advance()) {
            pipe.full[stage.index].wait(stage.parity);
            const uint8_t *weights = pipe.own_weights(stage.index);
            const uint64_t tokens = token_descriptor(shared_address(pipe.tokens[stage.index]));
            strip_chunk(weights, 0).issue<n>(chain, tokens);

            const strip_chunk second(weights, 1);
            const float2 weight_scales =
                *reinterpret_cast<const float2 *>(weights + fp8_chunk_code_bytes);
            float2 token_scales[n / 8];
#pragma unroll
            for (int j = 0; j < n / 8; j++)
                token_scales[j] = reinterpret_cast<const float2 *>(
                    pipe.token_scales[stage.index])[4 * j + lane_index() % 4];
            wgmma_wait<0>();
            promote<n>(sums[0], chain, token_scales, weight_scales.x);

            second.issue<n>(chain, tokens);
            wgmma_wait<0>();
            pipe.empty[stage.index].arrive();
            promote<n>(sums[1], chain, token_scales, weight_scales.y);
        }
    }
};

/* Two groups are the 128 columns of h that share a scale. More than 96 routes spill registers. */
template <>
void run<decoding::fp8_block>(moebit_context *context, const experts_job &job, experts_launch size)
{
    run_tiled<tiling<decoding::fp8_block, fp8_multiplier, bulk_copier<false>, 16, 96, 2, 4, 1>>(
        context, job, size.routes);
}

} // namespace moebit::sm90
