/* The block product of nvfp4.h with AVX2: four vpmaddubsw for 8 rows. The vpmaddwd that adds each
 * row's two 16-bit sums applies its scale as well. */
#ifndef MOEBIT_CPU_NVFP4_AVX2_H
#define MOEBIT_CPU_NVFP4_AVX2_H

#include "cpu/kernels/nvfp4_bytes.h"

#define MAX_SPREAD 14 /* so that a scale fits a signed 16-bit number */

typedef struct weight_block {
    vint parts[4];
    __m256i scale; /* in both halves of a lane */
} weight_block;

INLINE void unpack_token(const uint8_t *codes, token_block *token)
{
    token->start = unpack_token_bytes(codes, token) & 0xFFFF;
}

INLINE weight_block unpack_weights(vint first, vint second, vfloat scale)
{
    const __m256i table = _mm256_broadcastsi128_si256(raised_elements());
    const vint nibbles = vi_all(0x0F0F0F0F), whole = v_to_int(scale);
    return (weight_block){{(vint)_mm256_shuffle_epi8(table, (__m256i)(first & nibbles)),
                           (vint)_mm256_shuffle_epi8(table, (__m256i)(second & nibbles)),
                           (vint)_mm256_shuffle_epi8(table, (__m256i)(first >> 4 & nibbles)),
                           (vint)_mm256_shuffle_epi8(table, (__m256i)(second >> 4 & nibbles))},
                          (__m256i)(whole | vi_shift_left(whole, 16))};
}

/* Adds the 16 products of raised weights and signed bytes, times 256^limb. */
INLINE vuint add_byte_products(vuint total, const weight_block *weights, const int32_t *parts,
                               int limb)
{
    __m256i sum = _mm256_setzero_si256();
    UNROLLED
    for (int i = 0; i < 4; i++)
        sum = _mm256_add_epi16(
            sum, _mm256_maddubs_epi16((__m256i)weights->parts[i], _mm256_set1_epi32(parts[i])));
    const vuint whole = (vuint)_mm256_madd_epi16(sum, _mm256_set1_epi16(limb > 0 ? 256 : 1));
    return total + (limb > 1 ? whole << 8 : whole);
}

INLINE vfloat block_product(const weight_block *weights, const token_block *token)
{
    __m256i sum = _mm256_set1_epi32(token->start);
    UNROLLED
    for (int i = 0; i < 4; i++)
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16((__m256i)weights->parts[i],
                                                         _mm256_set1_epi32(token->parts[i])));
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(sum, weights->scale));
}

#endif
