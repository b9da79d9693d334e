/* 32 columns of a packed chunk, read with few loads and moved to where lane 0 has them, so that
 * each element's place is a constant. */
#ifndef MOEBIT_CUDA_PIECES_CUH
#define MOEBIT_CUDA_PIECES_CUH

#include "cuda/packed.cuh"

namespace moebit
{

constexpr int piece_cols = 32;

/* Of one row, from column `first` of a chunk. */
struct row_piece {
    const packing layout;
    uint4 words[MOEBIT_WARP + 4];
    int own_half;
    float scales[piece_cols / step_cols];

    __device__ __forceinline__ row_piece(packing known, const uint8_t *chunk, row_place place,
                                         int first, bool in_shared = false)
        : layout(known), scales{chunk_block_scale(known, chunk, place, first),
                                chunk_block_scale(known, chunk, place, first + step_cols)}
    {
        const int half = place.half;
        place.half = 0;
        const auto *from = reinterpret_cast<const uint4 *>(
            chunk + (has_nibbles(layout) ? code_word_offset(place.strip, 4 * place.line, 0)
                                         : element_offset(layout, place, first)));
#pragma unroll
        for (int i = 0; i < (layout == packing::bf16 ? 8 : 4); i++) {
            const int at = i / 4 * MOEBIT_WARP + i % 4;
            uint4 bits = in_shared ? from[at] : __ldg(from + at);
            if (has_nibbles(layout) && first != 0)
                bits = {bits.z, bits.w, 0, 0};
            if (layout == packing::mxfp8)
                bits = {bits.x >> 8 * half, bits.y >> 8 * half, bits.z >> 8 * half,
                        bits.w >> 8 * half};
            if ((layout == packing::bf16 || layout == packing::fp8) && half != 0)
                bits = {bits.y, 0, bits.w, 0};
            words[at] = bits;
        }
        own_half = has_nibbles(layout) ? half : 0; /* their halves share a word in no simple way */
    }

    __device__ __forceinline__ float element(int k) const
    {
        return chunk_element(layout, reinterpret_cast<const uint8_t *>(words), {0, 0, 0, own_half},
                             k);
    }
};

/* A lane's share of one strip: four pairs of neighbouring columns, for each of its two rows. */
struct lane_piece {
    static constexpr int pairs = 4;
    const packing layout;
    uint4 words[MOEBIT_WARP + 1];

    /* The first of a pair, in the lane that is `lane` % 4 of its line. */
    static __device__ __forceinline__ int column(packing layout, int lane, int pair)
    {
        return pair / 2 * step_cols +
               (layout == packing::fp8 ? 4 * lane + pair % 2 * 2 : 2 * lane + pair % 2 * 8);
    }

    __device__ __forceinline__ lane_piece(packing known, const uint8_t *chunk, int strip, int first)
        : layout(known)
    {
        const int lane = lane_index();
        if (has_nibbles(layout)) {
            const uint2 bits = __ldg(reinterpret_cast<const uint2 *>(
                chunk + code_word_offset(strip, lane, first / step_cols)));
            words[0] = {bits.x, bits.y, 0, 0};
            return;
        }
        const auto *from = reinterpret_cast<const uint4 *>(
            chunk + element_offset(layout, {0, strip, 0, 0}, first));
        words[0] = __ldg(from + lane);
        if (layout == packing::bf16)
            words[MOEBIT_WARP] = __ldg(from + MOEBIT_WARP + lane);
    }

    __device__ __forceinline__ float element(int half, int pair, int second) const
    {
        return chunk_element(layout, reinterpret_cast<const uint8_t *>(words), {0, 0, 0, half},
                             column(layout, 0, pair) + second);
    }
};

} // namespace moebit

#endif
