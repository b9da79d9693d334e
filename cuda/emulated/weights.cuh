/* A warp's unit of weights, in the layout of packed.cuh or in a Blackwell's slabs. Both deal rows
 * alike, so only the place of an element differs. */
#ifndef MOEBIT_CUDA_EMULATED_WEIGHTS_CUH
#define MOEBIT_CUDA_EMULATED_WEIGHTS_CUH

#include "cuda/blackwell/slabs.cuh"
#include "cuda/pieces.cuh"

namespace moebit::emulated
{

__device__ inline int unit_in_group()
{
    return static_cast<int>(threadIdx.x) / MOEBIT_WARP;
}

/* 32 columns of the unit. */
struct weight_piece {
    packing layout;
    bool in_slab, padded;
    const uint8_t *chunk; /* the unit's, or its group's slab */
    int in_chunk;         /* the first column there */

    /* For a constant layout, so that those which no slab has get no code for one. */
    __device__ __forceinline__ bool is_slab(packing known) const
    {
        return !is_int4(known) && in_slab;
    }
};

/* One row of a piece in a slab. */
class slab_row
{
    const packing layout;
    const blackwell::slab_shape shape;
    const uint8_t *codes, *scales;

    __device__ __forceinline__ int byte_of(int k) const
    {
        return k * shape.row_bytes() / shape.cols();
    }

  public:
    __device__ __forceinline__ slab_row(packing known, const weight_piece &at, row_place place)
        : layout(known), shape(format_of(known))
    {
        place.unit = unit_in_group();
        const int row = blackwell::row_in_group(place), byte = byte_of(at.in_chunk);
        constexpr blackwell::slab_shape padded(MOEBIT_FORMAT_MXFP4, true);
        codes = at.chunk + (layout == packing::mxfp4 && at.padded ? padded.code_offset(row, byte)
                                                                  : shape.code_offset(row, byte));
        scales = at.chunk + shape.code_bytes() + blackwell::scale_word_offset(row) +
                 (chunk_blocks(layout) == 0 ? 0 : at.in_chunk / shape.block);
    }

    /* The columns k and k + 1, for an even k. */
    __device__ __forceinline__ float2 pair(unsigned k) const
    {
        const uint8_t *from = codes + shape.code_offset(0, byte_of(k % piece_cols));
        if (is_fp4(layout)) {
            const uint32_t byte = __ldg(from), both = (byte | byte << 12) & 0x000F000Fu;
            const uint32_t small = spread_codes(place_codes(both, 1), 1);
            return {moebit_bf16_decode(small & 0xFFFF) * 0x1p126f,
                    moebit_bf16_decode(small >> 16) * 0x1p126f};
        }
        if (layout == packing::bf16) {
            const ushort2 both = __ldg(reinterpret_cast<const ushort2 *>(from));
            return {moebit_bf16_decode(both.x), moebit_bf16_decode(both.y)};
        }
        const uchar2 both = __ldg(reinterpret_cast<const uchar2 *>(from));
        return {moebit_e4m3_decode(both.x), moebit_e4m3_decode(both.y)};
    }

    __device__ __forceinline__ float block_scale(int k) const
    {
        if (chunk_blocks(layout) == 0)
            return 1;
        const uint8_t byte = __ldg(scales + k / shape.block);
        return layout == packing::nvfp4 ? moebit_e4m3_decode(byte) : moebit_e8m0_decode(byte);
    }

    /* Of block FP8. */
    __device__ __forceinline__ float interval_scale() const
    {
        return __ldg(reinterpret_cast<const float *>(scales));
    }
};

class unit_weights
{
    const moebit_matrices &matrices;
    const packing layout;
    const bool in_slabs;
    int width_bits, unit_bytes; /* of a chunk or slab; a unit counts for a quarter of its group */
    const uint8_t *chunks;      /* that quarter of the first */

    __device__ __forceinline__ const uint8_t *chunk_of(int k) const
    {
        return chunks + int64_t{k >> width_bits} * (group_units * unit_bytes);
    }

  public:
    __device__ __forceinline__ unit_weights(const moebit_matrices &all, bool slabs, int64_t expert,
                                            int64_t unit)
        : matrices(all), layout(packing_of(all)), in_slabs(slabs)
    {
        const blackwell::slab_shape slab(all);
        width_bits = __ffs(in_slabs ? slab.cols() : chunk_width(layout)) - 1;
        unit_bytes = in_slabs ? slab.bytes() / group_units : unit_chunk_bytes(layout);
        chunks = in_slabs ? static_cast<const uint8_t *>(all.packed) +
                                blackwell::slab_offset(all, expert, unit / group_units, 0) +
                                unit_in_group() * unit_bytes
                          : chunk_at(all, expert, unit, 0);
    }

    __device__ __forceinline__ void prefetch(int k) const
    {
        if (128 * lane_index() < unit_bytes)
            prefetch_to_l2(chunk_of(k) + 128 * lane_index());
    }

    __device__ __forceinline__ weight_piece piece_at(int k) const
    {
        return {layout, in_slabs, blackwell::is_padded(matrices),
                chunk_of(k) - (in_slabs ? unit_in_group() * unit_bytes : 0),
                k & ((1 << width_bits) - 1)};
    }

    /* A strip's rows share it. */
    __device__ __forceinline__ float interval_scale(int k, int strip) const
    {
        const row_place place = {0, strip, 0, 0};
        if (!in_slabs)
            return chunk_interval_scale(layout, chunk_of(k), place);
        return matrices.plain.format == MOEBIT_FORMAT_FP8_BLOCK
                   ? slab_row(packing::fp8, piece_at(k), place).interval_scale()
                   : 1;
    }

    __device__ __forceinline__ bool are_slabs() const
    {
        return in_slabs;
    }
};

} // namespace moebit::emulated

#endif
