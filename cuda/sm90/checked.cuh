/* FP4 weights under `exact` and Blackwell's models, on this GPU's BF16 instruction.
 *
 * Each run of products is summed from zero, which run_bounds.cuh shows to be exact. A model's step
 * is then one addition toward zero, if it aligns no bit away; an exact sum adds the runs in a
 * double. A lane keeps bounds on the sums of one route. Where they prove too little it looks at the
 * sums themselves, and where those do too, the warp computes that row's chunk as the model says. */
#ifndef MOEBIT_CUDA_SM90_CHECKED_CUH
#define MOEBIT_CUDA_SM90_CHECKED_CUH

#include "cuda/exact.cuh"
#include "cuda/run_bounds.cuh"
#include "cuda/sm90/tilings.cuh"

namespace moebit::sm90
{

/* Marks an exact sum that no double holds. It stays beyond any real one until the tile's end. */
constexpr double unsettled = 0x1p600, beyond_any_sum = 0x1p500;

/* 2^-896 of a finite value, from its bits: the conversion instruction is slow, so the two
 * share the work. */
__device__ __forceinline__ double shrunk_double(float value)
{
    const int bits = __float_as_int(value);
    return __hiloint2double(bits >> 3 & 0x8FFFFFFF, bits << 29);
}

/* Of a chunk's products, for one route and a unit's rows. */
struct product_bounds {
    float reach, lowest;
    bool runs_are_exact;

    __device__ product_bounds(run_bounds a, run_bounds b)
        : reach(a.norm * b.norm), lowest(a.lowest * b.lowest),
          runs_are_exact(a.width * b.width < 0x1p24f)
    {
    }
};

/* Sums are at most `reach`, and multiples of `lowest`. */
struct sum_bounds {
    float reach = 0, lowest = moebit_inf();

    sum_bounds() = default;

    /* Nothing finite changes one that is not, so it needs no bounds. */
    __device__ explicit sum_bounds(double sum)
    {
        if (sum == 0 || !(fabs(sum) < beyond_any_sum))
            return;
        const uint64_t bits = moebit_double_bits(fabs(sum));
        reach = __double2float_ru(fabs(sum));
        lowest = __double2float_rz(bits << 12 == 0 ? fabs(sum)
                                                   : fabs(sum) - moebit_double(bits & (bits - 1)));
    }

    /* Whether adding the products loses no bit, if those up to `range` apart are kept. A model cuts
     * its sums to fewer bits than that, so only a larger product can push theirs out. */
    template <bool exact> __device__ bool add(const product_bounds &products, float range)
    {
        reach = __fadd_ru(reach, products.reach);
        lowest = fminf(lowest, products.lowest);
        return products.runs_are_exact && reach < products.lowest * range &&
               (exact ? reach : products.reach) < lowest * range;
    }

    __device__ void cover_warp()
    {
        reach = moebit_float(__reduce_max_sync(all_lanes, moebit_bits(reach)));
        lowest = moebit_float(__reduce_min_sync(all_lanes, moebit_bits(lowest)));
    }
};

/* The whole warp adds a chunk's products to one sum. A lane has two neighbouring ones. */
__device__ inline double add_chunk(const moebit_mma_model &, const moebit_factor (&products)[2],
                                   double c)
{
    interval sum = {products[0].value, products[0].value};
    sum.add({products[1].value, products[1].value});
#pragma unroll
    for (int offset = 1; offset < MOEBIT_WARP; offset *= 2)
        sum.add({__shfl_xor_sync(all_lanes, sum.lower, offset),
                 __shfl_xor_sync(all_lanes, sum.upper, offset)});
    sum.add({c, c});
    return sum.lower < sum.upper ? unsettled : sum.upper + 0.0;
}

__device__ inline float add_chunk(const moebit_mma_model &model, const moebit_factor (&products)[2],
                                  float c)
{
#pragma unroll 1
    for (int first = 0; first < chunk_cols; first += model.products) {
        const bool takes_part =
            static_cast<unsigned>(2 * lane_index() - first) < static_cast<unsigned>(model.products);
        int top = c != 0 ? moebit_align_exponent(c, -126) : model.least_exponent;
#pragma unroll
        for (const moebit_factor &product : products)
            top = takes_part && product.value != 0 ? max(top, product.exponent) : top;
        top = __reduce_max_sync(all_lanes, top);
        const double to_grid = moebit_pow2_double(model.grid_bits - top);
        const double even = products[0].value * to_grid, odd = products[1].value * to_grid;
        double sum = model.term_products == 1 ? trunc(even) + trunc(odd) : even + odd;
        sum = takes_part ? sum : 0;
#pragma unroll
        for (int offset = 1; offset < MOEBIT_WARP; offset *= 2) {
            if (2 * offset == MOEBIT_FP4_GROUP)
                sum = trunc(sum);
            sum += __shfl_xor_sync(all_lanes, sum, offset);
        }
        sum = (sum + trunc(c * to_grid)) * moebit_pow2_double(top - model.grid_bits);
        c = isnan(sum) ? moebit_nan() : moebit_mma_cut(&model, sum);
    }
    return c;
}

/* One warp's sums for a tile. Seen by route, a lane has the row of its line whose strip and half
 * are lane % 4. */
template <typename Sum, int run_length, decoding kind, int n> class checked_unit
{
    static constexpr bool exact = std::is_same_v<Sum, double>;
    static constexpr int batches = (n + MOEBIT_WARP - 1) / MOEBIT_WARP;
    static constexpr int band = n > 16 ? 16 : 8; /* routes that are multiplied together */

    const moebit_gemm_job &gemm;
    const int routes;
    const float range;
    bool corrected = false;
    Sum sums[unit_strips][n / 2] = {};
    sum_bounds bounds[batches]; /* of route lane + 32 i */

    static __device__ row_place place_of_lane(int lane)
    {
        return {0, lane % 4 / 2, lane / 4, lane % 2};
    }

    /* Calls act(k, sum) for the four sums of the route, on the lanes that hold them. */
    template <typename Act> __device__ __forceinline__ void with_route(int route, Act act)
    {
#pragma unroll
        for (int first = 0; first < n; first += band)
            if (route / band == first / band)
#pragma unroll
                for (int i = 0; i < band; i++) {
                    const int k = i % 4, c = i / 4 % 2, j = first / 8 + i / 8;
                    if (route == 8 * j + 2 * (lane_index() % 4) + c)
                        act(k, sums[k / 2][4 * j + 2 * (k % 2) + c]);
                }
    }

    __device__ __forceinline__ Sum read_route(int route)
    {
        Sum held[4] = {}, own = 0;
        with_route(route, [&](int k, Sum &sum) { held[k] = sum; });
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const Sum sum = __shfl_sync(all_lanes, held[k], route % 8 / 2, 4);
            own = lane_index() % 4 == k ? sum : own;
        }
        return own;
    }

    /* `rows` has a bit for each lane whose sum is to be written. */
    __device__ __forceinline__ void write_route(int route, unsigned rows, Sum own)
    {
        Sum held[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            held[k] = __shfl_sync(all_lanes, own, k, 4);
        rows >>= lane_index() & ~3;
        with_route(route, [&](int k, Sum &sum) { sum = rows >> k & 1 ? held[k] : sum; });
    }

    /* Sets each route's reach to its largest sum. */
    __device__ __forceinline__ void measure_reach()
    {
#pragma unroll
        for (int index = 0; index < batches; index++) {
            float largest[lane_routes] = {};
#pragma unroll
            for (int k = 0; k < 4 * lane_routes && 16 * index + k / 2 < n / 2; k++) {
                float &own = largest[k / 8 * 2 + k / 2 % 2];
                own = fmaxf(own, fabsf(static_cast<float>(sums[k % 2][16 * index + k / 2])));
            }
            const int lane = lane_index(), line = lane / 8 * 2 + lane % 2;
            bounds[index].reach =
                __shfl_sync(all_lanes, largest_over_lines(largest), 4 * line + lane % 8 / 2);
        }
    }

    /* The unit's bounds, with the lowest bit that the scales of the lane's own row allow. */
    static __device__ __forceinline__ run_bounds own_row(const uint8_t *weights, run_bounds unit)
    {
        constexpr packing layout = packing_of(kind);
        float lowest = moebit_inf();
#pragma unroll
        for (int k = 0; k < chunk_cols; k += chunk_cols / chunk_blocks(layout))
            lowest = fminf(lowest, lowest_bit(chunk_block_scale(layout, weights,
                                                                place_of_lane(lane_index()), k)));
        unit.lowest = fmaxf(unit.lowest, lowest / 2);
        return unit;
    }

    __device__ __forceinline__ Sum recompute(const uint8_t *weights, int64_t token, int chunk,
                                             unsigned rows, Sum own) const
    {
        constexpr packing layout = packing_of(kind);
        const moebit_reading reading = gemm.plan.reading;
        const int k = 2 * lane_index();
        const int64_t col = int64_t{chunk} * chunk_cols + k;
        moebit_factor a[2] = {};
        if (col < gemm.plan.depth)
            with_known_format(gemm.a, [&](const moebit_operand &tokens) {
                a[0] = moebit_operand_factor(&tokens, reading, token, col);
                a[1] = moebit_operand_factor(&tokens, reading, token, col + 1);
            });
#pragma unroll 1
        for (; rows != 0; rows &= rows - 1) {
            const int lane = __ffs(static_cast<int>(rows)) - 1;
            const row_place place = place_of_lane(lane);
            const float scale = chunk_block_scale(layout, weights, place, k);
            moebit_factor products[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const moebit_factor b =
                    moebit_make_factor(format_of(layout), reading,
                                       chunk_element(layout, weights, place, k + i), scale);
                products[i] = {a[i].value * b.value, a[i].exponent + b.exponent};
            }
            const Sum sum = add_chunk(gemm.plan.model, products, __shfl_sync(all_lanes, own, lane));
            own = lane == lane_index() ? sum : own;
        }
        return own;
    }

    __device__ __forceinline__ void add_runs(const uint8_t *weights, uint32_t tokens)
    {
        const int row = lane_index() % 8;
        const uint32_t own_piece = row * swizzle_row_bytes + (lane_index() / 8 ^ row) * 16;
        const lane_chunk<kind> packed({}, weights);
        fragment a[unit_strips][chunk_steps];
#pragma unroll
        for (int i = 0; i < unit_strips * chunk_steps; i++)
            a[i % 2][i / 2] = packed.decode(i % 2, i / 2);
#pragma unroll
        for (int first = 0; first < n; first += band) {
            if (first > 0 && first >= routes)
                break;
            float runs[unit_strips][band / 2] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int j = 0; j < band / 8; j++) {
                    const fragment b = load_token_fragments(
                        tokens + (first / 8 + j) * swizzle_block_bytes + (own_piece ^ half * 64));
#pragma unroll
                    for (int i = 0; i < 2 * unit_strips; i++)
                        mma(&runs[i % 2][4 * j], a[i % 2][2 * half + i / 2],
                            &b.registers[i / 2 * 2]);
                }
                if (half == 0 && run_length == chunk_cols)
                    continue;
#pragma unroll
                for (int i = 0; i < band; i++) {
                    Sum &sum = sums[i % 2][first / 2 + i / 2];
                    float &run = runs[i % 2][i / 2];
                    if constexpr (exact)
                        sum = i % 2 == 0 ? sum + run : fma(shrunk_double(run), 0x1p896, sum);
                    else
                        sum = __fadd_rz(sum, run);
                    run = 0;
                }
            }
        }
    }

  public:
    /* A row's chunk that was computed the slow way, to replace what the tensor cores make of it. */
    struct correction {
        Sum sum;
        unsigned rows;
        int route;
    };

    __device__ checked_unit(const moebit_gemm_job &job, int tile_routes)
        : gemm(job), routes(tile_routes),
          range(exact ? 0x1p53f : moebit_pow2(job.plan.model.grid_bits + 1))
    {
    }

    template <typename Token>
    __device__ __forceinline__ void add(int chunk, const uint8_t *weights, run_bounds weight_bounds,
                                        uint32_t tokens, const float *token_words, Token token_of,
                                        correction *corrections)
    {
        const auto products_of = [&](int route, run_bounds of_weights) {
            return product_bounds(run_bounds(moebit_bits(token_words[scale_place(route)])),
                                  of_weights);
        };
        const auto find_doubts = [&] {
            unsigned found = 0;
#pragma unroll
            for (int i = 0; i < batches; i++) {
                const int route = i * MOEBIT_WARP + lane_index();
                const bool safe = bounds[i].template add<exact>(
                    products_of(min(route, n - 1), weight_bounds), range);
                found |= (!safe && route < routes ? 1u : 0u) << i;
            }
            return found;
        };
        unsigned doubts = find_doubts();
        /* The 8-bit model keeps so few bits that bounds which only grow are soon too loose. */
        if constexpr (!exact && run_length < chunk_cols)
            if (__any_sync(all_lanes, doubts != 0)) {
                measure_reach();
                doubts = find_doubts();
            }
        int count = 0;
        for (unsigned lanes; (lanes = __ballot_sync(all_lanes, doubts != 0)) != 0;) {
            const int lane = __ffs(static_cast<int>(lanes)) - 1;
            const int batch = __ffs(static_cast<int>(__shfl_sync(all_lanes, doubts, lane))) - 1;
            const int route = batch * MOEBIT_WARP + lane;
            const Sum own = read_route(route);
            sum_bounds seen(own);
            const unsigned rows = __ballot_sync(
                all_lanes, !seen.template add<exact>(
                               products_of(route, own_row(weights, weight_bounds)), range));
            seen.cover_warp();
#pragma unroll
            for (int i = 0; i < batches; i++)
                bounds[i] = route == i * MOEBIT_WARP + lane_index() ? seen : bounds[i];
            doubts &= lane == lane_index() ? doubts - 1 : ~0u;
            if (rows != 0)
                corrections[count++] = {recompute(weights, token_of(route), chunk, rows, own), rows,
                                        route};
        }
        corrected |= count > 0;
        add_runs(weights, tokens);
#pragma unroll 1
        while (count-- > 0)
            write_route(corrections[count].route, corrections[count].rows, corrections[count].sum);
    }

    /* `exact_sum(route, place)` is the way back for a whole row. */
    template <typename Exact>
    __device__ __forceinline__ void finish(float (&results)[unit_strips][n / 2], Exact exact_sum)
    {
        if constexpr (exact) {
            if (corrected)
#pragma unroll 1
                for (int route = 0; route < routes; route++) {
                    double own = read_route(route);
                    const bool again = isfinite(own) && fabs(own) > beyond_any_sum;
                    const unsigned rows = __ballot_sync(all_lanes, again);
                    if (rows == 0)
                        continue;
                    if (again)
                        own = exact_sum(route, place_of_lane(lane_index()));
                    write_route(route, rows, own);
                }
        }
#pragma unroll
        for (int i = 0; i < n; i++)
            results[i % 2][i / 2] = static_cast<float>(sums[i % 2][i / 2]);
    }
};

template <typename Sum, int run_length> struct checked_multiplier {
    static constexpr bool reads_token_words = true, checks = true;

    template <int n, typename Tiling>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, float (&results)[unit_strips][n / 2])
    {
        const gemm_phase &phase = job.phases[0];
        const moebit_matrices &matrices = job.gemm.b;
        const int unit = work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP;
        const bool exists = unit < phase.groups * group_units;
        const auto token_of = [&](int route) {
            return tile_route(job, work, route) / phase.routes_per_row;
        };
        const uint32_t *words =
            phase.weight_bounds +
            (int64_t{work.expert} * phase.groups * group_units + unit) * phase.chunks;
        using unit_sums = checked_unit<Sum, run_length, Tiling::kind, n>;
        typename unit_sums::correction corrections[n];
        unit_sums sums(job.gemm, exists ? work.routes : 0);
        uint32_t word = 0; /* lane i has every 32nd chunk's, from the i-th */
#pragma unroll 1
        for (int chunk = 0; chunk < phase.chunks; chunk++, stage.advance()) {
            if (chunk % MOEBIT_WARP == 0 && exists)
                word = __ldg(words + min(chunk + lane_index(), phase.chunks - 1));
            pipe.full[stage.index].wait(stage.parity);
            sums.add(chunk, pipe.own_weights(stage.index),
                     run_bounds(__shfl_sync(all_lanes, word, chunk)),
                     shared_address(pipe.tokens[stage.index]), pipe.token_scales[stage.index],
                     token_of, corrections);
            Tiling::Copier::fence();
            pipe.empty[stage.index].arrive();
        }
        sums.finish(results, [&](int route, row_place place) {
            place.unit = unit;
            const int64_t col = row_at(matrices.rows, matrices.gated, place);
            return exact_chain(job.gemm, token_of(route), work.expert, col, 0, phase.depth);
        });
    }
};

/* A double takes two registers, so exact sums have narrower tiles. */
template <decoding kind, typename Sum, int run_length>
void run_checked_as(moebit_context *context, const experts_job &job, experts_launch size)
{
    using Multiplier = checked_multiplier<Sum, run_length>;
    constexpr int most_routes = std::is_same_v<Sum, double> ? 64 : 96;
    if (size.routes_per_expert <= 12)
        run_tiled<tiling<kind, Multiplier, bulk_copier<true>, 16, 16, 1, 100, 2>>(context, job,
                                                                                  size.routes);
    else
        run_tiled<tiling<kind, Multiplier, bulk_copier<false>, 16, most_routes, 2, 180, 1>>(
            context, job, size.routes);
}

template <decoding kind, int run_length>
void run_checked(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (job.gemm.plan.accumulate == MOEBIT_ACCUMULATE_EXACT)
        run_checked_as<kind, double, run_length>(context, job, size);
    else
        run_checked_as<kind, float, run_length>(context, job, size);
}

} // namespace moebit::sm90

#endif
