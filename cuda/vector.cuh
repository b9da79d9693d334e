/* Eight neighbouring elements of a row, the share of one thread in the streaming kernels. */
#ifndef MOEBIT_CUDA_VECTOR_CUH
#define MOEBIT_CUDA_VECTOR_CUH

#include "cuda/cuda.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace moebit
{

constexpr int vector_size = 8;

struct vector {
    float at[vector_size];
};

__device__ inline uint32_t bf16_pair(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline vector unpack_bf16(uint4 bits)
{
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    vector values;
#pragma unroll
    for (int i = 0; i < vector_size; i++)
        values.at[i] = moebit_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000u);
    return values;
}

__device__ inline vector unpack_f16(uint4 bits)
{
    vector values;
#pragma unroll
    for (int i = 0; i < vector_size; i++)
        values.at[i] = __half2float(reinterpret_cast<const __half *>(&bits)[i]);
    return values;
}

__device__ inline uint4 pack_bf16(const vector &values)
{
    const float *v = values.at;
    return {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]),
            bf16_pair(v[6], v[7])};
}

__device__ inline uint32_t f16_pair(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline uint4 pack_f16(const vector &values)
{
    const float *v = values.at;
    return {f16_pair(v[0], v[1]), f16_pair(v[2], v[3]), f16_pair(v[4], v[5]), f16_pair(v[6], v[7])};
}

/* Of a view for which is_aligned_bf16() holds. */
__device__ inline uint4 *vector_at(moebit_view view, int64_t row, int64_t index)
{
    return reinterpret_cast<uint4 *>(static_cast<uint16_t *>(view.data) + row * view.stride) +
           index;
}

/* Predicated stores. The compiler would branch around the work that makes the value instead. */
__device__ inline void store_if(bool wanted, uint16_t *to, uint16_t value)
{
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.b16 [%1], %2;\n}" ::
            "r"(int{wanted}),
        "l"(to), "h"(value));
}

__device__ inline void store_if(bool wanted, uint32_t *to, uint32_t value)
{
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.b32 [%1], %2;\n}" ::
            "r"(int{wanted}),
        "l"(to), "r"(value));
}

__device__ inline void store_if(bool wanted, uint2 *to, uint2 value)
{
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.v2.b32 "
                 "[%1], {%2, %3};\n}" ::"r"(int{wanted}),
                 "l"(to), "r"(value.x), "r"(value.y));
}

__device__ inline __nv_bfloat162 as_bf16_pair(uint32_t bits)
{
    return *reinterpret_cast<const __nv_bfloat162 *>(&bits);
}

/* The larger magnitudes of two pairs, with any sign. NaN is ignored unless both are. */
__device__ inline uint32_t larger_pair(uint32_t a, uint32_t b)
{
    uint32_t larger;
#if __CUDA_ARCH__ >= 860
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#else
    asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7FFF7FFFu), "r"(b & 0x7FFF7FFFu));
#endif
    return larger;
}

__device__ inline uint32_t largest_pair(uint4 bits)
{
    return larger_pair(larger_pair(bits.x, bits.y), larger_pair(bits.z, bits.w));
}

__device__ inline float pair_amax(uint32_t pair)
{
    return fmaxf(fabsf(moebit_float(pair << 16)), fabsf(moebit_float(pair & 0xFFFF0000u)));
}

__device__ inline float vector_amax(uint4 bits)
{
    return pair_amax(largest_pair(bits));
}

__device__ inline float vector_amax(const vector &values)
{
    float amax = fabsf(values.at[0]);
#pragma unroll
    for (int i = 1; i < vector_size; i++)
        amax = fmaxf(amax, fabsf(values.at[i]));
    return amax;
}

/* Over a block of `lanes` neighbouring threads; the whole warp calls this. */
template <int lanes> __device__ inline float largest_of_lanes(float amax)
{
#pragma unroll
    for (int offset = 1; offset < lanes; offset *= 2)
        amax = fmaxf(amax, __shfl_xor_sync(all_lanes, amax, offset));
    return amax;
}

} // namespace moebit

#endif
