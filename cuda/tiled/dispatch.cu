/* When a GEMM can run on the tensor cores, and running one alone. */
#include "common/options/mma_models.h"
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/gemm.cuh"
#include "cuda/run_bounds.cuh"
#include "cuda/tiled/decode.cuh"
#include "cuda/tokens.cuh"

namespace moebit
{

constexpr int64_t most_tiles = INT32_MAX / 4; /* tile numbers are 32-bit */

bool is_own_16_bit_model(const moebit_context *context, const moebit_dot_plan &plan,
                         moebit_reading reading)
{
    const bool hopper = state_of(context)->capability >= 90;
    return moebit_plan_uses(&plan, reading, hopper ? &moebit_hopper_16_bit : &moebit_ampere_16_bit);
}

/* Tokens that are still to be quantized have no address yet, and will be aligned. */
static bool has_aligned_rows(const moebit_operand &a)
{
    return aligned(a.data, a.data_stride) && a.data_stride <= INT32_MAX &&
           a.scale_stride <= INT32_MAX / 4;
}

/* Runs of other pairs are too wide to be exact often. */
static bool can_check(const moebit_gemm_job &job)
{
    const moebit_format tokens = job.a.format, weights = job.b.plain.format;
    const bool pair =
        weights == MOEBIT_FORMAT_NVFP4
            ? tokens == MOEBIT_FORMAT_NVFP4
            : weights == MOEBIT_FORMAT_MXFP4 && (moebit_is_fp4(tokens) || moebit_is_mx(tokens));
    moebit_mma_model four_bit = moebit_blackwell_4_bit;
    if (job.plan.tile)
        four_bit.products = MOEBIT_LONG_STEP;
    return pair && (job.plan.accumulate == MOEBIT_ACCUMULATE_EXACT ||
                    moebit_plan_uses(&job.plan, MOEBIT_READ_GROUPED, &four_bit) ||
                    moebit_plan_uses(&job.plan, MOEBIT_READ_NATIVE, &moebit_blackwell_8_bit));
}

gemm_method method_of(const moebit_context *context, const moebit_gemm_job &job)
{
    const moebit_dot_plan &plan = job.plan;
    const int64_t tiles =
        (job.routes / 16 + job.b.experts) * moebit_ceil_div(job.b.rows, group_rows);
    if (!job.b.packed || plan.slice < plan.depth || job.b.experts > max_tiled_experts ||
        plan.depth > INT32_MAX / 4 || tiles > most_tiles)
        return gemm_method::none;
    const bool native = blackwell::serves(context, job.b), sm90 = state_of(context)->uses_sm90;
    if (job.split.warps != 0 && !(sm90 && has_nibbles(packing_of(job.b)) &&
                                  is_own_16_bit_model(context, plan, MOEBIT_READ_AS_BF16)))
        return gemm_method::none;
    if (native && moebit_scaling_of(job.b.plain.format) == MOEBIT_SCALING_BLOCK)
        return (moebit_is_fp4(job.a.format)
                    ? moebit_plan_uses(&plan, MOEBIT_READ_GROUPED, &moebit_blackwell_4_bit)
                    : moebit_plan_uses(&plan, MOEBIT_READ_NATIVE, &moebit_blackwell_8_bit))
                   ? gemm_method::native
                   : gemm_method::none;
    if (packing_of(job.b) == packing::fp8)
        return (native || sm90) &&
                       moebit_plan_uses(&plan, MOEBIT_READ_NATIVE,
                                        native ? &moebit_blackwell_8_bit : &moebit_hopper_8_bit) &&
                       moebit_element_of(job.a.format) == MOEBIT_ELEMENT_E4M3 &&
                       job.a.block_rows == 1 && has_aligned_rows(job.a)
                   ? gemm_method::fp8
                   : gemm_method::none;
    if (plan.promoted)
        return gemm_method::none;
    if (is_own_16_bit_model(context, plan, MOEBIT_READ_AS_BF16))
        return gemm_method::wide;
    return sm90 && can_check(job) ? gemm_method::checked : gemm_method::none;
}

moebit_operand take_tokens(moebit_context *context, const moebit_gemm_job &job)
{
    const int64_t rows = job.routes / job.routes_per_row, cols = job.plan.depth;
    const gemm_method method = method_of(context, job);
    if (method == gemm_method::native)
        return blackwell::take_tokens(context, job.a.format, rows, cols);
    if (method == gemm_method::fp8)
        return take_quantized(context, job.a.format, rows, cols);
    moebit_operand wide = take_quantized(context, MOEBIT_FORMAT_BF16, rows, cols);
    if (method == gemm_method::checked) {
        wide.scale_stride = moebit_ceil_div(cols, chunk_cols);
        wide.scales = take<uint32_t>(context, rows * wide.scale_stride);
    }
    return wide;
}

moebit_operand tokens_for(moebit_context *context, const moebit_gemm_job &job)
{
    const gemm_method method = method_of(context, job);
    if (method == gemm_method::native)
        return blackwell::tokens_for(context, job);
    if (method == gemm_method::fp8)
        return job.a;
    const moebit_operand wide = take_tokens(context, job);
    widen_tokens(context, job, wide);
    return wide;
}

gemm_phase describe_phase(const moebit_gemm_job &job, const moebit_operand &tokens)
{
    const packed_shape shape(job.b);
    gemm_phase phase;
    phase.weights = static_cast<const uint8_t *>(job.b.packed);
    phase.tokens = tokens.data;
    phase.token_scales =
        moebit_has_outer_scale(tokens.format) ? nullptr : static_cast<const float *>(tokens.scales);
    phase.weight_bounds =
        reinterpret_cast<const uint32_t *>(phase.weights + shape.offset(job.b.experts, 0, 0));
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
    phase.fp16_scales = shape.layout == packing::int4_fp16;
    phase.split = job.split;
    return phase;
}

template <decoding kind>
static void run_wide(moebit_context *context, const experts_job &job, experts_launch size,
                     path which)
{
#ifdef MOEBIT_HAVE_SM90
    if constexpr (has_nibbles(packing_of(kind)))
        if (job.phases[0].split.warps != 0 || job.phases[1].split.warps != 0)
            return sm90::run_split<kind>(context, job, size);
#endif
    note(context, which);
#ifdef MOEBIT_HAVE_SM90
    if (state_of(context)->uses_sm90)
        return sm90::run<kind>(context, job, size);
#endif
    run_portable<kind>(context, job, size);
}

static void run_wide(moebit_context *context, const experts_job &job, experts_launch size)
{
    switch (packing_of(job.gemm.b)) {
    case packing::nvfp4:
        return job.act_format == MOEBIT_FORMAT_NVFP4
                   ? run_wide<decoding::nvfp4>(context, job, size, path::wide_nvfp4)
                   : run_wide<decoding::nvfp4_any>(context, job, size, path::wide_nvfp4_any);
    case packing::mxfp4:
        return run_wide<decoding::mxfp4>(context, job, size, path::wide_mxfp4);
    case packing::int4:
    case packing::int4_fp16:
        return run_wide<decoding::int4>(context, job, size, path::wide_int4);
    case packing::mxfp8:
        return run_wide<decoding::mxfp8>(context, job, size, path::wide_mxfp8);
    case packing::bf16:
        return run_wide<decoding::bf16>(context, job, size, path::wide_bf16);
    case packing::fp8: /* these two have other methods */
    case packing::none:
        break;
    }
}

#ifdef MOEBIT_HAVE_SM90
static void run_fp8(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (!job.gemm.plan.promoted) {
        note(context, path::fp8);
        return sm90::run<decoding::fp8>(context, job, size);
    }
    switch (job.gemm.plan.scale_order) {
    case MOEBIT_SCALE_ORDER_TOGETHER:
        note(context, path::promoted_together);
        return sm90::run_promoted<MOEBIT_SCALE_ORDER_TOGETHER>(context, job, size);
    case MOEBIT_SCALE_ORDER_INPUT_FIRST:
        note(context, path::promoted_input_first);
        return sm90::run_promoted<MOEBIT_SCALE_ORDER_INPUT_FIRST>(context, job, size);
    case MOEBIT_SCALE_ORDER_WEIGHT_FIRST:
        note(context, path::promoted_weight_first);
        return sm90::run_promoted<MOEBIT_SCALE_ORDER_WEIGHT_FIRST>(context, job, size);
    }
}

static void run_checked(moebit_context *context, const experts_job &job, experts_launch size)
{
    const moebit_dot_plan &plan = job.gemm.plan;
    const int run =
        plan.accumulate == MOEBIT_ACCUMULATE_EXACT ? run_cols(job.act_format) : plan.model.products;
    if (run == MOEBIT_LONG_STEP)
        sm90::run_checked<decoding::nvfp4, MOEBIT_LONG_STEP>(context, job, size);
    else if (job.gemm.b.plain.format == MOEBIT_FORMAT_NVFP4)
        sm90::run_checked<decoding::nvfp4, chunk_cols>(context, job, size);
    else if (run == chunk_cols)
        sm90::run_checked<decoding::mxfp4, chunk_cols>(context, job, size);
    else
        sm90::run_checked<decoding::mxfp4, chunk_cols / 2>(context, job, size);
}
#endif

void run_experts(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (blackwell::serves(context, job.gemm.b))
        return blackwell::run_experts(context, job, size.routes);
    const gemm_method method = method_of(context, job.gemm);
    if (method == gemm_method::wide)
        run_wide(context, job, size);
#ifdef MOEBIT_HAVE_SM90
    if (method == gemm_method::fp8)
        run_fp8(context, job, size);
    if (method == gemm_method::checked)
        run_checked(context, job, size);
#endif
}

void tensor_gemm(moebit_context *context, const moebit_gemm_job &job)
{
    experts_job experts = {};
    experts.part = experts_part::alone;
    experts.gemm = job;
    experts.phases[0] = describe_phase(job, tokens_for(context, job));
    experts.experts = static_cast<int>(job.b.experts);
    experts.counters = state_of(context)->counters;
    experts.order = job.order;
    experts.offsets = job.offsets;
    experts.capacity = static_cast<int>(job.routes);
    experts.sums = job.d;
    experts.sums_stride = job.d_stride;
    experts.act_format = job.a.format;
    run_experts(context, experts, {job.routes, job.routes / job.b.experts});
}

} // namespace moebit
