/* Packed weights under any plan that the tiled pipeline declines.
 *
 * A block has one group of rows and some of an expert's routes, whose tokens it decodes into shared
 * memory a window at a time. This file walks K and adds up the chains. `Chains` says how a warp
 * multiplies a piece of 32 columns:
 *
 * - `routes` in a tile, which is also how many sums a thread has; it takes `unrolled` at a time.
 * - `route(i)` and `place(i)` of the thread's sum i, without the unit.
 * - `window`, and `put()`, which writes eight of a route's factors under `reading` there.
 * - `add()` for a piece, and `end(i, way_back)`, which returns a chain and restarts it. */
#ifndef MOEBIT_CUDA_EMULATED_KERNEL_CUH
#define MOEBIT_CUDA_EMULATED_KERNEL_CUH

#include "cuda/blackwell/blackwell.cuh"
#include "cuda/emulated/weights.cuh"
#include "cuda/exact.cuh"
#include "cuda/gemm.cuh"
#include "cuda/run_bounds.cuh"
#include "ref/partial_sums.h"

namespace moebit::emulated
{

constexpr int window_cols = MOEBIT_DOT_INTERVAL;
constexpr int window_pieces = window_cols / piece_cols;

struct piece : weight_piece {
    int first; /* column of the row */
    int routes;

    __device__ int index() const
    {
        return first % window_cols / piece_cols;
    }
};

/* What one warp of a split sum has of one slice; else the slice. */
struct part {
    int first, end;
    int turn_bits, own_turn;

    /* A bit for each of the window's pieces that it has. */
    __device__ unsigned pieces_of(int window) const
    {
        unsigned pieces = 0;
#pragma unroll
        for (int i = 0; i < window_pieces; i++) {
            const int k = window + i * piece_cols;
            pieces |= (k >= first && k < end && (k & turn_bits) == own_turn ? 1u : 0u) << i;
        }
        return pieces;
    }
};

/* Expert e's tiles are numbered from this, which leaves it enough of them. */
template <int tile_routes> __device__ int64_t first_tile(const moebit_gemm_job &job, int64_t expert)
{
    return moebit_gemm_offset(&job, expert) / tile_routes + expert;
}

template <typename Chains> struct shared_tile {
    typename Chains::window tokens;
    float token_scales[Chains::routes];
    int64_t routes[Chains::routes], a_rows[Chains::routes];
};

template <typename Chains> class tile
{
    static constexpr int n = Chains::routes;

    const moebit_gemm_job &job;
    shared_tile<Chains> &shared;
    taken_paths &taken;
    const int64_t expert, unit;
    const int routes, depth;
    const unit_weights weights;
    int staged = -1; /* the window in shared memory */

    /* Calls act(i) for the thread's sums, and perhaps for some beyond the tile's routes. */
    template <typename Act> __device__ __forceinline__ void each_sum(Act act) const
    {
#pragma unroll 1
        for (int first = 0; first < (Chains::unrolled == n ? n : routes); first += Chains::unrolled)
#pragma unroll
            for (int i = 0; i < Chains::unrolled; i++)
                act(first + i);
    }

    __device__ __forceinline__ int64_t column(int i) const
    {
        row_place place = Chains::place(i);
        place.unit = unit;
        return row_at(job.b.rows, job.b.gated, place);
    }

    __device__ __forceinline__ bool exists(int i) const
    {
        return Chains::route(i) < routes && column(i) < job.b.rows;
    }

    /* A thread takes eight columns of a route at a time. Only `pieces` keep their elements. */
    __device__ __forceinline__ void stage(int window, unsigned pieces)
    {
        constexpr int lanes = window_cols / vector_size;
        const int thread = static_cast<int>(threadIdx.x), k = thread % lanes * vector_size;
        const bool kept = pieces >> k / piece_cols & 1;
        __syncthreads();
        with_known_format(job.a, [&](const moebit_operand &a) {
#pragma unroll 1
            for (int i = thread / lanes; i < routes; i += group_rows / lanes) {
                const scaled_vector given = window + k < depth
                                                ? load_scaled(a, shared.a_rows[i], window + k)
                                                : scaled_vector{};
                moebit_factor factors[vector_size];
#pragma unroll
                for (int at = 0; at < vector_size; at++)
                    factors[at] = moebit_make_factor(a.format, Chains::reading,
                                                     kept ? given.elements.at[at] : 0, given.scale);
                Chains::put(shared.tokens, i, k, factors);
            }
        });
        if (thread < routes && job.plan.promoted)
            shared.token_scales[thread] =
                moebit_operand_interval_scale(&job.a, shared.a_rows[thread], window);
        __syncthreads();
        staged = window;
    }

    __device__ __forceinline__ void add_piece(Chains &chains, int first) const
    {
        constexpr int ahead = 2 * window_cols;
        const bool descends = job.split.warps != 0 && job.split.slice < depth;
        const int later =
            first + (descends ? -max(ahead, static_cast<int>(job.split.slice)) : ahead);
        if (later >= 0 && later < depth)
            weights.prefetch(later);
        chains.add(job.plan, shared.tokens, {weights.piece_at(first), first, routes});
    }

    __device__ __forceinline__ float end_chain(Chains &chains, int i, int first, int end) const
    {
        return chains.end(i, [&] {
            if (!exists(i))
                return 0.0f;
            taken[path::emulated_undecided] = true;
            const int64_t a_row = shared.a_rows[Chains::route(i)];
            return weights.are_slabs()
                       ? exact_chain<true>(job, a_row, expert, column(i), first, end)
                       : exact_chain(job, a_row, expert, column(i), first, end);
        });
    }

    /* With `masked`, as the definition has it: all of K, with zeros for the other parts. */
    __device__ __forceinline__ void multiply(part own, bool masked, float (&sums)[n])
    {
        const part walked = masked ? part{0, depth, 0, 0} : own;
        Chains chains;
        each_sum([&](int i) { chains.start(i), sums[i] = 0; });
#pragma unroll 1
        for (int window = walked.first & -window_cols; window < walked.end; window += window_cols) {
            unsigned pieces = walked.pieces_of(window);
            if (pieces == 0)
                continue;
            if (masked || staged != window)
                stage(window, masked ? own.pieces_of(window) : ~0u);
#pragma unroll 1
            for (; pieces != 0; pieces &= pieces - 1)
                add_piece(chains, window + (__ffs(static_cast<int>(pieces)) - 1) * piece_cols);
            if (!job.plan.promoted)
                continue;
            const float of_strips[] = {weights.interval_scale(window, 0),
                                       weights.interval_scale(window, 1)};
            each_sum([&](int i) {
                const moebit_interval_scales scales = {shared.token_scales[Chains::route(i)],
                                                       Chains::place(i).strip == 0 ? of_strips[0]
                                                                                   : of_strips[1]};
                const float chain = end_chain(chains, i, window, min(window + window_cols, depth));
                sums[i] = moebit_promote(job.plan.scale_order, scales, chain, sums[i]);
            });
        }
        if (!job.plan.promoted)
            each_sum([&](int i) { sums[i] = end_chain(chains, i, own.first, own.end); });
    }

    /* Stream-K adds its slices from the last, and split-K from the first. */
    __device__ __forceinline__ void add_slices(bool masked, float (&totals)[n])
    {
        const moebit_split &split = job.split;
        const bool splits = Chains::splits && split.warps != 0;
        const int warps = splits ? split.warps : 1;
        const int length =
            static_cast<int>(moebit_least(splits ? split.slice : job.plan.slice, max(depth, 1)));
        const int last = max(depth - 1, 0) / length * length;
        each_sum([&](int i) { totals[i] = -0.0f; });
#pragma unroll 1
        for (int done = 0; done <= last; done += length) {
            const int first = splits ? last - done : done;
            float slices[n];
#pragma unroll 1
            for (int turn = 0; turn < warps; turn++) {
                const int warp = split.last_first ? warps - 1 - turn : turn;
                float sums[n];
                multiply({first, min(first + length, depth), (warps - 1) * split.turn,
                          warp * split.turn},
                         masked, sums);
                each_sum([&](int i) { slices[i] = turn == 0 ? sums[i] : sums[i] + slices[i]; });
            }
            if (splits && split.bf16)
                each_sum([&](int i) {
                    totals[i] = moebit_add_bf16_slice(
                        totals[i], slices[i],
                        moebit_slice_scale(split.scales + expert, split.gate_cols, column(i)));
                });
            else
                each_sum([&](int i) { totals[i] += slices[i]; });
        }
    }

  public:
    __device__ __forceinline__ tile(const moebit_gemm_job &whole, shared_tile<Chains> &storage,
                                    taken_paths &paths, bool in_slabs, int64_t own_expert,
                                    int own_routes)
        : job(whole), shared(storage), taken(paths), expert(own_expert),
          unit(blockIdx.x % packed_shape(job.b).groups * group_units + unit_in_group()),
          routes(own_routes), depth(static_cast<int>(job.plan.depth)),
          weights(job.b, in_slabs, expert, unit)
    {
    }

    /* The zeros in a split sum's parts matter only where they meet an infinity or a -0. */
    __device__ __forceinline__ void compute()
    {
#pragma unroll 1
        for (bool masked = false;; masked = true) {
            float totals[n];
            add_slices(masked, totals);
            bool special = false;
            each_sum([&](int i) {
                if (!exists(i))
                    return;
                job.d[shared.routes[Chains::route(i)] * job.d_stride + column(i)] =
                    moebit_canonical(totals[i]);
                special |= isinf(totals[i]) || moebit_bits(totals[i]) == moebit_bits(-0.0f);
            });
            if (!Chains::splits || job.split.warps == 0 || masked || !__syncthreads_or(special))
                return;
            taken[path::emulated_masked] = true;
        }
    }
};

template <typename Chains, bool reads_slabs>
__global__ void __launch_bounds__(group_rows, Chains::blocks)
    emulating_kernel(const __grid_constant__ moebit_gemm_job job, bool in_slabs, taken_paths *taken)
{
    constexpr int n = Chains::routes;
    extern __shared__ __align__(16) uint8_t storage[];
    auto &shared = *reinterpret_cast<shared_tile<Chains> *>(storage);
    const int64_t number = blockIdx.x / packed_shape(job.b).groups;
    const int64_t expert =
        last_expert_that(job, [&](int64_t e) { return first_tile<n>(job, e) <= number; });
    const int64_t position =
        moebit_gemm_offset(&job, expert) + (number - first_tile<n>(job, expert)) * n;
    const int routes =
        static_cast<int>(moebit_least(moebit_gemm_offset(&job, expert + 1) - position, n));
    if (routes <= 0)
        return;
    if (const int thread = static_cast<int>(threadIdx.x); thread < routes) {
        shared.routes[thread] = moebit_gemm_route(&job, position + thread);
        shared.a_rows[thread] = shared.routes[thread] / job.routes_per_row;
    }
    __syncthreads();
    tile<Chains>(job, shared, *taken, reads_slabs && in_slabs, expert, routes).compute();
}

template <typename Chains> void run(moebit_context *context, const moebit_gemm_job &job, path which)
{
    note(context, which);
    const bool in_slabs = blackwell::serves(context, job.b);
    /* Sums in registers leave no room for a choice of layouts; other kernels are compiled once. */
    launch(context,
           in_slabs ? emulating_kernel<Chains, true>
                    : emulating_kernel<Chains, (Chains::unrolled < Chains::routes)>,
           {(job.routes / Chains::routes + job.b.experts) * packed_shape(job.b).groups, group_rows,
            sizeof(shared_tile<Chains>)},
           job, in_slabs, &state_of(context)->counters->taken);
}

/* tensor_cores.cu */
void run_own(moebit_context *context, const moebit_gemm_job &job);
void run_own_lowered(moebit_context *context, const moebit_gemm_job &job);
void run_exact(moebit_context *context, const moebit_gemm_job &job);

} // namespace moebit::emulated

#endif
