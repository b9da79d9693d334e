/* From a batch of h to GEMM2's tokens. */
#ifndef MOEBIT_CUDA_TILED_REQUANTIZE_CUH
#define MOEBIT_CUDA_TILED_REQUANTIZE_CUH

#include "cuda/quantize.cuh"
#include "cuda/tiled/batch.cuh"
#include "cuda/tiled/decode.cuh"

namespace moebit
{

/* The largest of each of eight values over the eight lines. Halving the values in
 * every round takes 7 shuffles in place of 24, and leaves line i with the result for value i. */
__device__ __forceinline__ float largest_over_lines(float (&values)[lane_routes])
{
#pragma unroll
    for (int span = lane_routes / 2; span > 0; span /= 2) {
        const bool upper = lane_index() & 4 * span;
#pragma unroll
        for (int i = 0; i < span; i++) {
            const float sent = upper ? values[i] : values[i + span];
            values[i] = fmaxf(upper ? values[i + span] : values[i],
                              __shfl_xor_sync(all_lanes, sent, 4 * span));
        }
    }
    return values[0];
}

/* For blocks that span the units of several warps. `exchange` has a float for each thread. */
template <int units>
__device__ __forceinline__ float largest_over_units(float amax, float *exchange)
{
    constexpr unsigned threads = units * MOEBIT_WARP;
    const unsigned barrier = 1 + threadIdx.x / threads;
    exchange[threadIdx.x] = amax;
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
#pragma unroll
    for (int other = 1; other < units; other++)
        amax = fmaxf(amax, exchange[threadIdx.x ^ other * MOEBIT_WARP]);
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
    return amax;
}

/* Line i gets the amax of the block of the lane's route i. */
template <int block, int count>
__device__ __forceinline__ float block_amax(const batch<count> &h, float *exchange)
{
    float largest[lane_routes] = {};
#pragma unroll
    for (int i = 0; i < count; i++)
        largest[i] = fmaxf(fabsf(h.at[0][0][i]), fabsf(h.at[0][1][i]));
    const float amax = largest_over_lines(largest);
    if constexpr (block > strip_rows)
        return largest_over_units<block / strip_rows>(amax, exchange);
    else
        return amax;
}

template <int count>
__device__ __forceinline__ void requantize_fp8_block(const experts_job &job, float *exchange,
                                                     const batch<count> &h)
{
    constexpr int block_units = MOEBIT_FP8_BLOCK / strip_rows;
    const unsigned depth = job.phases[1].depth;
    const float amax = fmaxf(block_amax<MOEBIT_FP8_BLOCK>(h, exchange), 0);
    float own_scale;
    moebit_fp8_encoding own;
    const auto under = [&](moebit_recipe recipe) {
        own_scale =
            moebit_fp8_block_scale(recipe, job.requantize.scale_type, MOEBIT_DTYPE_F32, amax);
        own = moebit_fp8_encoding_of(recipe, job.requantize.scale_type, amax, own_scale);
    };
    if (job.requantize.recipe == MOEBIT_RECIPE_VLLM)
        under(MOEBIT_RECIPE_VLLM);
    else if (job.requantize.recipe == MOEBIT_RECIPE_VLLM_FUSED)
        under(MOEBIT_RECIPE_VLLM_FUSED);
    else
        under(MOEBIT_RECIPE_VLLM_TRITON);
    const int own_row = h.row(lane_index() / 4);
    if (own_row >= 0 && h.unit % block_units == 0)
        job.h_scales[uint64_t{static_cast<unsigned>(own_row)} * (depth / MOEBIT_FP8_BLOCK) +
                     h.unit / block_units] = own_scale;
    uint16_t *out = static_cast<uint16_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const auto store = [&](auto scaled) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            const float factor = __shfl_sync(all_lanes, own.factor, 4 * i + lane_index() % 4);
            const uint16_t codes =
                clamped_fp8_codes(scaled(h.at[0][0][i], factor), scaled(h.at[0][1][i], factor));
            const int row = h.row(i);
            store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * (depth / 2), codes);
        }
    };
    if (job.requantize.recipe == MOEBIT_RECIPE_VLLM_TRITON)
        store([](float x, float factor) { return x * factor; });
    else if (__all_sync(all_lanes, amax <= most_moderate_amax))
        store([](float x, float factor) { return moderate_quotient(x, factor); });
    else
        store([](float x, float factor) { return x / factor; });
}

template <int count>
__device__ __forceinline__ void requantize_fp8_tensor(const experts_job &job, float encode,
                                                      const batch<count> &h)
{
    uint16_t *out = static_cast<uint16_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const uint16_t codes = clamped_fp8_codes(h.at[0][0][i] * encode, h.at[0][1][i] * encode);
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs, codes);
    }
}

template <moebit_format format, int count>
__device__ __forceinline__ void requantize(const experts_job &job, float encode, float *exchange,
                                           const batch<count> &h)
{
    uint32_t *out =
        reinterpret_cast<uint32_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
    wide_scale own = {};
    if (format != MOEBIT_FORMAT_BF16)
        own = wide_scale_of<format>(block_amax<moebit_format_block(format)>(h, exchange), encode,
                                    nvfp4_token_gain);
#pragma unroll
    for (int i = 0; i < count; i++) {
        const float even = h.at[0][0][i], odd = h.at[0][1][i];
        uint32_t pair = bf16_pair(even, odd);
        if (format != MOEBIT_FORMAT_BF16) {
            const int owner = 4 * i + lane_index() % 4;
            pair = wide_pair<format>(even, odd,
                                     {__shfl_sync(all_lanes, own.factor, owner),
                                      __shfl_sync(all_lanes, own.scale, owner)});
        }
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs, pair);
    }
}

template <int count>
__device__ __forceinline__ void store_activated(const experts_job &job, const batch<count> &h)
{
    uint2 *out =
        reinterpret_cast<uint2 *>(job.activated) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs,
                 {moebit_bits(h.at[0][0][i]), moebit_bits(h.at[0][1][i])});
    }
}

template <decoding kind> struct requantizer {
    static constexpr bool takes_ungated = true;
    static constexpr bool scales_rows = packing_of(kind) == packing::fp8 || kind == decoding::nvfp4;

    template <int count>
    static __device__ __forceinline__ void store(const experts_job &job, float encode,
                                                 float *exchange, const batch<count> &sums)
    {
        if (scales_rows && job.activated) {
            store_activated(job, sums);
        } else if constexpr (packing_of(kind) == packing::fp8) {
            if (kind == decoding::fp8_block && job.act_format == MOEBIT_FORMAT_FP8_BLOCK)
                requantize_fp8_block(job, exchange, sums);
            else
                requantize_fp8_tensor(job, encode, sums);
        } else if constexpr (kind == decoding::nvfp4)
            requantize<MOEBIT_FORMAT_NVFP4>(job, encode, exchange, sums);
        else if (kind == decoding::mxfp4 && job.act_format == MOEBIT_FORMAT_MXFP4)
            requantize<MOEBIT_FORMAT_MXFP4>(job, 1, exchange, sums);
        else if (job.act_format == MOEBIT_FORMAT_MXFP8)
            requantize<MOEBIT_FORMAT_MXFP8>(job, 1, exchange, sums);
        else
            requantize<MOEBIT_FORMAT_BF16>(job, 1, exchange, sums);
    }
};

} // namespace moebit

#endif
