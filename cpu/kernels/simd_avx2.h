/* The primitives of simd.h in AVX2. */
#ifndef MOEBIT_CPU_SIMD_AVX2_H
#define MOEBIT_CPU_SIMD_AVX2_H

#include <immintrin.h>

INLINE vfloat v_min(vfloat a, vfloat b)
{
    return _mm256_min_ps(a, b);
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return _mm256_max_ps(a, b);
}

INLINE vdouble vd_min(vdouble a, vdouble b)
{
    return _mm256_min_pd(a, b);
}

INLINE vdouble vd_max(vdouble a, vdouble b)
{
    return _mm256_max_pd(a, b);
}

INLINE vint vi_min(vint a, vint b)
{
    return (vint)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

INLINE vint vi_max(vint a, vint b)
{
    return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE vint vi_abs(vint x)
{
    return (vint)_mm256_abs_epi32((__m256i)x);
}

INLINE vbyte vb_max(vbyte a, vbyte b)
{
    return (vbyte)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

INLINE vbyte vb_excess(vbyte a, vbyte b)
{
    return (vbyte)_mm256_subs_epu8((__m256i)a, (__m256i)b);
}

INLINE vfloat v_interleave(vfloat x)
{
    return _mm256_permutevar8x32_ps(x, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE vfloat v_trunc(vfloat x)
{
    return _mm256_round_ps(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vfloat v_mul_add(vfloat a, vfloat b, vfloat c)
{
    return v_fma(a, b, c);
}

INLINE vdouble vd_mul_add(vdouble a, vdouble b, vdouble c)
{
    return _mm256_fmadd_pd(a, b, c);
}

INLINE vdouble vd_trunc(vdouble x)
{
    return _mm256_round_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

INLINE bool v_any(vint x)
{
    return _mm256_movemask_ps((__m256)x) != 0;
}

INLINE vdouble v_widen(vfloat x, int half)
{
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
}

INLINE vdouble vd_from_int(vint x, int half)
{
    return _mm256_cvtepi32_pd(half ? _mm256_extracti128_si256((__m256i)x, 1)
                                   : _mm256_castsi256_si128((__m256i)x));
}

INLINE vfloat v_narrow(vdouble lower, vdouble upper)
{
    return _mm256_set_m128(_mm256_cvtpd_ps(upper), _mm256_cvtpd_ps(lower));
}

INLINE vlong vi_widen(vint x, int half)
{
    return (vlong)_mm256_cvtepi32_epi64(half ? _mm256_extracti128_si256((__m256i)x, 1)
                                             : _mm256_castsi256_si128((__m256i)x));
}

/* AVX2 has no such conversion. An integer below 2^51 adds to the bits of 1.5 * 2^52 exactly. */
INLINE vfloat v_from_longs(vlong lower, vlong upper)
{
    const int64_t half_range = (int64_t)1 << 51, base = 0x4338000000000000;
    const __m256i high_bits =
        (__m256i)(((lower + half_range) | (upper + half_range)) & -2 * half_range);
    if (_mm256_testz_si256(high_bits, high_bits))
        return v_narrow((vdouble)(lower + base) - 0x1.8p52, (vdouble)(upper + base) - 0x1.8p52);
    return (vfloat){(float)lower[0], (float)lower[1], (float)lower[2], (float)lower[3],
                    (float)upper[0], (float)upper[1], (float)upper[2], (float)upper[3]};
}

INLINE vint v_load_u8(const void *memory)
{
    return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64(memory));
}

INLINE vint v_load_u16(const void *memory)
{
    return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(memory));
}

INLINE __m128i pack_u16(vint x)
{
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                            _mm256_extracti128_si256((__m256i)x, 1));
}

INLINE void v_store_u8(void *memory, vint x)
{
    _mm_storel_epi64(memory, _mm_packus_epi16(pack_u16(x), pack_u16(x)));
}

INLINE void v_store_u16(void *memory, vint x)
{
    _mm_storeu_si128(memory, pack_u16(x));
}

INLINE vint v_evens(vint a, vint b)
{
    return (vint)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88),
                                       0xD8);
}

INLINE vint v_odds(vint a, vint b)
{
    return (vint)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xDD),
                                       0xD8);
}

INLINE vint vi_look_up(const int32_t *table, vint index)
{
    return (vint)_mm256_permutevar8x32_epi32(_mm256_loadu_si256((const void *)table),
                                             (__m256i)index);
}

/* Transposes the 4 x 4 values in each half of the vectors. */
INLINE void transpose_halves(const __m256i rows[4], vint cols[4])
{
    const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    cols[0] = (vint)_mm256_unpacklo_epi64(low01, low23);
    cols[1] = (vint)_mm256_unpackhi_epi64(low01, low23);
    cols[2] = (vint)_mm256_unpacklo_epi64(high01, high23);
    cols[3] = (vint)_mm256_unpackhi_epi64(high01, high23);
}

/* For v_transpose(), whose rounds would cross the halves three times as often. */
INLINE void transpose_square(vint x[LANES])
{
    __m256i rows[LANES];
    UNROLLED
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2x128_si256((__m256i)x[i], (__m256i)x[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2x128_si256((__m256i)x[i], (__m256i)x[i + 4], 0x31);
    }
    transpose_halves(rows, x);
    transpose_halves(rows + 4, x + 4);
}

INLINE void v_quadratics(const moebit_quadratic *table, vint row, vint fields[4])
{
    const volatile vint index = row; /* loads are faster than taking lanes from a register */
    __m256i rows[4];
    UNROLLED
    for (int i = 0; i < 4; i++)
        rows[i] =
            _mm256_loadu2_m128i((const void *)&table[index[i + 4]], (const void *)&table[index[i]]);
    transpose_halves(rows, fields);
}

#endif
