/* The block product of nvfp4.h with VNNI: four vpdpbusd for 16 rows. */
#ifndef MOEBIT_CPU_NVFP4_AVX512_H
#define MOEBIT_CPU_NVFP4_AVX512_H

#include "cpu/kernels/nvfp4_bytes.h"

#define MAX_SPREAD MOEBIT_TOP_UNIT /* any */

/* Integers added to the bits of this float add to its value, which saves a conversion. */
#define INTEGER_BASE 0x1.8p23f

typedef struct weight_block {
    vint parts[4];
    vfloat scale, minus_base;
} weight_block;

INLINE void unpack_token(const uint8_t *codes, token_block *token)
{
    token->start = (int32_t)moebit_bits(INTEGER_BASE) + unpack_token_bytes(codes, token);
}

INLINE weight_block unpack_weights(vint first, vint second, vfloat scale)
{
    const __m512i table = _mm512_broadcast_i32x4(raised_elements());
    const vint nibbles = vi_all(0x0F0F0F0F);
    return (weight_block){{(vint)_mm512_shuffle_epi8(table, (__m512i)(first & nibbles)),
                           (vint)_mm512_shuffle_epi8(table, (__m512i)(second & nibbles)),
                           (vint)_mm512_shuffle_epi8(table, (__m512i)(first >> 4 & nibbles)),
                           (vint)_mm512_shuffle_epi8(table, (__m512i)(second >> 4 & nibbles))},
                          scale,
                          scale * -INTEGER_BASE};
}

/* Adds the 16 products of raised weights and signed bytes, times 256^limb. */
INLINE vuint add_byte_products(vuint total, const weight_block *weights, const int32_t *parts,
                               int limb)
{
    __m512i sum = limb > 0 ? _mm512_setzero_si512() : (__m512i)total;
    UNROLLED
    for (int i = 0; i < 4; i++)
        sum = _mm512_dpbusd_epi32(sum, (__m512i)weights->parts[i], _mm512_set1_epi32(parts[i]));
    return limb > 0 ? total + ((vuint)sum << 8 * limb) : (vuint)sum;
}

INLINE vfloat block_product(const weight_block *weights, const token_block *token)
{
    const vuint sum = add_byte_products((vuint)vi_all(token->start), weights, token->parts, 0);
    return v_fma((vfloat)sum, weights->scale, weights->minus_base);
}

#endif
