/* When a GEMM can run on the tensor cores, and running one alone. */
#include "common/options/mma_models.h"
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/elementwise.cuh"

namespace moebit
{

constexpr int64_t most_tiles = INT32_MAX / 4; /* tile numbers are 32-bit */

struct widen_job {
    int64_t rows, cols; /* cols counts pairs */
    moebit_operand tokens;
    float gain;
    uint32_t *wide;
};

static __device__ void widen_at(const widen_job *job, int64_t row, int64_t pair)
{
    const float scale = moebit_operand_block_scale(&job->tokens, row, 2 * pair) * job->gain;
    const uint32_t even =
        moebit_bf16_encode(moebit_operand_element(&job->tokens, row, 2 * pair) * scale);
    const uint32_t odd =
        moebit_bf16_encode(moebit_operand_element(&job->tokens, row, 2 * pair + 1) * scale);
    job->wide[row * job->cols + pair] = even | odd << 16;
}

moebit_operand take_tokens(moebit_context *context, moebit_format format, int64_t rows,
                           int64_t cols)
{
    if (format != MOEBIT_FORMAT_FP8_BLOCK)
        return {MOEBIT_FORMAT_BF16,
                MOEBIT_SCALE_LAYOUT_LINEAR,
                1,
                take<uint8_t>(context, 2 * rows * cols),
                2 * cols,
                nullptr,
                0};
    const int64_t blocks = cols / MOEBIT_FP8_BLOCK;
    return {format, MOEBIT_SCALE_LAYOUT_LINEAR,          1,     take<uint8_t>(context, rows * cols),
            cols,   take<float>(context, rows * blocks), blocks};
}

moebit_operand tokens_for(moebit_context *context, const moebit_gemm_job &job)
{
    if (blackwell::serves(context, job.b))
        return blackwell::tokens_for(context, job);
    if (job.a.format == MOEBIT_FORMAT_FP8_BLOCK)
        return job.a;
    const int64_t rows = job.routes / job.routes_per_row;
    const moebit_operand wide = take_tokens(context, job.a.format, rows, job.plan.depth);
    const widen_job widen = {rows, job.plan.depth / 2, job.a,
                             token_gain(job.b.plain.format, job.a.format),
                             reinterpret_cast<uint32_t *>(wide.data)};
    each_position<widen_job, widen_at>(context, &widen);
    return wide;
}

static bool is_native_fp8_block(const moebit_gemm_job &job)
{
    const moebit_operand &a = job.a;
    return moebit_plan_uses(&job.plan, MOEBIT_READ_NATIVE, &moebit_hopper_8_bit) &&
           job.plan.scale_order == MOEBIT_SCALE_ORDER_TOGETHER &&
           a.format == MOEBIT_FORMAT_FP8_BLOCK && a.block_rows == 1 &&
           aligned(a.data, a.data_stride) && a.data_stride <= INT32_MAX &&
           a.scale_stride <= INT32_MAX;
}

static bool is_native_bf16_chain(const cuda_state &state, const moebit_dot_plan &plan)
{
    const moebit_mma_model *own =
        state.capability >= 90 ? &moebit_hopper_16_bit : &moebit_ampere_16_bit;
    return moebit_plan_uses(&plan, MOEBIT_READ_AS_BF16, own) && !plan.promoted;
}

static bool has_instruction(const moebit_context *context, const moebit_gemm_job &job)
{
    if (blackwell::serves(context, job.b))
        return moebit_plan_uses(&job.plan, MOEBIT_READ_GROUPED, &moebit_blackwell_4_bit) ||
               moebit_plan_uses(&job.plan, MOEBIT_READ_NATIVE, &moebit_blackwell_8_bit);
    return job.b.plain.format == MOEBIT_FORMAT_FP8_BLOCK
               ? is_native_fp8_block(job)
               : is_native_bf16_chain(*state_of(context), job.plan);
}

bool runs_on_tensor_cores(const moebit_context *context, const moebit_gemm_job &job)
{
    const int64_t tiles =
        (job.routes / 16 + job.b.experts) * moebit_ceil_div(job.b.rows, group_rows);
    return job.b.packed && has_instruction(context, job) && job.plan.slice >= job.plan.depth &&
           job.b.experts <= max_tiled_experts && job.plan.depth <= INT32_MAX / 4 &&
           tiles <= most_tiles;
}

gemm_phase describe_phase(const moebit_gemm_job &job, const moebit_operand &tokens)
{
    const packed_shape shape(job.b);
    gemm_phase phase;
    phase.weights = static_cast<const uint8_t *>(job.b.packed);
    phase.tokens = tokens.data;
    phase.token_scales = static_cast<const float *>(tokens.scales);
    phase.token_stride = static_cast<unsigned>(tokens.data_stride);
    phase.scale_stride = static_cast<unsigned>(tokens.scale_stride);
    const moebit_format_traits *traits = moebit_format_describe(tokens.format);
    phase.token_bytes =
        static_cast<int>(job.b.cols / traits->packing * moebit_dtype_size(traits->dtype));
    phase.routes_per_row = job.routes_per_row;
    phase.rows = static_cast<int>(job.b.rows);
    phase.depth = static_cast<int>(job.b.cols);
    phase.groups = static_cast<int>(shape.groups);
    phase.chunks = static_cast<int>(shape.chunks);
    phase.gated = job.b.gated;
    return phase;
}

template <decoding kind>
static void run_fp4(moebit_context *context, const experts_job &job, experts_launch size)
{
    (state_of(context)->uses_sm90 ? sm90::run<kind> : run_portable<kind>)(context, job, size);
}

void run_experts(moebit_context *context, const experts_job &job, moebit_format weights,
                 experts_launch size)
{
    if (blackwell::serves(context, weights, job.act_format))
        state_of(context)->native->kernels.run_experts(context, job, weights, size.routes);
    else if (weights == MOEBIT_FORMAT_FP8_BLOCK)
        sm90::run<decoding::fp8_block>(context, job, size);
    else if (weights == MOEBIT_FORMAT_MXFP4)
        run_fp4<decoding::mxfp4>(context, job, size);
    else if (job.act_format == MOEBIT_FORMAT_NVFP4)
        run_fp4<decoding::nvfp4>(context, job, size);
    else
        run_fp4<decoding::nvfp4_any>(context, job, size);
}

void tensor_gemm(moebit_context *context, const moebit_gemm_job &job)
{
    experts_job experts = {};
    experts.phases[0] = describe_phase(job, tokens_for(context, job));
    experts.experts = static_cast<int>(job.b.experts);
    experts.counters = state_of(context)->counters;
    experts.order = job.order;
    experts.offsets = job.offsets;
    experts.capacity = static_cast<int>(job.routes);
    experts.sums = job.d;
    experts.sums_stride = job.d_stride;
    experts.act_format = job.a.format;
    run_experts(context, experts, job.b.plain.format, {job.routes, job.routes / job.b.experts});
}

} // namespace moebit
