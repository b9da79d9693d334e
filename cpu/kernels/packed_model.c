/* The tensor-core step of common/numerics/mma.h in fp32, which holds a product of two BF16 numbers.
 * The largest exponent is found in 16-bit lanes, and the terms are added as integers. */
#include "cpu/kernels/packed_weights.h"

/* Of an alignment. Neither this nor the exponent that a zero is given can cut an ordinary value. */
#define LEAST_TOP 0x1p-100f

typedef struct step_weights {
    vfloat values[SPAN][STRIP_VECTORS];
    vshort exponents[SPAN / 2][STRIP_VECTORS]; /* of two elements, where BF16 has them */
} step_weights;

/* Only INT4 has products with its scale that BF16 cannot hold. */
INLINE vint as_bf16(decoder format, vfloat value)
{
    const vuint bits = (vuint)value;
    return format.type == MOEBIT_ELEMENT_INT4 ? (vint)(bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF
                                              : (vint)bits;
}

INLINE void decode_step(decoder format, const packed_strip *strip, int64_t k, int count,
                        step_weights *restrict step)
{
    const int bits = moebit_element_width(format.type);
    const weight_chunk weights = weights_at(strip, bits, k);
    const bool has_subnormals = format.careful || format.type == MOEBIT_ELEMENT_E2M1;
    prefetch_weights(strip, bits, k, count);
    ROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat scale = weight_scale(strip->scales, weights, 0, v);
        UNROLLED
        for (int i = 0; i < count; i += 2) {
            const vint even = as_bf16(format, decode_weight(format, weights, i, v, scale));
            const vint odd = as_bf16(format, decode_weight(format, weights, i + 1, v, scale));
            const vint pair =
                bits == 16 ? weight_word(weights, i / 2, v) : vi_shift_right(even, 16) | odd;
            step->values[i][v] = (vfloat)even;
            step->values[i + 1][v] = (vfloat)odd;
            step->exponents[i / 2][v] = (vshort)(pair & 0x7F807F80);
        }
        if (!has_subnormals || strip->plan->reading != MOEBIT_READ_NATIVE)
            continue;
        /* They align as the least normal number does. */
        const vint least = (vint)v_power(scale * moebit_pow2(moebit_least_exponent(format.type)));
        for (int i = 0; i < count / 2; i++) {
            vshort *pair = &step->exponents[i][v];
            *pair = vs_max(*pair, (vshort)(least | least >> 16) & (*pair != 0));
        }
    }
}

/* A route's part in a step. */
typedef struct route_step {
    const float *values;
    const int16_t *exponents;
    dot_sums *sums;
} route_step;

/* Takes in the exponents of products 2 i and 2 i + 1. */
INLINE void raise_tops(const step_weights *weights, route_step route, int i, vshort *tops)
{
    int32_t pair;
    memcpy(&pair, route.exponents + 2 * i, sizeof pair);
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        tops[v] = vs_max(i == 0 ? (vshort)v_all(LEAST_TOP) : tops[v],
                         weights->exponents[i][v] + (vshort)vi_all(pair));
        IN_ORDER(tops[v]);
    }
}

INLINE void find_grid(const moebit_mma_model *model, route_step route, const vshort *tops,
                      vfloat *to_grid)
{
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vshort products = vs_max(tops[v], (vshort)vi_shift_left((vint)tops[v], 16));
        const vfloat top = v_power((vfloat)vs_max(products, (vshort)v_abs(route.sums[v].chain)));
        to_grid[v] = (vfloat)(((254u + (unsigned)model->grid_bits) << 23) - (vuint)top);
    }
}

/* Takes a route's step. Meanwhile it finds the grid of the `next`, if any, which has a long
 * chain of dependent instructions. */
INLINE void add_terms(const moebit_mma_model *model, const step_weights *weights, int count,
                      route_step route, const route_step *next, vfloat *to_grid)
{
    vuint halves[STRIP_VECTORS][2]; /* of the sum: the whole may pass 2^31 */
    vshort tops[STRIP_VECTORS];
    vfloat next_grid[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        halves[v][0] = (vuint)v_to_int(route.sums[v].chain * to_grid[v]);
        halves[v][1] = (vuint){0};
    }
    UNROLLED
    for (int i = 0; i < count; i++) {
        if (next && i < count / 2)
            raise_tops(weights, *next, i, tops);
        if (next && i == count * 3 / 4)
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
        route.sums[v].overflows |= (vint)((sum ^ halves[v][0]) & (sum ^ halves[v][1]));
        const vint cut = (vint)v_from_int((vint)sum) & -(1 << (23 - model->result_bits));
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
        step_weights weights;
        WITH_DECODER(&strip, k, decode_step, &strip, k, products, &weights);
        IN_MEMORY(weights);
        route_step route = route_at(&strip, (uint64_t)k, routes[0]);
        vshort tops[STRIP_VECTORS];
        vfloat to_grid[STRIP_VECTORS];
        UNROLLED
        for (int i = 0; i < products / 2; i++)
            raise_tops(&weights, route, i, tops);
        find_grid(&model, route, tops, to_grid);
        for (int32_t i = 1; i < count; i++) {
            const route_step next = route_at(&strip, (uint64_t)k, routes[i]);
            add_terms(&model, &weights, products, route, &next, to_grid);
            route = next;
            IN_MEMORY(weights);
        }
        add_terms(&model, &weights, products, route, NULL, to_grid);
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

const packed_method by_steps = {NULL, extend};
