/* From a batch of GEMM1's sums to h. */
#ifndef MOEBIT_CUDA_TILED_ACTIVATE_CUH
#define MOEBIT_CUDA_TILED_ACTIVATE_CUH

#include "cuda/rules.cuh"
#include "cuda/tiled/batch.cuh"
#include "ref/experts.h"

namespace moebit
{

/* Without a gate a unit has 32 columns of h. This puts 16 in each strip, as a gate's lie. */
template <int count> __device__ __forceinline__ void deal_in_blocks(batch<count> &sums)
{
    const int line = lane_index() / 4, source = line / 2 * 4 + lane_index() % 4;
    const bool upper = line >= 4, odd = line % 2 == 1;
#pragma unroll
    for (int i = 0; i < 2 * count; i++) {
        float &first = sums.at[0][i % 2][i / 2], &second = sums.at[1][i % 2][i / 2];
        /* Even lines take their first block's value in the first round, and odd lines in the next.
         */
        const float early = __shfl_sync(all_lanes, upper ? second : first, source + (odd ? 16 : 0));
        const float late = __shfl_sync(all_lanes, upper ? first : second, source + (odd ? 0 : 16));
        first = odd ? late : early;
        second = odd ? early : late;
    }
    sums.unit *= unit_strips;
}

/* The activations leave h in strip 0. */
template <int rule, int count>
__device__ __forceinline__ void activate_under(const moebit_activation_constants &constants,
                                               batch<count> &sums)
{
#pragma unroll
    for (int i = 0; i < 2 * count; i++) {
        float &gate = sums.at[0][i % 2][i / 2];
        gate = activate_known<rule>(constants, gate, sums.at[1][i % 2][i / 2]);
    }
}

/* Lane i works out the factors of route i. */
template <int count>
__device__ __forceinline__ void scale_anyhow(const experts_job &job, int expert, bool gated,
                                             batch<count> &sums)
{
    moebit_gate_up_job of_lane = job.gate_up;
    if (sums.lane_row < 0) { /* a rehearsal must not read what is still being written */
        of_lane.token_scale = nullptr;
        of_lane.weighted = false;
    }
    const moebit_expert_scales *scales = job.gate_up.routes.scales + expert;
    const int64_t first = expert * job.gate_up.cols + sums.unit * strip_rows + lane_index() / 4 * 2;
    const bool has_second = (sums.unit + 1) * strip_rows < job.gate_up.cols;
    const int64_t apart = gated ? job.gate_up.gate_cols : has_second ? strip_rows : 0;
    moebit_sum_factors own[unit_strips];
    moebit_column_terms columns[unit_strips][2];
#pragma unroll
    for (int strip = 0; strip < unit_strips; strip++) {
        const moebit_sum_scales of_strip = strip == 1 && gated ? scales->up : scales->gate;
        own[strip] =
            moebit_gate_up_factors(&of_lane, static_cast<unsigned>(sums.lane_row), of_strip);
#pragma unroll
        for (int half = 0; half < 2; half++)
            columns[strip][half] = moebit_column_terms_at(
                job.gate_up.channel_scale, job.gate_up.bias, first + strip * apart + half, 1);
    }
    const auto scale = [&](bool rounds_before_bias, bool bf16) {
        moebit_gate_up_job known = {};
        known.rounds_before_bias = rounds_before_bias;
        known.bf16 = bf16;
#pragma unroll
        for (int k = 0; k < unit_strips * count; k++) {
            const int strip = k % 2, i = k / 2;
            const moebit_sum_factors factors = {sums.of_route(own[strip].first, i),
                                                own[strip].second,
                                                sums.of_route(own[strip].last, i)};
#pragma unroll
            for (int half = 0; half < 2; half++)
                sums.at[strip][half][i] = moebit_gate_up_term(&known, factors, columns[strip][half],
                                                              sums.at[strip][half][i]);
        }
    };
    if (job.gate_up.rounds_before_bias)
        scale(true, job.gate_up.bf16);
    else if (job.gate_up.bf16)
        scale(false, true);
    else
        scale(false, false);
}

/* Under any fused rule. */
template <int count>
__device__ __forceinline__ void activate_anyhow(const experts_job &job, int expert,
                                                batch<count> &sums)
{
    moebit_activate_job activate = job.activate;
    activate.weighted = activate.saturates = false;
    const moebit_activation_constants constants = job.gate_up.routes.scales[expert].activation;
    if (job.rule == plain_rule) {
        activate_under<plain_rule>(constants, sums);
    } else if (job.rule == oai_rule) {
        activate_under<oai_rule>(constants, sums);
    } else {
#pragma unroll
        for (int i = 0; i < count; i += 2) {
            const auto four = [&](int strip) {
                const auto &at = sums.at[strip];
                return float4{at[0][i], at[0][i + 1], at[1][i], at[1][i + 1]};
            };
            const float4 h = activate_four<fused_rule_count>(job.rule, constants, four(0), four(1));
            auto &at = sums.at[0];
            at[0][i] = h.x, at[0][i + 1] = h.y, at[1][i] = h.z, at[1][i + 1] = h.w;
        }
    }
    if (activate.bf16)
#pragma unroll
        for (int i = 0; i < 2 * count; i++)
            sums.at[0][i % 2][i / 2] =
                moebit_finish_activation(&activate, 0, sums.at[0][i % 2][i / 2]);
}

} // namespace moebit

#endif
