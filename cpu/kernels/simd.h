/* Vectors of one register, in the vector extension of GCC and Clang. Every file in this folder is
 * compiled once for each instruction set, and KERNEL() gives its functions that set's suffix.
 *
 * A comparison gives a mask: all ones in the lanes where it holds. */
#ifndef MOEBIT_CPU_SIMD_H
#define MOEBIT_CPU_SIMD_H

#include "common/numerics/approx.h"

#if defined(MOEBIT_KERNELS_AVX512)
#define KERNEL(name) moebit_##name##_avx512
#define LANES 16
#elif defined(MOEBIT_KERNELS_AVX2)
#define KERNEL(name) moebit_##name##_avx2
#define LANES 8
#else
#define KERNEL(name) moebit_##name##_c
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are cut from 32-bit words");

#define LINE_BYTES 64
#define NOT_INLINED static __attribute__((noinline))

#define ROLLED _Pragma("GCC unroll 1")
#ifdef MOEBIT_SANITIZED /* with a check on every access, the copies take minutes to compile */
#define INLINE static inline __attribute__((unused))
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 32")
#endif

/* Compilers regroup long sums of integers, and hoist loads out of loops, until the registers spill.
 * These pin a vector where it is computed, and leave a variable in memory. */
#if defined(MOEBIT_KERNELS_AVX512) || defined(MOEBIT_KERNELS_AVX2)
#define IN_ORDER(x) __asm__("" : "+v"(x))
#else
#define IN_ORDER(x) (void)(x)
#endif
#define IN_MEMORY(x) __asm__("" : "+m"(x))

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));
typedef double vdouble __attribute__((vector_size(4 * LANES))); /* half the lanes */
typedef int16_t vshort __attribute__((vector_size(4 * LANES))); /* twice the lanes */
typedef uint8_t vbyte __attribute__((vector_size(4 * LANES)));
typedef int64_t vlong __attribute__((vector_size(4 * LANES)));

/* Each defines:
 *   v_min, v_max, vd_min, vd_max   which give their second argument if either is NaN
 *   vi_min, vi_max, vi_abs, vb_max, v_fma, vd_trunc, v_any (is any sign bit set?)
 *   v_mul_add, vd_mul_add          fused only if that is faster: for exact products
 *   v_widen, v_narrow              between floats and their two halves as doubles
 *   vi_widen, v_from_longs         likewise for integers; the second rounds once
 *   v_load_u8, v_load_u16, v_store_u8, v_store_u16, for values that fit
 *   vb_excess                      a - b, or 0 if that is negative
 *   v_interleave                   the two halves of a vector, as its even and odd lanes
 *   v_evens, v_odds                of the lanes of two vectors
 *   vi_look_up                     among eight entries, by the low three bits of each lane
 *   v_quadratics                   each lane's table row, as four 32-bit fields
 * The two for x86 also have v_trunc and vd_from_int. */
#if defined(MOEBIT_KERNELS_AVX512)
#include "cpu/kernels/simd_avx512.h"
#elif defined(MOEBIT_KERNELS_AVX2)
#include "cpu/kernels/simd_avx2.h"
#else
#include "cpu/kernels/simd_c.h"
#endif

INLINE vint vi_all(int32_t x)
{
    return (vint){0} + x;
}

INLINE vfloat v_all(float x)
{
    return (vfloat)vi_all((int32_t)moebit_bits(x));
}

INLINE vdouble vd_all(double x)
{
    return (vdouble)((vlong){0} + (int64_t)moebit_double_bits(x));
}

INLINE vint vi_load(const void *memory)
{
    vint x;
    memcpy(&x, memory, sizeof x);
    return x;
}

/* 0, 1, 2, ... */
INLINE vint vi_lanes(void)
{
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vi_load(lanes);
}

INLINE vint vi_select(vint mask, vint yes, vint no)
{
    return (mask & yes) | (~mask & no);
}

INLINE vfloat v_select(vint mask, vfloat yes, vfloat no)
{
    return (vfloat)vi_select(mask, (vint)yes, (vint)no);
}

INLINE vint vi_shift_left(vint x, int bits)
{
    return (vint)((vuint)x << bits);
}

INLINE vlong vl_shift_left(vlong x, vlong bits)
{
    typedef uint64_t vulong __attribute__((vector_size(4 * LANES)));
    return (vlong)((vulong)x << (vulong)bits);
}

/* Fills with zeros. */
INLINE vint vi_shift_right(vint x, int bits)
{
    return (vint)((vuint)x >> bits);
}

INLINE vfloat v_from_int(vint x)
{
    return __builtin_convertvector(x, vfloat);
}

INLINE vint v_to_int(vfloat x)
{
    return __builtin_convertvector(x, vint);
}

INLINE vfloat v_abs(vfloat x)
{
    return (vfloat)((vint)x & INT32_MAX);
}

INLINE vdouble vd_abs(vdouble x)
{
    return (vdouble)((vlong)x & INT64_MAX);
}

INLINE vint v_sign_bit(vfloat x)
{
    return (vint)x & INT32_MIN;
}

INLINE vint v_is_nan(vfloat x)
{
    return (vint)v_abs(x) > (int32_t)MOEBIT_INF_BITS;
}

/* |x| rounded down to a power of two; 0 for a subnormal and infinity for a NaN. */
INLINE vfloat v_power(vfloat x)
{
    return (vfloat)((vint)x & (int32_t)MOEBIT_INF_BITS);
}

INLINE vdouble vd_power(vdouble x)
{
    return (vdouble)((vlong)x & 0x7FF0000000000000);
}

/* 1 / x for a power of two. */
INLINE vfloat v_inverse_power(vfloat x)
{
    return (vfloat)(0x7F000000 - (vint)x);
}

INLINE vdouble vd_inverse_power(vdouble x)
{
    return (vdouble)(0x7FE0000000000000 - (vlong)x);
}

/* Combines all lanes of a variable, which has the result in each of them afterwards. */
#define REDUCE(x, combine)                      \
    for (int left = LANES; left > 1; left /= 2) \
    (x) = combine(v_evens(x, x), v_odds(x, x))

INLINE vint vi_add(vint a, vint b)
{
    return a + b;
}

INLINE vint vi_or(vint a, vint b)
{
    return a | b;
}

/* Moves the even values of x[0] to x[count - 1] to the first half and the odd ones to the second.
 * `count` is a power of two from 2 to 32. */
INLINE void v_deinterleave(vint *x, int count)
{
    vint odds[16];
    UNROLLED
    for (int i = 0; i < count / 2; i++) {
        odds[i] = v_odds(x[2 * i], x[2 * i + 1]);
        x[i] = v_evens(x[2 * i], x[2 * i + 1]);
    }
    UNROLLED
    for (int i = 0; i < count / 2; i++)
        x[count / 2 + i] = odds[i];
}

/* Reads x as LANES groups of `count` consecutive values, and leaves value i of group g in lane g of
 * x[i]. */
INLINE void v_transpose(vint *x, int count)
{
#ifdef MOEBIT_KERNELS_AVX2
    if (count == LANES) {
        transpose_square(x);
        return;
    }
#endif
    const int rounds = __builtin_ctz((unsigned)count);
    UNROLLED
    for (int round = 0; round < rounds; round++)
        v_deinterleave(x, count);
}

/* The inverse: each round rotates the bits of a value's index by one. */
INLINE void v_transpose_back(vint *x, int count)
{
    const int rounds = __builtin_ctz(LANES);
    UNROLLED
    for (int round = 0; round < rounds; round++)
        v_deinterleave(x, count);
}

#endif
