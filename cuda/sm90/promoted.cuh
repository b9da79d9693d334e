/* Promoted FP8 on wgmma: each 128 columns are a chain from zero, added with any scales. */
#ifndef MOEBIT_CUDA_SM90_PROMOTED_CUH
#define MOEBIT_CUDA_SM90_PROMOTED_CUH

#include "cuda/sm90/tilings.cuh"

namespace moebit::sm90
{

struct strip_chunk {
    fragment steps[chunk_steps];

    __device__ __forceinline__ strip_chunk(const uint8_t *chunk, int strip)
    {
#pragma unroll
        for (int step = 0; step < chunk_steps; step++)
            *reinterpret_cast<uint4 *>(steps[step].registers) = *reinterpret_cast<const uint4 *>(
                chunk + fragment_offset(strip, step, lane_index()));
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
            wgmma<n, true>(chain, steps[step], advanced(tokens, step * step_bytes));
        wgmma_commit();
        __syncwarp(); /* or ptxas puts later loads, and the wait for them, between the steps */
    }
};

/* One warpgroup promotes while the other multiplies. Each strip is read while the one before it
 * multiplies. */
template <moebit_scale_order order> struct fp8_multiplier {
    static constexpr bool together = order == MOEBIT_SCALE_ORDER_TOGETHER;
    static constexpr bool reads_token_words = true, checks = false;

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
                sums[i] =
                    moebit_promote(order, {at[i / 4 * 2 + i % 2], weight_scale}, chain[i], sums[i]);
            }
        }
    };

    template <int n, typename Tiling>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, float (&sums)[unit_strips][n / 2])
    {
        int chunks = job.phases[work.phase].chunks;
        const int warp = uniform(threadIdx.x / MOEBIT_WARP);
        const uint64_t first_tokens = token_descriptor(shared_address(pipe.tokens));
        pipe.full[stage.index].wait(stage.parity);
        strip_chunk first(pipe.own_weights(stage.index, warp), 0);
        float chain[n / 2] = {};
#pragma unroll 1
        do {
            const int current = stage.index;
            const uint8_t *weights = pipe.own_weights(current, warp);
            const uint64_t tokens = advanced(first_tokens, current * sizeof pipe.tokens[0]);
            first.issue<n>(chain, tokens);
            const float2 weight_scales =
                *reinterpret_cast<const float2 *>(weights + chunk_code_bytes(packing::fp8));
            route_scales<n> scales(pipe.token_scales[current]);
            const strip_chunk second(weights, 1);
            wgmma_wait<0>();
            scales.promote(sums[0], chain, weight_scales.x);

            second.issue<n>(chain, tokens);
            if (together)
                scales.multiply_by(weight_scales.y); /* now, while there is time */
            stage.advance();
            if (--chunks > 0) {
                pipe.full[stage.index].wait(stage.parity);
                first = strip_chunk(pipe.own_weights(stage.index, warp), 0);
            }
            wgmma_wait<0>();
            pipe.empty[current].arrive();
            scales.promote(sums[1], chain, together ? 1 : weight_scales.y);
        } while (chunks > 0);
    }
};

/* Two groups are the 128 columns of h that share a scale. More than 96 routes spill registers. */
template <moebit_scale_order order>
void run_promoted(moebit_context *context, const experts_job &job, experts_launch size)
{
    constexpr decoding kind = decoding::fp8_block;
    const bool spans_groups =
        job.part == experts_part::both && job.act_format == MOEBIT_FORMAT_FP8_BLOCK;
    using Multiplier = fp8_multiplier<order>;
    if (size.routes_per_expert > most_narrow_routes)
        run_tiled<tiling<kind, Multiplier, bulk_copier<false>, 16, 96, 2, 200, 1>>(context, job,
                                                                                   size.routes);
    else if (spans_groups)
        run_tiled<tiling<kind, Multiplier, bulk_copier<true>, 16, 32, 2, 200, 1>>(context, job,
                                                                                  size.routes);
    else
        run_tiled<narrow_tiling<kind, Multiplier, 16>>(context, job, size.routes);
}

} // namespace moebit::sm90

#endif
