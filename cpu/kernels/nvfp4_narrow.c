/* The fast tier of the FP4 GEMM. A block of a strip is unpacked into registers and meets every
 * route of the tile, whose fp32 sums stay in the L1 cache.
 *
 * Within a chunk, sums count the product of the two rows' units. Below 2^24 of those fp32 is exact,
 * and below 2^26 Hopper's step is one addition that rounds toward zero. Scales are shifted so that
 * the limit is 2.0: bit 30 of the OR of all partial sums then shows whether one reached it. */
#include "cpu/kernels/nvfp4.h"

/* Up to these sums of two reaches, no alignment on a product cuts the accumulator. */
#define HOPPER_REACH 25
#define BLACKWELL_REACH 39

/* Each block prefetches its own bytes' worth, with its share of the scales and the header. */
#define BLOCK_SHARE(mx) (STRIP_ROWS * (2 * MOEBIT_BLOCK_BYTES + 2 - (mx)) * 129 / 256)

/* The routes of a tile, or a copy of a lone one that the compiler can keep in registers. */
typedef struct route_sums {
    route_state *routes;
    int32_t count;
} route_sums;

INLINE vfloat powers_of_two(vint exponents)
{
    return (vfloat)((exponents + 127) << 23);
}

INLINE vint units_of(const strip_chunk *chunk, int vector)
{
    return v_load_u8(chunk->header->units + vector * LANES);
}

INLINE void unpack_block(const strip_chunk *chunk, const vint *to_units, int64_t block,
                         weight_block *weights)
{
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++)
        weights[v] = unpack_weights(weight_word(chunk->weights, 2 * block, v),
                                    weight_word(chunk->weights, 2 * block + 1, v),
                                    block_scales(chunk->weights, chunk->mx, block, v, to_units[v]));
    UNROLLED
    for (int line = 0; line < BLOCK_SHARE(chunk->mx); line += LINE_BYTES)
        __builtin_prefetch(chunk->weights.codes + AHEAD_BYTES + block * BLOCK_SHARE(chunk->mx) +
                           line);
}

/* A block may start the sums afresh, and may end a step by adding them to the chains. */
INLINE void add_block(const strip_chunk *chunk, const weight_block *weights, int64_t block,
                      bool starts, bool ends, route_sums to)
{
    const token_block *tokens = chunk->tokens + block * to.count;
    for (int32_t route = 0; route < to.count; route++) {
        const token_block *token = &tokens[route];
        route_state *own = &to.routes[route];
        vfloat sums[STRIP_VECTORS];
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            const vfloat product = block_product(&weights[v], token);
            sums[v] = starts ? product * token->scale
                             : v_mul_add(product, v_all(token->scale), own->sums[v]);
        }
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            own->seen |= (vint)sums[v];
            if (ends)
                chunk->state->chains[route][v] += sums[v];
            else
                own->sums[v] = sums[v];
        }
    }
}

INLINE void add_blocks_of(const strip_chunk *shared, bool mx, bool steps, route_sums to)
{
    strip_chunk chunk = *shared;
    chunk.mx = mx;
    vint to_units[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++)
        to_units[v] = scale_offsets(&chunk, mx, v, -units_of(&chunk, v));
    for (int64_t block = 0; block < chunk.blocks; block++) {
        weight_block weights[STRIP_VECTORS];
        unpack_block(&chunk, to_units, block, weights);
        const bool starts = steps && ((chunk.step_ends << 1 | 1) >> block & 1);
        const bool ends = steps && (chunk.step_ends >> block & 1);
        if (starts && ends)
            add_block(&chunk, weights, block, true, true, to);
        else if (starts)
            add_block(&chunk, weights, block, true, false, to);
        else if (ends)
            add_block(&chunk, weights, block, false, true, to);
        else
            add_block(&chunk, weights, block, false, false, to);
    }
}

INLINE void add_blocks(const strip_chunk *chunk, bool steps, route_sums to)
{
    if (chunk->mx)
        add_blocks_of(chunk, true, steps, to);
    else
        add_blocks_of(chunk, false, steps, to);
}

/* Kept apart, so that each loop has the registers to itself. */
NOT_INLINED void add_to_one(const strip_chunk *chunk)
{
    route_state lone = chunk->state->routes[0];
    if (chunk->kind == MOEBIT_NVFP4_BLACKWELL)
        add_blocks(chunk, true, (route_sums){&lone, 1});
    else
        add_blocks(chunk, false, (route_sums){&lone, 1});
    chunk->state->routes[0] = lone;
}

NOT_INLINED void add_to_many(const strip_chunk *chunk)
{
    const route_sums all = {chunk->state->routes, chunk->routes};
    if (chunk->kind == MOEBIT_NVFP4_BLACKWELL)
        add_blocks(chunk, true, all);
    else
        add_blocks(chunk, false, all);
}

INLINE void enter_chunk(const strip_chunk *chunk, moebit_nvfp4_sum kind, const vint *units,
                        int32_t route)
{
    tile_state *state = chunk->state;
    const int32_t shift = chunk->ranges[route].unit + limit_shift(kind);
    vint seen = vi_all(0);
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat chain = kind == MOEBIT_NVFP4_EXACT
                                 ? v_all(0)
                                 : state->totals[route].chain[v] * powers_of_two(-units[v] - shift);
        state->routes[route].sums[v] = chain;
        if (kind == MOEBIT_NVFP4_BLACKWELL)
            state->chains[route][v] = chain;
        /* Blackwell's grid is finer: from 2^35 units, a chunk cannot take it to 2^36. */
        seen |= (vint)(kind == MOEBIT_NVFP4_HOPPER ? chain : chain * 0x1p-11f);
    }
    state->routes[route].seen = seen;
}

INLINE bool stayed_in_range(const strip_chunk *chunk, moebit_nvfp4_sum kind, int32_t route)
{
    const int32_t reach = chunk->header->reach + chunk->ranges[route].reach;
    return !v_any(vi_shift_left(chunk->state->routes[route].seen, 1)) &&
           (kind == MOEBIT_NVFP4_EXACT ||
            reach <= (kind == MOEBIT_NVFP4_HOPPER ? HOPPER_REACH : BLACKWELL_REACH));
}

INLINE void leave_chunk(const strip_chunk *chunk, moebit_nvfp4_sum kind, const vint *units,
                        int32_t route)
{
    tile_state *state = chunk->state;
    strip_sums *totals = &state->totals[route];
    const int32_t shift = chunk->ranges[route].unit + limit_shift(kind);
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const vfloat sums =
            kind == MOEBIT_NVFP4_BLACKWELL ? state->chains[route][v] : state->routes[route].sums[v];
        if (kind != MOEBIT_NVFP4_EXACT) {
            totals->chain[v] = sums * powers_of_two(units[v] + shift);
            continue;
        }
        const vint whole = v_to_int(sums * moebit_pow2(limit_shift(kind)));
        const vint both = units[v] + chunk->ranges[route].unit;
        UNROLLED
        for (int half = 0; half < 2; half++)
            totals->exact[v][half] += vl_shift_left(vi_widen(whole, half), vi_widen(both, half));
    }
}

INLINE int32_t add_chunk(const strip_chunk *chunk, moebit_nvfp4_sum kind, int32_t *left)
{
    vint units[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++)
        units[v] = units_of(chunk, v);
    const bool fits = chunk->header->spread <= MAX_SPREAD;
    if (fits) {
        for (int32_t route = 0; route < chunk->routes; route++)
            enter_chunk(chunk, kind, units, route);
        if (chunk->routes == 1)
            add_to_one(chunk);
        else
            add_to_many(chunk);
    }
    int32_t left_count = 0;
    for (int32_t route = 0; route < chunk->routes; route++) {
        if (fits && stayed_in_range(chunk, kind, route))
            leave_chunk(chunk, kind, units, route);
        else
            left[left_count++] = route;
    }
    return left_count;
}

int32_t nvfp4_add_narrow(const strip_chunk *chunk, int32_t *left)
{
    if (chunk->kind == MOEBIT_NVFP4_EXACT)
        return add_chunk(chunk, MOEBIT_NVFP4_EXACT, left);
    if (chunk->kind == MOEBIT_NVFP4_HOPPER)
        return add_chunk(chunk, MOEBIT_NVFP4_HOPPER, left);
    return add_chunk(chunk, MOEBIT_NVFP4_BLACKWELL, left);
}
