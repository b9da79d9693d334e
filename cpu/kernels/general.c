/* The GEMM for any formats and plan: common/numerics/dot.h over a block of routes and columns. */
#include "cpu/kernels/general.h"

#include "cpu/kernels/strip.h"
#include "cpu/kernels/views.h"

#define BLOCK_COLS 256
#define COL_GROUPS (BLOCK_COLS / LANES)
#define ROUTE_GROUPS (MOEBIT_CPU_MAX_TILE / LANES)

typedef struct side {
    row_group group;
    magnitudes sizes;
} side;

/* The scratch. It goes on with the factors of each group of routes, and the dot_sums of each group
 * of columns and route. */
typedef struct block_state {
    side routes[ROUTE_GROUPS], cols[COL_GROUPS];
    factors b, spare[2];
} block_state;

typedef struct block {
    const moebit_cpu_tile *tile;
    const moebit_dot_plan *plan;
    bool exact;
    int64_t first_col, end_col;
    int route_groups, col_groups;
    block_state *state;
    factors *a;
    dot_sums *sums;
} block;

static size_t scratch_bytes(int64_t routes, int64_t depth)
{
    (void)depth;
    return sizeof(block_state) + (size_t)moebit_ceil_div(routes, LANES) * sizeof(factors) +
           (size_t)routes * COL_GROUPS * sizeof(dot_sums);
}

static void describe_groups(const block *at)
{
    const moebit_cpu_tile *tile = at->tile;
    const moebit_gemm_job *job = tile->job;
    for (int g = 0; g < at->route_groups; g++) {
        row_group *group = &at->state->routes[g].group;
        *group = (row_group){.operand = &job->a};
        for (int lane = 0; lane < LANES; lane++)
            group->rows[lane] =
                tile->routes[g * LANES + (g * LANES + lane < tile->count ? lane : 0)] /
                job->routes_per_row;
        start_magnitudes(&at->state->routes[g].sizes);
    }
    for (int g = 0; g < at->col_groups; g++) {
        const int64_t col = at->first_col + g * LANES;
        row_group *group = &at->state->cols[g].group;
        *group = (row_group){.operand = &job->b.plain};
        if (job->b.packed)
            group->strip = strip_of(&job->b, tile->expert, col);
        const int64_t first_row = job->b.packed ? col : tile->expert * job->b.rows + col;
        for (int lane = 0; lane < LANES; lane++)
            group->rows[lane] = first_row + (col + lane < at->end_col ? lane : 0);
        start_magnitudes(&at->state->cols[g].sizes);
    }
}

static vfloat read_c(const block *at, int32_t route, int64_t col)
{
    const moebit_gemm_job *job = at->tile->job;
    if (!job->c)
        return v_all(0);
    const float *row = job->c + at->tile->routes[route] * job->c_stride;
    return job->paired ? v_all(*row) : v_load_floats(row + col, at->end_col - col);
}

static void start_sums(const block *at)
{
    dot_sums *sums = at->sums;
    for (int64_t col = at->first_col; col < at->end_col; col += LANES) {
        for (int32_t route = 0; route < at->tile->count; route++, sums++) {
            sums->intervals = sums->slices = read_c(at, route, col);
            sums->exact.halves[0] = sums->exact.halves[1] = vd_all(0);
            if (!at->exact && !at->plan->promoted)
                sums->chain = sums->slices;
        }
    }
}

/* Pairs are the diagonal of their block. */
static void store_sums(const block *at)
{
    const dot_sums *sums = at->sums;
    for (int64_t col = at->first_col; col < at->end_col; col += LANES) {
        for (int32_t route = 0; route < at->tile->count; route++, sums++) {
            const vfloat result = v_canonical(sums->slices);
            const int64_t lane = at->tile->routes[route] - col;
            if (!at->tile->job->paired)
                v_store_codes(at->tile->sums[route] + col, 4, at->end_col - col, (vint)result);
            else if (lane >= 0 && lane < LANES)
                *at->tile->sums[route] = result[lane];
        }
    }
}

static vfloat interval_scales(const moebit_matrices *b, const row_group *group, int64_t first)
{
    vfloat scales = v_all(1);
    if (moebit_scaling_of(b->plain.format) != MOEBIT_SCALING_TILE)
        return scales;
    if (group->strip) {
        const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, b);
        return weight_interval_scale(&layout, group->strip, first,
                                     (int)(group->rows[0] % STRIP_ROWS / LANES));
    }
    for (int lane = 0; lane < LANES; lane++)
        scales[lane] = moebit_operand_interval_scale(group->operand, group->rows[lane], first);
    return scales;
}

/* Ends the chains of a group of columns with the interval [first, end). */
static void end_chains(const block *at, side *cols, dot_sums *sums, int64_t first, int64_t end)
{
    const moebit_dot_plan *plan = at->plan;
    const chain_end ending = chain_end_at(plan, end);
    const vfloat b_scales = interval_scales(&at->tile->job->b, &cols->group, first);
    exact_chain chain = {plan,
                         .b = &cols->group,
                         .b_sizes = &cols->sizes,
                         .first = plan->promoted ? first : first - first % plan->slice,
                         .end = end,
                         .spare = at->state->spare};
    for (int32_t route = 0; route < at->tile->count; route++, sums++) {
        const side *routes = &at->state->routes[route / LANES];
        chain.a = &routes->group;
        chain.a_sizes = &routes->sizes;
        chain.lane = route % LANES;
        const vfloat c = ending.in_first_slice && !plan->promoted ? sums->slices : v_all(0);
        const vfloat value = at->exact ? round_exact(&chain, &sums->exact, c) : sums->chain;
        const float a_scale =
            moebit_operand_interval_scale(chain.a->operand, chain.a->rows[chain.lane], first);
        end_chain(plan, ending, a_scale, b_scales, value, sums);
    }
}

static void decode_side(const block *at, side *rows, int64_t first, bool ends, factors *decoded)
{
    decode_interval(at->plan, &rows->group, first, decoded, &rows->sizes);
    if (at->exact && ends) {
        end_magnitudes(&rows->sizes);
        start_magnitudes(&rows->sizes);
    }
}

static void add_interval(const block *at, int64_t first)
{
    const moebit_dot_plan *plan = at->plan;
    block_state *state = at->state;
    const int32_t routes = at->tile->count;
    const int64_t end = moebit_least(first + INTERVAL, plan->depth);
    const bool ends = plan->promoted || end == plan->depth || end % plan->slice == 0;
    for (int g = 0; g < at->route_groups; g++)
        decode_side(at, &state->routes[g], first, ends, &at->a[g]);
    for (int col = 0; col < at->col_groups; col++) {
        dot_sums *sums = at->sums + col * routes;
        decode_side(at, &state->cols[col], first, ends, &state->b);
        for (int g = 0; g < at->route_groups; g++) {
            const int count = (int)(end - first),
                      lanes = (int)moebit_least(LANES, routes - g * LANES);
            if (at->exact)
                extend_exact(&at->a[g], &state->b, count, lanes, sums + g * LANES);
            else
                extend_model(plan, &at->a[g], &state->b, count, lanes, sums + g * LANES);
        }
        if (ends)
            end_chains(at, &state->cols[col], sums, first, end);
    }
}

/* A long step may lie across two intervals. */
static void decode_step(const block *at, const side *rows, moebit_step_range step, factors *decoded)
{
    factors *interval = at->state->spare;
    memset(decoded, 0, sizeof *decoded);
    for (int64_t k = step.first; k < step.end; k++) {
        if (k == step.first || k % INTERVAL == 0)
            decode_interval(at->plan, &rows->group, k - k % INTERVAL, interval, NULL);
        decoded->values[k - step.first] = interval->values[k % INTERVAL];
        decoded->powers[k - step.first] = interval->powers[k % INTERVAL];
    }
}

static void add_long_step(const block *at, moebit_step_range step)
{
    block_state *state = at->state;
    const int32_t routes = at->tile->count;
    for (int g = 0; g < at->route_groups; g++)
        decode_step(at, &state->routes[g], step, &at->a[g]);
    for (int col = 0; col < at->col_groups; col++) {
        dot_sums *sums = at->sums + col * routes;
        decode_step(at, &state->cols[col], step, &state->b);
        for (int g = 0; g < at->route_groups; g++)
            extend_model(at->plan, &at->a[g], &state->b, MOEBIT_LONG_STEP,
                         (int)moebit_least(LANES, routes - g * LANES), sums + g * LANES);
        if (step.end == at->plan->depth || step.end % at->plan->slice == 0)
            end_chains(at, &state->cols[col], sums, step.first, step.end);
    }
}

static void run(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    block at = {.tile = tile, .plan = &tile->job->plan, .state = tile->scratch};
    at.exact = at.plan->accumulate == MOEBIT_ACCUMULATE_EXACT;
    at.route_groups = (int)moebit_ceil_div(tile->count, LANES);
    at.a = (factors *)(at.state + 1);
    at.sums = (dot_sums *)(at.a + at.route_groups);
    for (at.first_col = first; at.first_col < end; at.first_col += BLOCK_COLS) {
        at.end_col = moebit_least(at.first_col + BLOCK_COLS, end);
        at.col_groups = (int)moebit_ceil_div(at.end_col - at.first_col, LANES);
        describe_groups(&at);
        start_sums(&at);
        if (at.plan->tile)
            for (int64_t k = 0; k < at.plan->depth; k = moebit_long_step_at(at.plan, k).end)
                add_long_step(&at, moebit_long_step_at(at.plan, k));
        else
            for (int64_t k = 0; k < at.plan->depth; k += INTERVAL)
                add_interval(&at, k);
        store_sums(&at);
    }
}

/* Whole blocks of fp8_block go to one thread, which can then requantize them. */
const moebit_cpu_gemm KERNEL(gemm_general) = {
    .tile_routes = MOEBIT_CPU_MAX_TILE,
    .panel_cols = MOEBIT_FP8_BLOCK,
    .scratch_bytes = scratch_bytes,
    .run = run,
};
