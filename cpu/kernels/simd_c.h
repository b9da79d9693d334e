/* The primitives of simd.h without intrinsics: loops over lanes, which compilers turn into one
 * instruction where the processor has it. */
#ifndef MOEBIT_CPU_SIMD_C_H
#define MOEBIT_CPU_SIMD_C_H

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(FP_FAST_FMA)
#define FAST_FMA 1
#else
#define FAST_FMA 0
#endif

INLINE vfloat v_min(vfloat a, vfloat b)
{
    return (vfloat)(((a < b) & (vint)a) | (~(a < b) & (vint)b));
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return (vfloat)(((a > b) & (vint)a) | (~(a > b) & (vint)b));
}

INLINE vdouble vd_min(vdouble a, vdouble b)
{
    for (int i = 0; i < LANES / 2; i++)
        a[i] = a[i] < b[i] ? a[i] : b[i];
    return a;
}

INLINE vdouble vd_max(vdouble a, vdouble b)
{
    for (int i = 0; i < LANES / 2; i++)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

INLINE vint vi_min(vint a, vint b)
{
    return ((a < b) & a) | (~(a < b) & b);
}

INLINE vint vi_max(vint a, vint b)
{
    return ((a > b) & a) | (~(a > b) & b);
}

INLINE vint vi_abs(vint x)
{
    return vi_max(x, (vint)(0 - (vuint)x));
}

INLINE vbyte vb_max(vbyte a, vbyte b)
{
    for (int i = 0; i < 4 * LANES; i++)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

INLINE vbyte vb_excess(vbyte a, vbyte b)
{
    return vb_max(a, b) - b;
}

INLINE vfloat v_interleave(vfloat x)
{
    vfloat mixed;
    for (int i = 0; i < LANES; i++)
        mixed[i] = x[i % 2 * LANES / 2 + i / 2];
    return mixed;
}

INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    vfloat sum;
    for (int i = 0; i < LANES; i++)
        sum[i] = fmaf(a[i], b[i], c[i]);
    return sum;
}

INLINE vfloat v_mul_add(vfloat a, vfloat b, vfloat c)
{
    return FAST_FMA ? v_fma(a, b, c) : a * b + c;
}

INLINE vdouble vd_mul_add(vdouble a, vdouble b, vdouble c)
{
    if (!FAST_FMA)
        return a * b + c;
    vdouble sum;
    for (int i = 0; i < LANES / 2; i++)
        sum[i] = fma(a[i], b[i], c[i]);
    return sum;
}

/* For magnitudes below 2^52, infinities and NaN. */
INLINE vdouble vd_trunc(vdouble x)
{
#if defined(__SSE4_1__) || defined(__aarch64__)
    for (int i = 0; i < LANES / 2; i++)
        x[i] = trunc(x[i]);
    return x;
#else
    const vdouble magnitude = (vdouble)((vlong)x & INT64_MAX);
    const vdouble nearest = (magnitude + 0x1p52) - 0x1p52;
    const vdouble one = (vdouble){0} + 1;
    const vdouble below = nearest - (vdouble)((vlong)(nearest > magnitude) & (vlong)one);
    return (vdouble)((vlong)below | ((vlong)x & INT64_MIN));
#endif
}

INLINE bool v_any(vint x)
{
    int32_t all = 0;
    for (int i = 0; i < LANES; i++)
        all |= x[i];
    return all < 0;
}

INLINE vdouble v_widen(vfloat x, int half)
{
    vdouble wide;
    for (int i = 0; i < LANES / 2; i++)
        wide[i] = x[half * LANES / 2 + i];
    return wide;
}

INLINE vfloat v_narrow(vdouble lower, vdouble upper)
{
    vfloat x;
    for (int i = 0; i < LANES / 2; i++) {
        x[i] = (float)lower[i];
        x[LANES / 2 + i] = (float)upper[i];
    }
    return x;
}

INLINE vlong vi_widen(vint x, int half)
{
    vlong wide;
    for (int i = 0; i < LANES / 2; i++)
        wide[i] = x[half * LANES / 2 + i];
    return wide;
}

INLINE vfloat v_from_longs(vlong lower, vlong upper)
{
    vfloat x;
    for (int i = 0; i < LANES / 2; i++) {
        x[i] = (float)lower[i];
        x[LANES / 2 + i] = (float)upper[i];
    }
    return x;
}

typedef uint8_t lanes_u8 __attribute__((vector_size(LANES)));
typedef uint16_t lanes_u16 __attribute__((vector_size(2 * LANES)));

INLINE vint v_load_u8(const void *memory)
{
    lanes_u8 x;
    memcpy(&x, memory, sizeof x);
    return __builtin_convertvector(__builtin_convertvector(x, lanes_u16), vint);
}

INLINE vint v_load_u16(const void *memory)
{
    lanes_u16 x;
    memcpy(&x, memory, sizeof x);
    return __builtin_convertvector(x, vint);
}

INLINE void v_store_u8(void *memory, vint x)
{
    const lanes_u8 narrow =
        __builtin_convertvector(__builtin_convertvector(x, lanes_u16), lanes_u8);
    memcpy(memory, &narrow, sizeof narrow);
}

INLINE void v_store_u16(void *memory, vint x)
{
    const lanes_u16 narrow = __builtin_convertvector(x, lanes_u16);
    memcpy(memory, &narrow, sizeof narrow);
}

#define FOUR_OTHER(i) (i), (i) + 2, (i) + 4, (i) + 6
#if LANES == 4
#define EVERY_OTHER(i) FOUR_OTHER(i)
#elif LANES == 8
#define EVERY_OTHER(i) FOUR_OTHER(i), FOUR_OTHER((i) + 8)
#else
#define EVERY_OTHER(i) \
    FOUR_OTHER(i), FOUR_OTHER((i) + 8), FOUR_OTHER((i) + 16), FOUR_OTHER((i) + 24)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, first) __builtin_shufflevector(a, b, EVERY_OTHER(first))
#else
#define SHUFFLE(a, b, first) __builtin_shuffle(a, b, (vint){EVERY_OTHER(first)})
#endif

INLINE vint v_evens(vint a, vint b)
{
    return SHUFFLE(a, b, 0);
}

INLINE vint v_odds(vint a, vint b)
{
    return SHUFFLE(a, b, 1);
}

INLINE vint vi_look_up(const int32_t *table, vint index)
{
    for (int i = 0; i < LANES; i++)
        index[i] = table[index[i] & 7];
    return index;
}

INLINE void v_quadratics(const moebit_quadratic *table, vint row, vint fields[4])
{
    moebit_quadratic rows[LANES];
    for (int i = 0; i < LANES; i++)
        rows[i] = table[row[i]];
    vint x[4];
    memcpy(x, rows, sizeof x);
    const vint evens[2] = {v_evens(x[0], x[1]), v_evens(x[2], x[3])};
    const vint odds[2] = {v_odds(x[0], x[1]), v_odds(x[2], x[3])};
    fields[0] = v_evens(evens[0], evens[1]);
    fields[1] = v_evens(odds[0], odds[1]);
    fields[2] = v_odds(evens[0], evens[1]);
    fields[3] = v_odds(odds[0], odds[1]);
}

#endif
