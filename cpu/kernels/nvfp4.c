/* The FP4 x FP4 GEMM: a tile's tokens are unpacked once, and then meet the weights a strip and
 * a chunk at a time. The narrow tier does most chunks, and the wide one the rest. Rows of MXFP4
 * that have no base go to the general GEMM. */
#include "cpu/kernels/nvfp4.h"

#include "cpu/kernels/views.h"
#include "cpu/rounding.h"

static size_t own_bytes(int64_t routes, int64_t depth)
{
    const size_t route_bytes = (size_t)moebit_chunk_count(depth) * sizeof(moebit_scale_range) +
                               (size_t)(depth / MOEBIT_NVFP4_BLOCK) * (sizeof(token_block) + 1);
    return sizeof(tile_state) + (size_t)moebit_round_up(routes * (int64_t)route_bytes, LINE_BYTES);
}

static size_t scratch_bytes(int64_t routes, int64_t depth)
{
    return own_bytes(routes, depth) + KERNEL(gemm_general).scratch_bytes(routes, depth);
}

static moebit_scale_range *ranges_of(const moebit_cpu_tile *tile, int64_t chunk)
{
    return (moebit_scale_range *)((tile_state *)tile->scratch + 1) + chunk * tile->count;
}

static token_block *tokens_of(const moebit_cpu_tile *tile, int64_t block)
{
    return (token_block *)ranges_of(tile, moebit_chunk_count(tile->job->plan.depth)) +
           block * tile->count;
}

static uint8_t *converted_scales(const moebit_cpu_tile *tile, int32_t route)
{
    const int64_t blocks = tile->job->plan.depth / MOEBIT_NVFP4_BLOCK;
    return (uint8_t *)(tokens_of(tile, 0) + blocks * tile->count) + route * blocks;
}

/* Gives a row of MXFP4 the scales of NVFP4, or zeros if it has no base. Returns the base. */
static int32_t convert_scales(const moebit_cpu_tile *tile, int32_t route)
{
    const moebit_operand *a = &tile->job->a;
    const int64_t row = tile->routes[route] / tile->job->routes_per_row,
                  depth = tile->job->plan.depth;
    const uint8_t *codes = a->data + row * a->data_stride, *scales = moebit_scale_byte(a, row, 0);
    const int32_t base = moebit_mxfp4_base(codes, scales, depth);
    uint8_t *converted = converted_scales(tile, route);
    for (int64_t block = 0; block < depth / MOEBIT_MX_BLOCK; block++) {
        const bool counts =
            base && !moebit_mxfp4_block_is_zero(codes + 2 * block * MOEBIT_BLOCK_BYTES);
        memset(converted + 2 * block, counts ? (scales[block] - base + 1) << 3 : 0, 2);
    }
    return base;
}

static token_chunk token_chunk_of(const moebit_cpu_tile *tile, int32_t route, int64_t block)
{
    const moebit_operand *a = &tile->job->a;
    const int64_t row = tile->routes[route] / tile->job->routes_per_row;
    return (token_chunk){moebit_is_mx(a->format) ? converted_scales(tile, route) + block
                                                 : moebit_scale_byte(a, row, block),
                         a->data + row * a->data_stride + block * MOEBIT_BLOCK_BYTES,
                         tokens_of(tile, block) + route, tile->count};
}

/* Unpacks one route's chunk, and returns its largest S. */
static uint32_t start_chunk(const moebit_cpu_tile *tile, int32_t route, int64_t chunk,
                            int32_t shift, int32_t *row_unit)
{
    const token_chunk token = token_chunk_of(tile, route, chunk * MOEBIT_CHUNK_BLOCKS);
    const int32_t blocks = moebit_chunk_blocks(tile->job->plan.depth, chunk);
    float scales[MOEBIT_CHUNK_BLOCKS];
    vint all = vi_all(0), largest = vi_all(0);
    for (int32_t block = 0; block < blocks; block += LANES) {
        const vint bytes = v_load_codes(token.scales + block, 1, blocks - block) & 0x7F;
        const vfloat integers = v_decode_magnitude(bytes, 3, 7) * 512;
        memcpy(scales + block, &integers, sizeof integers);
        all |= v_to_int(integers);
        largest = vi_max(largest, v_to_int(integers));
    }
    REDUCE(all, vi_or);
    REDUCE(largest, vi_max);
    const moebit_scale_range range = ranges_of(tile, chunk)[route] =
        moebit_measure_scales((uint32_t)all[0], (uint32_t)largest[0], row_unit);
    const float shifted = moebit_pow2(-range.unit - shift);
    token_block *unpacked = tokens_of(tile, chunk * MOEBIT_CHUNK_BLOCKS) + route;
    for (int32_t block = 0; block < blocks; block++, unpacked += token.block_stride) {
        unpack_token(token.codes + block * MOEBIT_BLOCK_BYTES, unpacked);
        unpacked->scale = scales[block] * shifted;
    }
    return (uint32_t)largest[0];
}

static uint32_t step_ends_of(moebit_dot_plan plan)
{
    uint32_t ends = 0;
    plan.depth = MOEBIT_CHUNK;
    for (int64_t k = 0; k < MOEBIT_CHUNK;) {
        k = plan.tile ? moebit_long_step_at(&plan, k).end : k + moebit_blackwell_4_bit.products;
        ends |= 1u << (k / MOEBIT_NVFP4_BLOCK - 1);
    }
    return ends;
}

static void start(const moebit_cpu_tile *tile)
{
    tile_state *state = tile->scratch;
    const int32_t shift = limit_shift(moebit_nvfp4_sum_of(tile->job));
    int32_t row_units[TILE_ROUTES];
    state->step_ends = step_ends_of(tile->job->plan);
    for (int32_t route = 0; route < tile->count; route++) {
        row_units[route] = MOEBIT_TOP_UNIT;
        state->odd[route] = false;
        if (moebit_is_mx(tile->job->a.format)) {
            state->bases[route] = convert_scales(tile, route);
            state->odd[route] = state->bases[route] == 0;
        }
    }
    for (int64_t chunk = 0; chunk < moebit_chunk_count(tile->job->plan.depth); chunk++)
        for (int32_t route = 0; route < tile->count; route++)
            state->odd[route] |= start_chunk(tile, route, chunk, shift, &row_units[route]) ==
                                 moebit_scale_integer(MOEBIT_NAN_SCALE);
}

/* What an S of 1 stands for in a row with that base, over what it does in NVFP4. */
INLINE vfloat base_factor(vint base)
{
    return (vfloat)vi_shift_left(base + 9 - MOEBIT_BASE_UNIT, 23);
}

/* Stores the columns [first, end) of the strip that starts at `strip_col`, or adds to them. */
NOT_INLINED void store_strip(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind, int64_t strip_col,
                             int64_t first, int64_t end, const moebit_chunk_header *last, bool adds)
{
    const tile_state *state = tile->scratch;
    const bool mx = moebit_is_mx(tile->job->a.format);
    for (int32_t route = 0; route < tile->count; route++) {
        const strip_sums *totals = &state->totals[route];
        float *out = tile->sums[route];
        for (int64_t col = first, v = (first - strip_col) / LANES; col < end; col += LANES, v++) {
            const vfloat sums = kind == MOEBIT_NVFP4_EXACT
                                    ? v_from_longs(totals->exact[v][0], totals->exact[v][1])
                                    : totals->chain[v];
            vfloat unit = v_all(0x1p-20f);
            if (mx)
                unit *=
                    base_factor(bases_of(last, (int)v)) * base_factor(vi_all(state->bases[route]));
            const vfloat before = adds ? v_load_floats(out + col, end - col) : v_all(0);
            v_store_codes(out + col, 4, end - col, (vint)(before + sums * unit));
        }
        const uint64_t nan_cols = state->odd[route] ? UINT64_MAX : last->odd_rows;
        for (int64_t col = first; nan_cols != 0 && col < end; col++)
            out[col] = nan_cols >> (col - strip_col) & 1 ? moebit_nan() : out[col];
    }
}

/* Leaves the totals of blocks [first, end), and returns the last header. Not inlined: see
 * rounding.h. */
NOT_INLINED const moebit_chunk_header *add_strip(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind,
                                                 const moebit_strip_layout *layout,
                                                 const uint8_t *strip, int64_t first, int64_t end)
{
    const bool mx = moebit_is_mx(tile->job->a.format);
    tile_state *state = tile->scratch;
    memset(state->totals, 0, (size_t)tile->count * sizeof *state->totals);
    const moebit_chunk_header *header = NULL;
    for (int64_t block = first, blocks = 0; block < end; block += blocks) {
        const int64_t index = block / MOEBIT_CHUNK_BLOCKS, skipped = block % MOEBIT_CHUNK_BLOCKS;
        blocks = moebit_least(MOEBIT_CHUNK_BLOCKS - skipped, end - block);
        const moebit_chunk_place place = moebit_chunk_at(layout, index);
        header = (const void *)(strip + place.header);
        const strip_chunk chunk = {
            header,
            {strip + place.scales + (skipped >> mx) * STRIP_ROWS,
             strip + place.codes + skipped * MOEBIT_BLOCK_BYTES * STRIP_ROWS},
            kind,
            mx,
            tile->count,
            (int32_t)blocks,
            state->step_ends >> skipped | 1u << (blocks - 1),
            ranges_of(tile, index),
            tokens_of(tile, block),
            state};
        int32_t left[TILE_ROUTES];
        const int32_t left_count = nvfp4_add_narrow(&chunk, left);
        for (int32_t i = 0; i < left_count; i++)
            nvfp4_add_wide(&chunk, token_chunk_of(tile, left[i], block), &state->totals[left[i]]);
    }
    return header;
}

static void redo_odd_rows(const moebit_cpu_tile *tile, bool all, int64_t first, int64_t end)
{
    const tile_state *state = tile->scratch;
    int32_t routes[TILE_ROUTES], count = 0;
    for (int32_t route = 0; route < tile->count; route++)
        if (all || state->odd[route])
            routes[count++] = route;
    if (count > 0)
        run_general(tile, routes, count, first, end,
                    (uint8_t *)tile->scratch + own_bytes(tile->count, tile->job->plan.depth));
}

static void run(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    const moebit_nvfp4_sum kind = moebit_nvfp4_sum_of(tile->job);
    const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, &tile->job->b);
    const bool mx = moebit_is_mx(tile->job->a.format), cuts = kind != MOEBIT_NVFP4_EXACT;
    const int64_t blocks = layout.depth / MOEBIT_NVFP4_BLOCK,
                  slice = tile->job->plan.slice / MOEBIT_NVFP4_BLOCK;
    const uint8_t *strip = strip_of(&tile->job->b, tile->expert, first);
    moebit_round_toward_zero(cuts);
    for (int64_t col = first - first % STRIP_ROWS; col < end;
         col += STRIP_ROWS, strip += layout.strip_bytes) {
        const int64_t from = moebit_most(first, col), to = moebit_least(col + STRIP_ROWS, end);
        if (mx && ((const moebit_chunk_header *)strip)->odd_rows) {
            moebit_round_toward_zero(false);
            redo_odd_rows(tile, true, from, to);
            moebit_round_toward_zero(cuts);
            continue;
        }
        store_strip(tile, kind, col, from, to,
                    add_strip(tile, kind, &layout, strip, 0, moebit_least(slice, blocks)), false);
        for (int64_t block = slice; block < blocks; block += slice) {
            const moebit_chunk_header *last =
                add_strip(tile, kind, &layout, strip, block, moebit_least(block + slice, blocks));
            moebit_round_toward_zero(false);
            store_strip(tile, kind, col, from, to, last, true);
            moebit_round_toward_zero(cuts);
        }
    }
    moebit_round_toward_zero(false);
    if (mx)
        redo_odd_rows(tile, false, first, end);
}

static bool takes(const moebit_context *context, const moebit_gemm_job *job)
{
    const moebit_cpu *cpu = context->state;
    const moebit_nvfp4_sum sum = moebit_nvfp4_sum_of(job);
    return sum == MOEBIT_NVFP4_EXACT || (sum != MOEBIT_NVFP4_OTHER && cpu->rounds_toward_zero);
}

const moebit_cpu_gemm KERNEL(gemm_nvfp4) = {
    .takes = takes,
    .packing = &moebit_cpu_strips,
    .tile_routes = TILE_ROUTES,
    .panel_cols = 64,
    .scratch_bytes = scratch_bytes,
    .start = start,
    .run = run,
};
