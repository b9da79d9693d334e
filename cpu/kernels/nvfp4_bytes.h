/* NVFP4 elements as bytes, for x86, which multiplies unsigned bytes by signed ones. Weights are
 * raised by 12 to be unsigned, and a sum starts from the value that takes this back out. */
#ifndef MOEBIT_CPU_NVFP4_BYTES_H
#define MOEBIT_CPU_NVFP4_BYTES_H

#include "cpu/kernels/simd.h"

#define RAISE 12

typedef struct token_block {
    int32_t parts[4]; /* the even elements, then the odd ones */
    int32_t start;
    float scale;
} token_block;

INLINE __m128i raised_elements(void)
{
    return _mm_add_epi8(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
                        _mm_set1_epi8(RAISE));
}

/* Returns -12 times the sum of the elements. */
INLINE int32_t unpack_token_bytes(const uint8_t *codes, token_block *token)
{
    const __m128i pairs = _mm_loadl_epi64((const void *)codes);
    const __m128i nibbles =
        _mm_and_si128(_mm_unpacklo_epi64(pairs, _mm_srli_epi16(pairs, 4)), _mm_set1_epi8(0xF));
    const __m128i raised = _mm_shuffle_epi8(raised_elements(), nibbles);
    _mm_storeu_si128((void *)token->parts, _mm_sub_epi8(raised, _mm_set1_epi8(RAISE)));
    const __m128i halves = _mm_sad_epu8(raised, _mm_setzero_si128());
    const int32_t sum = _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_srli_si128(halves, 8)));
    return -RAISE * (sum - 16 * RAISE);
}

#endif
