/* What a warp does with the sums of one unit, a batch of up to 32 routes at a time. */
#ifndef MOEBIT_CUDA_TILED_EPILOGUE_CUH
#define MOEBIT_CUDA_TILED_EPILOGUE_CUH

#include "cuda/quantize.cuh"
#include "cuda/tiled/decode.cuh"
#include "cuda/tiled/job.cuh"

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
        return __shfl_sync(all_lanes, lane_row, 8 * (i / 2) + 2 * (lane_index() % 4) + i % 2);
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
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = sums.row(i);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const int col =
                static_cast<int>(row_at(phase.rows, phase.gated, sums.place(k / 2, k % 2)));
            if (row >= 0 && col < phase.rows)
                job.sums[row * job.sums_stride + col] = sums.at[k / 2][k % 2][i];
        }
    }
}

/* -0 without a bias, which adds nothing. */
__device__ __forceinline__ float bias_at(const float *bias, int64_t at)
{
    return bias ? __ldg(bias + at) : -0.0f;
}

/* Leaves h in strip 0. With `plain`, the bias and the constants are known to have no effect. */
template <moebit_activation kind, bool plain, int count>
__device__ __forceinline__ void activate(const experts_job &job, int expert, batch<count> &sums)
{
    const moebit_activation_rule rule = {kind, MOEBIT_ACTIVATION_FORM_CUTEDSL,
                                         MOEBIT_SIGMOID_EX2_RCP, MOEBIT_TANH_SIGMOID};
    moebit_activation_constants constants = {moebit_inf(), moebit_inf(), 1, 1, 1, 1, -0.0f, 0, 0};
    if (!plain)
        constants = job.gate_up.routes.scales[expert].activation;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int64_t gate_at =
            expert * job.gate_up.cols + sums.unit * strip_rows + lane_index() / 4 * 2 + half;
        const float gate_bias = plain ? -0.0f : bias_at(job.gate_up.bias, gate_at);
        const float up_bias =
            plain ? -0.0f : bias_at(job.gate_up.bias, gate_at + job.gate_up.gate_cols);
#pragma unroll
        for (int i = 0; i < count; i++) {
            const float h = moebit_activate(&rule, &constants, sums.at[0][half][i] + gate_bias,
                                            sums.at[1][half][i] + up_bias);
            sums.at[0][half][i] = !plain && job.activate.bf16 ? moebit_round_bf16(h) : h;
        }
    }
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
    const float own_scale = fp8_block_scale(block_amax<MOEBIT_FP8_BLOCK>(h, exchange));
    const int own_row = h.row(lane_index() / 4);
    if (own_row >= 0 && h.unit % block_units == 0)
        job.h_scales[uint64_t{static_cast<unsigned>(own_row)} * (depth / MOEBIT_FP8_BLOCK) +
                     h.unit / block_units] = own_scale;
    uint16_t *out = static_cast<uint16_t *>(job.h) + h.unit * (strip_rows / 2) + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const uint32_t codes =
            fp8_block_codes(h.at[0][0][i], h.at[0][1][i],
                            __shfl_sync(all_lanes, own_scale, 4 * i + lane_index() % 4));
        const int row = h.row(i);
        if (row >= 0)
            out[uint64_t{static_cast<unsigned>(row)} * (depth / 2)] = static_cast<uint16_t>(codes);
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
        own = wide_scale_of<format>(block_amax < format == MOEBIT_FORMAT_MXFP8
                                        ? MOEBIT_MX_BLOCK
                                        : MOEBIT_NVFP4_BLOCK > (h, exchange),
                                    encode, nvfp4_token_gain);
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

template <decoding kind> struct requantizer {
    template <int count>
    static __device__ __forceinline__ void store(const experts_job &job, float encode,
                                                 float *exchange, const batch<count> &sums)
    {
        if constexpr (kind == decoding::fp8_block)
            requantize_fp8_block(job, exchange, sums);
        else if constexpr (kind == decoding::nvfp4)
            requantize<MOEBIT_FORMAT_NVFP4>(job, encode, exchange, sums);
        else if (job.act_format == MOEBIT_FORMAT_MXFP8)
            requantize<MOEBIT_FORMAT_MXFP8>(job, 1, exchange, sums);
        else
            requantize<MOEBIT_FORMAT_BF16>(job, 1, exchange, sums);
    }
};

template <bool biased, int count>
__device__ __forceinline__ void store_rows(const moebit_down_job &down, int expert,
                                           const batch<count> &sums)
{
    const int col = sums.unit * unit_rows + lane_index() / 4 * 4;
    const bool inside = col < down.cols;
    float bias[4];
#pragma unroll
    for (int k = 0; k < 4; k++)
        bias[k] = biased && inside ? bias_at(down.bias, expert * down.cols + col + k) : -0.0f;
    uint16_t *out = static_cast<uint16_t *>(down.out.data) + col;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const auto value = [&](int k) { return sums.at[k / 2][k % 2][i] + bias[k]; };
        const int row = sums.row(i);
        store_if(row >= 0 && inside,
                 reinterpret_cast<uint2 *>(out + uint64_t{static_cast<unsigned>(row)} *
                                                     static_cast<unsigned>(down.out.stride)),
                 uint2{bf16_pair(value(0), value(1)), bf16_pair(value(2), value(3))});
    }
}

/* Made before the multiplication, so that what it loads has arrived by the end. Sums are in the
 * instruction's order: sums[strip][4 j + 2 half + c] is for route 8 j + 2 (lane % 4) + c of n. */
template <typename Requantizer, int n> class unit_epilogue
{
    static constexpr int batches = (n + MOEBIT_WARP - 1) / MOEBIT_WARP;
    static constexpr int count = n < MOEBIT_WARP ? n / 4 : lane_routes;

    const experts_job &job;
    const int phase, expert, unit;
    int lane_rows[batches];
    float scales[unit_strips] = {1, 1};
    float encode = 1;

    template <typename Finish>
    __device__ __forceinline__ void each_batch(const float (&sums)[unit_strips][n / 2],
                                               Finish finish) const
    {
#pragma unroll 1
        for (int index = 0; index < batches;
             index++) { /* not unrolled: the code would crowd its cache */
            batch<count> next = {{}, -1, unit};
#pragma unroll
            for (int known = 0; known < batches; known++) {
                if (index != known)
                    continue;
                next.lane_row = lane_rows[known];
#pragma unroll
                for (int k = 0; k < 4 * count && 16 * known + k / 2 < n / 2; k++) {
                    const int strip = k % 2, at = k / 2;
                    next.at[strip][at / 2 % 2][at / 4 * 2 + at % 2] =
                        sums[strip][16 * known + at] * scales[strip];
                }
            }
            finish(next);
        }
    }

    __device__ __forceinline__ void finish_first_phase(batch<count> &sums, float *exchange) const
    {
        if (job.plain_activation)
            activate<MOEBIT_ACTIVATION_SILU, true>(job, expert, sums);
        else if (job.activate.rule.kind == MOEBIT_ACTIVATION_SITU)
            activate<MOEBIT_ACTIVATION_SITU, false>(job, expert, sums);
        else
            activate<MOEBIT_ACTIVATION_SWIGLU_OAI, false>(job, expert, sums);

        Requantizer::store(job, encode, exchange, sums);
    }

  public:
    __device__ __forceinline__ unit_epilogue(const experts_job &whole, const tile &work,
                                             int unit_index)
        : job(whole), phase(work.phase), expert(work.expert), unit(unit_index)
    {
#pragma unroll
        for (int index = 0; index < batches; index++) {
            const int route = index * MOEBIT_WARP + lane_index();
            lane_rows[index] = route < work.routes ? tile_route(job, work, route) : -1;
        }
        if (job.fused) {
            const moebit_expert_scales *folded = job.gate_up.routes.scales + expert;
            scales[0] = __ldg(phase == 0 ? &folded->gate.scale : &folded->down.scale);
            scales[1] = __ldg(phase == 0 ? &folded->up.scale : &folded->down.scale);
            encode = __ldg(&folded->h_encode);
        }
    }

    __device__ __forceinline__ void finish(const float (&sums)[unit_strips][n / 2],
                                           float *exchange) const
    {
        if (!job.fused) {
            each_batch(sums, [&](batch<count> &next) { store_sums(job, next); });
        } else if (phase == 0) {
            if (unit * strip_rows < job.phases[1].depth)
                each_batch(sums, [&](batch<count> &next) { finish_first_phase(next, exchange); });
        } else {
            each_batch(sums, [&](batch<count> &next) {
                if (job.down.out_rows && next.lane_row >= 0)
                    next.lane_row = job.down.out_rows[next.lane_row];
                if (job.down.bias)
                    store_rows<true>(job.down, expert, next);
                else
                    store_rows<false>(job.down, expert, next);
            });
        }
    }
};

} // namespace moebit

#endif
