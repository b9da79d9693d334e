/* From a unit's packed chunk to the fragments of a tensor-core instruction. */
#ifndef MOEBIT_CUDA_TILED_DECODE_CUH
#define MOEBIT_CUDA_TILED_DECODE_CUH

#include "cuda/tiled/job.cuh"
#include "cuda/vector.cuh"

namespace moebit
{

__host__ __device__ constexpr packing packing_of(decoding kind)
{
    switch (kind) {
    case decoding::nvfp4:
    case decoding::nvfp4_any:
        return packing::nvfp4;
    case decoding::mxfp4:
        return packing::mxfp4;
    case decoding::int4:
        return packing::int4;
    case decoding::mxfp8:
        return packing::mxfp8;
    case decoding::bf16:
        return packing::bf16;
    case decoding::fp8:
    case decoding::fp8_block:
        return packing::fp8;
    }
    return packing::none;
}

struct fragment {
    uint32_t registers[4];
};

/* One lane's share of a chunk. */
template <decoding kind, bool scaled = chunk_blocks(packing_of(kind)) != 0> struct lane_chunk;

/* The fragments are there already. */
template <decoding kind> struct lane_chunk<kind, false> {
    const uint8_t *chunk;

    __device__ lane_chunk(const gemm_phase &, const uint8_t *own) : chunk(own) {}

    __device__ fragment decode(int strip, int step) const
    {
        const uint4 bits =
            *reinterpret_cast<const uint4 *>(chunk + fragment_offset(strip, step, lane_index()));
        return {{bits.x, bits.y, bits.z, bits.w}};
    }
};

/* Each element becomes a BF16 with the exponent's low bits only, is multiplied up to its value, and
 * then by its scale. */
template <decoding kind> struct lane_chunk<kind, true> {
    static constexpr packing layout = packing_of(kind);
    static constexpr int blocks = chunk_blocks(layout);
    static constexpr int step_words = has_nibbles(layout) ? 1 : 2;
    uint32_t codes[unit_strips][chunk_steps * step_words];
    uint32_t scales[blocks];

    __device__ lane_chunk(const gemm_phase &, const uint8_t *chunk)
    {
#pragma unroll
        for (int i = 0; i < unit_strips * step_words; i++) {
            const int strip = i / step_words, part = i % step_words;
            *reinterpret_cast<uint4 *>(codes[strip] + 4 * part) = *reinterpret_cast<const uint4 *>(
                chunk + (has_nibbles(layout) ? code_word_offset(strip, lane_index(), 0)
                                             : mxfp8_offset(strip, 2 * part, lane_index())));
        }
        const uint8_t *line = chunk + scale_offset(layout, {0, 0, lane_index() / 4, 0}, 0);
        if constexpr (blocks == 4)
            *reinterpret_cast<uint4 *>(scales) = *reinterpret_cast<const uint4 *>(line);
        else
            *reinterpret_cast<uint2 *>(scales) = *reinterpret_cast<const uint2 *>(line);
    }

    /* Of the lane's two rows in a strip. */
    __device__ __nv_bfloat162 scale_pair(int strip, int step) const
    {
        const uint32_t word = scales[step * blocks / chunk_steps];
        if (layout == packing::nvfp4) {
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

    __device__ uint32_t spread(int strip, int step, int i) const
    {
        if constexpr (has_nibbles(layout))
            return spread_codes(codes[strip][step], i);
        const uint32_t word = codes[strip][step * step_words + i / 2];
        return i % 2 == 0 ? (word << 4 & 0x07F007F0u) | (word << 8 & 0x80008000u)
                          : (word >> 4 & 0x07F007F0u) | (word & 0x80008000u);
    }

    __device__ fragment decode(int strip, int step) const
    {
        const __nv_bfloat162 pair = scale_pair(strip, step);
        fragment weights;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            __nv_bfloat162 values = as_bf16_pair(spread(strip, step, i));
            if (kind == decoding::mxfp4)
                values = __hmul2_rn(values, as_bf16_pair(0x7E807E80u)); /* 2^126 */
            if (kind == decoding::mxfp8)
                values = __hmul2_rn(values, as_bf16_pair(0x7B807B80u)); /* 2^120 */
            values =
                __hmul2_rn(values, i % 2 == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair));
            if (kind == decoding::nvfp4_any)
                values = __hmul2_rn(values, as_bf16_pair(0x43804380u)); /* 2^8 */
            weights.registers[i] = *reinterpret_cast<const uint32_t *>(&values);
        }
        return weights;
    }
};

/* An FP16 scale is the sum of two BF16 ones, and an element times the smaller is exact. */
template <> struct lane_chunk<decoding::int4, true> {
    uint32_t codes[unit_strips][chunk_steps];
    uint32_t scales[2][unit_strips];
    bool fp16_scales;

    __device__ lane_chunk(const gemm_phase &phase, const uint8_t *chunk)
        : fp16_scales(phase.fp16_scales)
    {
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++)
            *reinterpret_cast<uint4 *>(codes[strip]) =
                *reinterpret_cast<const uint4 *>(chunk + code_word_offset(strip, lane_index(), 0));
        *reinterpret_cast<uint4 *>(scales) = *reinterpret_cast<const uint4 *>(
            chunk + scale_offset(packing::int4, {0, 0, lane_index() / 4, 0}, 0));
    }

    __device__ fragment decode(int strip, int step) const
    {
        const uint32_t word = scales[step / 2][strip];
        const float2 whole = __half22float2(*reinterpret_cast<const __half2 *>(&word));
        const auto rest =
            [](float scale) { /* fmaxf drops the NaN that an infinity leaves */
                              const float leading = moebit_float(moebit_bits(scale) & 0xFFFF0000u);
                              return copysignf(fmaxf(fabsf(scale - leading), 0), scale);
            };
        const auto pair_of = [](float low, float high) {
            return __byte_perm(moebit_bits(low), moebit_bits(high), 0x7632);
        };
        const __nv_bfloat162 large = as_bf16_pair(fp16_scales ? pair_of(whole.x, whole.y) : word);
        const __nv_bfloat162 small =
            as_bf16_pair(fp16_scales ? pair_of(rest(whole.x), rest(whole.y)) : 0);
        fragment weights;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t biased; /* 128 + the code */
            asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"
                : "=r"(biased)
                : "r"(codes[strip][step] >> 4 * i), "r"(0x43004300u));
            const __nv_bfloat162 values =
                __hsub2_rn(as_bf16_pair(biased), as_bf16_pair(0x43084308u));
            const auto own = [&](__nv_bfloat162 pair) {
                return i % 2 == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair);
            };
            const __nv_bfloat162 scaled =
                __hfma2(values, own(large), __hmul2_rn(values, own(small)));
            weights.registers[i] = *reinterpret_cast<const uint32_t *>(&scaled);
        }
        return weights;
    }
};

} // namespace moebit

#endif
