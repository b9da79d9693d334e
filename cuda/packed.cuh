/* Weights in the order that tensor-core fragments want.
 *
 * A warp computes a unit of 32 rows as two strips of 16. Four units make a group, and an expert is
 * [group][chunk][unit]. A chunk is four steps of the instruction: 64 columns, or 128 for the FP8
 * one. It holds the unit's codes, then their scales. Missing rows and columns have zero codes. */
#ifndef MOEBIT_CUDA_PACKED_CUH
#define MOEBIT_CUDA_PACKED_CUH

#include "cuda/cuda.cuh"

namespace moebit
{

constexpr int strip_rows = 16;
constexpr int unit_strips = 2;
constexpr int unit_rows = strip_rows * unit_strips;
constexpr int group_units = 4;
constexpr int group_rows = unit_rows * group_units;
constexpr int step_cols = 16;
constexpr int chunk_steps = 4;
constexpr int chunk_cols = step_cols * chunk_steps;

enum class packing {
    none,
    nvfp4, /* [strip][lane][step] code words, then [lane / 4] scale bytes */
    mxfp4, /* likewise */
    int4,  /* likewise, with a BF16 scale for every 32 columns */
    int4_fp16,
    mxfp8, /* [strip][step / 2][lane][step % 2][k / 8] code words, then scales as for mxfp4 */
    bf16,  /* [strip][step][lane] fragments */
    fp8,   /* likewise, then each strip's fp32 scale */
};

/* E4M3 weights without block scales are packed as MXFP8 unless they meet the FP8 instruction. */
__host__ __device__ inline packing packing_of(const moebit_matrices &matrices)
{
    const moebit_format format = matrices.plain.format;
    if (format == MOEBIT_FORMAT_NVFP4)
        return packing::nvfp4;
    if (format == MOEBIT_FORMAT_MXFP4)
        return packing::mxfp4;
    if (moebit_is_int4(format))
        return moebit_scales_type_of(format) == MOEBIT_SCALES_F16 ? packing::int4_fp16
                                                                  : packing::int4;
    if (matrices.cols % step_cols != 0 || (matrices.gated && matrices.rows % unit_rows != 0))
        return packing::none;
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        return matrices.plain.block_rows % unit_rows == 0 && matrices.cols % MOEBIT_FP8_BLOCK == 0
                   ? packing::fp8
                   : packing::none;
    if (format == MOEBIT_FORMAT_FP8_TENSOR || format == MOEBIT_FORMAT_FP8_TOKEN ||
        format == MOEBIT_FORMAT_E4M3)
        return moebit_is_plain_fp8(matrices.partner) ? packing::fp8 : packing::mxfp8;
    return format == MOEBIT_FORMAT_MXFP8  ? packing::mxfp8
           : format == MOEBIT_FORMAT_BF16 ? packing::bf16
                                          : packing::none;
}

/* Calls `act` with the layout as a constant, which is not none. */
template <typename Act> __device__ __forceinline__ void with_packing(packing layout, Act act)
{
    switch (layout) {
    case packing::nvfp4:
        return act(packing::nvfp4);
    case packing::mxfp4:
        return act(packing::mxfp4);
    case packing::int4:
        return act(packing::int4);
    case packing::int4_fp16:
        return act(packing::int4_fp16);
    case packing::mxfp8:
        return act(packing::mxfp8);
    case packing::bf16:
        return act(packing::bf16);
    case packing::fp8:
        return act(packing::fp8);
    case packing::none:
        break;
    }
}

/* A format whose factors are those of all that have the layout. */
__host__ __device__ constexpr moebit_format format_of(packing layout)
{
    switch (layout) {
    case packing::nvfp4:
        return MOEBIT_FORMAT_NVFP4;
    case packing::mxfp4:
        return MOEBIT_FORMAT_MXFP4;
    case packing::int4:
        return MOEBIT_FORMAT_INT4;
    case packing::int4_fp16:
        return MOEBIT_FORMAT_INT4_FP16;
    case packing::mxfp8:
        return MOEBIT_FORMAT_MXFP8;
    case packing::bf16:
        return MOEBIT_FORMAT_BF16;
    case packing::fp8:
        return MOEBIT_FORMAT_E4M3;
    case packing::none:
        break;
    }
    return MOEBIT_FORMAT_NONE;
}

__host__ __device__ constexpr bool is_fp4(packing layout)
{
    return layout == packing::nvfp4 || layout == packing::mxfp4;
}

__host__ __device__ constexpr bool is_int4(packing layout)
{
    return layout == packing::int4 || layout == packing::int4_fp16;
}

__host__ __device__ constexpr bool has_nibbles(packing layout)
{
    return is_fp4(layout) || is_int4(layout);
}

__host__ __device__ constexpr int chunk_width(packing layout)
{
    return layout == packing::fp8 ? MOEBIT_FP8_BLOCK : chunk_cols;
}

__host__ __device__ constexpr int chunk_code_bytes(packing layout)
{
    return unit_rows * chunk_cols *
           (has_nibbles(layout)        ? 1
            : layout == packing::mxfp8 ? 2
                                       : 4) /
           2;
}

/* Of a row, each with a scale. */
__host__ __device__ constexpr int chunk_blocks(packing layout)
{
    return layout == packing::nvfp4                          ? chunk_cols / MOEBIT_NVFP4_BLOCK
           : has_nibbles(layout) || layout == packing::mxfp8 ? chunk_cols / MOEBIT_MX_BLOCK
                                                             : 0;
}

__host__ __device__ constexpr int row_scale_bytes(packing layout)
{
    return chunk_blocks(layout) * (is_int4(layout) ? 2 : 1);
}

__host__ __device__ constexpr int unit_chunk_bytes(packing layout)
{
    return chunk_code_bytes(layout) +
           (layout == packing::fp8 ? 16 : unit_rows * row_scale_bytes(layout));
}

/* Where a row sits. A thread holds two rows of each strip: `line` = lane / 4, with `half` 0 and 1.
 */
struct row_place {
    int64_t unit;
    int strip, line, half;
};

/* Rows are dealt so that a thread's sums are neighbouring columns of the result. With a gate, a
 * unit is one block of the intermediate: 16 gate rows and their up rows. */
__host__ __device__ inline int64_t row_at(int64_t rows, bool gated, row_place place)
{
    if (!gated)
        return place.unit * unit_rows + 4 * place.line + 2 * place.strip + place.half;
    const int64_t column = place.unit * strip_rows + 2 * place.line + place.half;
    return column < rows / 2 ? place.strip * (rows / 2) + column : rows;
}

__device__ inline row_place place_of(int64_t rows, bool gated, int64_t row)
{
    const int within = static_cast<int>(row % unit_rows);
    if (!gated)
        return {row / unit_rows, within / 2 % 2, within / 4, within % 2};
    return {row % (rows / 2) / strip_rows, row >= rows / 2, within % strip_rows / 2, within % 2};
}

struct packed_shape {
    packing layout;
    int64_t groups, chunks;
    int unit_bytes;

    __host__ __device__ explicit packed_shape(const moebit_matrices &matrices)
        : layout(packing_of(matrices)), groups(moebit_ceil_div(matrices.rows, group_rows)),
          chunks(layout == packing::fp8 ? moebit_ceil_div(matrices.cols, MOEBIT_FP8_BLOCK)
                                        : moebit_ceil_div(matrices.cols, chunk_cols)),
          unit_bytes(unit_chunk_bytes(layout))
    {
    }

    /* FP4 weights end with a word of run_bounds for each [expert][unit][chunk]. */
    __host__ __device__ int64_t bounds_index(int64_t expert, int64_t unit, int64_t chunk) const
    {
        return (expert * groups * group_units + unit) * chunks + chunk;
    }

    __host__ __device__ int64_t offset(int64_t expert, int64_t unit, int64_t chunk) const
    {
        return (((expert * groups + unit / group_units) * chunks + chunk) * group_units +
                unit % group_units) *
               unit_bytes;
    }
};

__device__ inline int code_word_offset(int strip, int lane, int step)
{
    return ((strip * MOEBIT_WARP + lane) * chunk_steps + step) * 4;
}

/* A word has a block's four scales, with one strip's in bytes 0 and 2 and the other's in 1 and 3.
 * INT4 has a word for each strip.
 */
__device__ inline int scale_offset(packing layout, row_place place, int block)
{
    if (is_int4(layout))
        return chunk_code_bytes(layout) + place.line * 16 + block * 8 + place.strip * 4 +
               place.half * 2;
    return chunk_code_bytes(layout) + (place.line * chunk_blocks(layout) + block) * 4 +
           2 * place.half + place.strip;
}

/* A sign at bit 15 and a magnitude at bits 8:6 are the BF16 of an E2M1 value times 2^-126. A code
 * word holds two such for each of a fragment's four registers. Three rotations of that pattern fit
 * beside each other, and they leave the fourth all but one of its own bits. */
constexpr uint32_t spread_bits = 0x81C081C0u, displaced_bits = 0x00400040u;

__device__ inline uint32_t spread_codes(uint32_t word, int fragment_register)
{
    if (fragment_register == 0)
        return (word & (spread_bits ^ displaced_bits)) | (word >> 8 & displaced_bits);
    return spread_bits & (fragment_register == 1   ? word << 6
                          : fragment_register == 2 ? word << 2
                                                   : __funnelshift_r(word, word, 4));
}

/* The inverse, from a code at the foot of each half. */
__device__ inline uint32_t place_codes(uint32_t pair, int fragment_register)
{
    const uint32_t spread = (pair << 6 | pair << 12) & spread_bits;
    return fragment_register == 0   ? (spread & ~displaced_bits) | (spread & displaced_bits) << 8
           : fragment_register == 1 ? spread >> 6
           : fragment_register == 2 ? spread >> 2
                                    : __funnelshift_l(spread, spread, 4);
}

/* An NVFP4 scale is kept as bits 11:4 of the BF16 of scale * 2^118, where none is subnormal and a
 * NaN is still one. A scale of zero cannot be kept so; its codes are zeroed instead. */
constexpr uint32_t nvfp4_scale_high_bits = 0x70007000u;
constexpr float nvfp4_scale_gain = 0x1p118f;

__device__ inline float packed_scale(packing layout, uint8_t byte)
{
    if (layout != packing::nvfp4)
        return moebit_e8m0_decode(byte);
    return moebit_bf16_decode(static_cast<uint16_t>(nvfp4_scale_high_bits | byte << 4)) *
           (1 / nvfp4_scale_gain);
}

__device__ inline int fragment_offset(int strip, int step, int lane)
{
    return ((strip * chunk_steps + step) * MOEBIT_WARP + lane) * 16;
}

__device__ inline int mxfp8_offset(int strip, int step, int lane)
{
    return ((strip * 2 + step / 2) * MOEBIT_WARP + lane) * 16 + step % 2 * 8;
}

/* Column k of a chunk whose elements have one byte or two. A fragment's registers alternate between
 * the halves, and an MXFP8 word has the bytes of two of them in turn. */
__device__ inline int element_offset(packing layout, row_place place, int k)
{
    if (layout == packing::fp8)
        return fragment_offset(place.strip, k / 32, 4 * place.line + k % 16 / 4) +
               (place.half + k % 32 / 16 * 2) * 4 + k % 4;
    const int step = k / step_cols, lane = 4 * place.line + k % 8 / 2, far = k % step_cols / 8;
    if (layout == packing::mxfp8)
        return mxfp8_offset(place.strip, step, lane) + 4 * far + k % 2 * 2 + place.half;
    return fragment_offset(place.strip, step, lane) + (place.half + 2 * far) * 4 + k % 2 * 2;
}

__device__ inline uint8_t *chunk_at(const moebit_matrices &matrices, int64_t expert, int64_t unit,
                                    int64_t chunk)
{
    return static_cast<uint8_t *>(matrices.packed) +
           packed_shape(matrices).offset(expert, unit, chunk);
}

/* The rest reads single elements back, for the kernels that emulate a tensor core. */
__device__ __forceinline__ float chunk_element(packing layout, const uint8_t *chunk,
                                               row_place place, int k)
{
    if (has_nibbles(layout)) {
        const uint32_t word = *reinterpret_cast<const uint32_t *>(
            chunk + code_word_offset(place.strip, 4 * place.line + k % 8 / 2, k / step_cols));
        const int far = k % step_cols / 8;
        if (is_int4(layout))
            return moebit_int4_decode(word >> (4 * (place.half + 2 * far) + k % 2 * 16) & 0xF);
        const uint32_t upper = far ? spread_codes(word, 2) : spread_codes(word, 0);
        const uint32_t lower = far ? spread_codes(word, 3) : spread_codes(word, 1);
        const uint32_t pair = place.half ? lower : upper;
        return moebit_bf16_decode(static_cast<uint16_t>(pair >> 16 * (k % 2))) * 0x1p126f;
    }
    const uint8_t *element = chunk + element_offset(layout, place, k);
    return layout == packing::bf16
               ? moebit_bf16_decode(*reinterpret_cast<const uint16_t *>(element))
               : moebit_e4m3_decode(*element);
}

__device__ __forceinline__ float chunk_block_scale(packing layout, const uint8_t *chunk,
                                                   row_place place, int k)
{
    if (chunk_blocks(layout) == 0)
        return 1;
    const uint8_t *scale =
        chunk + scale_offset(layout, place, k * chunk_blocks(layout) / chunk_cols);
    if (!is_int4(layout))
        return packed_scale(layout, *scale);
    const uint16_t code = *reinterpret_cast<const uint16_t *>(scale);
    return layout == packing::int4 ? moebit_bf16_decode(code) : moebit_f16_decode(code);
}

__device__ __forceinline__ float chunk_interval_scale(packing layout, const uint8_t *chunk,
                                                      row_place place)
{
    return layout == packing::fp8
               ? reinterpret_cast<const float *>(chunk + chunk_code_bytes(layout))[place.strip]
               : 1.0f;
}

__device__ inline float packed_interval_scale(const moebit_matrices &matrices, int64_t expert,
                                              int64_t row, int64_t col)
{
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    return chunk_interval_scale(packing_of(matrices),
                                chunk_at(matrices, expert, place.unit, col / MOEBIT_FP8_BLOCK),
                                place);
}

__device__ inline moebit_factor packed_factor(const moebit_matrices &matrices,
                                              moebit_reading reading, int64_t expert, int64_t row,
                                              int64_t col)
{
    const packing layout = packing_of(matrices);
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    const uint8_t *chunk = chunk_at(matrices, expert, place.unit, col / chunk_width(layout));
    const int k = static_cast<int>(col % chunk_width(layout));
    return moebit_make_factor(matrices.plain.format, reading,
                              chunk_element(layout, chunk, place, k),
                              chunk_block_scale(layout, chunk, place, k));
}

} // namespace moebit

#endif
