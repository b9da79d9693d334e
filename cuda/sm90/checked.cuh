/* FP4 weights under `exact` and Blackwell's models, on this GPU's BF16 instruction.
 *
 * Each run of products is summed from zero, which run_bounds.cuh shows to be exact. A model's step
 * is then one addition toward zero, if it aligns no bit away; an exact sum adds the runs in a
 * double. A lane keeps bounds on the sums of one route. Where they prove too little the warp looks
 * at the sums themselves, and where those do too, it computes the route's step as the model says.
 */
#ifndef MOEBIT_CUDA_SM90_CHECKED_CUH
#define MOEBIT_CUDA_SM90_CHECKED_CUH

#include "cuda/sm90/checked_way_back.cuh"
#include "cuda/sm90/tilings.cuh"

namespace moebit::sm90
{

/* 2^-896 of a finite value, from its bits: the conversion instruction is slow, so the two
 * share the work. */
__device__ __forceinline__ double shrunk_double(float value)
{
    const int bits = __float_as_int(value);
    return __hiloint2double(bits >> 3 & 0x8FFFFFFF, bits << 29);
}

/* A strip's run for n routes: on wgmma, which must be waited for, or for few routes on mma.sync. */
template <int n> struct strip_run {
    static constexpr bool waits = n > 16;
    float sums[n / 2];

    /* An even number of steps, from step `first` of the chunk whose tokens are at that address. */
    template <int steps, bool from_zero>
    __device__ __forceinline__ void issue(const fragment *a, uint32_t tokens, int first)
    {
        if constexpr (waits) {
            const uint64_t b = advanced(token_descriptor(tokens), first * step_bytes);
            wgmma_fence();
            wgmma<n, false, !from_zero>(sums, a[0], b);
#pragma unroll
            for (int step = 1; step < steps; step++)
                wgmma<n>(sums, a[step], advanced(b, step * step_bytes));
            wgmma_commit();
        } else {
            const int row = lane_index() % 8;
            const uint32_t own_piece = row * swizzle_row_bytes + (lane_index() / 8 ^ row) * 16;
#pragma unroll
            for (float &sum : sums)
                sum = from_zero ? 0 : sum;
#pragma unroll
            for (int i = 0; i < steps / 2 * (n / 8); i++) {
                const int j = i % (n / 8), step = i / (n / 8) * 2;
                const fragment b = load_token_fragments(tokens + j * swizzle_block_bytes +
                                                        (own_piece ^ (first + step) * 32));
                mma(&sums[4 * j], a[step], b.registers);
                mma(&sums[4 * j], a[step + 1], b.registers + 2);
            }
        }
    }

    /* Until only the last `pending` that were issued are still running. */
    template <int pending> __device__ __forceinline__ void wait()
    {
        if constexpr (waits) {
            wgmma_wait<pending>();
#pragma unroll
            for (float &sum : sums)
                pin(sum);
        }
    }

    __device__ __forceinline__ void add_to(float (&totals)[n / 2]) const
    {
#pragma unroll
        for (int i = 0; i < n / 2; i++)
            totals[i] = __fadd_rz(totals[i], sums[i]);
    }

    __device__ __forceinline__ void add_to(double (&totals)[n / 2]) const
    {
#pragma unroll
        for (int i = 0; i < n / 2; i++)
            totals[i] =
                i % 2 == 0 ? totals[i] + sums[i] : fma(shrunk_double(sums[i]), 0x1p896, totals[i]);
    }
};

template <int steps> struct strip_fragments {
    fragment at[steps];

    template <decoding kind>
    __device__ __forceinline__ void decode(const lane_chunk<kind> &packed, int strip, int first)
    {
#pragma unroll
        for (int step = 0; step < steps; step++) {
            at[step] = packed.decode(strip, first + step);
#pragma unroll
            for (uint32_t &word : at[step].registers)
                pin(word);
        }
    }
};

/* One warp's sums for a tile. */
template <typename Sum, int run_length, typename Tiling, int n> class checked_unit
{
  public:
    /* A route's sums that were computed the slow way, to replace what the tensor cores make. */
    struct correction {
        Sum sum;
        int route;
    };

  private:
    static constexpr bool exact = is_exact<Sum>;
    static constexpr packing layout = packing_of(Tiling::kind);
    static constexpr int batches = (n + MOEBIT_WARP - 1) / MOEBIT_WARP;
    static constexpr float range = exact ? 0x1p53f : run_length < chunk_cols ? 0x1p26f : 0x1p36f;

    const experts_job &job;
    const tile &work;
    pipeline<Tiling> &pipe;
    ring_position<Tiling::stages> &stage;
    correction *const corrections;
    const int warp, unit, routes;
    const uint32_t *weight_words;
    uint32_t word; /* lane i has the weights' run_bounds of chunk first_word + i */
    int first_word = -MOEBIT_WARP, corrected = 0;
    bool may_be_unsettled = false;
    Sum sums[unit_strips][n / 2] = {};
    sum_bounds bounds[batches]; /* of route lane + 32 i */

    /* Calls act(k, sum, is_own) for the sums around the route's four. */
    template <typename Act> __device__ __forceinline__ void with_route(int route, Act act)
    {
#pragma unroll
        for (int j = 0; j < n / 8; j++)
            if (static_cast<unsigned>(route - 8 * j) < 8) /* `== j` would become an index */
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    const int k = i % 4, c = i / 4;
                    act(k, sums[k / 2][4 * j + 2 * (k % 2) + c],
                        route == 8 * j + 2 * (lane_index() % 4) + c);
                }
    }

    __device__ __forceinline__ Sum read_route(int route)
    {
        Sum held[4] = {}, own = 0;
        with_route(route, [&](int k, Sum &sum, bool is_own) { held[k] = is_own ? sum : held[k]; });
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const Sum sum = __shfl_sync(all_lanes, held[k], route % 8 / 2, 4);
            own = lane_index() % 4 == k ? sum : own;
        }
        return own;
    }

    __device__ __forceinline__ void write_route(int route, Sum own)
    {
        Sum held[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            held[k] = __shfl_sync(all_lanes, own, k, 4);
        with_route(route, [&](int k, Sum &sum, bool is_own) { sum = is_own ? held[k] : sum; });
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

    /* Makes sure of the weights' words from `chunk` to `last`. */
    __device__ __forceinline__ void read_words(int chunk, int last)
    {
        if (last < first_word + MOEBIT_WARP)
            return;
        first_word = chunk;
        word = __ldg(weight_words + min(chunk + lane_index(), job.phases[0].chunks - 1));
    }

    __device__ __forceinline__ run_bounds of_weights(int chunk) const
    {
        return run_bounds(__shfl_sync(all_lanes, word, chunk - first_word));
    }

    __device__ __forceinline__ run_bounds of_token(int stage_index, int route) const
    {
        return run_bounds(moebit_bits(pipe.token_scales[stage_index][scale_place(route)]));
    }

    /* Adds some products to the bounds, and returns a bit for each of the lane's routes that those
     * leave in doubt. `products(route, closely)` bounds them; `closely`, for the lane's row. */
    template <typename Products> __device__ __forceinline__ unsigned find_doubts(Products products)
    {
        unsigned found = 0;
#pragma unroll
        for (int i = 0; i < batches; i++) {
            const int route = i * MOEBIT_WARP + lane_index();
            const bool safe =
                bounds[i].template add<exact>(products(min(route, n - 1), false), range);
            found |= (!safe && route < routes ? 1u : 0u) << i;
        }
        return found;
    }

    /* Before the products of columns `first` to `end` are added. */
    template <typename Products>
    __device__ __forceinline__ void resolve(unsigned doubts, int first, int end, Products products)
    {
        /* The 8-bit model keeps so few bits that bounds which only grow are soon too loose. */
        if constexpr (!exact && run_length < chunk_cols) {
            measure_reach();
            doubts = find_doubts(products);
        }
        for (unsigned lanes; (lanes = __ballot_sync(all_lanes, doubts != 0)) != 0;) {
            const int lane = __ffs(static_cast<int>(lanes)) - 1;
            const int batch = __ffs(static_cast<int>(__shfl_sync(all_lanes, doubts, lane))) - 1;
            const int route = batch * MOEBIT_WARP + lane;
            const Sum own = read_route(route);
            sum_bounds seen(own);
            const bool safe =
                __all_sync(all_lanes, seen.template add<exact>(products(route, true), range));
            seen.cover_warp();
#pragma unroll
            for (int i = 0; i < batches; i++)
                bounds[i] = route == i * MOEBIT_WARP + lane_index() ? seen : bounds[i];
            doubts &= lane == lane_index() ? doubts - 1 : ~0u;
            if (safe) {
                job.counters->taken[path::checked_cleared] = true;
                continue;
            }
            if constexpr (!exact && run_length < chunk_cols) {
                const attempt quick =
                    add_below_sum(pipe.own_weights(stage.index, warp), pipe.tokens[stage.index],
                                  route, of_token(stage.index, route), own);
                if (__all_sync(all_lanes, quick.holds)) {
                    job.counters->taken[path::checked_below] = true;
                    corrections[corrected++] = {quick.sum, route};
                    continue;
                }
            }
            const doubt at = {work.expert, unit, tile_route(job, work, route), first,
                              min(end, job.phases[0].depth)};
            corrections[corrected++] = {recompute<Sum, layout, run_length>(job, at, own), route};
            may_be_unsettled = exact;
        }
    }

    __device__ __forceinline__ void correct()
    {
#pragma unroll 1
        for (; corrected > 0; corrected--)
            write_route(corrections[corrected - 1].route, corrections[corrected - 1].sum);
    }

    __device__ __forceinline__ void release_stage()
    {
        if (!strip_run<n>::waits)
            Tiling::Copier::fence();
        pipe.empty[stage.index].arrive();
        stage.advance();
    }

    __device__ __forceinline__ auto products_of(int chunk, int stage_index) const
    {
        return [=, weights = of_weights(chunk)](int route, bool closely) {
            run_bounds row = weights;
            if (closely)
                row.lowest =
                    fmaxf(row.lowest, own_lowest<layout>(pipe.own_weights(stage_index, warp)));
            return product_bounds(of_token(stage_index, route), row);
        };
    }

    struct read_chunk {
        lane_chunk<Tiling::kind> packed;
        unsigned doubts;
    };

    __device__ __forceinline__ read_chunk read(int chunk, ring_position<Tiling::stages> at)
    {
        read_words(chunk, chunk);
        const auto products = products_of(chunk, at.index);
        pipe.full[at.index].wait(at.parity);
        return {{job.phases[0], pipe.own_weights(at.index, warp)}, find_doubts(products)};
    }

    /* A strip's run is added while the next one multiplies, if there are registers for both. The
     * next chunk is read while the last one does. */
    __device__ __forceinline__ void add_chunk(int chunk, read_chunk &own)
    {
        constexpr int steps = run_length / step_cols, count = unit_strips * chunk_steps / steps;
        constexpr int held = n > (exact ? 32 : steps == chunk_steps ? 64 : 80) ? 1 : 2;
        if (__any_sync(all_lanes, own.doubts != 0))
            resolve(own.doubts, chunk * chunk_cols, (chunk + 1) * chunk_cols,
                    products_of(chunk, stage.index));
        const uint32_t tokens = shared_address(pipe.tokens[stage.index]);
        strip_run<n> runs[held];
#pragma unroll
        for (int i = 0; i < count; i++) {
            strip_fragments<steps> a;
            a.decode(own.packed, i % 2, i / 2 * steps);
            strip_run<n> &before = runs[(i + 1) % held];
            if (i > 0 && held == 1) {
                before.template wait<0>();
                before.add_to(sums[(i + 1) % 2]);
            }
            runs[i % held].template issue<steps, true>(a.at, tokens, i / 2 * steps);
            if (i > 0 && held == 2) {
                before.template wait<1>();
                before.add_to(sums[(i + 1) % 2]);
            }
        }
        ring_position<Tiling::stages> next = stage;
        next.advance();
        if (chunk + 1 < job.phases[0].chunks)
            own = read(chunk + 1, next);
        runs[held - 1].template wait<0>();
        release_stage();
        runs[held - 1].add_to(sums[1]);
    }

    /* A step of B300 may end in the middle of the next chunk, so it goes by halves. */
    __device__ __forceinline__ void add_long_step(int first, int end)
    {
        constexpr int steps = piece_cols / step_cols;
        const int chunk = first / chunk_cols, last = (end - 1) / chunk_cols;
        ring_position<Tiling::stages> later = stage;
        if (last > chunk)
            later.advance();
        read_words(chunk, last);
        const run_bounds weights[] = {of_weights(chunk), of_weights(last)};
        pipe.full[stage.index].wait(stage.parity);
        pipe.full[later.index].wait(later.parity);
        const auto bound = [&](int route, bool) {
            product_bounds products(of_token(stage.index, route), weights[0]);
            if (last > chunk)
                products.join({of_token(later.index, route), weights[1]});
            return products;
        };
        resolve(find_doubts(bound), first, end, bound);
        strip_run<n> runs[unit_strips] = {};
#pragma unroll 1
        for (int k = first; k < end; k += piece_cols) {
            const lane_chunk<Tiling::kind> packed(job.phases[0],
                                                  pipe.own_weights(stage.index, warp));
            const uint32_t tokens = shared_address(pipe.tokens[stage.index]);
            const bool second = k % chunk_cols != 0;
            strip_fragments<steps> a[unit_strips];
#pragma unroll
            for (int strip = 0; strip < unit_strips; strip++) {
                if (second)
                    a[strip].decode(packed, strip, steps);
                else
                    a[strip].decode(packed, strip, 0);
            }
#pragma unroll
            for (int strip = 0; strip < unit_strips; strip++)
                runs[strip].template issue<steps, false>(a[strip].at, tokens, second ? steps : 0);
            runs[0].template wait<0>();
            runs[1].template wait<0>();
            if (second || k + piece_cols >= job.phases[0].depth)
                release_stage();
        }
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++)
            runs[strip].add_to(sums[strip]);
    }

    /* An exact sum that no double holds goes to the reference's loop. */
    __device__ __forceinline__ void settle()
    {
        const gemm_phase &phase = job.phases[0];
#pragma unroll 1
        for (int route = 0; route < routes; route++) {
            Sum own = read_route(route);
            const bool again = isfinite(own) && fabs(own) > beyond_any_sum;
            if (!__any_sync(all_lanes, again))
                continue;
            job.counters->taken[path::checked_unsettled] = true;
            row_place place = own_place();
            place.unit = unit;
            if (again)
                own = exact_chain(job.gemm, tile_route(job, work, route) / phase.routes_per_row,
                                  work.expert, row_at(phase.rows, phase.gated, place), 0,
                                  phase.depth);
            write_route(route, own);
        }
    }

  public:
    __device__ __forceinline__ checked_unit(const experts_job &whole, const tile &own,
                                            pipeline<Tiling> &shared,
                                            ring_position<Tiling::stages> &position,
                                            correction *storage)
        : job(whole), work(own), pipe(shared), stage(position), corrections(storage),
          warp(uniform(threadIdx.x / MOEBIT_WARP)), unit(work.group * group_units + warp),
          routes(work.routes)
    {
        const gemm_phase &phase = job.phases[0];
        weight_words = phase.weight_bounds +
                       (int64_t{work.expert} * phase.groups * group_units + unit) * phase.chunks;
        asm volatile("" : "+l"(weight_words)); /* or it is worked out again for each chunk */
    }

    template <int most> __device__ __forceinline__ void compute(float (&results)[unit_strips][most])
    {
        if constexpr (run_length > chunk_cols) {
#pragma unroll 1
            for (int first = 0, end; first < job.phases[0].depth; first = end, correct())
                add_long_step(first, end = fp4_step_end(job.gemm.plan, first));
        } else {
            read_chunk next = read(0, stage);
#pragma unroll 1
            for (int chunk = 0; chunk < job.phases[0].chunks; chunk++, correct())
                add_chunk(chunk, next);
        }
        if constexpr (exact)
            if (may_be_unsettled)
                settle();
#pragma unroll
        for (int i = 0; i < n; i++)
            results[i % 2][i / 2] = static_cast<float>(sums[i % 2][i / 2]);
    }
};

template <typename Sum, int run_length> struct checked_multiplier {
    static constexpr bool reads_token_words = true, checks = true;

    /* With the narrowest width from n that covers the tile. */
    template <int most, typename Tiling, int n = Tiling::least_routes>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, float (&results)[unit_strips][most / 2])
    {
        if constexpr (n < most)
            if (work.routes > n)
                return multiply<most, Tiling, wider(n)>(job, work, pipe, stage, results);
        using unit_sums = checked_unit<Sum, run_length, Tiling, n>;
        typename unit_sums::correction corrections[n];
        unit_sums(job, work, pipe, stage, corrections).compute(results);
    }
};

/* A double takes two registers, so exact sums have narrower tiles. */
template <decoding kind, typename Sum, int run_length>
void run_checked_as(moebit_context *context, const experts_job &job, experts_launch size)
{
    using Multiplier = checked_multiplier<Sum, run_length>;
    constexpr int most_routes = !is_exact<Sum> ? 80 : run_length < chunk_cols ? 48 : 64;
    const bool few = size.routes_per_expert <= 12;
    note(context, few ? path::checked_narrow : path::checked_wide);
    if (few)
        run_tiled<tiling<kind, Multiplier, bulk_copier<true>, 16, 16, 1, 100, 2>>(context, job,
                                                                                  size.routes);
    else
        run_tiled<tiling<kind, Multiplier, bulk_copier<false>, 32, most_routes, 2, 180, 1>>(
            context, job, size.routes);
}

template <decoding kind, int run_length>
void run_checked(moebit_context *context, const experts_job &job, experts_launch size)
{
    if constexpr (run_length <= chunk_cols)
        if (job.gemm.plan.accumulate == MOEBIT_ACCUMULATE_EXACT)
            return run_checked_as<kind, double, run_length>(context, job, size);
    run_checked_as<kind, float, run_length>(context, job, size);
}

} // namespace moebit::sm90

#endif
