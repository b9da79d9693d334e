#include "cuda/prologue.cuh"

#include "cuda/blackwell/blackwell.cuh"
#include "cuda/quantize.cuh"
#include "cuda/route.cuh"
#include "cuda/row_scales.cuh"
#include "ref/slots.h"

#include <tuple>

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

    moebit_quantize_job quantize;
    moebit_operand tokens; /* what the experts kernel reads */
    int vectors;
    unsigned row_blocks;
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
    if (expert >= 0 && job.order)
        job.order[int64_t{expert} * job.capacity +
                  atomicAdd(&job.counts[expert * count_stride], 1)] =
            static_cast<int32_t>(token * job.slots.cols + slot);
}

/* A kernel's first pass through its code runs at the speed of memory, so for few tokens it pays to
 * compile the commonest router with no choice left. */
static __host__ __device__ moebit_route_job as_renormalize(moebit_route_job job)
{
    job.score = MOEBIT_SCORE_LOGIT;
    job.weight_rule = MOEBIT_WEIGHT_SOFTMAX;
    job.exp = job.division = MOEBIT_ACCURACY_APPROX;
    job.softmax = MOEBIT_SOFTMAX_DIVIDE;
    job.sum_order = MOEBIT_SUM_ORDER_BUTTERFLY;
    job.logit_scale = 1;
    job.logit_softcap = 0;
    job.groups = 1;
    job.bf16_logits = false;
    job.gate_bias.dtype = job.routing_bias.dtype = MOEBIT_DTYPE_NONE;
    job.expert_scale.dtype = job.hash_table.dtype = MOEBIT_DTYPE_NONE;
    return job;
}

static bool is_renormalize(const moebit_route_job &job)
{
    const auto choices = [](const moebit_route_job &of) {
        return std::make_tuple(of.score, of.weight_rule, of.exp, of.division, of.softmax,
                               of.sum_order, of.logit_scale, of.logit_softcap, of.groups,
                               of.bf16_logits, of.gate_bias.dtype, of.routing_bias.dtype,
                               of.expert_scale.dtype, of.hash_table.dtype);
    };
    return choices(job) == choices(as_renormalize(job));
}

template <router kind>
static __device__ void route_and_enlist(const prologue_job &job, int64_t token, int rehearsed)
{
    extern __shared__ float scratch[];
    const moebit_slots_job *slots = &job.slots;
    if constexpr (kind != router::given) {
        const moebit_route_job route = kind == router::any ? job.route : as_renormalize(job.route);
        route_token(
            &route, token, scratch + threadIdx.x / MOEBIT_WARP * moebit_route_scratch(&route),
            [&](int slot, int id, float weight) {
                enlist(job, token, slot, moebit_slots_put(slots, token, slot, id, weight));
            },
            rehearsed);
    }
#pragma unroll 1
    for (int slot = (kind == router::given ? 0 : slots->top_k) + lane_index();
         rehearsed < 0 && slot < slots->cols; slot += MOEBIT_WARP) {
        moebit_slots_at(slots, token, slot);
        enlist(job, token, slot, slots->route_experts[token * slots->cols + slot]);
    }
}

/* The whole warp calls this. */
template <moebit_format format, bool fp16>
static __device__ void quantize_token(const prologue_job &job, float encode, int64_t row, int index,
                                      uint4 bits)
{
    constexpr bool fp8_block = format == MOEBIT_FORMAT_FP8_BLOCK;
    constexpr int lanes = (fp8_block                       ? MOEBIT_FP8_BLOCK
                           : format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_NVFP4_BLOCK
                                                           : MOEBIT_MX_BLOCK) /
                          vector_size;
    const vector x = fp16 ? unpack_f16(bits) : unpack_bf16(bits);
    const float amax = largest_of_lanes<lanes>(fp16 ? vector_amax(x) : vector_amax(bits));
    if (index >= job.vectors)
        return;
    uint8_t *out = job.tokens.data + row * job.tokens.data_stride;
    if constexpr (fp8_block) {
        const float scale = fp8_block_scale(amax);
        reinterpret_cast<uint2 *>(out)[index] = divided_fp8_codes(x, scale, amax);
        if (index % lanes == 0)
            static_cast<float *>(job.tokens.scales)[row * job.tokens.scale_stride + index / lanes] =
                scale;
    } else if constexpr (format == MOEBIT_FORMAT_FP8_TENSOR) {
        reinterpret_cast<uint2 *>(out)[index] =
            fp8_codes(x, [&](float value) { return value * encode; });
    } else {
        reinterpret_cast<uint4 *>(out)[index] = wide_vector<format>(x, amax, encode, job.gain);
    }
}

template <moebit_format format, bool fp16>
static __device__ void quantize_rows(const prologue_job &job, unsigned block)
{
    const int index = static_cast<int>(block % job.row_blocks * prologue_threads + threadIdx.x);
    const int64_t first_row = int64_t{block / job.row_blocks} * rows_in_flight;
    const bool inside = index < job.vectors;
    uint4 bits[rows_in_flight] = {};
#pragma unroll
    for (int i = 0; i < rows_in_flight; i++)
        if (inside && first_row + i < job.slots.rows)
            bits[i] = __ldcs(vector_at(job.quantize.source.x, first_row + i, index));
    const float encode = *job.quantize.encode;
#pragma unroll
    for (int i = 0; i < rows_in_flight && first_row + i < job.slots.rows; i++)
        quantize_token<format, fp16>(job, encode, first_row + i, index, bits[i]);
}

/* A block has the row, and reads it twice. */
template <typename Row, bool fp16>
static __device__ void quantize_whole_row(const prologue_job &job, int64_t row)
{
    __shared__ float of_warps[prologue_warps];
    const auto load = [&](int index) {
        const uint4 bits = *vector_at(job.quantize.source.x, row, min(index, job.vectors - 1));
        return fp16 ? unpack_f16(bits) : unpack_bf16(bits);
    };
    const int thread = static_cast<int>(threadIdx.x);
    float amax = 0;
#pragma unroll 1
    for (int first = 0; first < job.vectors; first += rows_in_flight * prologue_threads)
#pragma unroll
        for (int i = 0; i < rows_in_flight; i++)
            amax = fmaxf(amax, vector_amax(load(first + i * prologue_threads + thread)));
    amax = warp_max(amax);
    if (lane_index() == 0)
        of_warps[thread / MOEBIT_WARP] = amax;
    __syncthreads();
    const Row how(job.quantize,
                  largest_of_lanes<prologue_warps>(of_warps[thread % prologue_warps]));
    if (thread == 0)
        job.quantize.token_scale[row] = how.scale;
#pragma unroll 1
    for (int first = 0; first < job.vectors; first += prologue_threads)
        how.store(first + thread < job.vectors, job.tokens.data + row * job.tokens.data_stride,
                  first + thread, load(first + thread));
}

template <bool fp16> static __device__ void quantize_rows(const prologue_job &job, unsigned block)
{
    if (job.quantize.out.format == MOEBIT_FORMAT_FP8_TOKEN)
        quantize_whole_row<fp8_row, fp16>(job, block);
    else if (job.quantize.per_token_base != 0)
        quantize_whole_row<nvfp4_row, fp16>(job, block);
    else if (job.quantize.out.format == MOEBIT_FORMAT_NVFP4)
        quantize_rows<MOEBIT_FORMAT_NVFP4, fp16>(job, block);
    else if (job.quantize.out.format == MOEBIT_FORMAT_MXFP8)
        quantize_rows<MOEBIT_FORMAT_MXFP8, fp16>(job, block);
    else if (job.quantize.out.format == MOEBIT_FORMAT_MXFP4)
        quantize_rows<MOEBIT_FORMAT_MXFP4, fp16>(job, block);
    else if (job.quantize.out.format == MOEBIT_FORMAT_FP8_TENSOR)
        quantize_rows<MOEBIT_FORMAT_FP8_TENSOR, fp16>(job, block);
    else
        quantize_rows<MOEBIT_FORMAT_FP8_BLOCK, fp16>(job, block);
}

template <router kind, bool fp16>
static __global__ void __launch_bounds__(prologue_threads)
    prologue_kernel(const __grid_constant__ prologue_job job)
{
    let_next_kernel_start();
    if (blockIdx.x >= job.route_blocks) {
        quantize_rows<fp16>(job, blockIdx.x - job.route_blocks);
        return;
    }
    if (kind != router::renormalize && moebit_has(job.route.routing_bias)) {
        const moebit_view bias = job.route.routing_bias;
        const int bytes = job.route.experts * (bias.dtype == MOEBIT_DTYPE_F32 ? 4 : 2);
        prefetch_to_l1(static_cast<const uint8_t *>(bias.data) +
                       min(32 * static_cast<int>(threadIdx.x), bytes - 1));
    }
    if (blockIdx.x == 0) /* so that the atomics do not wait for memory */
#pragma unroll 1
        for (int e = threadIdx.x; e < job.experts; e += prologue_threads) {
            prefetch_to_l2(&job.counts[e * count_stride]);
            job.first_phase_done[e] = 0;
        }
    const int64_t token = grid_thread() / MOEBIT_WARP;
    /* The warps after the last token's fetch the router's code, a step each. */
    const int step = token < job.slots.rows ? -1 : static_cast<int>(token - job.slots.rows);
    if (step < 0)
        wait_for_previous_kernel(); /* the gate, if there is one */
    if (step < route_steps)
        route_and_enlist<kind>(job, step < 0 ? token : 0, step);
}

template <bool fp16> static auto kernel_for(router kind)
{
    return kind == router::given         ? prologue_kernel<router::given, fp16>
           : kind == router::renormalize ? prologue_kernel<router::renormalize, fp16>
                                         : prologue_kernel<router::any, fp16>;
}

bool has_fused_quantizer(const moebit_context *context, const moebit_quantize_job &job,
                         const moebit_gemm_job &gemm)
{
    const moebit_format format = job.out.format;
    const gemm_method method = method_of(context, gemm);
    if (moebit_scales_whole_rows(&job) && blackwell::serves(context, gemm.b))
        return false;
    if (method == gemm_method::fp8 && format == MOEBIT_FORMAT_FP8_TOKEN)
        return job.recipe == MOEBIT_RECIPE_VLLM || job.recipe == MOEBIT_RECIPE_FLASHINFER;
    if (method == gemm_method::fp8)
        return (format == MOEBIT_FORMAT_FP8_TENSOR && job.recipe != MOEBIT_RECIPE_TORCHAO) ||
               (format == MOEBIT_FORMAT_FP8_BLOCK && job.recipe == MOEBIT_RECIPE_VLLM &&
                job.scale_type == MOEBIT_SCALE_TYPE_F32);
    const bool paired =
        format == MOEBIT_FORMAT_MXFP8 || (moebit_is_fp4(format) && gemm.b.plain.format == format);
    return (method == gemm_method::wide || method == gemm_method::native) &&
           (format == MOEBIT_FORMAT_BF16 || (paired && job.recipe == MOEBIT_RECIPE_FLASHINFER));
}

void run_prologue(moebit_context *context, const moebit_layer &layer, experts_job *experts,
                  const made_tokens *made)
{
    prologue_job job = {};
    job.route = layer.route;
    job.slots = layer.slots;
    job.route_blocks =
        static_cast<unsigned>(moebit_ceil_div(layer.slots.rows + route_steps, prologue_warps));
    job.counts = experts->counters->routes;
    job.capacity = experts->capacity;
    job.experts = experts->experts;
    if (layer.slots.rows > 1 || job.capacity > MOEBIT_WARP)
        experts->order = job.order = take<int32_t>(context, int64_t{job.experts} * job.capacity);
    experts->first_phase_done = job.first_phase_done = take<int>(context, job.experts);

    launch_shape shape = {
        job.route_blocks, prologue_threads,
        layer.routed ? prologue_warps * moebit_route_scratch(&layer.route) * sizeof(float) : 0};
    if (made) {
        job.quantize = layer.quantize;
        job.quantize.token_scale = made->row_scales;
        job.tokens = made->tokens;
        job.vectors = static_cast<int>(layer.quantize.width / vector_size);
        job.row_blocks = static_cast<unsigned>(moebit_ceil_div(job.vectors, prologue_threads));
        job.gain = token_gain(layer.gemm1.b.plain.format, job.quantize.out.format);
        shape.blocks += moebit_scales_whole_rows(&layer.quantize)
                            ? layer.slots.rows
                            : job.row_blocks * moebit_ceil_div(layer.slots.rows, rows_in_flight);
    }
    router kind = router::given;
    if (shape.shared_bytes > most_route_scratch) {
        route(context, &layer.route);
        shape.shared_bytes = 0;
    } else if (layer.routed) {
        kind = is_renormalize(layer.route) ? router::renormalize : router::any;
    }
    const auto kernel = job.quantize.source.x.dtype == MOEBIT_DTYPE_F16 ? kernel_for<true>(kind)
                                                                        : kernel_for<false>(kind);
    shape.overlaps = state_of(context)->after_gate;
    launch(context, kernel, shape, job);
}

} // namespace moebit
