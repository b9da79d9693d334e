/* Reading the packed NVFP4 weights of cpu/nvfp4.h. */
#ifndef MOEBIT_CPU_STRIP_H
#define MOEBIT_CPU_STRIP_H

#include "cpu/kernels/simd.h"
#include "cpu/nvfp4.h"

/* As many as the registers hold once a block is unpacked. */
#if defined(MOEBIT_KERNELS_AVX512)
#define STRIP_VECTORS 4
#elif defined(MOEBIT_KERNELS_AVX2)
#define STRIP_VECTORS 2
#else
#define STRIP_VECTORS 1
#endif

#define STRIP_ROWS (STRIP_VECTORS * LANES)

/* A chunk of a strip, from some vector of its rows on. */
typedef struct weight_chunk {
    const uint8_t *scales, *codes;
} weight_chunk;

INLINE const uint8_t *strip_of(const moebit_matrices *matrices, int64_t expert, int64_t row)
{
    return (const uint8_t *)matrices->packed +
           moebit_strip_offset(STRIP_ROWS, matrices, expert, row);
}

INLINE weight_chunk weight_chunk_at(const uint8_t *strip, moebit_chunk_place place)
{
    return (weight_chunk){strip + place.scales, strip + place.codes};
}

INLINE weight_chunk weight_vector(weight_chunk weights, int64_t vector)
{
    return (weight_chunk){weights.scales + vector * LANES,
                          weights.codes + vector * LANES * MOEBIT_WORD_BYTES};
}

/* S times `powers` of two. A NaN gives 480 * 512. */
INLINE vfloat weight_scales(weight_chunk weights, int64_t block, vfloat powers)
{
    const vint packed = v_load_u8(weights.scales + block * STRIP_ROWS);
    return (vfloat)((packed << MOEBIT_PACKED_SCALE_SHIFT) + (vint)powers);
}

INLINE vint weight_word(weight_chunk weights, int64_t block, int word)
{
    return vi_load(weights.codes + (2 * block + word) * STRIP_ROWS * MOEBIT_WORD_BYTES);
}

#endif
