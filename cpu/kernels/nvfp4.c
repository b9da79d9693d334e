/* The NVFP4 x NVFP4 GEMM: a tile's tokens are unpacked once, and then meet the weights a strip and
 * a chunk at a time. The narrow tier does most chunks, and the wide one the rest. */
#include "cpu/kernels/nvfp4.h"

#include "cpu/kernels/views.h"
#include "cpu/rounding.h"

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
                         a->data + row * a->data_stride + block * MOEBIT_BLOCK_BYTES,
                         tokens_of(tile, chunk) + route, tile->count};
}

/* Unpacks one route's chunk, and returns its largest S. */
static uint32_t start_chunk(const moebit_cpu_tile *tile, int32_t route, int64_t chunk,
                            int32_t shift, int32_t *row_unit)
{
    const token_chunk token = token_chunk_of(tile, route, chunk);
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
    for (int left = LANES; left > 1; left /= 2) {
        all = v_evens(all, all) | v_odds(all, all);
        largest = vi_max(v_evens(largest, largest), v_odds(largest, largest));
    }
    const moebit_scale_range range = ranges_of(tile, chunk)[route] =
        moebit_measure_scales((uint32_t)all[0], (uint32_t)largest[0], row_unit);
    const float shifted = moebit_pow2(-range.unit - shift);
    token_block *unpacked = tokens_of(tile, chunk) + route;
    for (int32_t block = 0; block < blocks; block++, unpacked += token.block_stride) {
        unpack_token(token.codes + block * MOEBIT_BLOCK_BYTES, unpacked);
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

/* Stores the columns [first, end) of the strip that starts at `strip_col`. */
static void store_strip(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind, int64_t strip_col,
                        int64_t first, int64_t end, uint64_t nan_rows)
{
    const tile_state *state = tile->scratch;
    for (int32_t route = 0; route < tile->count; route++) {
        const strip_sums *totals = &state->totals[route];
        float *out = tile->sums[route];
        for (int64_t col = first, v = (first - strip_col) / LANES; col < end; col += LANES, v++) {
            const vfloat sums = kind == MOEBIT_NVFP4_EXACT
                                    ? v_from_longs(totals->exact[v][0], totals->exact[v][1])
                                    : totals->chain[v];
            v_store_codes(out + col, 4, end - col, (vint)(sums * 0x1p-20f));
        }
        const uint64_t nan_cols = state->nan[route] ? UINT64_MAX : nan_rows;
        for (int64_t col = first; nan_cols != 0 && col < end; col++)
            out[col] = nan_cols >> (col - strip_col) & 1 ? moebit_nan() : out[col];
    }
}

/* Leaves the totals, and returns the rows that have a NaN scale. Not inlined: see rounding.h. */
NOT_INLINED uint64_t add_strip(const moebit_cpu_tile *tile, moebit_nvfp4_sum kind,
                               const uint8_t *strip)
{
    const int64_t depth = tile->job->plan.depth;
    tile_state *state = tile->scratch;
    memset(state->totals, 0, (size_t)tile->count * sizeof *state->totals);
    uint64_t nan_rows = 0;
    for (int64_t index = 0; index < moebit_chunk_count(depth); index++) {
        const moebit_chunk_place place = moebit_chunk_at(STRIP_ROWS, depth, index);
        const moebit_chunk_header *header = (const void *)(strip + place.header);
        const strip_chunk chunk = {header,
                                   weight_chunk_at(strip, place),
                                   kind,
                                   tile->count,
                                   place.blocks,
                                   ranges_of(tile, index),
                                   tokens_of(tile, index),
                                   state};
        int32_t left[TILE_ROUTES];
        const int32_t left_count = nvfp4_add_narrow(&chunk, left);
        for (int32_t i = 0; i < left_count; i++)
            nvfp4_add_wide(&chunk, token_chunk_of(tile, left[i], index), &state->totals[left[i]]);
        nan_rows = header->nan_rows;
    }
    return nan_rows;
}

static void run(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    const moebit_nvfp4_sum kind = moebit_nvfp4_sum_of(tile->job);
    moebit_round_toward_zero(kind != MOEBIT_NVFP4_EXACT);
    for (int64_t col = first - first % STRIP_ROWS; col < end; col += STRIP_ROWS) {
        const uint64_t nan_rows = add_strip(tile, kind, strip_of(&tile->job->b, tile->expert, col));
        store_strip(tile, kind, col, moebit_most(first, col), moebit_least(col + STRIP_ROWS, end),
                    nan_rows);
    }
    moebit_round_toward_zero(false);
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
