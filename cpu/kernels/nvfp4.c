/* The NVFP4 x NVFP4 GEMM. A block of a panel is unpacked into registers and meets every route of
 * the tile, whose fp32 sums stay in the L1 cache.
 *
 * Within a chunk, sums count the product of the two rows' units. Below 2^24 of those fp32 is exact,
 * and below 2^26 Hopper's step is one addition that rounds toward zero. Scales are shifted so that
 * the limit is 2.0: bit 30 of the OR of all partial sums then shows whether one reached it. If so,
 * nvfp4_wide.c redoes that route's chunk. */
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/nvfp4.h"
#include "cpu/kernels/views.h"
#include "cpu/rounding.h"

#define TILE_ROUTES 64

/* Up to these sums of two reaches, no alignment on a product cuts the accumulator. */
#define HOPPER_REACH 25
#define BLACKWELL_REACH 39

typedef struct route_state {
    vfloat sums[PANEL_VECTORS];
    vint seen;
} route_state;

/* The scratch. It goes on with a scale range for each chunk and route, and a token_block for each
 * block and route. */
typedef struct tile_state {
    route_state routes[TILE_ROUTES];
    panel_sums totals[TILE_ROUTES];
    vfloat chains[TILE_ROUTES][PANEL_VECTORS]; /* Blackwell's accumulators, as `sums` count */
    bool nan[TILE_ROUTES];
} tile_state;

typedef struct panel_chunk {
    const moebit_cpu_tile *tile;
    tile_state *state;
    int64_t index;
    int32_t blocks;
    const moebit_scale_range *ranges;
    const token_block *tokens;
    weight_chunk weights[PANEL_VECTORS];
    vint units[PANEL_VECTORS];
    int32_t spread, reach;
    const uint8_t *ahead; /* what to prefetch */
} panel_chunk;

static size_t scratch_bytes(int64_t routes, int64_t depth)
{
    return sizeof(tile_state) +
           (size_t)routes * ((size_t)moebit_chunk_count(depth) * sizeof(moebit_scale_range) +
                             (size_t)(depth / MOEBIT_NVFP4_BLOCK) * sizeof(token_block));
}

static moebit_scale_range *ranges_of(const moebit_cpu_tile *tile, int64_t chunk)
{
    return (moebit_scale_range *)((tile_state *)tile->scratch + 1) + chunk * tile->count;
}

static token_block *tokens_of(const moebit_cpu_tile *tile, int64_t chunk)
{
    return (token_block *)ranges_of(tile, moebit_chunk_count(tile->job->plan.depth)) +
           chunk * MOEBIT_CHUNK_BLOCKS * tile->count;
}

static token_chunk token_chunk_of(const moebit_cpu_tile *tile, int32_t route, int64_t chunk)
{
    const moebit_operand *a = &tile->job->a;
    const int64_t row = tile->routes[route] / tile->job->routes_per_row;
    const int64_t block = chunk * MOEBIT_CHUNK_BLOCKS;
    return (token_chunk){moebit_scale_byte(a, row, block),
                         a->data + row * a->data_stride + block * BLOCK_BYTES,
                         tokens_of(tile, chunk) + route, tile->count};
}

/* The sums' limit is 2^(1 + this) units. */
INLINE int32_t limit_shift(moebit_nvfp4_sum kind)
{
    return kind == MOEBIT_NVFP4_HOPPER ? 25 : 23;
}

INLINE vfloat powers_of_two(vint exponents)
{
    return (vfloat)((exponents + 127) << 23);
}

/* Unpacks one route's chunk, and returns its largest S. */
static uint32_t start_chunk(const moebit_cpu_tile *tile, int32_t route, int64_t chunk,
                            int32_t shift, int32_t *row_unit)
{
    const token_chunk token = token_chunk_of(tile, route, chunk);
    const int32_t blocks = moebit_chunk_at(tile->job->plan.depth, chunk).blocks;
    float scales[MOEBIT_CHUNK_BLOCKS];
    vint all = vi_all(0), largest = vi_all(0);
    for (int32_t block = 0; block < blocks; block += LANES) {
        const vint bytes = v_load_codes(token.scales + block, 1, blocks - block) & 0x7F;
        const vfloat integers = v_decode_magnitude(bytes, 3, 7) * 512;
        memcpy(scales + block, &integers, sizeof integers);
        all |= v_to_int(integers);
        largest = vi_max(largest, v_to_int(integers));
    }
    for (int left = LANES; left > 1; left /= 2) {
        all = v_evens(all, all) | v_odds(all, all);
        largest = vi_max(v_evens(largest, largest), v_odds(largest, largest));
    }
    const moebit_scale_range range = ranges_of(tile, chunk)[route] =
        moebit_measure_scales((uint32_t)all[0], (uint32_t)largest[0], row_unit);
    const float shifted = moebit_pow2(-range.unit - shift);
    token_block *unpacked = tokens_of(tile, chunk) + route;
    for (int32_t block = 0; block < blocks; block++, unpacked += token.block_stride) {
        unpack_token(token.codes + block * BLOCK_BYTES, unpacked);
        unpacked->scale = scales[block] * shifted;
    }
    return (uint32_t)largest[0];
}

static void start(const moebit_cpu_tile *tile)
{
    tile_state *state = tile->scratch;
    const int32_t shift = limit_shift(moebit_nvfp4_sum_of(tile->job));
    int32_t row_units[TILE_ROUTES];
    for (int32_t route = 0; route < tile->count; route++) {
        row_units[route] = MOEBIT_TOP_UNIT;
        state->nan[route] = false;
    }
    for (int64_t chunk = 0; chunk < moebit_chunk_count(tile->job->plan.depth); chunk++)
        for (int32_t route = 0; route < tile->count; route++)
            state->nan[route] |= start_chunk(tile, route, chunk, shift, &row_units[route]) ==
                                 moebit_scale_integer(MOEBIT_NAN_SCALE);
}

/* A block may start the sums afresh, and may end a step by adding them to the chains. */
INLINE void add_block(const panel_chunk *chunk, const vfloat *to_units, int32_t block, bool starts,
                      bool ends, int32_t count)
{
    weight_block weights[PANEL_VECTORS];
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++)
        weights[v] = unpack_weights(weight_word(chunk->weights[v], block, 0),
                                    weight_word(chunk->weights[v], block, 1),
                                    weight_scales(chunk->weights[v], block) * to_units[v]);
    enum {
        AHEAD_BYTES = PANEL_COLS * (BLOCK_BYTES + 1) * 65 / 64
    };
    UNROLLED
    for (int line = 0; line < AHEAD_BYTES; line += LINE_BYTES)
        __builtin_prefetch(chunk->ahead + block * AHEAD_BYTES + line, 0, 2);

    tile_state *state = chunk->state;
    const token_block *tokens = chunk->tokens + block * count;
    for (int32_t route = 0; route < count; route++) {
        const token_block token = tokens[route];
        route_state *own = &state->routes[route];
        vint seen = own->seen;
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const vfloat product = block_product(&weights[v], &token);
            const vfloat sum = starts ? product * token.scale
                                      : v_mul_add(product, v_all(token.scale), own->sums[v]);
            seen |= (vint)sum;
            if (ends)
                state->chains[route][v] += sum;
            else
                own->sums[v] = sum;
        }
        own->seen = seen;
    }
}

INLINE void add_blocks(const panel_chunk *shared, moebit_nvfp4_sum kind, int32_t count)
{
    const panel_chunk chunk = *shared;
    vfloat to_units[PANEL_VECTORS];
    for (int v = 0; v < PANEL_VECTORS; v++)
        to_units[v] = powers_of_two(9 - chunk.units[v]);
    for (int32_t block = 0; block < chunk.blocks; block++) {
        const bool steps = kind == MOEBIT_NVFP4_BLACKWELL;
        const bool starts =
            steps ? block % STEP_BLOCKS == 0 : kind == MOEBIT_NVFP4_EXACT && block == 0;
        const bool ends =
            steps && (block % STEP_BLOCKS == STEP_BLOCKS - 1 || block == chunk.blocks - 1);
        if (starts && ends)
            add_block(&chunk, to_units, block, true, true, count);
        else if (starts)
            add_block(&chunk, to_units, block, true, false, count);
        else if (ends)
            add_block(&chunk, to_units, block, false, true, count);
        else
            add_block(&chunk, to_units, block, false, false, count);
    }
}

INLINE void enter_chunk(const panel_chunk *chunk, moebit_nvfp4_sum kind, int32_t route)
{
    tile_state *state = chunk->state;
    const int32_t shift = chunk->ranges[route].unit + limit_shift(kind);
    vint seen = vi_all(0);
    for (int v = 0; v < PANEL_VECTORS && kind != MOEBIT_NVFP4_EXACT; v++) {
        const vfloat chain =
            state->totals[route].chain[v] * powers_of_two(-chunk->units[v] - shift);
        if (kind == MOEBIT_NVFP4_HOPPER)
            state->routes[route].sums[v] = chain;
        else
            state->chains[route][v] = chain;
        /* Blackwell's grid is finer: from 2^35 units, a chunk cannot take it to 2^36. */
        seen |= (vint)(kind == MOEBIT_NVFP4_HOPPER ? chain : chain * 0x1p-11f);
    }
    state->routes[route].seen = seen;
}

INLINE bool stayed_in_range(const panel_chunk *chunk, moebit_nvfp4_sum kind, int32_t route)
{
    const int32_t reach = chunk->reach + chunk->ranges[route].reach;
    return !v_any(vi_shift_left(chunk->state->routes[route].seen, 1)) &&
           (kind == MOEBIT_NVFP4_EXACT ||
            reach <= (kind == MOEBIT_NVFP4_HOPPER ? HOPPER_REACH : BLACKWELL_REACH));
}

INLINE void leave_chunk(const panel_chunk *chunk, moebit_nvfp4_sum kind, int32_t route)
{
    tile_state *state = chunk->state;
    panel_sums *totals = &state->totals[route];
    const int32_t shift = chunk->ranges[route].unit + limit_shift(kind);
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const vfloat sums =
            kind == MOEBIT_NVFP4_BLACKWELL ? state->chains[route][v] : state->routes[route].sums[v];
        if (kind != MOEBIT_NVFP4_EXACT) {
            totals->chain[v] = sums * powers_of_two(chunk->units[v] + shift);
            continue;
        }
        const vint whole = v_to_int(sums * moebit_pow2(limit_shift(kind)));
        const vint units = chunk->units[v] + chunk->ranges[route].unit;
        UNROLLED
        for (int half = 0; half < 2; half++)
            totals->exact[v][half] += vl_shift_left(vi_widen(whole, half), vi_widen(units, half));
    }
}

INLINE void add_chunk(const panel_chunk *chunk, moebit_nvfp4_sum kind)
{
    const int32_t count = chunk->tile->count;
    const bool fits = chunk->spread <= MAX_SPREAD;
    if (fits) {
        for (int32_t route = 0; route < count; route++)
            enter_chunk(chunk, kind, route);
        if (count == 1)
            add_blocks(chunk, kind, 1);
        else
            add_blocks(chunk, kind, count);
    }
    for (int32_t route = 0; route < count; route++) {
        if (fits && stayed_in_range(chunk, kind, route))
            leave_chunk(chunk, kind, route);
        else
            KERNEL(nvfp4_add_wide)
        (kind, chunk->weights, token_chunk_of(chunk->tile, route, chunk->index), chunk->blocks,
         &chunk->state->totals[route]);
    }
}

static void store_panel(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind, int64_t first,
                        int64_t end, uint64_t nan_cols)
{
    const tile_state *state = tile->scratch;
    for (int32_t route = 0; route < tile->count; route++) {
        const panel_sums *totals = &state->totals[route];
        float *out = tile->sums[route] + first;
        for (int v = 0; v < PANEL_VECTORS && first + v * LANES < end; v++) {
            const vfloat sums = kind == MOEBIT_NVFP4_EXACT
                                    ? v_from_longs(totals->exact[v][0], totals->exact[v][1])
                                    : totals->chain[v];
            v_store_codes(out + v * LANES, 4, end - first - v * LANES, (vint)(sums * 0x1p-20f));
        }
        if (state->nan[route] || nan_cols != 0)
            for (int64_t col = 0; col < moebit_least(PANEL_COLS, end - first); col++)
                out[col] = state->nan[route] || (nan_cols >> col & 1) ? moebit_nan() : out[col];
    }
}

static void run_panel(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind, int64_t first,
                      int64_t end)
{
    const moebit_matrices *b = &tile->job->b;
    const uint8_t *strips[PANEL_VECTORS];
    int64_t lanes[PANEL_VECTORS];
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const int64_t row = first + v * LANES < end ? first + v * LANES : first;
        strips[v] = moebit_strip_of(b, tile->expert, row);
        lanes[v] = row % MOEBIT_STRIP_ROWS;
    }
    /* The next panel is prefetched in the order of its addresses, which memory serves fastest. */
    const int64_t panel_bytes = moebit_strip_bytes(b->cols) * PANEL_COLS / MOEBIT_STRIP_ROWS;
    const uint8_t *ahead = strips[0] + moebit_most(panel_bytes, moebit_strip_bytes(b->cols)) +
                           lanes[0] * panel_bytes / PANEL_COLS;
    panel_chunk chunk = {.tile = tile, .state = tile->scratch};
    memset(chunk.state->totals, 0, (size_t)tile->count * sizeof(panel_sums));
    uint64_t nan_cols = 0;
    for (; chunk.index < moebit_chunk_count(b->cols); chunk.index++) {
        const moebit_chunk_place place = moebit_chunk_at(b->cols, chunk.index);
        chunk.blocks = place.blocks;
        chunk.ranges = ranges_of(tile, chunk.index);
        chunk.tokens = tokens_of(tile, chunk.index);
        chunk.ahead = ahead + place.header * PANEL_COLS / MOEBIT_STRIP_ROWS;
        chunk.spread = chunk.reach = 0;
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const moebit_chunk_header *header = (const void *)(strips[v] + place.header);
            chunk.weights[v] = (weight_chunk){strips[v] + place.scales + lanes[v],
                                              strips[v] + place.codes + 4 * lanes[v]};
            chunk.units[v] = v_load_u8(header->units + lanes[v]);
            chunk.spread = (int32_t)moebit_most(chunk.spread, header->spread);
            chunk.reach = (int32_t)moebit_most(chunk.reach, header->reach);
            nan_cols |= (uint64_t)(header->nan_rows >> lanes[v] & ((1 << LANES) - 1)) << v * LANES;
        }
        if (kind == MOEBIT_NVFP4_EXACT)
            add_chunk(&chunk, MOEBIT_NVFP4_EXACT);
        else if (kind == MOEBIT_NVFP4_HOPPER)
            add_chunk(&chunk, MOEBIT_NVFP4_HOPPER);
        else
            add_chunk(&chunk, MOEBIT_NVFP4_BLACKWELL);
    }
    store_panel(tile, kind, first, end, nan_cols);
}

static void run(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    /* Called through a pointer that the compiler cannot follow: see rounding.h. */
    void (*const volatile panel)(const moebit_cpu_tile *, moebit_nvfp4_sum, int64_t, int64_t) =
        run_panel;
    const moebit_nvfp4_sum kind = moebit_nvfp4_sum_of(tile->job);
    moebit_round_toward_zero(kind != MOEBIT_NVFP4_EXACT);
    for (int64_t col = first; col < end; col += PANEL_COLS)
        panel(tile, kind, col, end);
    moebit_round_toward_zero(false);
}

const moebit_cpu_gemm KERNEL(gemm_nvfp4) = {TILE_ROUTES, 64, scratch_bytes, start, run};
