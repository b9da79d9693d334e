/* The primitives of simd.h in AVX-512. */
#ifndef MOEBIT_CPU_SIMD_AVX512_H
#define MOEBIT_CPU_SIMD_AVX512_H

#include <immintrin.h>

INLINE vfloat v_min(vfloat a, vfloat b)
{
    return _mm512_min_ps(a, b);
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return _mm512_max_ps(a, b);
}

INLINE vdouble vd_min(vdouble a, vdouble b)
{
    return _mm512_min_pd(a, b);
}

INLINE vdouble vd_max(vdouble a, vdouble b)
{
    return _mm512_max_pd(a, b);
}

INLINE vint vi_min(vint a, vint b)
{
    return (vint)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

INLINE vint vi_max(vint a, vint b)
{
    return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE vint vi_abs(vint x)
{
    return (vint)_mm512_abs_epi32((__m512i)x);
}

INLINE vbyte vb_max(vbyte a, vbyte b)
{
    return (vbyte)_mm512_max_epu8((__m512i)a, (__m512i)b);
}

INLINE vbyte vb_excess(vbyte a, vbyte b)
{
    return (vbyte)_mm512_subs_epu8((__m512i)a, (__m512i)b);
}

INLINE vfloat v_interleave(vfloat x)
{
    return _mm512_permutexvar_ps(
        (__m512i)(vint){0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15}, x);
}

INLINE vfloat v_trunc(vfloat x)
{
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vfloat v_mul_add(vfloat a, vfloat b, vfloat c)
{
    return v_fma(a, b, c);
}

INLINE vdouble vd_mul_add(vdouble a, vdouble b, vdouble c)
{
    return _mm512_fmadd_pd(a, b, c);
}

INLINE vdouble vd_trunc(vdouble x)
{
    return _mm512_roundscale_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

INLINE bool v_any(vint x)
{
    return _mm512_movepi32_mask((__m512i)x) != 0;
}

INLINE vdouble v_widen(vfloat x, int half)
{
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x));
}

INLINE vdouble vd_from_int(vint x, int half)
{
    return _mm512_cvtepi32_pd(half ? _mm512_extracti32x8_epi32((__m512i)x, 1)
                                   : _mm512_castsi512_si256((__m512i)x));
}

INLINE vfloat v_narrow(vdouble lower, vdouble upper)
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(lower)),
                              _mm512_cvtpd_ps(upper), 1);
}

INLINE vlong vi_widen(vint x, int half)
{
    return (vlong)_mm512_cvtepi32_epi64(half ? _mm512_extracti32x8_epi32((__m512i)x, 1)
                                             : _mm512_castsi512_si256((__m512i)x));
}

INLINE vfloat v_from_longs(vlong lower, vlong upper)
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtepi64_ps((__m512i)lower)),
                              _mm512_cvtepi64_ps((__m512i)upper), 1);
}

INLINE vint v_load_u8(const void *memory)
{
    return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128(memory));
}

INLINE vint v_load_u16(const void *memory)
{
    return (vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(memory));
}

INLINE void v_store_u8(void *memory, vint x)
{
    _mm_storeu_si128(memory, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE void v_store_u16(void *memory, vint x)
{
    _mm256_storeu_si256(memory, _mm512_cvtepi32_epi16((__m512i)x));
}

#define EVEN_LANES ((vint){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30})

INLINE vint v_evens(vint a, vint b)
{
    return (vint)_mm512_permutex2var_epi32((__m512i)a, (__m512i)EVEN_LANES, (__m512i)b);
}

INLINE vint v_odds(vint a, vint b)
{
    return (vint)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(EVEN_LANES + 1), (__m512i)b);
}

INLINE vint vi_look_up(const int32_t *table, vint index)
{
    const __m512i twice = _mm512_broadcast_i32x8(_mm256_loadu_si256((const void *)table));
    return (vint)_mm512_permutexvar_epi32((__m512i)index, twice);
}

INLINE void v_quadratics(const moebit_quadratic *table, vint row, vint fields[4])
{
    const volatile vint index = row; /* loads are faster than taking lanes from a register */
    __m512i rows[4];
    UNROLLED
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)&table[index[i]]));
        UNROLLED
        for (int quarter = 1; quarter < 4; quarter++)
            rows[i] = _mm512_mask_broadcast_i32x4(
                rows[i], (__mmask16)(0xF << 4 * quarter),
                _mm_loadu_si128((const void *)&table[index[i + 4 * quarter]]));
    }
    const __m512i low01 = _mm512_unpacklo_epi32(rows[0], rows[1]);
    const __m512i low23 = _mm512_unpacklo_epi32(rows[2], rows[3]);
    const __m512i high01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
    const __m512i high23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
    fields[0] = (vint)_mm512_unpacklo_epi64(low01, low23);
    fields[1] = (vint)_mm512_unpackhi_epi64(low01, low23);
    fields[2] = (vint)_mm512_unpacklo_epi64(high01, high23);
    fields[3] = (vint)_mm512_unpackhi_epi64(high01, high23);
}

#endif
