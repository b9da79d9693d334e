#include "cuda/prologue.cuh"

#include "cuda/quantize.cuh"
#include "cuda/route.cuh"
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
    int router;            /* its index in known_routers */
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
    known, /* one of known_routers */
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

/* A kernel's first pass through its code runs at the speed of memory, so for few tokens it pays to
 * compile the common routers without the other options. */
struct known_router {
    moebit_score score;
    moebit_weight_rule weight_rule;
    moebit_accuracy accuracy; /* of exp and of division */
    moebit_router_sigmoid sigmoid;

    __host__ __device__ constexpr bool has_sigmoid() const
    {
        return score == MOEBIT_SCORE_SIGMOID || weight_rule == MOEBIT_WEIGHT_SIGMOID;
    }

    bool is(const moebit_route_job &job) const
    {
        return job.score == score && job.weight_rule == weight_rule && job.exp == accuracy &&
               job.division == accuracy && (!has_sigmoid() || job.sigmoid == sigmoid) &&
               job.logit_scale == 1 && job.logit_softcap == 0 && !moebit_has(job.gate_bias) &&
               !moebit_has(job.expert_scale) && !moebit_has(job.hash_table);
    }

    __device__ moebit_route_job fold_into(moebit_route_job job) const
    {
        job.score = score;
        job.weight_rule = weight_rule;
        job.exp = job.division = accuracy;
        job.sigmoid = sigmoid;
        job.logit_scale = 1;
        job.logit_softcap = 0;
        job.gate_bias.dtype = job.expert_scale.dtype = job.hash_table.dtype = MOEBIT_DTYPE_NONE;
        return job;
    }
};

#define ROUTER(score, rule, accuracy, sigmoid)                                  \
    {                                                                           \
        MOEBIT_SCORE_##score, MOEBIT_WEIGHT_##rule, MOEBIT_ACCURACY_##accuracy, \
            MOEBIT_ROUTER_SIGMOID_##sigmoid                                     \
    }
constexpr known_router known_routers[] = {
    ROUTER(LOGIT, SOFTMAX, APPROX, EXP),      ROUTER(LOGIT, SOFTMAX, EXACT, EXP),
    ROUTER(LOGIT, SIGMOID, APPROX, EXP),      ROUTER(SOFTMAX, SCORE, APPROX, EXP),
    ROUTER(SOFTMAX, NORMALIZED, APPROX, EXP), ROUTER(SOFTMAX, NORMALIZED, EXACT, EXP),
    ROUTER(SIGMOID, NORMALIZED, APPROX, EXP), ROUTER(SIGMOID, NORMALIZED, APPROX, TANH_APPROX),
    ROUTER(SIGMOID, NORMALIZED, EXACT, EXP),  ROUTER(SIGMOID, FLOORED_SUM, APPROX, EXP),
};
constexpr int known_router_count = sizeof known_routers / sizeof *known_routers;

/* The commonest of all is the first, with no choice left. */
static bool is_renormalize(const moebit_route_job &job)
{
    return known_routers[0].is(job) && job.softmax == MOEBIT_SOFTMAX_DIVIDE &&
           job.sum_order == MOEBIT_SUM_ORDER_BUTTERFLY && job.groups == 1 && !job.bf16_logits &&
           !moebit_has(job.routing_bias);
}

static __device__ moebit_route_job as_renormalize(moebit_route_job job)
{
    constexpr known_router first = known_routers[0];
    job.softmax = MOEBIT_SOFTMAX_DIVIDE;
    job.sum_order = MOEBIT_SUM_ORDER_BUTTERFLY;
    job.groups = 1;
    job.bf16_logits = false;
    job.routing_bias.dtype = MOEBIT_DTYPE_NONE;
    return first.fold_into(job);
}

template <router kind>
static __device__ void route_and_enlist(const prologue_job &job, int64_t token)
{
    extern __shared__ float scratch[];
    const moebit_slots_job *slots = &job.slots;
    const auto run = [&](const moebit_route_job &route) {
        route_token(&route, token,
                    scratch + threadIdx.x / MOEBIT_WARP * moebit_route_scratch(&route),
                    [&](int slot, int id, float weight) {
                        enlist(job, token, slot, moebit_slots_put(slots, token, slot, id, weight));
                    });
    };
    if constexpr (kind == router::renormalize)
        run(as_renormalize(job.route));
    else if constexpr (kind == router::any)
        run(job.route);
    else if constexpr (kind == router::known)
        with_known_index<0, known_router_count>(job.router, [&](auto index) {
            constexpr known_router known = known_routers[decltype(index)::value];
            run(known.fold_into(job.route));
        });
#pragma unroll 1
    for (int slot = (kind == router::given ? 0 : slots->top_k) + lane_index(); slot < slots->cols;
         slot += MOEBIT_WARP) {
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
        const auto pair = [&](int k) {
            return fp8_block_codes(x.at[2 * k], x.at[2 * k + 1], scale);
        };
        reinterpret_cast<uint2 *>(out)[index] = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
        if (index % lanes == 0)
            static_cast<float *>(job.tokens.scales)[row * job.tokens.scale_stride + index / lanes] =
                scale;
    } else if constexpr (format == MOEBIT_FORMAT_FP8_TENSOR) {
        const auto pair = [&](int k) {
            return uint32_t{clamped_fp8_codes(x.at[2 * k] * encode, x.at[2 * k + 1] * encode)};
        };
        reinterpret_cast<uint2 *>(out)[index] = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
    } else {
        const wide_scale scale = wide_scale_of<format>(amax, encode, job.gain);
        const auto pair = [&](int k) {
            return wide_pair<format>(x.at[2 * k], x.at[2 * k + 1], scale);
        };
        reinterpret_cast<uint4 *>(out)[index] = {pair(0), pair(1), pair(2), pair(3)};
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
            bits[i] = __ldcs(vector_at(job.x, first_row + i, index));
    const float encode = *job.encode;
#pragma unroll
    for (int i = 0; i < rows_in_flight && first_row + i < job.slots.rows; i++)
        quantize_token<format, fp16>(job, encode, first_row + i, index, bits[i]);
}

template <bool fp16> static __device__ void quantize_rows(const prologue_job &job, unsigned block)
{
    if (job.format == MOEBIT_FORMAT_NVFP4)
        quantize_rows<MOEBIT_FORMAT_NVFP4, fp16>(job, block);
    else if (job.format == MOEBIT_FORMAT_MXFP8)
        quantize_rows<MOEBIT_FORMAT_MXFP8, fp16>(job, block);
    else if (job.format == MOEBIT_FORMAT_MXFP4)
        quantize_rows<MOEBIT_FORMAT_MXFP4, fp16>(job, block);
    else if (job.format == MOEBIT_FORMAT_FP8_TENSOR)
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
    wait_for_previous_kernel(); /* the gate, if there is one */
    if (token < job.slots.rows)
        route_and_enlist<kind>(job, token);
}

template <bool fp16> static auto kernel_for(router kind)
{
    return kind == router::given         ? prologue_kernel<router::given, fp16>
           : kind == router::renormalize ? prologue_kernel<router::renormalize, fp16>
           : kind == router::known       ? prologue_kernel<router::known, fp16>
                                         : prologue_kernel<router::any, fp16>;
}

bool has_fused_quantizer(const moebit_context *context, const moebit_quantize_job &job,
                         const moebit_gemm_job &gemm)
{
    const moebit_format format = job.out.format;
    const gemm_method method = method_of(context, gemm);
    if (method == gemm_method::fp8)
        return format == MOEBIT_FORMAT_FP8_TENSOR ||
               (format == MOEBIT_FORMAT_FP8_BLOCK && job.recipe == MOEBIT_RECIPE_VLLM &&
                job.scale_type == MOEBIT_SCALE_TYPE_F32);
    const bool paired =
        format == MOEBIT_FORMAT_MXFP8 || (moebit_is_fp4(format) && gemm.b.plain.format == format);
    return (method == gemm_method::wide || method == gemm_method::native) &&
           (format == MOEBIT_FORMAT_BF16 ||
            (paired && job.recipe == MOEBIT_RECIPE_FLASHINFER && job.per_token_base == 0));
}

void run_prologue(moebit_context *context, const moebit_layer &layer, experts_job *experts,
                  const moebit_operand *tokens)
{
    prologue_job job = {};
    job.route = layer.route;
    job.slots = layer.slots;
    job.route_blocks = static_cast<unsigned>(moebit_ceil_div(layer.slots.rows, prologue_warps));
    job.counts = experts->counters->routes;
    job.capacity = experts->capacity;
    job.experts = experts->experts;
    experts->order = job.order = take<int32_t>(context, int64_t{job.experts} * job.capacity);
    experts->first_phase_done = job.first_phase_done = take<int>(context, job.experts);

    launch_shape shape = {
        job.route_blocks, prologue_threads,
        layer.routed ? prologue_warps * moebit_route_scratch(&layer.route) * sizeof(float) : 0};
    if (tokens) {
        job.format = layer.quantize.out.format;
        job.x = layer.quantize.source.x;
        job.tokens = *tokens;
        job.vectors = static_cast<int>(layer.quantize.width / vector_size);
        job.row_blocks = static_cast<unsigned>(moebit_ceil_div(job.vectors, prologue_threads));
        job.encode = layer.quantize.encode;
        job.gain = token_gain(layer.gemm1.b.plain.format, job.format);
        shape.blocks += job.row_blocks * moebit_ceil_div(layer.slots.rows, rows_in_flight);
    }
    router kind = router::given;
    if (shape.shared_bytes > most_route_scratch) {
        route(context, &layer.route);
        shape.shared_bytes = 0;
    } else if (layer.routed) {
        while (job.router < known_router_count && !known_routers[job.router].is(layer.route))
            job.router++;
        kind = is_renormalize(layer.route)       ? router::renormalize
               : job.router < known_router_count ? router::known
                                                 : router::any;
    }
    const auto kernel =
        job.x.dtype == MOEBIT_DTYPE_F16 ? kernel_for<true>(kind) : kernel_for<false>(kind);
    shape.overlaps = state_of(context)->after_gate;
    launch(context, kernel, shape, job);
}

} // namespace moebit
