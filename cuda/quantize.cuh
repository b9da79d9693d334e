/* The element step of the quantizers in few instructions; scales come from the shared recipes. */
#ifndef MOEBIT_CUDA_QUANTIZE_CUH
#define MOEBIT_CUDA_QUANTIZE_CUH

#include "cuda/vector.cuh"

#include <cuda_fp8.h>

namespace moebit {

/* May differ from moebit_mul_ftz() around 2^-126, which is a zero code either way. */
__device__ inline float scale_element(float x, float factor)
{
    float y;
    asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(factor));
    return y;
}

/* Adding 2^22 times a magnitude's binade leaves two significant bits, rounded to even. The GPU's
 * NaN is positive and fminf drops it, so it becomes +6. */
struct e2m1_rounding {
    float binade, shifted;

    __device__ explicit e2m1_rounding(float y)
    {
        const float magnitude = fminf(fabsf(y), MOEBIT_E2M1_MAX);
        binade = fmaxf(moebit_float(moebit_bits(magnitude) & MOEBIT_INF_BITS), 1.0f);
        shifted = fmaf(binade, 0x1p22f, magnitude);
    }

    __device__ float magnitude() const { return fmaf(binade, -0x1p22f, shifted); }

    /* In the low three bits. Binades 1, 2 and 4 add 0, 2 and 4 to the count of steps. */
    __device__ uint32_t code() const { return (moebit_bits(shifted) + (moebit_bits(binade) >> 22) + 2) & 7; }
};

/* `unsigned_zero` is for the recipes that set the sign only below zero. */
template <bool flushes, bool unsigned_zero> __device__ inline uint32_t e2m1_codes(const vector &x, float factor)
{
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < vector_size; i++) {
        float y = flushes ? scale_element(x.at[i], factor) : x.at[i] * factor;
        y = unsigned_zero ? y + 0.0f : y;
        codes += (e2m1_rounding(y).code() | (moebit_bits(y) >> 28 & 8)) << 4 * i;
    }
    return codes;
}

/* Two elements of the flashinfer MXFP8 recipe. */
__device__ inline __nv_fp8x2_storage_t mxfp8_codes(float even, float odd, float factor)
{
    const float2 y = {fminf(scale_element(even, factor), MOEBIT_E4M3_MAX), fminf(scale_element(odd, factor), MOEBIT_E4M3_MAX)};
    return __nv_cvt_float2_to_fp8x2(y, __NV_SATFINITE, __NV_E4M3);
}

/* A block of the flashinfer recipes, for quantizing straight to wide values. */
struct wide_scale {
    float factor;
    float scale;
};

template <moebit_format format> __device__ inline wide_scale wide_scale_of(float amax, float encode, float gain)
{
    if (format == MOEBIT_FORMAT_NVFP4) {
        const moebit_nvfp4_scale block = moebit_nvfp4_scale_flashinfer(amax, encode);
        return {block.factor, moebit_ue4m3_decode(block.byte) * gain};
    }
    const uint8_t byte = moebit_mx_block_scale(MOEBIT_RECIPE_FLASHINFER, false, amax, true);
    return {moebit_mx_factor(MOEBIT_RECIPE_FLASHINFER, byte), moebit_e8m0_decode(byte)};
}

template <moebit_format format> __device__ inline uint32_t wide_pair(float even, float odd, wide_scale block)
{
    if (format == MOEBIT_FORMAT_NVFP4) {
        const float y[] = {scale_element(even, block.factor), scale_element(odd, block.factor)};
        return bf16_pair(e2m1_rounding(y[0]).magnitude() * copysignf(block.scale, y[0]),
                         e2m1_rounding(y[1]).magnitude() * copysignf(block.scale, y[1]));
    }
    const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(mxfp8_codes(even, odd, block.factor), __NV_E4M3));
    return bf16_pair(values.x * block.scale, values.y * block.scale);
}

/* Quantizes one vector of a row into job.out. The whole warp calls this, in whole blocks. */
template <moebit_format format, moebit_recipe recipe>
__device__ inline void quantize_vector(const moebit_quantize_job &job, moebit_global_scale global, int64_t row, int index, bool live, const vector &x)
{
    constexpr bool nvfp4 = format == MOEBIT_FORMAT_NVFP4;
    constexpr int lanes = (nvfp4 ? MOEBIT_NVFP4_BLOCK : MOEBIT_MX_BLOCK) / vector_size;
    const float amax = block_amax<lanes>(x);
    if (!live)
        return;
    moebit_nvfp4_scale scale;
    if (nvfp4) {
        scale = moebit_nvfp4_block_scale(recipe, amax, global, MOEBIT_DTYPE_BF16);
    } else {
        scale.byte = moebit_mx_block_scale(recipe, format == MOEBIT_FORMAT_MXFP4, amax, true);
        scale.factor = moebit_mx_factor(recipe, scale.byte);
    }
    uint8_t *data = job.out.data + row * job.out.data_stride;
    if (format == MOEBIT_FORMAT_MXFP8) {
        uint32_t pairs[vector_size / 2];
#pragma unroll
        for (int i = 0; i < vector_size / 2; i++)
            pairs[i] = mxfp8_codes(x.at[2 * i], x.at[2 * i + 1], scale.factor);
        reinterpret_cast<uint2 *>(data)[index] = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    } else {
        constexpr bool from_norm = recipe == MOEBIT_RECIPE_VLLM_NORM;
        reinterpret_cast<uint32_t *>(data)[index] = e2m1_codes<!from_norm, from_norm>(x, scale.factor);
    }
    if (index % lanes == 0)
        *moebit_scale_byte(&job.out, row, static_cast<unsigned>(index) / lanes) = scale.byte;
}

/* Whether quantize_vector() can serve: a static scale, whole rows and aligned codes. */
inline bool quantizes_by_vectors(const moebit_quantize_job &job)
{
    return !job.amax && job.per_token_base == 0 && !job.encode_out && !job.decode_out && !job.source.route_weights &&
           !job.source.route_experts && job.width == job.source.cols && job.width > 0 && aligned(job.out.data, job.out.data_stride, 8);
}

__device__ inline moebit_global_scale static_global_scale(const moebit_quantize_job &job)
{
    return {job.encode ? *job.encode : job.decode ? 1 / *job.decode : 1.0f, 0, 0};
}

} // namespace moebit

#endif
