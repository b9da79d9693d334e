/* The fused layer: one kernel routes the tokens and makes them wide, and the next runs both GEMMs.
 */
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/quantize.cuh"
#include "cuda/route.cuh"
#include "cuda/tiled/job.cuh"
#include "ref/slots.h"

namespace moebit
{

constexpr int prologue_threads = 128;
constexpr int prologue_warps = prologue_threads / MOEBIT_WARP;
constexpr int rows_in_flight = 4;
constexpr size_t most_route_scratch = 40 * 1024;

struct prologue_job {
    moebit_route_job route;
    moebit_slots_job slots;
    unsigned route_blocks; /* the first ones; the rest quantize */

    int *counts;
    int32_t *order;
    int capacity;
    int *first_phase_done;
    int experts;

    moebit_view x;
    moebit_operand tokens; /* what the experts kernel reads */
    int vectors;
    unsigned row_blocks;
    moebit_format format;
    const float *encode;
    float gain;
};

enum class router {
    given,
    renormalize,
    any
};

/* Where a route lands in its expert's list changes no result, so atomics may decide it. */
static __device__ void enlist(const prologue_job &job, int64_t token, int slot, int expert)
{
    if (expert >= 0)
        job.order[int64_t{expert} * job.capacity +
                  atomicAdd(&job.counts[expert * count_stride], 1)] =
            static_cast<int32_t>(token * job.slots.cols + slot);
}

/* The hopper preset's commonest router. A kernel's first pass through its code runs at the speed
 * of memory, so for few tokens it pays to compile this one without the other options. */
static __host__ __device__ moebit_route_job as_renormalize(moebit_route_job job)
{
    job.score = MOEBIT_SCORE_LOGIT;
    job.weight_rule = MOEBIT_WEIGHT_SOFTMAX;
    job.exp = job.division = MOEBIT_ACCURACY_APPROX;
    job.softmax = MOEBIT_SOFTMAX_DIVIDE;
    job.sum_order = MOEBIT_SUM_ORDER_BUTTERFLY;
    job.groups = 1;
    job.bf16_logits = false;
    job.logit_scale = 1;
    job.logit_softcap = 0;
    job.gate_bias.dtype = job.routing_bias.dtype = MOEBIT_DTYPE_NONE;
    job.expert_scale.dtype = job.hash_table.dtype = MOEBIT_DTYPE_NONE;
    return job;
}

static bool is_renormalize(const moebit_route_job &job)
{
    const moebit_route_job plain = as_renormalize(job);
    return job.score == plain.score && job.weight_rule == plain.weight_rule &&
           job.exp == plain.exp && job.division == plain.division && job.softmax == plain.softmax &&
           job.sum_order == plain.sum_order && job.groups == 1 && !job.bf16_logits &&
           !moebit_has(job.gate_bias) && !moebit_has(job.routing_bias) && job.logit_scale == 1 &&
           job.logit_softcap == 0 && !moebit_has(job.expert_scale) && !moebit_has(job.hash_table);
}

template <router kind>
static __device__ void route_and_enlist(const prologue_job &job, int64_t token)
{
    extern __shared__ float scratch[];
    const moebit_slots_job *slots = &job.slots;
    if constexpr (kind != router::given) {
        const moebit_route_job route =
            kind == router::renormalize ? as_renormalize(job.route) : job.route;
        route_token(&route, token,
                    scratch + threadIdx.x / MOEBIT_WARP * moebit_route_scratch(&route),
                    [&](int slot, int id, float weight) {
                        enlist(job, token, slot, moebit_slots_put(slots, token, slot, id, weight));
                    });
    }
#pragma unroll 1
    for (int slot = (kind == router::given ? 0 : slots->top_k) + lane_index(); slot < slots->cols;
         slot += MOEBIT_WARP) {
        moebit_slots_at(slots, token, slot);
        enlist(job, token, slot, slots->route_experts[token * slots->cols + slot]);
    }
}

/* The whole warp calls this. */
template <moebit_format format>
static __device__ void quantize_token(const prologue_job &job, float encode, int64_t row, int index,
                                      uint4 bits)
{
    constexpr bool fp8_block = format == MOEBIT_FORMAT_FP8_BLOCK;
    constexpr int lanes = (fp8_block                       ? MOEBIT_FP8_BLOCK
                           : format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_NVFP4_BLOCK
                                                           : MOEBIT_MX_BLOCK) /
                          vector_size;
    const float amax = block_amax<lanes>(bits);
    const vector x = unpack_bf16(bits);
    if (index >= job.vectors)
        return;
    uint8_t *out = job.tokens.data + row * job.tokens.data_stride;
    if constexpr (fp8_block) {
        const float scale = fp8_block_scale(amax);
        const auto pair = [&](int k) {
            return fp8_block_codes(x.at[2 * k], x.at[2 * k + 1], scale);
        };
        reinterpret_cast<uint2 *>(out)[index] = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
        if (index % lanes == 0)
            static_cast<float *>(job.tokens.scales)[row * job.tokens.scale_stride + index / lanes] =
                scale;
    } else {
        const wide_scale scale = wide_scale_of<format>(amax, encode, job.gain);
        const auto pair = [&](int k) {
            return wide_pair<format>(x.at[2 * k], x.at[2 * k + 1], scale);
        };
        reinterpret_cast<uint4 *>(out)[index] = {pair(0), pair(1), pair(2), pair(3)};
    }
}

template <moebit_format format>
static __device__ void quantize_rows(const prologue_job &job, unsigned block)
{

    const int index = static_cast<int>(block % job.row_blocks * prologue_threads + threadIdx.x);
    const int64_t first_row = int64_t{block / job.row_blocks} * rows_in_flight;
    const bool inside = index < job.vectors;
    uint4 bits[rows_in_flight] = {};
#pragma unroll
    for (int i = 0; i < rows_in_flight; i++)
        if (inside && first_row + i < job.slots.rows)
            bits[i] = __ldcs(vector_at(job.x, first_row + i, index));
    const float encode = *job.encode;
#pragma unroll
    for (int i = 0; i < rows_in_flight && first_row + i < job.slots.rows; i++)
        quantize_token<format>(job, encode, first_row + i, index, bits[i]);
}

template <router kind>
static __global__ void __launch_bounds__(prologue_threads)
    prologue_kernel(const __grid_constant__ prologue_job job)
{
    let_next_kernel_start();
    if (blockIdx.x >= job.route_blocks) {
        const unsigned block = blockIdx.x - job.route_blocks;
        if (job.format == MOEBIT_FORMAT_NVFP4)
            quantize_rows<MOEBIT_FORMAT_NVFP4>(job, block);
        else if (job.format == MOEBIT_FORMAT_MXFP8)
            quantize_rows<MOEBIT_FORMAT_MXFP8>(job, block);
        else
            quantize_rows<MOEBIT_FORMAT_FP8_BLOCK>(job, block);
        return;
    }
    if (blockIdx.x == 0) /* so that the atomics do not wait for memory */
#pragma unroll 1
        for (int e = threadIdx.x; e < job.experts; e += prologue_threads) {
            prefetch_to_l2(&job.counts[e * count_stride]);
            job.first_phase_done[e] = 0;
        }
    const int64_t token = grid_thread() / MOEBIT_WARP;
    if (token < job.slots.rows)
        route_and_enlist<kind>(job, token);
}

static bool has_fused_quantizer(const moebit_quantize_job &job, moebit_format weights)
{
    const moebit_format format = job.out.format;
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        return job.recipe == MOEBIT_RECIPE_VLLM && job.scale_type == MOEBIT_SCALE_TYPE_F32;
    const bool paired =
        format == MOEBIT_FORMAT_MXFP8 || (format == MOEBIT_FORMAT_NVFP4 && weights == format);
    return format == MOEBIT_FORMAT_BF16 ||
           (paired && job.recipe == MOEBIT_RECIPE_FLASHINFER && job.per_token_base == 0);
}

static bool can_fuse(const moebit_context *context, const moebit_layer &layer)
{
    const moebit_activation_rule &rule = layer.activate.rule;
    const moebit_format weights = layer.gemm1.b.plain.format;
    const bool swiglu =
        rule.kind == MOEBIT_ACTIVATION_SILU || rule.kind == MOEBIT_ACTIVATION_SWIGLU_OAI;
    const bool activation =
        (swiglu || (rule.kind == MOEBIT_ACTIVATION_SITU && rule.tanh == MOEBIT_TANH_SIGMOID)) &&
        rule.form == MOEBIT_ACTIVATION_FORM_CUTEDSL && rule.sigmoid == MOEBIT_SIGMOID_EX2_RCP;
    const bool tokens =
        layer.quantized ||
        (has_fused_quantizer(layer.quantize, weights) && is_aligned_bf16(layer.quantize.source.x) &&
         layer.quantize.source.x.stride <= INT32_MAX / 2 && !layer.quantize.source.route_weights);
    return runs_on_tensor_cores(context, layer.gemm1) &&
           runs_on_tensor_cores(context, layer.gemm2) && activation && tokens &&
           !layer.folded_raw && has_fused_quantizer(layer.requantize, weights) &&
           !layer.gate_up.weighted && !layer.activate.weighted && !layer.gate_up.channel_scale &&
           !layer.gate_up.bf16 && !rule.bf16_gate && !layer.down.weighted &&
           layer.down.weight_at == MOEBIT_ROUTER_WEIGHT_AT_SUM && !layer.down.saturates &&
           layer.down.scale_order == MOEBIT_SCALE_ORDER_TOGETHER &&
           is_aligned_bf16(layer.down.out) && layer.down.out.stride <= INT32_MAX;
}

/* Returns the first GEMM's phase. Tokens that are BF16 already are read where they lie. */
static gemm_phase plan_tokens(moebit_context *context, const moebit_layer &layer, prologue_job *job,
                              int64_t *blocks)
{
    const int64_t hidden = layer.gemm1.plan.depth;
    const moebit_view x = layer.quantize.source.x;
    if (layer.quantized)
        return describe_phase(layer.gemm1, tokens_for(context, layer.gemm1));
    if (blackwell::serves(context, layer.gemm1.b))
        return describe_phase(layer.gemm1, blackwell::quantize_tokens(context, layer.quantize));
    job->format = layer.quantize.out.format;
    if (job->format == MOEBIT_FORMAT_BF16)
        return describe_phase(layer.gemm1,
                              {job->format, MOEBIT_SCALE_LAYOUT_LINEAR, 1,
                               static_cast<uint8_t *>(x.data), 2 * x.stride, nullptr, 0});
    job->x = x;
    job->tokens = take_tokens(context, job->format, layer.slots.rows, hidden);
    job->vectors = static_cast<int>(hidden / vector_size);
    job->row_blocks = static_cast<unsigned>(moebit_ceil_div(job->vectors, prologue_threads));

    job->encode = layer.quantize.encode;
    job->gain = token_gain(layer.gemm1.b.plain.format, layer.quantize.out.format);
    *blocks += job->row_blocks * moebit_ceil_div(layer.slots.rows, rows_in_flight);
    return describe_phase(layer.gemm1, job->tokens);
}

static void run_prologue(moebit_context *context, const moebit_layer &layer,
                         const prologue_job &job, int64_t blocks)
{
    launch_shape shape = {
        blocks, prologue_threads,
        layer.routed ? prologue_warps * moebit_route_scratch(&layer.route) * sizeof(float) : 0};
    auto kernel = prologue_kernel<router::given>;
    if (shape.shared_bytes > most_route_scratch) {
        route(context, &layer.route);
        shape.shared_bytes = 0;
    } else if (layer.routed) {
        kernel = is_renormalize(layer.route) ? prologue_kernel<router::renormalize>
                                             : prologue_kernel<router::any>;
    }
    launch(context, kernel, shape, job);
}

bool fused_layer(moebit_context *context, const moebit_layer *layer)
{
    if (!can_fuse(context, *layer))
        return false;
    const int64_t routes = layer->gemm1.routes, intermediate = layer->gemm2.plan.depth;
    experts_job job = {};
    job.fused = true;
    job.experts = static_cast<int>(layer->gemm1.b.experts);
    job.counters = state_of(context)->counters;
    job.capacity = static_cast<int>(routes);
    job.gate_up = layer->gate_up;
    job.activate = layer->activate;
    job.plain_activation = job.activate.rule.kind == MOEBIT_ACTIVATION_SILU && !layer->clamps &&
                           !job.gate_up.bias && !job.activate.bf16;
    job.act_format = layer->requantize.out.format;
    const moebit_operand h = (blackwell::serves(context, layer->gemm2.b)
                                  ? blackwell::take_tokens
                                  : take_tokens)(context, job.act_format, routes, intermediate);
    job.h = h.data;
    job.h_scales = static_cast<float *>(h.scales);
    job.first_phase_done = take<int>(context, job.experts);
    job.down = layer->down;

    prologue_job prologue = {};
    prologue.route = layer->route;
    prologue.slots = layer->slots;
    prologue.route_blocks =
        static_cast<unsigned>(moebit_ceil_div(layer->slots.rows, prologue_warps));
    prologue.counts = job.counters->routes;
    job.order = prologue.order = take<int32_t>(context, job.experts * routes);
    prologue.capacity = job.capacity;
    prologue.first_phase_done = job.first_phase_done;
    prologue.experts = job.experts;

    int64_t blocks = prologue.route_blocks;
    job.phases[0] = plan_tokens(context, *layer, &prologue, &blocks);
    job.phases[1] = describe_phase(layer->gemm2, h);
    if (job.down.clears && moebit_running(context))
        context->backend.fill(context, job.down.out.data, 0, 2 * job.down.cols, routes,
                              2 * job.down.out.stride);
    run_prologue(context, *layer, prologue, blocks);
    run_experts(context, job, layer->gemm1.b.plain.format,
                {routes, routes / moebit_most(layer->slots.num_experts, 1)});
    state_of(context)->after_experts = true;
    return true;
}

} // namespace moebit
