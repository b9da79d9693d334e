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

/* One warpgroup promotes while the other multiplies. Each strip is read while the one before it
 * multiplies. */
struct fp8_multiplier {
    /* Of the lane's routes. */
    template <int n> struct route_scales {
        float at[n / 4];

        __device__ __forceinline__ explicit route_scales(const float *stage_scales)
        {
#pragma unroll
            for (int i = 0; i < n / 16; i++)
                *reinterpret_cast<float4 *>(&at[4 * i]) =
                    reinterpret_cast<const float4 *>(stage_scales)[4 * i + lane_index() % 4];
        }

        __device__ __forceinline__ void multiply_by(float weight_scale)
        {
#pragma unroll
            for (float &scale : at)
                pin(scale *= weight_scale);
        }

        __device__ __forceinline__ void promote(float (&sums)[n / 2], float (&chain)[n / 2],
                                                float weight_scale) const
        {
#pragma unroll
            for (int i = 0; i < n / 2; i++) {
                pin(chain[i]);
                sums[i] = fmaf(at[i / 4 * 2 + i % 2] * weight_scale, chain[i], sums[i]);
            }
        }
    };

    template <int n, typename Tiling>
    static __device__ __forceinline__ void multiply(pipeline<Tiling> &pipe,
                                                    ring_position<Tiling::stages> &stage,
                                                    int chunks, float (&sums)[unit_strips][n / 2])
    {
        float chain[n / 2] = {};
        pipe.full[stage.index].wait(stage.parity);
        strip_chunk first(pipe.own_weights(stage.index), 0);
#pragma unroll 1
        do {
            const int current = stage.index;
            const uint8_t *weights = pipe.own_weights(current);
            const uint64_t tokens = token_descriptor(shared_address(pipe.tokens[current]));
            first.issue<n>(chain, tokens);
            const float2 weight_scales =
                *reinterpret_cast<const float2 *>(weights + fp8_chunk_code_bytes);
            route_scales<n> scales(pipe.token_scales[current]);
            const strip_chunk second(weights, 1);
            wgmma_wait<0>();
            scales.promote(sums[0], chain, weight_scales.x);

            second.issue<n>(chain, tokens);
            scales.multiply_by(weight_scales.y); /* now, while there is time */
            stage.advance();
            if (--chunks > 0) {
                pipe.full[stage.index].wait(stage.parity);
                first = strip_chunk(pipe.own_weights(stage.index), 0);
            }
            wgmma_wait<0>();
            pipe.empty[current].arrive();
            scales.promote(sums[1], chain, 1);
        } while (chunks > 0);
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
