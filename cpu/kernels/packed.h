/* What the methods of the GEMM on packed weights share. packed.c runs them. */
#ifndef MOEBIT_CPU_PACKED_H
#define MOEBIT_CPU_PACKED_H

#include "cpu/kernels/general.h"
#include "cpu/kernels/strip.h"

#define SPAN MOEBIT_SPAN
#define SPAN_VECTORS (SPAN / LANES)
#define PACKED_ROUTES 48  /* in a tile */
#define METHOD_BYTES 256  /* of a method's own tokens, for each span and route */
#define MOST_NORM 0x1p40f /* of the rows that the methods take */
#define TOP_FIELD 170     /* no element of such a row aligns on a larger exponent field */

/* A span of a token. All values are BF16 numbers where a model reads them. */
typedef struct token_span {
    union {
        vfloat vectors[SPAN_VECTORS];
        float values[SPAN];
    };
    /* TOP_FIELD less the exponent field at which each aligns; a zero's field is 0. They are in the
     * order of the weights' exponents: for BF16, bytes 1 and 2 of each word change places. */
    uint8_t exponents[SPAN];
} token_span;

/* A strip and the routes that meet it. */
typedef struct packed_strip {
    const moebit_dot_plan *plan;
    moebit_format format; /* of the weights */
    moebit_element_type type;
    moebit_scales_type scales;
    moebit_strip_layout layout;
    uint64_t last_chunk;
    int64_t codes[2]; /* their offset in the other chunks, and in the last */
    const uint8_t *weights;
    int32_t routes;
    int64_t ahead;     /* bytes to prefetch; a whole strip if this one is read backward */
    token_span *spans; /* for each span and route */
    void *tokens;      /* the method's own form of them */
    dot_sums (*sums)[STRIP_VECTORS];
} packed_strip;

typedef struct packed_method {
    /* Fills a route's part of `tokens` from its spans; false if it cannot. May be NULL. */
    bool (*start)(const packed_strip *, int32_t route);
    /* Adds elements [first, end) to the chains, under the rounding that packed.c sets. */
    void (*extend)(const packed_strip *, int64_t first, int64_t end);
    bool parts_lanes; /* its exact sums' halves are the even and the odd lanes */
} packed_method;

#define by_doubles KERNEL(by_doubles)
#define by_steps KERNEL(by_steps)
#define exact_by_limbs KERNEL(exact_by_limbs)
#define steps_by_limbs KERNEL(steps_by_limbs)
#define take_fp4_step KERNEL(take_fp4_step)
extern const packed_method by_doubles, by_steps, exact_by_limbs, steps_by_limbs;

#if defined(MOEBIT_KERNELS_AVX2) || defined(MOEBIT_KERNELS_AVX512)
#define HAS_BYTE_PRODUCTS
#endif

/* A step's sum is below 2^7 times its top, so on such a grid a float holds it as it is. */
INLINE bool has_coarse_grid(const moebit_mma_model *model)
{
    return model->grid_bits + 7 <= FLT_MANT_DIG;
}

/* The model's step from element k, for the routes listed, of which there is one at least. */
void take_fp4_step(const packed_strip *strip, int64_t k, const int32_t *routes, int32_t count);

/* The value of each lane's lowest set bit; infinity for a zero. */
INLINE vfloat lowest_bits(vfloat x)
{
    const vint bits = (vint)v_abs(x);
    const vint rest = bits & (bits - 1) & ((bits & 0x7FFFFF) != 0);
    return v_select(bits == 0, v_all(INFINITY), (vfloat)bits - (vfloat)rest);
}

#endif
