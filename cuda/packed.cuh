/* FP4 and fp8_block weights in the order that tensor-core fragments want, at their original size.
 *
 * A warp computes a unit of 32 rows as two strips of 16. Four units make a group, and an expert is
 * [group][chunk of 64 columns][unit]. A unit's chunk holds [strip][lane][step] code words, then
 * [lane / 4] its scale bytes. Missing rows and columns have zero codes.
 *
 * For fp8_block a chunk is 128 columns: [strip][step][lane] fragments, then each strip's scale. */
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
constexpr int chunk_code_bytes = unit_rows * chunk_cols / 2;

constexpr int fp8_chunk_code_bytes = unit_rows * MOEBIT_FP8_BLOCK;

__host__ __device__ constexpr int chunk_blocks(moebit_format format)
{
    return chunk_cols / (format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_NVFP4_BLOCK : MOEBIT_MX_BLOCK);
}

__host__ __device__ constexpr int unit_chunk_bytes(moebit_format format)
{
    return format == MOEBIT_FORMAT_FP8_BLOCK ? fp8_chunk_code_bytes + 16
                                             : chunk_code_bytes + unit_rows * chunk_blocks(format);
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
    int64_t groups, chunks;
    int unit_bytes;

    __host__ __device__ explicit packed_shape(const moebit_matrices &matrices)
        : groups(moebit_ceil_div(matrices.rows, group_rows)),
          chunks(moebit_ceil_div(matrices.cols, matrices.plain.format == MOEBIT_FORMAT_FP8_BLOCK
                                                    ? MOEBIT_FP8_BLOCK
                                                    : chunk_cols)),
          unit_bytes(unit_chunk_bytes(matrices.plain.format))
    {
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
 */
__device__ inline int scale_offset(moebit_format format, row_place place, int block)
{
    return chunk_code_bytes + (place.line * chunk_blocks(format) + block) * 4 + 2 * place.half +
           place.strip;
}

/* Each half of a code word holds an element of each of a fragment's four registers. A sign at bit
 * 15 and a magnitude at bits 8:6 are the BF16 of the code's value times 2^-126, and these are the
 * places that take the fewest shifts to get there. */
__device__ constexpr int sign_bit(int fragment_register)
{
    return fragment_register == 0 ? 15 : fragment_register == 1 ? 12 : 16 - fragment_register;
}

__device__ constexpr int magnitude_bit(int fragment_register)
{
    return fragment_register == 0 ? 6 : fragment_register == 1 ? 3 : fragment_register == 2 ? 9 : 0;
}

__device__ inline uint32_t spread_codes(uint32_t word, int fragment_register)
{
    const int up = 6 - magnitude_bit(fragment_register);
    const uint32_t magnitudes = up >= 0 ? word << up : word >> -up;
    if (15 - sign_bit(fragment_register) == up)
        return magnitudes & 0x81C081C0u;
    return (magnitudes & 0x01C001C0u) | (word << (15 - sign_bit(fragment_register)) & 0x80008000u);
}

/* An NVFP4 scale is kept as bits 11:4 of the BF16 of scale * 2^118, where none is subnormal and a
 * NaN is still one. A scale of zero cannot be kept so; its codes are zeroed instead. */
constexpr uint32_t nvfp4_scale_high_bits = 0x70007000u;
constexpr float nvfp4_scale_gain = 0x1p118f;

__device__ inline float packed_scale(moebit_format format, uint8_t byte)
{
    if (format != MOEBIT_FORMAT_NVFP4)
        return moebit_e8m0_decode(byte);
    return moebit_bf16_decode(static_cast<uint16_t>(nvfp4_scale_high_bits | byte << 4)) *
           (1 / nvfp4_scale_gain);
}

__device__ inline int fp8_fragment_offset(int strip, int step, int lane)
{
    return ((strip * chunk_steps + step) * MOEBIT_WARP + lane) * 16;
}

/* Column k of a chunk. A fragment's registers alternate between the halves, four columns each. */
__device__ inline int fp8_element_offset(row_place place, int k)
{
    return fp8_fragment_offset(place.strip, k / 32, 4 * place.line + k % 16 / 4) +
           (place.half + k % 32 / 16 * 2) * 4 + k % 4;
}

__device__ inline uint8_t *chunk_at(const moebit_matrices &matrices, int64_t expert, int64_t unit,
                                    int64_t chunk)
{
    return static_cast<uint8_t *>(matrices.packed) +
           packed_shape(matrices).offset(expert, unit, chunk);
}

/* The next two are for the general path. */
__device__ inline float packed_interval_scale(const moebit_matrices &matrices, int64_t expert,
                                              int64_t row, int64_t col)
{
    if (matrices.plain.format != MOEBIT_FORMAT_FP8_BLOCK)
        return 1;
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    return reinterpret_cast<const float *>(
        chunk_at(matrices, expert, place.unit, col / MOEBIT_FP8_BLOCK) +
        fp8_chunk_code_bytes)[place.strip];
}

__device__ inline moebit_factor packed_factor(const moebit_matrices &matrices,
                                              moebit_reading reading, int64_t expert, int64_t row,
                                              int64_t col)
{
    const moebit_format format = matrices.plain.format;
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    if (format == MOEBIT_FORMAT_FP8_BLOCK) {
        const uint8_t code =
            chunk_at(matrices, expert, place.unit, col / MOEBIT_FP8_BLOCK)[fp8_element_offset(
                place, static_cast<int>(col % MOEBIT_FP8_BLOCK))];
        return moebit_make_factor(format, reading, moebit_e4m3_decode(code), 1);
    }
    const uint8_t *chunk = chunk_at(matrices, expert, place.unit, col / chunk_cols);
    const int k = static_cast<int>(col % chunk_cols);
    const uint32_t word = *reinterpret_cast<const uint32_t *>(
        chunk + code_word_offset(place.strip, 4 * place.line + k % 8 / 2, k / step_cols));
    const uint32_t pair = spread_codes(word, place.half + 2 * (k % step_cols / 8));
    const float element =
        moebit_bf16_decode(static_cast<uint16_t>(pair >> 16 * (k % 2))) * 0x1p126f;
    const uint8_t scale = chunk[scale_offset(format, place, k * chunk_blocks(format) / chunk_cols)];
    return moebit_make_factor(format, reading, element, packed_scale(format, scale));
}

} // namespace moebit

#endif
