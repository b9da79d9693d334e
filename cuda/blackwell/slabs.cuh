/* Weights as both Blackwell families read them, at their original size.
 *
 * An expert is [group of 128 rows][slab]. A slab has the columns that four scales cover, or 128
 * bytes of each row: first [piece][row] its codes, then any scales as one tile of the 128x4 layout.
 * A piece is half of what an instruction reads of a row, which makes this tcgen05's layout without
 * a swizzle. MXFP4 that meets MXFP8 is padded to a byte a code as it is loaded, and has whole rows
 * instead, which TMA needs. Rows are dealt as in packed.cuh, and missing rows and columns are zero.
 * Block FP8 has a row's fp32 scale in its four bytes. */
#ifndef MOEBIT_CUDA_BLACKWELL_SLABS_CUH
#define MOEBIT_CUDA_BLACKWELL_SLABS_CUH

#include "cuda/packed.cuh"

namespace moebit::blackwell
{

constexpr int slab_scales = 4; /* of a row */
constexpr int scale_tile_bytes = group_rows * slab_scales;

__host__ __device__ inline bool is_padded(const moebit_matrices &matrices)
{
    return matrices.plain.format == MOEBIT_FORMAT_MXFP4 && matrices.partner == MOEBIT_FORMAT_MXFP8;
}

struct slab_shape {
    int block;  /* a quarter of the columns, which is as many as share a scale byte */
    int pieces; /* of a row */
    int piece_bytes;
    bool has_scales;

    __host__ __device__ constexpr explicit slab_shape(moebit_format format, bool padded = false)
        : block(format == MOEBIT_FORMAT_NVFP4 || format == MOEBIT_FORMAT_BF16 ? 16 : 32),
          pieces(padded                  ? 1
                 : moebit_is_fp4(format) ? block / 8
                                         : 8),
          piece_bytes(padded ? 64 : 16), has_scales(moebit_format_block(format) != 0)
    {
    }

    __host__ __device__ explicit slab_shape(const moebit_matrices &matrices)
        : slab_shape(matrices.plain.format, is_padded(matrices))
    {
    }

    __host__ __device__ constexpr int cols() const
    {
        return slab_scales * block;
    }

    __host__ __device__ constexpr int row_bytes() const
    {
        return pieces * piece_bytes;
    }

    __host__ __device__ constexpr int piece_stride() const
    {
        return group_rows * piece_bytes;
    }

    __host__ __device__ constexpr int code_bytes() const
    {
        return pieces * piece_stride();
    }

    __host__ __device__ constexpr int bytes() const
    {
        return code_bytes() + (has_scales ? scale_tile_bytes : 0);
    }

    __host__ __device__ constexpr int code_offset(int row, int byte) const
    {
        return byte / piece_bytes * piece_stride() + row * piece_bytes + byte % piece_bytes;
    }

    /* In a row of `depth` columns. */
    template <typename Count> __host__ __device__ constexpr Count slabs(Count depth) const
    {
        return (depth + cols() - 1) / cols();
    }
};

/* Of a row's four scales in their tile. */
__host__ __device__ inline int scale_word_offset(int row)
{
    return row % 32 * 16 + row / 32 * 4;
}

__host__ __device__ inline int64_t slab_offset(const moebit_matrices &matrices, int64_t expert,
                                               int64_t group, int64_t slab)
{
    const slab_shape shape(matrices);
    const int64_t groups = moebit_ceil_div(matrices.rows, group_rows);
    return ((expert * groups + group) * shape.slabs(matrices.cols) + slab) * shape.bytes();
}

/* A group's rows are in the order of the instructions' results. */
__device__ inline int row_in_group(row_place place)
{
    return static_cast<int>(place.unit % group_units) * unit_rows + place.strip * strip_rows +
           place.half * 8 + place.line;
}

__device__ inline row_place place_in_group(int64_t group, int row)
{
    return {group * group_units + row / unit_rows, row / strip_rows % 2, row % 8, row / 8 % 2};
}

/* For the general path. */
__device__ inline moebit_factor slab_factor(const moebit_matrices &matrices, moebit_reading reading,
                                            int64_t expert, int64_t row, int64_t col)
{
    const moebit_format format = matrices.plain.format;
    const slab_shape shape(matrices);
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    uint8_t *slab = static_cast<uint8_t *>(matrices.packed) +
                    slab_offset(matrices, expert, place.unit / group_units, col / shape.cols());
    const int k = static_cast<int>(col % shape.cols()), packing = moebit_is_fp4(format) ? 2 : 1;
    /* The one element and its scale, as an operand of their own. */
    const moebit_operand single = {
        format,
        MOEBIT_SCALE_LAYOUT_LINEAR,
        1,
        slab + shape.code_offset(row_in_group(place), k * shape.row_bytes() / shape.cols()),
        0,
        slab + shape.code_bytes() + scale_word_offset(row_in_group(place)) + k / shape.block,
        0};
    return moebit_operand_factor(&single, reading, 0, k % packing);
}

__device__ inline float slab_interval_scale(const moebit_matrices &matrices, int64_t expert,
                                            int64_t row, int64_t col)
{
    if (matrices.plain.format != MOEBIT_FORMAT_FP8_BLOCK)
        return 1;
    constexpr slab_shape shape(MOEBIT_FORMAT_FP8_BLOCK);
    const row_place place = place_of(matrices.rows, matrices.gated, row);
    return *reinterpret_cast<const float *>(
        static_cast<const uint8_t *>(matrices.packed) +
        slab_offset(matrices, expert, place.unit / group_units, col / shape.cols()) +
        shape.code_bytes() + scale_word_offset(row_in_group(place)));
}

} // namespace moebit::blackwell

#endif
