/* When a GEMM can run on the tensor cores, and running one alone. */
#include "cuda/elementwise.cuh"
#include "cuda/experts.cuh"

namespace moebit {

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
    const uint32_t even = moebit_bf16_encode(moebit_operand_element(&job->tokens, row, 2 * pair) * scale);
    const uint32_t odd = moebit_bf16_encode(moebit_operand_element(&job->tokens, row, 2 * pair + 1) * scale);
    job->wide[row * job->cols + pair] = even | odd << 16;
}

const uint16_t *widen_tokens(moebit_context *context, const moebit_gemm_job &job)
{
    widen_job widen = {job.routes / job.routes_per_row, job.plan.depth / 2, job.a, token_gain(job.b.plain.format, job.a.format), nullptr};
    widen.wide = take<uint32_t>(context, widen.rows * widen.cols);
    each_position<widen_job, widen_at>(context, &widen);
    return reinterpret_cast<const uint16_t *>(widen.wide);
}

bool runs_on_tensor_cores(const moebit_context *context, const moebit_gemm_job &job)
{
    const moebit_dot_plan &plan = job.plan;
    const bool one_bf16_chain = plan.reading == MOEBIT_READ_AS_BF16 && !plan.promoted && plan.slice >= plan.depth;
    /* sm100 and sm120 have the 16-bit arithmetic of sm90. */
    const bool native = state_of(context)->capability == 90 && plan.accumulate >= MOEBIT_ACCUMULATE_SM90;
    const int64_t tiles = (job.routes / 16 + job.b.experts) * moebit_ceil_div(job.b.rows, group_rows);
    return job.b.packed && one_bf16_chain && native && job.b.experts <= max_tiled_experts && plan.depth <= INT32_MAX / 2 && tiles <= most_tiles;
}

gemm_phase describe_phase(const moebit_gemm_job &job, const uint16_t *tokens, int64_t token_stride)
{
    const packed_shape shape(job.b);
    return {static_cast<const uint8_t *>(job.b.packed), tokens, token_stride, job.routes_per_row,
            static_cast<int>(job.b.rows), static_cast<int>(job.b.cols), static_cast<int>(shape.groups), static_cast<int>(shape.chunks), job.b.gated};
}

void run_experts(moebit_context *context, const experts_job &job, moebit_format weights, experts_launch size)
{
    if (weights == MOEBIT_FORMAT_MXFP4)
        sm90::run_mxfp4(context, job, size);
    else if (job.act_format == MOEBIT_FORMAT_NVFP4)
        sm90::run_nvfp4(context, job, size);
    else
        sm90::run_nvfp4_any(context, job, size);
}

void tensor_gemm(moebit_context *context, const moebit_gemm_job &job)
{
    experts_job experts = {};
    experts.phases[0] = describe_phase(job, widen_tokens(context, job), job.plan.depth);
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
