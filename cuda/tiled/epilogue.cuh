/* What a warp does with the sums of one unit, a batch of up to 32 routes at a time. */
#ifndef MOEBIT_CUDA_TILED_EPILOGUE_CUH
#define MOEBIT_CUDA_TILED_EPILOGUE_CUH

#include "cuda/quantize.cuh"
#include "cuda/rules.cuh"
#include "cuda/tiled/decode.cuh"
#include "cuda/tiled/job.cuh"
#include "ref/experts.h"

#include <type_traits>

namespace moebit
{

constexpr int lane_routes = 8;

/* A lane's route i is route 8 (i / 2) + 2 (lane % 4) + i % 2 of the batch; it has `count`. */
template <int count> struct batch {
    float at[unit_strips][2][count]; /* by strip, half and route; scaled */
    int lane_row;                    /* lane i has the row of the batch's route i, or -1 */
    int unit;

    __device__ __forceinline__ int row(int i) const
    {
        return of_route(lane_row, i);
    }

    /* From the lane that has the row of this lane's route i. */
    template <typename T> static __device__ __forceinline__ T of_route(T value, int i)
    {
        return __shfl_sync(all_lanes, value, 8 * (i / 2) + 2 * (lane_index() % 4) + i % 2);
    }

    __device__ row_place place(int strip, int half) const
    {
        return {unit, strip, lane_index() / 4, half};
    }
};

template <int count>
__device__ __forceinline__ void store_sums(const experts_job &job, const batch<count> &sums)
{
    const gemm_phase &phase = job.phases[0];
    int cols[unit_strips]; /* the other half has the next */
#pragma unroll
    for (int strip = 0; strip < unit_strips; strip++)
        cols[strip] = static_cast<int>(row_at(phase.rows, phase.gated, sums.place(strip, 0)));
    const bool in_pairs =
        (phase.rows | job.sums_stride) % 2 == 0 && reinterpret_cast<uintptr_t>(job.sums) % 8 == 0;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = sums.row(i);
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++) {
            float *out = job.sums + row * job.sums_stride + cols[strip];
            const uint2 pair = {moebit_bits(sums.at[strip][0][i]),
                                moebit_bits(sums.at[strip][1][i])};
            const bool inside = row >= 0 && cols[strip] < phase.rows;
            store_if(inside && in_pairs, reinterpret_cast<uint2 *>(out), pair);
            store_if(inside && !in_pairs, reinterpret_cast<uint32_t *>(out), pair.x);
            store_if(inside && !in_pairs && cols[strip] + 1 < phase.rows,
                     reinterpret_cast<uint32_t *>(out + 1), pair.y);
        }
    }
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
__device__ __forceinline__ void scale_anyhow(const experts_job &job, int expert, batch<count> &sums)
{
    moebit_gate_up_job of_lane = job.gate_up;
    if (sums.lane_row < 0) { /* a rehearsal must not read what is still being written */
        of_lane.token_scale = nullptr;
        of_lane.weighted = false;
    }
    const moebit_expert_scales *scales = job.gate_up.routes.scales + expert;
    const int64_t first = expert * job.gate_up.cols + sums.unit * strip_rows + lane_index() / 4 * 2;
    moebit_sum_factors own[unit_strips];
    moebit_column_terms columns[unit_strips][2];
#pragma unroll
    for (int strip = 0; strip < unit_strips; strip++) {
        const moebit_sum_scales of_strip = strip == 0 ? scales->gate : scales->up;
        own[strip] =
            moebit_gate_up_factors(&of_lane, static_cast<unsigned>(sums.lane_row), of_strip);
#pragma unroll
        for (int half = 0; half < 2; half++)
            columns[strip][half] =
                moebit_column_terms_at(job.gate_up.channel_scale, job.gate_up.bias,
                                       first + strip * job.gate_up.gate_cols + half, 1);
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
    scale_anyhow(job, expert, sums);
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

/* The largest of each of eight values over the eight lines. Halving the values in
 * every round takes 7 shuffles in place of 24, and leaves line i with the result for value i. */
__device__ __forceinline__ float largest_over_lines(float (&values)[lane_routes])
{
#pragma unroll
    for (int span = lane_routes / 2; span > 0; span /= 2) {
        const bool upper = lane_index() & 4 * span;
#pragma unroll
        for (int i = 0; i < span; i++) {
            const float sent = upper ? values[i] : values[i + span];
            values[i] = fmaxf(upper ? values[i + span] : values[i],
                              __shfl_xor_sync(all_lanes, sent, 4 * span));
        }
    }
    return values[0];
}

/* For blocks that span the units of several warps. `exchange` has a float for each thread. */
template <int units>
__device__ __forceinline__ float largest_over_units(float amax, float *exchange)
{
    constexpr unsigned threads = units * MOEBIT_WARP;
    const unsigned barrier = 1 + threadIdx.x / threads;
    exchange[threadIdx.x] = amax;
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
#pragma unroll
    for (int other = 1; other < units; other++)
        amax = fmaxf(amax, exchange[threadIdx.x ^ other * MOEBIT_WARP]);
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
    return amax;
}

/* Line i gets the amax of the block of the lane's route i. */
template <int block, int count>
__device__ __forceinline__ float block_amax(const batch<count> &h, float *exchange)
{
    float largest[lane_routes] = {};
#pragma unroll
    for (int i = 0; i < count; i++)
        largest[i] = fmaxf(fabsf(h.at[0][0][i]), fabsf(h.at[0][1][i]));
    const float amax = largest_over_lines(largest);
    if constexpr (block > strip_rows)
        return largest_over_units<block / strip_rows>(amax, exchange);
    else
        return amax;
}

template <int count>
__device__ __forceinline__ void requantize_fp8_block(const experts_job &job, float *exchange,
                                                     const batch<count> &h)
{
    constexpr int block_units = MOEBIT_FP8_BLOCK / strip_rows;
    const unsigned depth = job.phases[1].depth;
    const float amax = fmaxf(block_amax<MOEBIT_FP8_BLOCK>(h, exchange), 0);
    float own_scale;
    moebit_fp8_encoding own;
    const auto under = [&](moebit_recipe recipe) {
        own_scale =
            moebit_fp8_block_scale(recipe, job.requantize.scale_type, MOEBIT_DTYPE_F32, amax);
        own = moebit_fp8_encoding_of(recipe, job.requantize.scale_type, amax, own_scale);
    };
    if (job.requantize.recipe == MOEBIT_RECIPE_VLLM)
        under(MOEBIT_RECIPE_VLLM);
    else if (job.requantize.recipe == MOEBIT_RECIPE_VLLM_FUSED)
        under(MOEBIT_RECIPE_VLLM_FUSED);
    else
        under(MOEBIT_RECIPE_VLLM_TRITON);
    const int own_row = h.row(lane_index() / 4);
    if (own_row >= 0 && h.unit % block_units == 0)
        job.h_scales[uint64_t{static_cast<unsigned>(own_row)} * (depth / MOEBIT_FP8_BLOCK) +
                     h.unit / block_units] = own_scale;
    uint16_t *out = static_cast<uint16_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const auto store = [&](auto scaled) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            const float factor = __shfl_sync(all_lanes, own.factor, 4 * i + lane_index() % 4);
            const uint16_t codes =
                clamped_fp8_codes(scaled(h.at[0][0][i], factor), scaled(h.at[0][1][i], factor));
            const int row = h.row(i);
            store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * (depth / 2), codes);
        }
    };
    if (job.requantize.recipe == MOEBIT_RECIPE_VLLM_TRITON)
        store([](float x, float factor) { return x * factor; });
    else if (__all_sync(all_lanes, amax <= most_moderate_amax))
        store([](float x, float factor) { return moderate_quotient(x, factor); });
    else
        store([](float x, float factor) { return x / factor; });
}

template <int count>
__device__ __forceinline__ void requantize_fp8_tensor(const experts_job &job, float encode,
                                                      const batch<count> &h)
{
    uint16_t *out = static_cast<uint16_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const uint16_t codes = clamped_fp8_codes(h.at[0][0][i] * encode, h.at[0][1][i] * encode);
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs, codes);
    }
}

template <moebit_format format, int count>
__device__ __forceinline__ void requantize(const experts_job &job, float encode, float *exchange,
                                           const batch<count> &h)
{
    uint32_t *out =
        reinterpret_cast<uint32_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
    wide_scale own = {};
    if (format != MOEBIT_FORMAT_BF16)
        own = wide_scale_of<format>(block_amax<moebit_format_block(format)>(h, exchange), encode,
                                    nvfp4_token_gain);
#pragma unroll
    for (int i = 0; i < count; i++) {
        const float even = h.at[0][0][i], odd = h.at[0][1][i];
        uint32_t pair = bf16_pair(even, odd);
        if (format != MOEBIT_FORMAT_BF16) {
            const int owner = 4 * i + lane_index() % 4;
            pair = wide_pair<format>(even, odd,
                                     {__shfl_sync(all_lanes, own.factor, owner),
                                      __shfl_sync(all_lanes, own.scale, owner)});
        }
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs, pair);
    }
}

template <int count>
__device__ __forceinline__ void store_activated(const experts_job &job, const batch<count> &h)
{
    uint2 *out =
        reinterpret_cast<uint2 *>(job.activated) + h.unit * (strip_rows / 2) + lane_index() / 4;
    const unsigned pairs = static_cast<unsigned>(job.phases[1].depth) / 2;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = h.row(i);
        store_if(row >= 0, out + uint64_t{static_cast<unsigned>(row)} * pairs,
                 {moebit_bits(h.at[0][0][i]), moebit_bits(h.at[0][1][i])});
    }
}

template <decoding kind> struct requantizer {
    static constexpr bool scales_rows = packing_of(kind) == packing::fp8 || kind == decoding::nvfp4;

    template <int count>
    static __device__ __forceinline__ void store(const experts_job &job, float encode,
                                                 float *exchange, const batch<count> &sums)
    {
        if (scales_rows && job.activated) {
            store_activated(job, sums);
        } else if constexpr (packing_of(kind) == packing::fp8) {
            if (kind == decoding::fp8_block && job.act_format == MOEBIT_FORMAT_FP8_BLOCK)
                requantize_fp8_block(job, exchange, sums);
            else
                requantize_fp8_tensor(job, encode, sums);
        } else if constexpr (kind == decoding::nvfp4)
            requantize<MOEBIT_FORMAT_NVFP4>(job, encode, exchange, sums);
        else if (kind == decoding::mxfp4 && job.act_format == MOEBIT_FORMAT_MXFP4)
            requantize<MOEBIT_FORMAT_MXFP4>(job, 1, exchange, sums);
        else if (job.act_format == MOEBIT_FORMAT_MXFP8)
            requantize<MOEBIT_FORMAT_MXFP8>(job, 1, exchange, sums);
        else
            requantize<MOEBIT_FORMAT_BF16>(job, 1, exchange, sums);
    }
};

/* `value(i)` is the lane's four columns of its route i. */
template <int count, typename Value>
__device__ __forceinline__ void store_rows(const moebit_down_job &down, const batch<count> &sums,
                                           Value value)
{
    const int col = sums.unit * unit_rows + lane_index() / 4 * 4;
    uint16_t *out = static_cast<uint16_t *>(down.out.data) + col;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = sums.row(i);
        const float4 values = value(i);
        store_if(row >= 0 && col < down.cols,
                 reinterpret_cast<uint2 *>(out + uint64_t{static_cast<unsigned>(row)} *
                                                     static_cast<unsigned>(down.out.stride)),
                 uint2{bf16_pair(values.x, values.y), bf16_pair(values.z, values.w)});
    }
}

/* Column k of the lane's four. One beyond the last is not stored, and reads the last. */
__device__ __forceinline__ int64_t down_col(const moebit_down_job &down, int unit, int k)
{
    return min(unit * unit_rows + lane_index() / 4 * 4, static_cast<int>(down.cols) - 4) + k;
}

template <bool biased, int count>
__device__ __forceinline__ void store_plain_rows(const moebit_down_job &down, int expert,
                                                 const batch<count> &sums)
{
    float bias[4];
#pragma unroll
    for (int k = 0; k < 4; k++)
        bias[k] =
            biased ? __ldg(down.bias + expert * down.cols + down_col(down, sums.unit, k)) : -0.0f;
    store_rows(down, sums, [&](int i) {
        const auto value = [&](int k) { return sums.at[k / 2][k % 2][i] + bias[k]; };
        return float4{value(0), value(1), value(2), value(3)};
    });
}

/* Under any options, from sums that are not scaled. Lane i works out the factors of route i. */
template <int count>
__device__ __forceinline__ void store_any_rows(const moebit_down_job &down, int expert, int route,
                                               const batch<count> &sums)
{
    moebit_down_job of_lane = down;
    if (route < 0) { /* a rehearsal must not read what is still being written */
        of_lane.routes.weights = &down.routes.scales->x_encode;
        of_lane.token_scale = nullptr;
    }
    const moebit_down_factors own = moebit_down_factors_of(&of_lane, max(route, 0), expert);
    moebit_column_terms columns[4];
#pragma unroll
    for (int k = 0; k < 4; k++)
        columns[k] = moebit_down_column_of(&down, expert, down_col(down, sums.unit, k));
    const auto store = [&](const moebit_down_job &known, bool rounds) {
        store_rows(down, sums, [&](int i) {
            const auto of_route = [&](float value) { return sums.of_route(value, i); };
            const moebit_down_factors row = {
                {of_route(own.sum.first), own.sum.second, of_route(own.sum.last)},
                known.bias ? of_route(own.bias_weight) : 1.0f,
                own.scale,
                of_route(own.weight),
                rounds};
            const auto value = [&](int k) {
                return moebit_down_value(&known, row, columns[k], sums.at[k / 2][k % 2][i]);
            };
            return float4{value(0), value(1), value(2), value(3)};
        });
    };
    moebit_down_job products = down; /* the commonest case is compiled without the rest */
    products.bias = nullptr;
    products.rounds_before_bias = products.saturates = false;
    if (down.bias || down.rounds_before_bias || down.saturates || own.rounds)
        store(down, own.rounds);
    else
        store(products, false);
}

/* Made before the multiplication, so that what it loads has arrived by the end. Sums are in the
 * instruction's order: sums[strip][4 j + 2 half + c] is for route 8 j + 2 (lane % 4) + c of n.
 * Without a Requantizer, a kernel runs one phase only. */
template <typename Requantizer, int n> class unit_epilogue
{
    static constexpr int batches = (n + MOEBIT_WARP - 1) / MOEBIT_WARP;
    static constexpr int count = n < MOEBIT_WARP ? n / 4 : lane_routes;

    const experts_job &job;
    const int phase, expert, unit, routes;
    int lane_rows[batches];
    float scales[unit_strips] = {1, 1};
    float encode = 1;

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

    __device__ __forceinline__ void finish_first_phase(batch<count> &sums, float *exchange) const
    {
        if (job.plain_activation)
            activate_under<plain_rule>({moebit_inf(), moebit_inf(), 1, 1, 1, 1, -0.0f, 0, 0}, sums);
        else
            activate_anyhow(job, expert, sums);
        Requantizer::store(job, encode, exchange, sums);
    }

    /* While weights stream, a load that reaches memory takes microseconds. */
    __device__ __forceinline__ void prefetch_factors() const
    {
        const bool first = activates();
        const int cols = static_cast<int>(first ? job.gate_up.cols : job.down.cols);
        const row_place place = {unit, lane_index() % 2, lane_index() / 4, 0};
        const int64_t column =
            int64_t{expert} * cols + min(static_cast<int>(row_at(cols, first, place)), cols - 1);
        const auto prefetch = [](const float *values, int64_t index) {
            if (values && index >= 0)
                prefetch_to_l1(values + index);
        };
        prefetch(&job.gate_up.routes.scales[expert].gate.scale,
                 lane_index() % (sizeof(moebit_expert_scales) / sizeof(float)));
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
            if (activates() ? job.plain_activation : job.plain_rows) {
                scales[0] = __ldg(activates() ? &folded->gate.scale : &folded->down.scale);
                scales[1] = __ldg(activates() ? &folded->up.scale : &folded->down.scale);
            }
            encode = __ldg(&folded->h_encode);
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
                if (unit * strip_rows < job.phases[1].depth)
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
