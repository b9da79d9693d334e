/* The tensor-core step of common/numerics/mma.h in fp32, which holds a product of two BF16 numbers.
 * The largest exponent is found in 16-bit lanes, and the terms are added as integers. */
#include "cpu/kernels/packed.h"

/* Of an alignment. Neither this nor the exponent that a zero is given can cut an ordinary value. */
#define LEAST_TOP 0x1p-100f

typedef struct step_weights {
    vfloat values[SPAN][STRIP_VECTORS];
    vshort exponents[SPAN / 2][STRIP_VECTORS]; /* of two elements, where BF16 has them */
} step_weights;

INLINE void decode_step(moebit_element_type type, const packed_strip *strip, int64_t k, int count,
                        step_weights *restrict step)
{
    const weight_chunk weights = chunk_with(strip, k);
    const bool native = type != MOEBIT_ELEMENT_BF16 && strip->plan->reading == MOEBIT_READ_NATIVE;
    prefetch_weights(strip, moebit_element_width(type), k, count);
    k %= MOEBIT_CHUNK;
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat scale = weight_scale(moebit_scales_type_of(strip->format), weights, k, v);
        UNROLLED
        for (int first = 0; first < count; first += GROUP) {
            vfloat values[GROUP];
            decode_group(type, weights, k + first, v, scale, values);
            UNROLLED
            for (int i = 0; i < GROUP; i += 2) {
                step->values[first + i][v] = values[i];
                step->values[first + i + 1][v] = values[i + 1];
                const vint pair = type == MOEBIT_ELEMENT_BF16
                                      ? weight_word(weights, (k + first + i) >> 1, v)
                                      : vi_shift_right((vint)values[i], 16) | (vint)values[i + 1];
                step->exponents[(first + i) / 2][v] = (vshort)(pair & 0x7F807F80);
            }
        }
        if (!native)
            continue;
        /* Subnormals align as the least normal number does. */
        const vint least = (vint)v_power(scale * moebit_pow2(moebit_least_exponent(type)));
        UNROLLED
        for (int i = 0; i < count / 2; i++) {
            vshort *pair = &step->exponents[i][v];
            *pair = vs_max(*pair, (vshort)(least | least >> 16) & (*pair != 0));
        }
    }
}

/* Adds the `count` products from a token's `first`th. */
INLINE void add_products(const moebit_mma_model *model, const step_weights *weights,
                         const token_span *token, int first, int count, dot_sums *sums)
{
    vshort tops[STRIP_VECTORS];
    UNROLLED
    for (int i = 0; i < count / 2; i++) {
        int32_t pair;
        memcpy(&pair, token->exponents + first + 2 * i, sizeof pair);
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            const vshort both = weights->exponents[i][v] + (vshort)vi_all(pair);
            tops[v] = i == 0 ? both : vs_max(tops[v], both);
        }
    }
    vfloat to_grid[STRIP_VECTORS];
    vuint halves[STRIP_VECTORS][2]; /* of the sum: the whole may pass 2^31 */
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        vshort top = vs_max(tops[v], (vshort)vi_shift_left((vint)tops[v], 16));
        top = vs_max(vs_max(top, (vshort)v_all(LEAST_TOP)), (vshort)v_abs(sums[v].chain));
        to_grid[v] = (vfloat)(((vuint){0} + ((254u + (unsigned)model->grid_bits) << 23)) -
                              (vuint)v_power((vfloat)top));
        halves[v][0] = (vuint)v_to_int(sums[v].chain * to_grid[v]);
        halves[v][1] = (vuint){0};
    }
    UNROLLED
    for (int i = 0; i < count; i++) {
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            halves[v][i % 2] +=
                (vuint)v_to_int(weights->values[i][v] * token->values[first + i] * to_grid[v]);
            IN_ORDER(halves[v][i % 2]);
        }
    }
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vuint sum = halves[v][0] + halves[v][1];
        sums[v].overflows |= (vint)((sum ^ halves[v][0]) & (sum ^ halves[v][1]));
        const vint cut = (vint)v_from_int((vint)sum) & -(1 << (23 - model->result_bits));
        sums[v].chain = (vfloat)cut * v_inverse_power(to_grid[v]);
    }
}

INLINE void step_routes(const packed_strip *strip, int64_t k, int products, const int32_t *routes,
                        int32_t count)
{
    const moebit_mma_model model = strip->plan->model;
    const token_span *tokens = strip->spans + k / SPAN * strip->routes;
    dot_sums(*sums)[STRIP_VECTORS] = strip->sums;
    step_weights weights;
    WITH_ELEMENT_TYPE(strip->format, decode_step, strip, k, products, &weights);
    for (int32_t i = 0; i < count; i++) {
        IN_MEMORY(weights);
        add_products(&model, &weights, &tokens[routes[i]], (int)(k % SPAN), products,
                     sums[routes[i]]);
    }
}

void take_step(const packed_strip *strip, int64_t k, const int32_t *routes, int32_t count)
{
    if (strip->plan->model.products == 8)
        step_routes(strip, k, 8, routes, count);
    else if (strip->plan->model.products == 16)
        step_routes(strip, k, 16, routes, count);
    else
        step_routes(strip, k, 32, routes, count);
}

static void extend(const packed_strip *strip, int64_t first, int64_t end)
{
    int32_t all[PACKED_ROUTES];
    for (int32_t route = 0; route < strip->routes; route++)
        all[route] = route;
    for (int64_t k = first; k < end; k += strip->plan->model.products)
        take_step(strip, k, all, strip->routes);
}

const packed_method by_steps = {NULL, extend};
