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

/* Only INT4 has products with its scale that BF16 cannot hold. */
INLINE vint as_bf16(decoder format, vfloat value)
{
    const vuint bits = (vuint)value;
    return format.type == MOEBIT_ELEMENT_INT4 ? (vint)(bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF
                                              : (vint)bits;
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
    const bool has_subnormals = format.careful || format.type == MOEBIT_ELEMENT_E2M1;
    ROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat scale = weight_scale(strip->scales, weights, 0, v);
        UNROLLED
        for (int first = 0; first < count; first += 4) {
            vint values[4];
            UNROLLED
            for (int i = 0; i < 4; i++) {
                values[i] = as_bf16(format, decode_weight(format, weights, first + i, v, scale));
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

INLINE void find_grid(const moebit_mma_model *model, route_step route, const vbyte *tops,
                      vfloat *to_grid)
{
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        vbyte most = vb_max(tops[v], (vbyte)((vuint)tops[v] << 16));
        most = vb_max(most, (vbyte)((vuint)most << 8));
        const vint products = (vint)(((vuint)most >> 1) + (LEAST_FIELD << 23));
        const vfloat top = v_power((vfloat)vi_max(products, (vint)v_abs(route.sums[v].chain)));
        to_grid[v] = (vfloat)(((254u + (unsigned)model->grid_bits) << 23) - (vuint)top);
    }
}

/* Takes a route's step. Meanwhile it finds the grid of the `next`, if any, which has a long
 * chain of dependent instructions; the last route prefetches. */
INLINE void add_terms(const moebit_mma_model *model, const step_weights *weights, int count,
                      route_step route, const route_step *next, prefetcher ahead, vfloat *to_grid)
{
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
            find_grid(model, *next, tops, next_grid);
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
        if (has_coarse_grid(model))
            cut &= -(1 << (23 - model->result_bits));
        else
            route.sums[v].overflows |= (vint)((sum ^ halves[v][0]) & (sum ^ halves[v][1]));
        route.sums[v].chain = (vfloat)cut * v_inverse_power(to_grid[v]);
        if (next)
            to_grid[v] = next_grid[v];
    }
}

INLINE route_step route_at(const packed_strip *strip, uint64_t k, int32_t route)
{
    const token_span *token = &strip->spans[k / SPAN * strip->routes + route];
    return (route_step){token->values + k % SPAN, token->exponents + k % SPAN, strip->sums[route]};
}

INLINE void step_routes(const packed_strip *shared, int products, int64_t first, int64_t end,
                        const int32_t *routes, int32_t count)
{
    const packed_strip strip = *shared;
    const moebit_mma_model model = strip.plan->model;
    for (int64_t k = first; k < end; k += products) {
        const prefetcher ahead = prefetcher_at(&strip, k);
        step_weights weights;
        WITH_DECODER(&strip, k, decode_step, &strip, k, products, &weights);
        IN_MEMORY(weights);
        route_step route = route_at(&strip, (uint64_t)k, routes[0]);
        vbyte tops[STRIP_VECTORS];
        vfloat to_grid[STRIP_VECTORS];
        UNROLLED
        for (int i = 0; i < products / 4; i++)
            raise_tops(&weights, route, i, tops);
        find_grid(&model, route, tops, to_grid);
        for (int32_t i = 1; i < count; i++) {
            const route_step next = route_at(&strip, (uint64_t)k, routes[i]);
            add_terms(&model, &weights, products, route, &next, ahead, to_grid);
            route = next;
            IN_MEMORY(weights);
        }
        add_terms(&model, &weights, products, route, NULL, ahead, to_grid);
    }
}

void take_steps(const packed_strip *strip, int64_t first, int64_t end, const int32_t *routes,
                int32_t count)
{
    if (strip->plan->model.products == 8)
        step_routes(strip, 8, first, end, routes, count);
    else if (strip->plan->model.products == 16)
        step_routes(strip, 16, first, end, routes, count);
    else
        step_routes(strip, 32, first, end, routes, count);
}

static void extend(const packed_strip *strip, int64_t first, int64_t end)
{
    int32_t all[PACKED_ROUTES] = {0};
    for (int32_t route = 0; route < strip->routes; route++)
        all[route] = route;
    take_steps(strip, first, end, all, strip->routes);
}

const packed_method by_steps = {.extend = extend};
