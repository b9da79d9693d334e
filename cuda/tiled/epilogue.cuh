/* What a warp does with the sums of one unit, a batch of up to 32 routes at a time. */
#ifndef MOEBIT_CUDA_TILED_EPILOGUE_CUH
#define MOEBIT_CUDA_TILED_EPILOGUE_CUH

#include "cuda/tiled/activate.cuh"
#include "cuda/tiled/down.cuh"
#include "cuda/tiled/requantize.cuh"

#include <type_traits>

namespace moebit
{

/* Best made before the multiplication, so that what it loads has arrived by the end. Sums are in
 * the instruction's order: sums[strip][4 j + 2 half + c] is for route 8 j + 2 (lane % 4) + c of n.
 * Without a Requantizer, a kernel runs one phase only. */
template <typename Requantizer, int n> class unit_epilogue
{
    static constexpr int batches = (n + MOEBIT_WARP - 1) / MOEBIT_WARP;
    static constexpr int count = n < MOEBIT_WARP ? n / 4 : lane_routes;

    const experts_job &job;
    const int phase, expert, unit, routes;
    int lane_rows[batches];
    /* Lanes 0 and 1 have the strips' scales, and lane 2 has h's. A load that all lanes share would
     * be waited for at once, to go to a uniform register. */
    float lane_scale = 1;

    __device__ bool activates() const
    {
        return job.part == experts_part::both && phase == 0;
    }

    /* Not unrolled, since the code would crowd its cache. So the sums move down. */
    template <typename Finish>
    __device__ __forceinline__ void each_batch(float (&sums)[unit_strips][n / 2],
                                               Finish finish) const
    {
        constexpr int taken = 2 * count;
#pragma unroll 1
        for (int index = 0; index < batches && (index == 0 || index * MOEBIT_WARP < routes);
             index++) {
            batch<count> next = {{}, -1, unit};
#pragma unroll
            for (int known = 0; known < batches; known++)
                next.lane_row = index == known ? lane_rows[known] : next.lane_row;
#pragma unroll
            for (int k = 0; k < unit_strips * taken; k++) {
                const int strip = k % 2, at = k / 2;
                next.at[strip][at / 2 % 2][at / 4 * 2 + at % 2] = sums[strip][at];
            }
            finish(next);
#pragma unroll
            for (int k = unit_strips * taken; k < n; k++)
                sums[k % 2][k / 2 - taken] = sums[k % 2][k / 2];
        }
    }

    __device__ __forceinline__ bool is_gated() const
    {
        return !Requantizer::takes_ungated || job.phases[0].gated;
    }

    __device__ __forceinline__ void finish_first_phase(batch<count> &sums, float *exchange) const
    {
        const auto store = [&] {
            Requantizer::store(job, __shfl_sync(all_lanes, lane_scale, 2), exchange, sums);
        };
        if (job.plain_activation) {
            activate_under<plain_rule>({moebit_inf(), moebit_inf(), 1, 1, 1, 1, -0.0f, 0, 0}, sums);
            if constexpr (n == 8) /* a lone token would wait for the code beyond a jump */
                return store();
        } else {
            if (!is_gated())
                deal_in_blocks(sums);
            scale_anyhow(job, expert, is_gated(), sums);
        }
#pragma unroll 1
        for (;;) {
            if (!job.plain_activation)
                activate_anyhow(job, expert, sums);
            store();
            if (is_gated() || ++sums.unit % unit_strips == 0 ||
                sums.unit * strip_rows >= job.phases[1].depth)
                return;
#pragma unroll
            for (int i = 0; i < 2 * count; i++)
                sums.at[0][i % 2][i / 2] = sums.at[1][i % 2][i / 2];
        }
    }

    /* While weights stream, a load that reaches memory takes microseconds. */
    __device__ __forceinline__ void prefetch_factors() const
    {
        const bool first = activates();
        const int cols = static_cast<int>(first ? job.gate_up.cols : job.down.cols);
        const int lane = fresh_lane_index();
        const row_place place = {unit, lane % 2, lane / 4, 0};
        const int64_t column =
            int64_t{expert} * cols +
            min(static_cast<int>(row_at(cols, first && job.phases[0].gated, place)), cols - 1);
        const auto prefetch = [](const float *values, int64_t index) {
            if (values && index >= 0)
                prefetch_to_l1(values + index);
        };
        prefetch(&job.gate_up.routes.scales[expert].gate.scale,
                 lane % (sizeof(moebit_expert_scales) / sizeof(float)));
        prefetch(first ? job.gate_up.channel_scale : job.down.channel_scale, column);
        prefetch(first ? job.gate_up.bias : job.down.bias, column);
#pragma unroll
        for (const int route : lane_rows)
            if (!first) {
                prefetch(job.down.routes.weights, route);
                prefetch(job.down.token_scale, route);
            }
    }

  public:
    __device__ __forceinline__ unit_epilogue(const experts_job &whole, const tile &work,
                                             int unit_index)
        : job(whole), phase(work.phase), expert(work.expert), unit(unit_index), routes(work.routes)
    {
#pragma unroll
        for (int index = 0; index < batches; index++) {
            const int route = index * MOEBIT_WARP + lane_index();
            lane_rows[index] = route < work.routes ? tile_route(job, work, route) : -1;
        }
        if (job.ends_layer()) {
            const moebit_expert_scales *folded = job.gate_up.routes.scales + expert;
            const int lane = lane_index();
            if (lane == 2 || (activates() ? job.plain_activation : job.plain_rows))
                lane_scale = __ldg(lane == 2      ? &folded->h_encode
                                   : !activates() ? &folded->down.scale
                                   : lane == 0    ? &folded->gate.scale
                                                  : &folded->up.scale);
            if (activates() ? !job.plain_activation : !job.plain_rows || job.down.bias)
                prefetch_factors();
        }
    }

    /* From the sums of a tile that may be narrower. The assembly keeps the compiler from merging
     * the widths before this step. */
    template <int count_of_strip>
    __device__ __forceinline__ void scale(const float (&sums)[unit_strips][count_of_strip],
                                          float (&scaled)[unit_strips][n / 2]) const
    {
        const float scales[] = {__shfl_sync(all_lanes, lane_scale, 0),
                                __shfl_sync(all_lanes, lane_scale, 1)};
#pragma unroll
        for (int i = 0; i < n; i++)
            if (i / 2 < count_of_strip)
                asm volatile("mul.rn.f32 %0, %1, %2;"
                             : "=f"(scaled[i % 2][i / 2])
                             : "f"(sums[i % 2][i / 2]), "f"(scales[i % 2]));
            else
                asm volatile("mov.b32 %0, 0;" : "=f"(scaled[i % 2][i / 2]));
    }

    __device__ __forceinline__ void finish(const float (&sums)[unit_strips][n / 2],
                                           float *exchange) const
    {
        float scaled[unit_strips][n / 2];
        scale(sums, scaled);
        finish_scaled(scaled, exchange);
    }

    __device__ __forceinline__ void finish_scaled(float (&sums)[unit_strips][n / 2],
                                                  float *exchange) const
    {
        if (!job.ends_layer()) {
            each_batch(sums, [&](batch<count> &next) { store_sums(job, next); });
        } else if (activates()) {
            if constexpr (!std::is_void_v<Requantizer>)
                if (unit * (is_gated() ? strip_rows : unit_rows) < job.phases[1].depth)
                    each_batch(sums,
                               [&](batch<count> &next) { finish_first_phase(next, exchange); });
        } else {
            each_batch(sums, [&](batch<count> &next) {
                const int route = next.lane_row;
                if (job.down.out_rows && route >= 0)
                    next.lane_row = job.down.out_rows[route];
                if (!job.plain_rows)
                    store_any_rows(job.down, expert, route, next);
                else if (job.down.bias)
                    store_plain_rows<true>(job.down, expert, next);
                else
                    store_plain_rows<false>(job.down, expert, next);
            });
        }
    }
};

} // namespace moebit

#endif
