/* The GPU's own chain in the parts that Marlin's and Humming's warps and stream-K cut it into.
 * Chunks arrive by part, so that each part is a chain from zero, added as soon as it ends. */
#ifndef MOEBIT_CUDA_SM90_SPLIT_CUH
#define MOEBIT_CUDA_SM90_SPLIT_CUH

#include "cuda/sm90/tilings.cuh"
#include "ref/partial_sums.h"

namespace moebit::sm90
{

template <int n> using unit_sums = float[unit_strips][n / 2];

/* Each of these two adds a chunk's halves to two chains, which may be one. */
template <int n, typename Tiling> struct mma_chunks {
    const gemm_phase &phase;
    pipeline<Tiling> &pipe;
    ring_position<Tiling::stages> &stage;

    __device__ __forceinline__ void start() {}

    __device__ __forceinline__ void add(unit_sums<n> &low, unit_sums<n> &high, bool)
    {
        pipe.full[stage.index].wait(stage.parity);
        mma_multiplier::multiply_chunk<n, Tiling::kind>({phase, pipe.own_weights(stage.index)},
                                                        shared_address(pipe.tokens[stage.index]),
                                                        low, high);
        Tiling::Copier::fence();
        pipe.empty[stage.index].arrive();
        stage.advance();
    }
};

template <int n, typename Tiling> struct wgmma_chunks {
    const gemm_phase &phase;
    pipeline<Tiling> &pipe;
    ring_position<Tiling::stages> &stage;
    const int warp = uniform(threadIdx.x / MOEBIT_WARP);
    lane_chunk<Tiling::kind> packed = weights();
    half_chunk first = {};

    __device__ __forceinline__ lane_chunk<Tiling::kind> weights() const
    {
        pipe.full[stage.index].wait(stage.parity);
        return {phase, pipe.own_weights(stage.index, warp)};
    }

    __device__ __forceinline__ void start()
    {
        first.decode(packed, 0);
    }

    __device__ __forceinline__ void add(unit_sums<n> &low, unit_sums<n> &high, bool more)
    {
        const auto pin_sums = [&] {
#pragma unroll
            for (int i = 0; i < n; i++)
                pin(low[i % 2][i / 2]), pin(high[i % 2][i / 2]);
        };
        const int current = stage.index;
        const uint64_t tokens = advanced(token_descriptor(shared_address(pipe.tokens)),
                                         current * sizeof pipe.tokens[0]);
        half_chunk second;
        pin_sums();
        first.issue<n, false>(low, tokens, 0);
        second.decode(packed, 1);
        second.issue<n, false>(high, tokens, 1);
        stage.advance();
        if (more)
            packed = weights();
        wgmma_wait<1>();
        first.decode(packed, 0);
        wgmma_wait<0>();
        pipe.empty[current].arrive();
        pin_sums();
    }
};

/* The definition multiplies each weight by the zeros of the other parts, so an infinite one makes
 * its row NaN. */
template <decoding kind, int n>
__device__ __forceinline__ void mark_infinite_weights(const experts_job &job, const tile &work,
                                                      int unit, unit_sums<n> &sums)
{
    const gemm_phase &phase = job.phases[work.phase];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < n; i++)
        largest = fmaxf(largest, fabsf(sums[i % 2][i / 2]));
    if (!__any_sync(all_lanes, isinf(largest)) || phase.split.warps == 0)
        return;
    job.counters->taken[path::split_infinite] = true;
    const uint32_t zeros[2] = {};
    float marks[unit_strips][4] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < phase.chunks; chunk++) {
        const lane_chunk<kind> packed(phase,
                                      phase.chunk_at(packing_of(kind), work.expert, unit, chunk));
#pragma unroll
        for (int i = 0; i < unit_strips * chunk_steps; i++)
            mma(marks[i % 2], packed.decode(i % 2, i / 2), zeros);
    }
#pragma unroll
    for (int i = 0; i < n; i++)
        sums[i % 2][i / 2] = isnan(marks[i % 2][i / 2 % 4]) ? moebit_nan() : sums[i % 2][i / 2];
}

/* Registers bound a tile, so each kernel has only the sums that it needs: one for each chain of a
 * chunk, one for the slice if that takes several passes, and with `sliced` a total. */
template <template <int, typename> class Chunks, bool sliced, bool four_chains>
struct split_multiplier {
    static constexpr bool reads_token_words = false, checks = false;
    using order = chunks_by_part;

    template <int n>
    static __device__ __forceinline__ void add_slice(const gemm_phase &phase, const float *scales,
                                                     const unit_sums<n> &slice,
                                                     unit_sums<n> &totals)
    {
        const auto add = [&](bool bf16) {
#pragma unroll
            for (int i = 0; i < n; i++) {
                float &total = totals[i % 2][i / 2];
                total = bf16 ? moebit_add_bf16_slice(total, slice[i % 2][i / 2], scales[i % 2])
                             : slice[i % 2][i / 2] + total;
            }
        };
        if (sliced && phase.split.bf16)
            add(true);
        else
            add(false);
    }

    /* With `halves`, the halves of a chunk belong to two warps. */
    template <int n, bool halves, typename Source>
    static __device__ __forceinline__ void add_parts(const gemm_phase &phase, const float *scales,
                                                     Source chunks, unit_sums<n> &totals)
    {
        order walk(phase);
        int left = phase.chunks;
        chunks.start();
#pragma unroll 1
        do {
            unit_sums<n> slice;
#pragma unroll
            for (int i = 0; i < n; i++)
                slice[i % 2][i / 2] = -0.0f;
            ending ended;
#pragma unroll 1
            do {
                unit_sums<n> low = {}, high = {};
#pragma unroll 1
                do {
                    chunks.add(low, halves ? high : low, --left > 0);
                } while ((ended = walk.advance()) == ending::nothing);
#pragma unroll
                for (int i = 0; i < n; i++) {
                    float &sum = slice[i % 2][i / 2];
                    sum = (halves ? sum + high[i % 2][i / 2] : sum) + low[i % 2][i / 2];
                }
            } while ((four_chains || !halves) && ended == ending::pass);
            add_slice<n>(phase, scales, slice, totals);
        } while (sliced && left > 0);
    }

    template <int n, typename Tiling>
    static __device__ __forceinline__ void
    multiply(const experts_job &job, const tile &work, pipeline<Tiling> &pipe,
             ring_position<Tiling::stages> &stage, unit_sums<n> &totals)
    {
        const gemm_phase &phase = job.phases[work.phase];
        const int unit = work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP;
        float scales[unit_strips] = {};
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++) {
            if (sliced && phase.split.bf16)
                scales[strip] =
                    moebit_slice_scale(phase.split.scales + work.expert, phase.split.gate_cols,
                                       row_at(phase.rows, phase.gated, {unit, strip, 0, 0}));
#pragma unroll
            for (float &total : totals[strip])
                total = -0.0f;
        }
        if (phase.split.turn == chunk_cols / 2)
            add_parts<n, true>(phase, scales, Chunks<n, Tiling>{phase, pipe, stage}, totals);
        else
            add_parts<n, false>(phase, scales, Chunks<n, Tiling>{phase, pipe, stage}, totals);
        if constexpr (packing_of(Tiling::kind) != packing::nvfp4)
            mark_infinite_weights<Tiling::kind, n>(job, work, unit, totals);
    }
};

template <decoding kind>
void run_split(moebit_context *context, const experts_job &job, experts_launch size)
{
    bool sliced = false, four_chains = false;
    for (const gemm_phase &phase : job.phases) {
        sliced |= phase.split.warps != 0 && phase.split.slice < phase.depth;
        four_chains |= phase.split.warps > 2 && phase.split.turn < chunk_cols;
    }
    if (four_chains || size.routes_per_expert <= 12) {
        note(context, path::split_narrow);
        using Multiplier = split_multiplier<mma_chunks, true, true>;
        run_tiled<tiling<kind, Multiplier, bulk_copier<true>, 8, 16, 1, 101, 2>>(context, job,
                                                                                 size.routes);
    } else if (sliced || size.routes_per_expert <= 28) {
        note(context, path::split_sliced);
        using Multiplier = split_multiplier<wgmma_chunks, true, false>;
        run_tiled<tiling<kind, Multiplier, bulk_copier<false>, 32, 48, 2, 205, 1>>(context, job,
                                                                                   size.routes);
    } else {
        note(context, path::split_wide);
        using Multiplier = split_multiplier<wgmma_chunks, false, false>;
        run_tiled<tiling<kind, Multiplier, bulk_copier<true>, 48, 80, 2, 205, 1>>(context, job,
                                                                                  size.routes);
    }
}

} // namespace moebit::sm90

#endif
