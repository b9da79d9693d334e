/* The tensor-core step of common/numerics/mma.h in fp32, which holds a product of two BF16 numbers.
 * The largest exponent is found in bytes, and the terms are added as integers. */
#include "cpu/kernels/packed_weights.h"

/* A product's exponent is a byte that counts from this field, 2^-84. A step in which no product is
 * larger, zeros included, has a grid that cuts nothing from ordinary values. */
#define LEAST_FIELD (TOP_FIELD - 127)

typedef struct step_weights {
    vfloat values[SPAN][STRIP_VECTORS];
    vbyte exponents[SPAN / 4][STRIP_VECTORS]; /* the fields of four elements */
} step_weights;

/* Only INT4 has products with its scale that BF16 cannot hold. Adding 2^16 times a product to it
 * and taking that away again rounds it, if the mode is to nearest. */
INLINE vfloat decode_bf16(decoder format, weight_chunk weights, int i, int vector, vfloat scale)
{
    if (format.type != MOEBIT_ELEMENT_INT4)
        return decode_weight(format, weights, i, vector, scale);
    const vint word = weight_word(weights, i / 8, vector) ^ (int32_t)0x88888888;
    const vfloat q = v_from_int(vi_shift_left(word, 28 - i % 8 * 4) & (int32_t)0xF0000000);
    const vfloat raised = scale * 0x1p-12f;
    if (format.careful)
        return v_mul_add(q * raised, v_all(0x1p-16f), q * raised) - q * raised;
    return v_mul_add(q, -raised, q * (raised * 0x1.0001p0f));
}

/* The exponent fields of four BF16 values: those of `even` in bytes 0 and 2. */
INLINE vbyte fields_of_pairs(vint even, vint odd)
{
    return (vbyte)((even >> 7 & 0x00FF00FF) | (vi_shift_left(odd, 1) & ~0x00FF00FF));
}

INLINE vbyte in_every_byte(vint x)
{
    return (vbyte)((vuint)(x & 0xFF) * 0x01010101);
}

/* Of the four `values` from element i. */
INLINE vbyte exponent_fields(decoder format, weight_chunk weights, int i, int vector, vfloat scale,
                             const vint *values)
{
    if (format.type == MOEBIT_ELEMENT_BF16)
        return fields_of_pairs(weight_word(weights, i / 2, vector),
                               weight_word(weights, i / 2 + 1, vector));
    if (format.type != MOEBIT_ELEMENT_E4M3 || format.careful)
        return fields_of_pairs(vi_shift_right(values[0], 16) | values[2],
                               vi_shift_right(values[1], 16) | values[3]);
    const vbyte own = (vbyte)(weight_word(weights, i / 4, vector) >> 3 & 0x0F0F0F0F);
    return own + (in_every_byte(((vint)scale >> 23) - 7) & ~(vbyte)(own == 0));
}

INLINE void decode_step(decoder format, const packed_strip *strip, int64_t k, int count,
                        step_weights *restrict step)
{
    const int bits = moebit_element_width(format.type);
    const weight_chunk weights = weights_at(strip, bits, k);
    const bool has_subnormals = (format.type == MOEBIT_ELEMENT_E4M3 && format.careful) ||
                                format.type == MOEBIT_ELEMENT_E2M1;
    const moebit_scales_type scales = format.type != MOEBIT_ELEMENT_INT4 ? strip->scales
                                      : format.careful                   ? MOEBIT_SCALES_F16
                                                                         : MOEBIT_SCALES_BF16;
    ROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat scale = weight_scale(scales, weights, 0, v);
        UNROLLED
        for (int first = 0; first < count; first += 4) {
            vint values[4];
            UNROLLED
            for (int i = 0; i < 4; i++) {
                values[i] = (vint)decode_bf16(format, weights, first + i, v, scale);
                step->values[first + i][v] = (vfloat)values[i];
            }
            step->exponents[first / 4][v] =
                exponent_fields(format, weights, first, v, scale, values);
        }
        if (!has_subnormals || strip->plan->reading != MOEBIT_READ_NATIVE)
            continue;
        /* They align as the least normal number does. */
        const vbyte least =
            in_every_byte((vint)(scale * moebit_pow2(moebit_least_exponent(format.type))) >> 23);
        for (int i = 0; i < count / 4; i++) {
            vbyte *fields = &step->exponents[i][v];
            *fields = vb_max(*fields, least & ~(vbyte)(*fields == 0));
        }
    }
}

/* Of the model. The first and the last are constants wherever they are used. */
typedef struct step_shape {
    int products;
    int32_t grid_bits, result_bits;
    bool coarse, to_nearest;
} step_shape;

/* A route's part in a step. */
typedef struct route_step {
    const float *values;
    const uint8_t *exponents;
    dot_sums *sums;
} route_step;

/* Takes in the exponents of the ith four products. */
INLINE void raise_tops(const step_weights *weights, route_step route, int i, vbyte *tops)
{
    int32_t four;
    memcpy(&four, route.exponents + 4 * i, sizeof four);
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vbyte products = vb_excess(weights->exponents[i][v], (vbyte)vi_all(four));
        tops[v] = i == 0 ? products : vb_max(tops[v], products);
    }
}

/* `most` has the largest exponent of the products in the top byte of each lane. */
INLINE vfloat to_grid_of(step_shape shape, vbyte most, vfloat chain)
{
    const vint products = (vint)(((vuint)most >> 1) + (LEAST_FIELD << 23));
    const vfloat top = v_power((vfloat)vi_max(products, (vint)v_abs(chain)));
    return (vfloat)(((254u + (unsigned)shape.grid_bits) << 23) - (vuint)top);
}

INLINE void find_grid(step_shape shape, route_step route, const vbyte *tops, vfloat *to_grid)
{
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vbyte most = vb_max(tops[v], (vbyte)((vuint)tops[v] << 16));
        to_grid[v] =
            to_grid_of(shape, vb_max(most, (vbyte)((vuint)most << 8)), route.sums[v].chain);
    }
}

/* The sum of up to 16 terms and a chain, toward zero in any mode: without the bit that follows its
 * leading 24, a number rounds down. Such a sum passes 2^31 by less than 2^26. */
INLINE vfloat truncated(vuint sum, vint *overflows)
{
    const vint size = vi_abs((vint)sum);
    *overflows |= (vint)((vuint)size + (1 << 26));
    return (vfloat)((vint)v_from_int(size & ~vi_shift_right(size, 24)) | ((vint)sum & INT32_MIN));
}

/* Takes a route's step. Meanwhile it finds the grid of the `next`, if any, which has a long
 * chain of dependent instructions; the last route prefetches. */
INLINE void add_terms(step_shape shape, const step_weights *weights, route_step route,
                      const route_step *next, prefetcher ahead, vfloat *to_grid)
{
    const int count = shape.products;
    vuint halves[STRIP_VECTORS][2]; /* of the sum: the whole may pass 2^31 */
    vbyte tops[STRIP_VECTORS];
    vfloat next_grid[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        halves[v][0] = (vuint)v_to_int(route.sums[v].chain * to_grid[v]);
        halves[v][1] = (vuint){0};
    }
    UNROLLED
    for (int i = 0; i < count; i++) {
        if (!next)
            prefetch_element(ahead, i);
        if (next && i < count / 4)
            raise_tops(weights, *next, i, tops);
        if (next && i == count / 2)
            find_grid(shape, *next, tops, next_grid);
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            halves[v][i % 2] +=
                (vuint)v_to_int(weights->values[i][v] * route.values[i] * to_grid[v]);
            IN_ORDER(halves[v][i % 2]);
        }
    }
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vuint sum = halves[v][0] + halves[v][1];
        vint cut = (vint)v_from_int((vint)sum);
        if (shape.to_nearest)
            cut = (vint)truncated(sum, &route.sums[v].overflows);
        else if (shape.coarse)
            cut &= -(1 << (23 - shape.result_bits));
        else
            route.sums[v].overflows |= (vint)((sum ^ halves[v][0]) & (sum ^ halves[v][1]));
        route.sums[v].chain = (vfloat)cut * v_inverse_power(to_grid[v]);
        if (next)
            to_grid[v] = next_grid[v];
    }
}

/* The routes that take a step: those listed, or else the first `count`. */
typedef struct route_list {
    const int32_t *routes;
    int32_t count;
} route_list;

INLINE route_step route_at(const packed_strip *strip, uint64_t k, route_list list, int32_t i)
{
    const int32_t route = list.routes ? list.routes[i] : i;
    const token_span *token = &strip->spans[k / SPAN * strip->routes + route];
    return (route_step){token->values + k % SPAN, token->exponents + k % SPAN, strip->sums[route]};
}

INLINE void find_first_grid(const packed_strip *strip, step_shape shape,
                            const step_weights *weights, int64_t k, route_list list,
                            vfloat *to_grid)
{
    const route_step route = route_at(strip, (uint64_t)k, list, 0);
    vbyte tops[STRIP_VECTORS];
    UNROLLED
    for (int i = 0; i < shape.products / 4; i++)
        raise_tops(weights, route, i, tops);
    find_grid(shape, route, tops, to_grid);
}

INLINE void step_routes(const packed_strip *strip, step_shape shape, step_weights *weights,
                        int64_t k, route_list list, vfloat *to_grid)
{
    const prefetcher ahead = prefetcher_at(strip, k);
    route_step route = route_at(strip, (uint64_t)k, list, 0);
    for (int32_t i = 1; i < list.count; i++) {
        const route_step next = route_at(strip, (uint64_t)k, list, i);
        add_terms(shape, weights, route, &next, ahead, to_grid);
        route = next;
        IN_MEMORY(*weights);
    }
    add_terms(shape, weights, route, NULL, ahead, to_grid);
}

INLINE step_shape shape_of(const packed_strip *strip, int products, bool to_nearest)
{
    const moebit_mma_model *model = &strip->plan->model;
    return (step_shape){products, model->grid_bits, model->result_bits, has_coarse_grid(model),
                        to_nearest};
}

INLINE void take_one_step(const packed_strip *strip, int products, int64_t k, route_list list)
{
    const step_shape shape = shape_of(strip, products, false);
    step_weights weights;
    vfloat to_grid[STRIP_VECTORS];
    decode_step((decoder){MOEBIT_ELEMENT_E2M1, false}, strip, k, products, &weights);
    IN_MEMORY(weights);
    find_first_grid(strip, shape, &weights, k, list, to_grid);
    step_routes(strip, shape, &weights, k, list, to_grid);
}

void take_fp4_step(const packed_strip *strip, int64_t k, const int32_t *routes, int32_t count)
{
    if (strip->plan->model.products == 16)
        take_one_step(strip, 16, k, (route_list){routes, count});
    else
        take_one_step(strip, 32, k, (route_list){routes, count});
}

/* A step's first grid waits for the sums of the last, so the next is decoded meanwhile. */
INLINE void take_steps(const packed_strip *shared, int products, bool int4, int64_t first,
                       int64_t end)
{
    const packed_strip strip = *shared;
    const step_shape shape = shape_of(&strip, products, int4);
    const route_list all = {NULL, strip.routes};
    step_weights both[2];
    for (int64_t k = first - products, next = first; k < end; k = next, next += products) {
        step_weights *weights = &both[(uint64_t)k / products % 2],
                     *following = &both[(uint64_t)next / products % 2];
        vfloat to_grid[STRIP_VECTORS] = {0};
        if (k >= first)
            find_first_grid(&strip, shape, weights, k, all, to_grid);
        if (next < end && !int4)
            WITH_DECODER(&strip, next, decode_step, &strip, next, products, following);
        else if (next < end && strip.scales == MOEBIT_SCALES_BF16)
            decode_step((decoder){MOEBIT_ELEMENT_INT4, false}, &strip, next, products, following);
        else if (next < end)
            decode_step((decoder){MOEBIT_ELEMENT_INT4, true}, &strip, next, products, following);
        IN_MEMORY(both);
        if (k >= first)
            step_routes(&strip, shape, weights, k, all, to_grid);
    }
}

/* moebit_mma_lowered_step(): each half is a step from zero over two of every four elements. */
INLINE void add_lowered(step_shape shape, const step_weights *weights, route_step route,
                        prefetcher ahead)
{
    vbyte tops[STRIP_VECTORS];
    vfloat parts[STRIP_VECTORS] = {0};
    UNROLLED
    for (int i = 0; i < SPAN / 4; i++)
        raise_tops(weights, route, i, tops);
    UNROLLED
    for (int half = 0; half < 2; half++) {
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            const vuint most = (vuint)vb_max(tops[v], (vbyte)((vuint)tops[v] << 8));
            const vfloat to_grid = to_grid_of(shape, (vbyte)(half ? most : most << 16), parts[v]);
            vuint sum = (vuint)v_to_int(parts[v] * to_grid);
            UNROLLED
            for (int i = 0; i < SPAN / 2; i++) {
                const int k = 2 * half + i + (i & ~1);
                if (v == 0 && half == 0)
                    prefetch_element(ahead, 2 * i);
                sum += (vuint)v_to_int(weights->values[k][v] * route.values[k] * to_grid);
                IN_ORDER(sum);
            }
            parts[v] = truncated(sum, &route.sums[v].overflows) * v_inverse_power(to_grid);
        }
    }
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++)
        route.sums[v].chain += parts[v];
}

static void take_lowered_steps(const packed_strip *strip, int64_t first, int64_t end)
{
    const step_shape shape = shape_of(strip, SPAN, true);
    for (int64_t k = first; k < end; k += SPAN) {
        step_weights weights;
        if (needs_care(strip, k))
            decode_step((decoder){MOEBIT_ELEMENT_E4M3, true}, strip, k, SPAN, &weights);
        else
            decode_step((decoder){MOEBIT_ELEMENT_E4M3, false}, strip, k, SPAN, &weights);
        for (int32_t i = 0; i < strip->routes; i++) {
            IN_MEMORY(weights);
            add_lowered(shape, &weights, route_at(strip, (uint64_t)k, (route_list){0}, i),
                        prefetcher_at(strip, k));
        }
    }
}

static void extend(const packed_strip *strip, int64_t first, int64_t end)
{
    const int32_t products = strip->plan->model.products;
    const bool int4 = strip->type == MOEBIT_ELEMENT_INT4;
    if (strip->plan->reading == MOEBIT_READ_AS_FP16)
        take_lowered_steps(strip, first, end);
    else if (products == 8 && int4)
        take_steps(strip, 8, true, first, end);
    else if (int4)
        take_steps(strip, 16, true, first, end);
    else if (products == 8)
        take_steps(strip, 8, false, first, end);
    else if (products == 16)
        take_steps(strip, 16, false, first, end);
    else
        take_steps(strip, 32, false, first, end);
}

const packed_method by_steps = {.extend = extend};
