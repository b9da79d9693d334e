/* From a unit's packed chunk to the BF16 fragments of a 16-bit tensor-core instruction. */
#ifndef MOEBIT_CUDA_TILED_DECODE_CUH
#define MOEBIT_CUDA_TILED_DECODE_CUH

#include "cuda/tiled/job.cuh"
#include "cuda/vector.cuh"

namespace moebit
{

__host__ __device__ constexpr moebit_format format_of(decoding kind)
{
    return kind == decoding::fp8_block ? MOEBIT_FORMAT_FP8_BLOCK
           : kind == decoding::mxfp4   ? MOEBIT_FORMAT_MXFP4
                                       : MOEBIT_FORMAT_NVFP4;
}

struct fragment {
    uint32_t registers[4];
};

/* One lane's share of a chunk. */
template <decoding kind> struct lane_chunk {
    static constexpr int blocks = chunk_blocks(format_of(kind));
    uint32_t codes[unit_strips][chunk_steps];
    uint32_t scales[blocks];

    __device__ explicit lane_chunk(const uint8_t *chunk)
    {
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++)
            *reinterpret_cast<uint4 *>(codes[strip]) =
                *reinterpret_cast<const uint4 *>(chunk + code_word_offset(strip, lane_index(), 0));
        const uint8_t *line = chunk + scale_offset(format_of(kind), {0, 0, lane_index() / 4, 0}, 0);
        if constexpr (blocks == 4)
            *reinterpret_cast<uint4 *>(scales) = *reinterpret_cast<const uint4 *>(line);
        else
            *reinterpret_cast<uint2 *>(scales) = *reinterpret_cast<const uint2 *>(line);
    }

    /* Of the lane's two rows in a strip. */
    __device__ __nv_bfloat162 scale_pair(int strip, int step) const
    {
        const uint32_t word = scales[step * blocks / chunk_steps];
        if (kind != decoding::mxfp4) {
            uint32_t pair; /* (shifted & mask) | high bits, which the compiler would split in two */
            asm("lop3.b32 %0, %1, 0x0FF00FF0, %2, 0xEA;"
                : "=r"(pair)
                : "r"(strip == 0 ? word << 4 : word >> 4), "r"(nvfp4_scale_high_bits));
            return as_bf16_pair(pair);
        }
        /* Byte 0 is the subnormal 2^-127, and byte 255 must be NaN, not infinity. */
        const __nv_bfloat162 powers =
            __hmax2(as_bf16_pair((strip == 0 ? word << 7 : word >> 1) & 0x7F807F80u),
                    as_bf16_pair(0x00400040u));
        return __hfma2(powers, as_bf16_pair(0), powers);
    }

    __device__ fragment decode(int strip, int step) const
    {
        const __nv_bfloat162 pair = scale_pair(strip, step);
        fragment weights;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            __nv_bfloat162 values = as_bf16_pair(spread_codes(codes[strip][step], i));
            if (kind == decoding::mxfp4)
                values = __hmul2_rn(values, as_bf16_pair(0x7E807E80u)); /* 2^126 */
            values =
                __hmul2_rn(values, i % 2 == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair));
            if (kind == decoding::nvfp4_any)
                values = __hmul2_rn(values, as_bf16_pair(0x43804380u)); /* 2^8 */
            weights.registers[i] = *reinterpret_cast<const uint32_t *>(&values);
        }
        return weights;
    }
};

} // namespace moebit

#endif
