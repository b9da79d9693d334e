/* Reading the packed weights of cpu/strips.h. */
#ifndef MOEBIT_CPU_STRIP_H
#define MOEBIT_CPU_STRIP_H

#include "cpu/kernels/formats.h"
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
    const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, matrices);
    return (const uint8_t *)matrices->packed + moebit_strip_offset(&layout, matrices, expert, row);
}

INLINE weight_chunk weight_chunk_at(const uint8_t *strip, moebit_chunk_place place)
{
    return (weight_chunk){strip + place.scales, strip + place.codes};
}

/* The two readers below index a chunk. */

INLINE vint weight_word(weight_chunk weights, int64_t word, int vector)
{
    return vi_load(weights.codes + (word * STRIP_ROWS + vector * LANES) * MOEBIT_WORD_BYTES);
}

INLINE vint weight_scale_bytes(weight_chunk weights, int64_t block, int vector)
{
    return v_load_u8(weights.scales + block * STRIP_ROWS + vector * LANES);
}

/* What multiplies the elements of a block, or 1. A NaN byte gives 480 or infinity. */
INLINE vfloat weight_scale(moebit_scales_type type, weight_chunk weights, int64_t block, int vector)
{
    switch (type) {
    case MOEBIT_SCALES_E4M3:
        return (vfloat)((weight_scale_bytes(weights, block, vector) << MOEBIT_PACKED_SCALE_SHIFT) +
                        (vint)v_all(0x1p-9f));
    case MOEBIT_SCALES_E8M0:
        return (vfloat)vi_max(weight_scale_bytes(weights, block, vector) << 23,
                              (vint)v_all(0x1p-127f));
    case MOEBIT_SCALES_BF16:
        return v_bf16_decode(
            v_load_u16(weights.scales + 2 * (block * STRIP_ROWS + vector * LANES)));
    case MOEBIT_SCALES_F16:
        return v_f16_decode(v_load_u16(weights.scales + 2 * (block * STRIP_ROWS + vector * LANES)));
    case MOEBIT_SCALES_F32: /* these multiply sums */
    case MOEBIT_SCALES_NONE:
        break;
    }
    return v_all(1);
}

/* The scales of fp8_block at element k of a row. */
INLINE vfloat weight_interval_scale(const moebit_strip_layout *layout, const uint8_t *strip,
                                    int64_t k, int vector)
{
    const uint8_t *scales = strip + moebit_chunk_at(layout, k / MOEBIT_CHUNK).scales;
    return (vfloat)vi_load((const float *)scales +
                           k % MOEBIT_CHUNK / MOEBIT_FP8_BLOCK * STRIP_ROWS + vector * LANES);
}

/* Memory delivers at its full rate only when asked this far ahead. */
#define AHEAD_BYTES 12288

#endif
