/* The element step of the quantizers in few instructions; scales come from the shared recipes. */
#ifndef MOEBIT_CUDA_QUANTIZE_CUH
#define MOEBIT_CUDA_QUANTIZE_CUH

#include "cuda/vector.cuh"
#include "ref/quantize.h"

#include <cuda_fp8.h>

namespace moebit
{

/* May differ from moebit_mul_ftz() around 2^-126, which is a zero code either way. */
__device__ inline float scale_element(float x, float factor)
{
    float y;
    asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(factor));
    return y;
}

/* The magnitude of the nearest E2M1 value: adding 2^22 times its binade leaves two significant
 * bits, rounded to even. The GPU's NaN is positive and fminf drops it, so it becomes +6. */
__device__ inline float e2m1_magnitude(float y)
{
    const float magnitude = fminf(fabsf(y), MOEBIT_E2M1_MAX);
    const float binade = fmaxf(moebit_float(moebit_bits(magnitude) & MOEBIT_INF_BITS), 1.0f);
    return fmaf(binade, -0x1p22f, fmaf(binade, 0x1p22f, magnitude));
}

/* The GPU's products have no negative NaN. */
template <typename Scale> __device__ inline uint32_t e2m1_codes(const vector &x, Scale scale)
{
    uint32_t codes = 0;
#pragma unroll
    for (int i = vector_size - 1; i >= 0; i--) {
        const float y = scale(x.at[i]);
        codes = __funnelshift_l(moebit_bits(y), codes, 1) * 8 + moebit_e2m1_over_rounder(fabsf(y));
    }
    return codes - MOEBIT_E2M1_ROUNDER_BITS * 0x11111111u;
}

/* Blackwell has an instruction for this, and an encoder of its own. */
struct software_encoder {
    template <moebit_recipe recipe> static __device__ uint32_t codes(const vector &x, float factor)
    {
        return e2m1_codes(x, [&](float value) { return scale_element(value, factor); });
    }
};

/* moebit_e4m3_clamped() of two values. */
__device__ inline __nv_fp8x2_storage_t clamped_fp8_codes(float even, float odd)
{
    return __nv_cvt_float2_to_fp8x2({fminf(even, MOEBIT_E4M3_MAX), fminf(odd, MOEBIT_E4M3_MAX)},
                                    __NV_SATFINITE, __NV_E4M3);
}

/* Two elements of the flashinfer MXFP8 recipe. */
__device__ inline __nv_fp8x2_storage_t mxfp8_codes(float even, float odd, float factor)
{
    return clamped_fp8_codes(scale_element(even, factor), scale_element(odd, factor));
}

/* A block of the flashinfer recipes, for quantizing straight to wide values. */
struct wide_scale {
    float factor;
    float scale;
};

template <moebit_format format>
__device__ inline wide_scale wide_scale_of(float amax, float encode, float gain)
{
    if (format == MOEBIT_FORMAT_NVFP4) {
        const moebit_nvfp4_scale block = moebit_nvfp4_scale_flashinfer(amax, encode);
        return {block.factor, moebit_ue4m3_decode(block.byte) * gain};
    }
    const uint8_t byte =
        moebit_mx_block_scale(MOEBIT_RECIPE_FLASHINFER, moebit_is_fp4(format), amax, true);
    return {moebit_mx_factor(MOEBIT_RECIPE_FLASHINFER, byte), moebit_e8m0_decode(byte)};
}

template <moebit_format format>
__device__ inline uint32_t wide_pair(float even, float odd, wide_scale block)
{
    if (moebit_is_fp4(format)) {
        const float y[] = {scale_element(even, block.factor), scale_element(odd, block.factor)};
        return bf16_pair(e2m1_magnitude(y[0]) * copysignf(block.scale, y[0]),
                         e2m1_magnitude(y[1]) * copysignf(block.scale, y[1]));
    }
    const float2 values =
        __half22float2(__nv_cvt_fp8x2_to_halfraw2(mxfp8_codes(even, odd, block.factor), __NV_E4M3));
    return bf16_pair(values.x * block.scale, values.y * block.scale);
}

/* `amax` is its block's. */
template <moebit_format format>
__device__ inline uint4 wide_vector(const vector &x, float amax, float encode, float gain)
{
    const wide_scale block = wide_scale_of<format>(amax, encode, gain);
    const auto pair = [&](int k) { return wide_pair<format>(x.at[2 * k], x.at[2 * k + 1], block); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

/* The vllm recipes of FP8, whose scales are fp32. */
__device__ inline float fp8_block_scale(float amax)
{
    return moebit_fp8_block_scale(MOEBIT_RECIPE_VLLM, MOEBIT_SCALE_TYPE_F32, MOEBIT_DTYPE_F32,
                                  amax);
}

template <typename Scale> __device__ inline uint2 fp8_codes(const vector &x, Scale scale)
{
    const auto pair = [&](int k) {
        return uint32_t{clamped_fp8_codes(scale(x.at[2 * k]), scale(x.at[2 * k + 1]))};
    };
    return {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
}

/* The compiler's own steps for x / scale, without the test for extreme operands whose branch keeps
 * divisions from overlapping. An FP8 scale is at least 2^-43, so up to this amax only quotients far
 * below the least code can be off. The remainder is negated to keep the sign of a zero. */
constexpr float most_moderate_amax = 0x1p60f;

__device__ inline float moderate_quotient(float x, float scale)
{
    const float rough = moebit_rcp_approx(scale);
    const float reciprocal = fmaf(rough, fmaf(-scale, rough, 1), rough);
    const float quotient = x * reciprocal;
    return fmaf(-fmaf(scale, quotient, -x), reciprocal, quotient);
}

__device__ inline uint2 divided_fp8_codes(const vector &x, float scale, float amax)
{
    if (amax <= most_moderate_amax)
        return fp8_codes(x, [&](float value) { return moderate_quotient(value, scale); });
    return fp8_codes(x, [&](float value) { return value / scale; });
}

/* A vector of the quantizer's input and where it belongs. */
struct placed_vector {
    uint4 bits;
    int64_t row;
    int index;
    bool live;
};

template <moebit_format format, moebit_recipe recipe, typename Encoder>
__device__ inline void store_codes(const moebit_operand &out, const placed_vector &input,
                                   float factor)
{
    const vector x = unpack_bf16(input.bits);
    uint8_t *data = out.data + input.row * out.data_stride;
    if constexpr (format == MOEBIT_FORMAT_MXFP8) {
        store_if(input.live, reinterpret_cast<uint2 *>(data) + input.index,
                 fp8_codes(x, [&](float value) { return scale_element(value, factor); }));
    } else {
        store_if(input.live, reinterpret_cast<uint32_t *>(data) + input.index,
                 Encoder::template codes<recipe>(x, factor));
    }
}

/* The whole warp calls this, in whole blocks. Even lanes work out the scale of the first vector's
 * block and odd lanes the second's, which halves that work. */
template <moebit_format format, moebit_recipe recipe, typename Encoder = software_encoder>
__device__ inline void quantize_vectors(const moebit_operand &out, moebit_global_scale global,
                                        const placed_vector &first, const placed_vector &second)
{
    constexpr bool nvfp4 = format == MOEBIT_FORMAT_NVFP4;
    constexpr unsigned lanes = (nvfp4 ? MOEBIT_NVFP4_BLOCK : MOEBIT_MX_BLOCK) / vector_size;
    const bool odd = lane_index() % 2 == 1;
    const float first_amax = vector_amax(first.bits), second_amax = vector_amax(second.bits);
    float amax = fmaxf(odd ? second_amax : first_amax,
                       __shfl_xor_sync(all_lanes, odd ? first_amax : second_amax, 1));
    moebit_nvfp4_scale scale;
    if constexpr (nvfp4) {
        scale = moebit_nvfp4_block_scale(recipe, amax, global, MOEBIT_DTYPE_BF16);
    } else {
        amax = fmaxf(amax, __shfl_xor_sync(all_lanes, amax, 2));
        scale.byte = moebit_mx_block_scale(recipe, format == MOEBIT_FORMAT_MXFP4, amax, true);
        scale.factor = moebit_mx_factor(recipe, scale.byte);
    }
    if ((odd ? second.live : first.live) && lane_index() % lanes < 2)
        *moebit_scale_byte(&out, static_cast<unsigned>(odd ? second.row : first.row),
                           static_cast<unsigned>(odd ? second.index : first.index) / lanes) =
            scale.byte;
    const float other = __shfl_xor_sync(all_lanes, scale.factor, 1);
    store_codes<format, recipe, Encoder>(out, first, odd ? other : scale.factor);
    store_codes<format, recipe, Encoder>(out, second, odd ? scale.factor : other);
}

/* Whether quantize_vectors() can serve: a static scale, whole rows and aligned codes. */
inline bool quantizes_by_vectors(const moebit_quantize_job &job)
{
    return !job.amax && job.per_token_base == 0 && !job.encode_out && !job.decode_out &&
           !job.source.route_weights && !job.source.route_experts && job.width == job.source.cols &&
           job.width > 0 && aligned(job.out.data, job.out.data_stride, 8);
}

__device__ inline moebit_global_scale static_global_scale(const moebit_quantize_job &job)
{
    return {job.encode ? *job.encode : job.decode ? 1 / *job.decode : 1.0f, 0, 0};
}

} // namespace moebit

#endif
