/* The GEMM on packed weights of any format: a tile's tokens are decoded once, and then meet the
 * weights a strip at a time, by the method that suits the formats and the plan.
 *
 * The methods take finite values of ordinary size. The general GEMM redoes the routes that have
 * others or that meet them, and those whose exact sum lies too near a rounding boundary. */
#include "cpu/kernels/packed.h"

#include "cpu/kernels/parts.h"
#include "cpu/rounding.h"

#define LEAST_PLAIN_ROUTES 4 /* that repay the packing of a plain b */

#define HELD_PARTS (2 * MOST_WARPS) /* are added at once, since changing the rounding is slow */

/* The scratch. It goes on with the spans, the method's tokens, a masked token and the general
 * GEMM's scratch. */
typedef struct packed_tile {
    dot_sums sums[PACKED_ROUTES][STRIP_VECTORS];
    vfloat parts[PACKED_ROUTES][STRIP_VECTORS][HELD_PARTS];
    vfloat totals[PACKED_ROUTES][STRIP_VECTORS];
    moebit_row_sizes sizes[PACKED_ROUTES];
    int64_t rows[PACKED_ROUTES]; /* of a */
    bool redo[PACKED_ROUTES][STRIP_VECTORS];
    moebit_split split;
    packed_strip strip;
    const packed_method *method;
} packed_tile;

static size_t tokens_end(int64_t routes, int64_t depth)
{
    return sizeof(packed_tile) +
           (size_t)(routes * moebit_ceil_div(depth, SPAN)) * (sizeof(token_span) + METHOD_BYTES);
}

static size_t own_bytes(int64_t routes, int64_t depth)
{
    return tokens_end(routes, depth) +
           (size_t)moebit_round_up(depth * (int64_t)sizeof(float), LINE_BYTES);
}

static size_t scratch_bytes(int64_t routes, int64_t depth)
{
    return own_bytes(routes, depth) + KERNEL(gemm_general).scratch_bytes(routes, depth);
}

static const packed_method *choose_method(const moebit_gemm_job *job)
{
    const bool exact = job->plan.accumulate == MOEBIT_ACCUMULATE_EXACT;
#ifdef HAS_BYTE_PRODUCTS
    if (moebit_element_width(moebit_element_of(job->b.plain.format)) == 4 && exact)
        return &exact_by_limbs;
    if (moebit_is_fp4(job->b.plain.format) && job->plan.model.products >= MOEBIT_NVFP4_BLOCK)
        return &steps_by_limbs;
#endif
    return exact ? &by_doubles : &by_steps;
}

/* LANES elements of a token from the kth, without their scale. */
INLINE vfloat read_elements(const moebit_operand *a, int64_t row, int64_t k, int64_t count)
{
    const moebit_element_type type = moebit_element_of(a->format);
    const int bits = moebit_element_width(type);
    const uint8_t *data = a->data + row * a->data_stride + k * bits / 8;
    if (bits != 4)
        return decode_element(type, v_load_codes(data, bits / 8, count));
    int32_t words[2] = {0};
    memcpy(words, data, LANES / 2);
    const vint lanes = vi_lanes();
    return decode_element(type, vi_select(lanes < 8, vi_all(words[0]), vi_all(words[1])) >>
                                    (lanes & 7) * 4);
}

/* Fills a route's spans. */
static moebit_row_sizes read_token(const moebit_gemm_job *job, int64_t row, token_span *span,
                                   int32_t stride)
{
    const moebit_operand a = job->a;
    const int64_t depth = job->plan.depth;
    const bool exact = job->plan.accumulate == MOEBIT_ACCUMULATE_EXACT;
    const bool native = job->plan.reading == MOEBIT_READ_NATIVE;
    const float least = native ? moebit_pow2(moebit_least_element_exponent(a.format))
                        : job->plan.reading == MOEBIT_READ_AS_FP16 ? 0x1p-14f
                                                                   : 0;
    const bool swaps = !exact && moebit_element_of(job->b.plain.format) == MOEBIT_ELEMENT_BF16;
    vdouble squares[2] = {vd_all(0), vd_all(0)};
    vint unit = (vint)v_all(INFINITY);
    for (int64_t first = 0; first < depth; first += SPAN, span += stride) {
        for (int64_t i = 0, k = first; i < SPAN_VECTORS; i++, k += LANES) {
            const float scale = k < depth ? moebit_operand_block_scale(&a, row, k) : 1;
            vfloat values = k < depth ? read_elements(&a, row, k, depth - k) * scale : v_all(0);
            values = native ? values : v_round_bf16(values);
            span->vectors[i] = values;
            unit = vi_min(unit, (vint)v_abs(lowest_bits(values)));
            UNROLLED
            for (int half = 0; half < 2; half++)
                squares[half] += v_widen(values, half) * v_widen(values, half);
            if (exact)
                continue;
            const vint power =
                (vint)v_power(v_max(v_abs(values), v_all(least * scale))) & (values != 0);
            v_store_u8(span->exponents + i * LANES, vi_max(TOP_FIELD - (power >> 23), vi_all(0)));
        }
        for (int i = 0; i < SPAN && swaps; i += 4) {
            const uint8_t second = span->exponents[i + 1];
            span->exponents[i + 1] = span->exponents[i + 2];
            span->exponents[i + 2] = second;
        }
    }
    REDUCE(unit, vi_min);
    double sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++)
        sum += squares[0][lane] + squares[1][lane];
    const double norm = sqrt(sum) * (1 + 0x1p-20);
    const float least_unit = ((vfloat)unit)[0];
    return (moebit_row_sizes){(float)norm + FLT_MIN, fminf(least_unit, 1),
                              (float)(norm / least_unit)};
}

static void start(const moebit_cpu_tile *tile)
{
    const moebit_gemm_job *job = tile->job;
    packed_tile *state = tile->scratch;
    token_span *spans = (token_span *)(state + 1);
    const moebit_strip_layout layout = moebit_strip_layout_of(STRIP_ROWS, &job->b);
    const int64_t last = moebit_chunk_count(layout.depth) - 1;
    for (int32_t route = 0; route < tile->count; route++)
        state->rows[route] = tile->routes[route] / job->routes_per_row;
    state->split = split_of(job);
    state->method = choose_method(job);
    state->strip = (packed_strip){
        .plan = &job->plan,
        .format = job->b.plain.format,
        .type = moebit_element_of(job->b.plain.format),
        .scales = moebit_scales_type_of(job->b.plain.format),
        .layout = layout,
        .last_chunk = (uint64_t)last,
        .codes = {moebit_chunk_at(&layout, 0).codes,
                  moebit_chunk_at(&layout, last).codes - last * layout.chunk_bytes},
        .routes = tile->count,
        .ahead = state->split.slice < layout.depth ? layout.strip_bytes : AHEAD_BYTES,
        .spans = spans,
        .tokens = spans + tile->count * moebit_ceil_div(job->plan.depth, SPAN),
        .sums = state->sums,
    };
    for (int32_t route = 0; route < tile->count; route++) {
        moebit_row_sizes *sizes = &state->sizes[route];
        *sizes = read_token(job, state->rows[route], spans + route, tile->count);
        if (!(sizes->norm < MOST_NORM)) /* zeros are harmless, whatever the method */
            for (int64_t span = 0; span * SPAN < job->plan.depth; span++)
                memset(&spans[span * tile->count + route], 0, sizeof *spans);
        if (state->method->start && !state->method->start(&state->strip, route))
            sizes->norm = INFINITY;
    }
}

/* The models need a margin below the least product for their grid, and for their tests. */
static bool is_ordinary(bool exact, moebit_row_sizes a, moebit_row_sizes b)
{
    return a.norm < MOST_NORM && b.norm < MOST_NORM &&
           (exact ? b.unit > 0 : a.unit * b.unit >= 0x1p-96f * (b.norm > 1 ? b.norm : 1));
}

INLINE vfloat narrow_sums(const packed_tile *state, vdouble first, vdouble second)
{
    const vfloat sums = v_narrow(first, second);
    return state->method->parts_lanes ? v_interleave(sums) : sums;
}

/* The sum of `count` elements, rounded. Sets `*unsure` if the true sum may round otherwise. */
INLINE vfloat round_sum(const packed_tile *state, moebit_row_sizes a, int vector, int64_t count,
                        const vdouble halves[2], bool *unsure)
{
    const packed_strip *strip = &state->strip;
    const moebit_chunk_header *header = (const void *)strip->weights;
    const vfloat value = narrow_sums(state, halves[0], halves[1]);
    if (a.norm_in_units * header->sizes.norm_in_units < 0x1p53f) /* no addition has rounded */
        return value;
    /* A term passes through at most a span's additions, and then one for each eight elements. */
    const double error =
        (double)a.norm * header->sizes.norm * (double)(SPAN + 4 + (count >> 3)) * 0x1p-53;
    vint differs = (vint)narrow_sums(state, halves[0] + error, halves[1] + error) !=
                   (vint)narrow_sums(state, halves[0] - error, halves[1] - error);
    if (strip->type != MOEBIT_ELEMENT_E2M1)
        differs &=
            (vfloat)(v_load_u8(header->units + vector * LANES) << 23) * a.norm_in_units >= 0x1p53f;
    *unsure |= v_any(differs);
    return value;
}

/* Not inlined: see rounding.h. */
NOT_INLINED void end_chains(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    packed_tile *state = tile->scratch;
    const packed_strip *strip = &state->strip;
    const moebit_dot_plan plan = *strip->plan;
    const chain_end at = chain_end_at(&plan, end);
    vfloat b_scales[STRIP_VECTORS];
    for (int v = 0; v < STRIP_VECTORS; v++)
        b_scales[v] = moebit_scaling_of(strip->format) == MOEBIT_SCALING_TILE
                          ? weight_interval_scale(&strip->layout, strip->weights, first, v)
                          : v_all(1);
    for (int32_t route = 0; route < tile->count; route++) {
        const float a_scale =
            moebit_operand_interval_scale(&tile->job->a, state->rows[route], first);
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            dot_sums *sums = &state->sums[route][v];
            const vfloat value = plan.accumulate == MOEBIT_ACCUMULATE_EXACT
                                     ? round_sum(state, state->sizes[route], v, end - first,
                                                 sums->exact.halves, &state->redo[route][v])
                                     : sums->chain;
            end_chain(&plan, at, a_scale, b_scales[v], value, sums);
        }
    }
}

/* Adds what the part has of elements [first, end). */
static void extend_part(const packed_tile *state, gemm_part part, int64_t first, int64_t end)
{
    const int64_t turn = state->split.turn, round = turn * state->split.warps;
    first = moebit_most(first, part.first);
    end = moebit_least(end, part.end);
    if (state->split.warps == 1 && first < end)
        state->method->extend(&state->strip, first, end);
    for (int64_t k = (first & -round) + part.warp * turn; state->split.warps > 1 && k < end;
         k += round)
        if (k >= first)
            state->method->extend(&state->strip, k, moebit_least(k + turn, end));
}

/* The other models truncate by themselves, since they also have something to round to nearest. */
static bool wants_toward_zero(const packed_strip *strip)
{
    const moebit_dot_plan *plan = strip->plan;
    return plan->accumulate != MOEBIT_ACCUMULATE_EXACT && !has_coarse_grid(&plan->model) &&
           plan->reading != MOEBIT_READ_AS_FP16 && strip->type != MOEBIT_ELEMENT_INT4;
}

static bool has_one_chain(const moebit_dot_plan *plan)
{
    return plan->accumulate != MOEBIT_ACCUMULATE_EXACT && !plan->promoted &&
           plan->slice >= plan->depth;
}

/* Leaves the part's sums as `slices`. An interval that the part lacks is not promoted. */
static void run_chains(const moebit_cpu_tile *tile, gemm_part part)
{
    const packed_tile *state = tile->scratch;
    const moebit_dot_plan *plan = &tile->job->plan;
    const bool cuts = wants_toward_zero(&state->strip);
    const int64_t chain = plan->promoted ? INTERVAL : plan->slice;
    for (int64_t first = 0; first < plan->depth; first += chain) {
        const int64_t end = moebit_least(first + chain, plan->depth);
        if ((end <= part.first || first >= part.end) && !chain_end_at(plan, end).ends_slice)
            continue;
        if (cuts)
            moebit_round_toward_zero(true);
        extend_part(state, part, first, end);
        if (cuts)
            moebit_round_toward_zero(false);
        end_chains(tile, first, end);
    }
}

/* Promoting a zero would show only in a sum that is -0 or not finite. */
INLINE vint may_lack_promotions(vfloat sum)
{
    return ((vint)sum == INT32_MIN) | ~(v_abs(sum) <= FLT_MAX);
}

static void hold_part(const moebit_cpu_tile *tile, gemm_part part, int32_t place)
{
    packed_tile *state = tile->scratch;
    const moebit_dot_plan *plan = &tile->job->plan;
    const bool one_chain = has_one_chain(plan);
    const bool skips = plan->promoted && state->split.slice < plan->depth;
    if (one_chain)
        extend_part(state, part, 0, plan->depth);
    else
        run_chains(tile, part);
    for (int32_t route = 0, count = tile->count; route < count; route++) {
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            dot_sums *sums = &state->sums[route][v];
            state->parts[route][v][place] = one_chain ? sums->chain : sums->slices;
            sums->chain = v_all(0);
            if (skips)
                sums->overflows |= may_lack_promotions(sums->slices);
        }
    }
}

/* Not inlined: see rounding.h. */
NOT_INLINED void add_parts(packed_tile *state, int32_t count, const vfloat *scales, bool starts)
{
    const moebit_split split = state->split;
    for (int32_t route = 0; route < state->strip.routes; route++) {
        for (int v = 0; v < STRIP_VECTORS; v++) {
            vfloat total = starts ? v_all(-0.0f) : state->totals[route][v];
            for (int32_t i = 0; i < count; i += split.warps)
                total = add_slice(&split, &state->parts[route][v][i], scales[v], total);
            state->totals[route][v] = total;
        }
    }
}

static void add_strip(const moebit_cpu_tile *tile, int64_t col)
{
    packed_tile *state = tile->scratch;
    const moebit_split *split = &state->split;
    const int64_t depth = tile->job->plan.depth, last = last_slice(split, depth);
    const bool cuts = has_one_chain(&tile->job->plan) && wants_toward_zero(&state->strip);
    vfloat scales[STRIP_VECTORS];
    for (int v = 0; v < STRIP_VECTORS; v++)
        scales[v] = slice_scales(split, tile->expert, col + v * LANES);
    memset(state->sums, 0, (size_t)tile->count * sizeof *state->sums);
    for (int64_t first = last; first >= 0;) {
        const bool starts = first == last;
        int32_t held = 0;
        if (cuts)
            moebit_round_toward_zero(true);
        for (; first >= 0 && held < HELD_PARTS; first -= split->slice)
            for (int32_t i = 0; i < split->warps; i++)
                hold_part(tile, part_at(split, depth, first, i), held++);
        if (cuts)
            moebit_round_toward_zero(false);
        add_parts(state, held, scales, starts);
    }
}

/* Stores a vector of the strip, whose columns are [first, end). */
static void store_vector(const moebit_cpu_tile *tile, int vector, int64_t first, int64_t end)
{
    const packed_tile *state = tile->scratch;
    int32_t left[PACKED_ROUTES], count = 0;
    for (int32_t route = 0; route < tile->count; route++) {
        if (state->redo[route][vector] || v_any(state->sums[route][vector].overflows))
            left[count++] = route;
        else
            v_store_codes(tile->sums[route] + first, 4, end - first,
                          (vint)v_canonical(state->totals[route][vector]));
    }
    if (count == 0)
        return;
    uint8_t *masked = (uint8_t *)tile->scratch + tokens_end(tile->count, tile->job->plan.depth),
            *scratch = (uint8_t *)tile->scratch + own_bytes(tile->count, tile->job->plan.depth);
    if (tile->job->split.warps == 0)
        run_general(tile, left, count, first, end, scratch);
    else
        for (int32_t i = 0; i < count; i++)
            run_general_in_parts(tile, left[i], first, end, masked, scratch);
}

static void run(const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    packed_tile *state = tile->scratch;
    packed_strip *strip = &state->strip;
    const bool exact = tile->job->plan.accumulate == MOEBIT_ACCUMULATE_EXACT;
    strip->weights = strip_of(&tile->job->b, tile->expert, first);
    for (int64_t col = first - first % STRIP_ROWS; col < end; col += STRIP_ROWS) {
        const moebit_row_sizes b_sizes = ((const moebit_chunk_header *)strip->weights)->sizes;
        bool any = false;
        for (int32_t route = 0; route < tile->count; route++) {
            const bool ordinary = is_ordinary(exact, state->sizes[route], b_sizes);
            memset(state->redo[route], !ordinary, sizeof state->redo[route]);
            any |= ordinary;
        }
        if (any)
            add_strip(tile, col);
        for (int64_t from = moebit_most(first, col); from < moebit_least(col + STRIP_ROWS, end);
             from += LANES)
            store_vector(tile, (int)((from - col) / LANES), from, moebit_least(from + LANES, end));
        strip->weights += strip->layout.strip_bytes;
    }
}

static bool takes(const moebit_context *context, const moebit_gemm_job *job)
{
    const moebit_cpu *cpu = context->state;
    const moebit_dot_plan *plan = &job->plan;
    if (job->c || job->paired || !moebit_cpu_can_pack(&job->b) ||
        (!job->b.packed && job->routes < LEAST_PLAIN_ROUTES))
        return false;
    const int32_t products = plan->model.products;
    return plan->accumulate == MOEBIT_ACCUMULATE_EXACT ||
           (cpu->rounds_toward_zero &&
            (has_coarse_grid(&plan->model) || plan->model.result_bits == 23) &&
            (products == 8 || products == 16 || products == 32) &&
            (plan->reading == MOEBIT_READ_NATIVE || plan->reading == MOEBIT_READ_AS_BF16 ||
             plan->reading == MOEBIT_READ_AS_FP16));
}

/* Whole blocks of fp8_block go to one thread, which can then requantize them. */
const moebit_cpu_gemm KERNEL(gemm_packed) = {
    .takes = takes,
    .splits = true,
    .packing = &moebit_cpu_strips,
    .tile_routes = PACKED_ROUTES,
    .panel_cols = MOEBIT_FP8_BLOCK,
    .scratch_bytes = scratch_bytes,
    .start = start,
    .run = run,
};
