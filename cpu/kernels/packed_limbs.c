/* 4-bit weights with wider tokens, on the byte products of the FP4 GEMM. A block of a token is a
 * vector of integers times a power of two, and those are cut into two or three signed bytes, their
 * limbs. The block's sum with a row of weights is then an exact integer.
 *
 * For `exact`, doubles add these sums. For a model, a step that cuts no bit from a product or from
 * the accumulator is one addition toward zero, and the others are taken in full. */
#include "cpu/kernels/packed_weights.h"

#ifdef HAS_BYTE_PRODUCTS
#include "cpu/kernels/nvfp4.h"

#define BLOCK MOEBIT_NVFP4_BLOCK
#define BLOCK_VECTORS (BLOCK / LANES)
#define MOST_BITS 22 /* of an integer in three limbs */
#define INT4_RAISE 8 /* of its codes over its elements */
#define LIFT 0x1p40f /* keeps the unit of the least token a normal float */

typedef struct piece {
    int32_t limbs[3][4]; /* each as token_block has its parts */
    int32_t start;       /* takes the weights' raise back out */
    int32_t count;       /* of limbs; 0 if the step must be taken in full */
    float unit;
    union {
        int32_t next;  /* exact: the piece with the block's further bits, or 0 */
        float to_grid; /* a model: from the weights' unit to the coarsest grid of the products */
    };
} piece;

_Static_assert(2 * (SPAN / BLOCK) * sizeof(piece) <= METHOD_BYTES, "each piece has a spare one");

typedef struct bit_range {
    float top, unit; /* the highest and the lowest bit that is set; 0 and infinity for zeros */
} bit_range;

INLINE bit_range measure(const vfloat *values, int vectors)
{
    vint top = vi_all(0), unit = (vint)v_all(INFINITY);
    for (int i = 0; i < vectors; i++) {
        top = vi_max(top, (vint)v_power(values[i]));
        unit = vi_min(unit, (vint)lowest_bits(values[i]));
    }
    REDUCE(top, vi_max);
    REDUCE(unit, vi_min);
    return (bit_range){((vfloat)top)[0], ((vfloat)unit)[0]};
}

/* Moves the whole units of a block's values to a piece, and returns the sum of their sizes. */
INLINE int32_t cut_piece(vfloat *values, float unit, int32_t raise, piece *to)
{
    vint whole[BLOCK_VECTORS], sum = vi_all(0), sizes = vi_all(0), third = vi_all(0);
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        whole[i] = v_to_int(values[i] * v_inverse_power(v_all(unit)));
        values[i] -= v_from_int(whole[i]) * unit;
        sum += whole[i];
        sizes += vi_abs(whole[i]);
    }
    const vint evens = v_evens(whole[0], whole[BLOCK_VECTORS - 1]);
    const vint odds = v_odds(whole[0], whole[BLOCK_VECTORS - 1]);
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        const vint bytes =
            (vi_select(vi_lanes() + i * LANES < BLOCK / 2, evens, odds) + 0x8080) ^ 0x8080;
        for (int limb = 0; limb < 3; limb++)
            v_store_u8((uint8_t *)to->limbs[limb] + i * LANES, bytes >> 8 * limb & 0xFF);
        third |= bytes >> 16;
    }
    REDUCE(sum, vi_add);
    REDUCE(sizes, vi_add);
    to->start = -raise * sum[0];
    to->count = v_any(third != 0) ? 3 : 2;
    to->unit = unit;
    return sizes[0];
}

INLINE const vfloat *block_of(const packed_strip *strip, int64_t block, int32_t route)
{
    return strip->spans[block / 2 * strip->routes + route].vectors + block % 2 * BLOCK_VECTORS;
}

static bool start_exact(const packed_strip *strip, int32_t route)
{
    const int64_t blocks = strip->plan->depth / BLOCK;
    piece *pieces = strip->tokens;
    int64_t spare = blocks * (strip->routes + route);
    const int64_t spares_end = spare + blocks;
    bool fits = true;
    for (int64_t block = 0; block < blocks; block++) {
        vfloat values[BLOCK_VECTORS];
        for (int i = 0; i < BLOCK_VECTORS; i++)
            values[i] = block_of(strip, block, route)[i] * LIFT;
        for (piece *to = &pieces[block * strip->routes + route];; to = &pieces[spare++]) {
            const bit_range bits = measure(values, BLOCK_VECTORS);
            const float least = bits.top * moebit_pow2(1 - MOST_BITS);
            cut_piece(values,
                      bits.top == 0       ? 1
                      : bits.unit > least ? bits.unit
                                          : least,
                      strip->type == MOEBIT_ELEMENT_INT4 ? INT4_RAISE : RAISE, to);
            const bool more = bits.unit < least;
            fits = fits && !(more && spare == spares_end);
            to->next = more && fits ? (int32_t)spare : 0;
            if (to->next == 0)
                break;
        }
    }
    return fits;
}

/* Bits between the weights' unit in a block and the highest exponent that they can have there. */
INLINE int weight_width(moebit_format format)
{
    return moebit_is_mx(format) ? 3 : 7;
}

static bool start_steps(const packed_strip *strip, int32_t route)
{
    const moebit_mma_model *model = &strip->plan->model;
    const int blocks = model->products / BLOCK;
    const float headroom = moebit_pow2(model->grid_bits - weight_width(strip->format));
    for (int64_t first = 0; first < strip->plan->depth / BLOCK; first += blocks) {
        piece *to = (piece *)strip->tokens + first * strip->routes + route * blocks;
        vfloat values[SPAN_VECTORS];
        memcpy(values, block_of(strip, first, route), (size_t)blocks * BLOCK * sizeof(float));
        const bit_range bits = measure(values, blocks * BLOCK_VECTORS);
        const uint8_t *exponents =
            strip->spans[first / 2 * strip->routes + route].exponents + first % 2 * BLOCK;
        uint8_t least = TOP_FIELD;
        for (int i = 0; i < blocks * BLOCK; i++)
            least = exponents[i] < least ? exponents[i] : least;
        const float top = moebit_float((uint32_t)(TOP_FIELD - least) << 23);
        *to = (piece){.count = 0};
        if (bits.unit < 0x1p-96f || top > bits.unit * headroom || bits.top > bits.unit * 0x1p20f)
            continue;
        int32_t sizes = 0, count = 2;
        for (int i = 0; i < blocks; i++) {
            sizes += cut_piece(values + i * BLOCK_VECTORS,
                               bits.top == 0 ? 2 * MOST_NORM : bits.unit, RAISE, &to[i]);
            count = to[i].count > count ? to[i].count : count;
        }
        to->count = sizes < (1 << 24) / RAISE ? count : 0; /* so that a float holds the sum */
        to->to_grid = bits.top == 0 ? 0 : headroom / top;
    }
    return true;
}

INLINE weight_block unpack_block(moebit_element_type type, weight_chunk weights, int block,
                                 int vector)
{
    const vint first = weight_word(weights, 2 * block, vector),
               second = weight_word(weights, 2 * block + 1, vector);
    const int32_t nibbles = 0x0F0F0F0F;
    if (type == MOEBIT_ELEMENT_INT4)
        return (weight_block){.parts = {first & nibbles, second & nibbles, first >> 4 & nibbles,
                                        second >> 4 & nibbles}};
    return unpack_weights(first, second, v_all(1));
}

/* The sums of q times the integers of `blocks` pieces. */
INLINE void multiply(weight_block (*weights)[STRIP_VECTORS], const piece *pieces, int blocks,
                     vuint sums[STRIP_VECTORS])
{
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        sums[v] = (vuint){0};
        UNROLLED
        for (int i = 0; i < blocks; i++) {
            sums[v] = add_byte_products(sums[v] + (uint32_t)pieces[i].start, &weights[i][v],
                                        pieces[i].limbs[0], 0);
            sums[v] = add_byte_products(sums[v], &weights[i][v], pieces[i].limbs[1], 1);
        }
    }
    if (pieces->count < 3)
        return;
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        UNROLLED
        for (int i = 0; i < blocks; i++)
            sums[v] = add_byte_products(sums[v], &weights[i][v], pieces[i].limbs[2], 2);
    }
}

INLINE void add_exactly(const packed_strip *strip, moebit_element_type type, int32_t routes,
                        int64_t first, int64_t end)
{
    const piece *pieces = strip->tokens;
    dot_sums(*restrict sums)[STRIP_VECTORS] = strip->sums;
    const double q_unit = type == MOEBIT_ELEMENT_E2M1 ? 0.5 : 1;
    vdouble scales[STRIP_VECTORS][2] = {0};
    weight_chunk chunk = weights_at(strip, 4, first);
    for (int64_t k = first; k < end; chunk = advance(strip, 4, chunk, k, BLOCK), k += BLOCK) {
        prefetch_nibbles(strip, k, BLOCK);
        if (k == first || (k & ((1 << strip->layout.block_shift) - 1)) == 0) {
            UNROLLED
            for (int v = 0; v < STRIP_VECTORS; v++) {
                const vfloat scale = weight_scale(strip->scales, chunk, 0, v);
                scales[v][0] = v_widen(scale, 0);
                scales[v][1] = v_widen(scale, 1);
            }
        }
        weight_block weights[1][STRIP_VECTORS];
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++)
            weights[0][v] = unpack_block(type, chunk, 0, v);
        for (int32_t route = 0; route < routes; route++) {
            for (const piece *token = &pieces[(k >> 4) * routes + route];;
                 token = &pieces[token->next]) {
                vuint products[STRIP_VECTORS];
                multiply(weights, token, 1, products);
                const double unit = (double)token->unit * (q_unit / LIFT);
                UNROLLED
                for (int i = 0; i < 2 * STRIP_VECTORS; i++) {
                    vdouble *sum = &sums[route][i / 2].exact.halves[i % 2];
                    *sum = vd_mul_add(vd_from_int((vint)products[i / 2], i % 2),
                                      scales[i / 2][i % 2] * unit, *sum);
                }
                if (__builtin_expect(token->next == 0, 1))
                    break;
            }
        }
    }
}

INLINE void add_steps(const packed_strip *shared, moebit_scales_type type, int blocks,
                      int32_t routes, dot_sums (*sums)[STRIP_VECTORS], int64_t first, int64_t end)
{
    const packed_strip copy = *shared, *strip = &copy;
    const float reach = moebit_pow2(strip->plan->model.grid_bits + 1);
    const float unit_in_scale = type == MOEBIT_SCALES_E8M0 ? 1 : 0x1p-3f;
    const int step = blocks * BLOCK;
    weight_chunk chunk = weights_at(strip, 4, first);
    for (int64_t k = first; k < end; chunk = advance(strip, 4, chunk, k, step), k += step) {
        prefetch_nibbles(strip, k, step);
        weight_block weights[SPAN / BLOCK][STRIP_VECTORS];
        vfloat scales[STRIP_VECTORS], to_units[STRIP_VECTORS];
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            UNROLLED
            for (int i = 0; i < blocks; i++)
                weights[i][v] = unpack_block(MOEBIT_ELEMENT_E2M1, chunk, i, v);
            scales[v] = weight_scale(type, chunk, 0, v) * 0.5f;
            to_units[v] = v_inverse_power(v_power(scales[v] * unit_in_scale));
        }
        int32_t left[PACKED_ROUTES], left_count = 0;
        for (int32_t route = 0; route < routes; route++) {
            const piece *token = (const piece *)strip->tokens + (k >> 4) * routes + route * blocks;
            /* Does the accumulator align a product's bit away, or a product one of its own? */
            vint cuts = vi_all(0);
            UNROLLED
            for (int v = 0; v < STRIP_VECTORS; v++) {
                const vfloat size = v_abs(sums[route][v].chain) * to_units[v];
                const vfloat on_grid = size * token->to_grid;
                cuts |= (vint)(v_all(token->unit) * reach) - 1 - (vint)size;
                cuts |= (vint)v_trunc(on_grid) - (vint)on_grid;
            }
            if (token->count == 0 || v_any(cuts)) {
                left[left_count++] = route;
                continue;
            }
            vuint products[STRIP_VECTORS];
            multiply(weights, token, blocks, products);
            UNROLLED
            for (int v = 0; v < STRIP_VECTORS; v++)
                sums[route][v].chain = v_fma(v_from_int((vint)products[v]), scales[v] * token->unit,
                                             sums[route][v].chain);
        }
        if (left_count > 0)
            take_fp4_step(shared, k, left, left_count);
    }
}

/* A lone route gets loops of its own, which use each weight as they unpack it. */
#define WITH_ROUTES(strip, function, first, end)           \
    ((strip)->routes == 1 ? function(strip, 1, first, end) \
                          : function(strip, (strip)->routes, first, end))

INLINE void add_any_exactly(const packed_strip *shared, int32_t routes, int64_t first, int64_t end)
{
    const packed_strip strip = *shared;
    if (strip.type == MOEBIT_ELEMENT_INT4)
        add_exactly(&strip, MOEBIT_ELEMENT_INT4, routes, first, end);
    else
        add_exactly(&strip, MOEBIT_ELEMENT_E2M1, routes, first, end);
}

INLINE void add_any_steps(const packed_strip *strip, int32_t routes, int64_t first, int64_t end)
{
    if (!moebit_is_mx(strip->format))
        add_steps(strip, MOEBIT_SCALES_E4M3, 1, routes, strip->sums, first, end);
    else if (strip->plan->model.products == BLOCK)
        add_steps(strip, MOEBIT_SCALES_E8M0, 1, routes, strip->sums, first, end);
    else
        add_steps(strip, MOEBIT_SCALES_E8M0, 2, routes, strip->sums, first, end);
}

static void extend_exactly(const packed_strip *strip, int64_t first, int64_t end)
{
    WITH_ROUTES(strip, add_any_exactly, first, end);
}

static void extend_steps(const packed_strip *strip, int64_t first, int64_t end)
{
    WITH_ROUTES(strip, add_any_steps, first, end);
}

const packed_method exact_by_limbs = {start_exact, .extend = extend_exactly};
const packed_method steps_by_limbs = {start_steps, .extend = extend_steps};
#endif
