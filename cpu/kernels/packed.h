/* What the methods of the GEMM on packed weights share. packed.c runs them. */
#ifndef MOEBIT_CPU_PACKED_H
#define MOEBIT_CPU_PACKED_H

#include "cpu/kernels/general.h"
#include "cpu/kernels/strip.h"

#define SPAN MOEBIT_SPAN
#define SPAN_VECTORS (SPAN / LANES)
#define PACKED_ROUTES 48  /* in a tile */
#define GROUP 8           /* elements that are decoded together: a word of the narrowest */
#define METHOD_BYTES 256  /* of a method's own tokens, for each span and route */
#define MOST_NORM 0x1p40f /* of the rows that the methods take */

/* A span of a token. All values are BF16 numbers where a model reads them. */
typedef struct token_span {
    union {
        vfloat vectors[SPAN_VECTORS];
        float values[SPAN];
    };
    int16_t exponents[SPAN]; /* of their alignment, times 128; a zero has -127 */
} token_span;

/* A strip and the routes that meet it. */
typedef struct packed_strip {
    const moebit_dot_plan *plan;
    moebit_format format; /* of the weights */
    moebit_strip_layout layout;
    const uint8_t *weights;
    int32_t routes;
    token_span *spans; /* for each span and route */
    void *tokens;      /* the method's own form of them */
    dot_sums (*sums)[STRIP_VECTORS];
} packed_strip;

typedef struct packed_method {
    /* Fills a route's part of `tokens` from its spans; false if it cannot. May be NULL. */
    bool (*start)(const packed_strip *, int32_t route);
    /* Adds elements [first, end) to the chains, and rounds toward zero for a model. */
    void (*extend)(const packed_strip *, int64_t first, int64_t end);
} packed_method;

#define by_doubles KERNEL(by_doubles)
#define by_steps KERNEL(by_steps)
#define exact_by_limbs KERNEL(exact_by_limbs)
#define steps_by_limbs KERNEL(steps_by_limbs)
#define take_step KERNEL(take_step)
extern const packed_method by_doubles, by_steps, exact_by_limbs, steps_by_limbs;

#if defined(MOEBIT_KERNELS_AVX2) || defined(MOEBIT_KERNELS_AVX512)
#define HAS_BYTE_PRODUCTS
#endif

/* The model's step that starts at element k, for the routes listed. */
void take_step(const packed_strip *strip, int64_t k, const int32_t *routes, int32_t count);

INLINE weight_chunk chunk_with(const packed_strip *strip, int64_t k)
{
    return weight_chunk_at(strip->weights, moebit_chunk_at(&strip->layout, k / MOEBIT_CHUNK));
}

/* Asks for as many bytes further on as `count` elements from k take, with scales and headers. */
INLINE void prefetch_weights(const packed_strip *strip, int bits, int64_t k, int count)
{
    const uint8_t *ahead =
        strip->weights + AHEAD_BYTES + k * strip->layout.chunk_bytes / MOEBIT_CHUNK;
    UNROLLED
    for (int line = 0; line < count * bits / 8 * STRIP_ROWS * 9 / 8; line += LINE_BYTES)
        __builtin_prefetch(ahead + line);
}

/* The value of each lane's lowest set bit; infinity for a zero. */
INLINE vfloat lowest_bits(vfloat x)
{
    const vint bits = (vint)v_abs(x);
    const vint rest = bits & (bits - 1) & ((bits & 0x7FFFFF) != 0);
    return v_select(bits == 0, v_all(INFINITY), (vfloat)bits - (vfloat)rest);
}

/* The decoders: GROUP finite elements of a vector of rows from a chunk's kth, times `scale`. */
INLINE void decode_group(moebit_element_type type, weight_chunk weights, int64_t k, int vector,
                         vfloat scale, vfloat values[GROUP])
{
    /* An entry has its own index where the code's lower bits land when its sign is put in place. */
#define ENTRY(index, bits) ((bits) ^ (index) << 28)
    static const int32_t e2m1[8] = {
        ENTRY(0, 0),          ENTRY(1, 0x3F000000), ENTRY(2, 0x3F800000), ENTRY(3, 0x3FC00000),
        ENTRY(4, 0x40000000), ENTRY(5, 0x40400000), ENTRY(6, 0x40800000), ENTRY(7, 0x40C00000)};
#undef ENTRY
    switch (type) {
    case MOEBIT_ELEMENT_E2M1:
        UNROLLED
        for (int i = 0; i < GROUP; i++) {
            const vint code = weight_word(weights, k >> 3, vector) >> 4 * i;
            values[i] = (vfloat)(vi_look_up(e2m1, code) ^ vi_shift_left(code, 28)) * scale;
        }
        break;
    case MOEBIT_ELEMENT_E4M3: /* as FP16 that is 256 times too small */
        UNROLLED
        for (int i = 0; i < GROUP; i += 4) {
            const vint word = weight_word(weights, (k >> 2) + i / 4, vector);
            const int32_t kept = (int32_t)0xBF80BF80;
            v_from_halves((vint)((vshort)vi_shift_left(word, 8) >> 1) & kept, &values[i],
                          &values[i + 2]);
            v_from_halves((vint)((vshort)word >> 1) & kept, &values[i + 1], &values[i + 3]);
        }
        UNROLLED
        for (int i = 0; i < GROUP; i++)
            values[i] *= v_min(scale, v_all(0x1p100f)) * 256; /* a larger one has only zeros */
        break;
    case MOEBIT_ELEMENT_BF16:
        UNROLLED
        for (int i = 0; i < GROUP; i += 2) {
            const vint word = weight_word(weights, (k >> 1) + i / 2, vector);
            values[i] = v_bf16_decode(word);
            values[i + 1] = (vfloat)(word & ~0xFFFF);
        }
        break;
    case MOEBIT_ELEMENT_E5M2: /* these are never packed */
    case MOEBIT_ELEMENT_INT4:
    case MOEBIT_ELEMENT_F16:
    case MOEBIT_ELEMENT_F32:
    case MOEBIT_ELEMENT_NONE:
        break;
    }
}

/* Calls function(type, ...) with the type of packed elements as a constant. */
#define WITH_ELEMENT_TYPE(format, function, ...)              \
    do {                                                      \
        if (moebit_element_of(format) == MOEBIT_ELEMENT_E2M1) \
            function(MOEBIT_ELEMENT_E2M1, __VA_ARGS__);       \
        if (moebit_element_of(format) == MOEBIT_ELEMENT_E4M3) \
            function(MOEBIT_ELEMENT_E4M3, __VA_ARGS__);       \
        if (moebit_element_of(format) == MOEBIT_ELEMENT_BF16) \
            function(MOEBIT_ELEMENT_BF16, __VA_ARGS__);       \
    } while (0)

#endif
