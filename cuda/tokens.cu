/* Tokens for the tensor cores under any options, from the reference's own functions.
 *
 * A thread has eight neighbouring elements. A block has one row, or a part of one. */
#include "cuda/tokens.cuh"

#include "cuda/quantize.cuh"
#include "cuda/rules.cuh"
#include "cuda/run_bounds.cuh"
#include "ref/experts.h"

namespace moebit
{

constexpr int most_row_threads = 1024, part_threads = 128;

struct tokens_job {
    moebit_quantize_job quantize; /* `out` has no data if only wide tokens are wanted */
    moebit_operand wide;          /* no data for the FP8 instruction; its scales are run_bounds */
    float gain;
    unsigned row_blocks;
};

struct activation_job {
    moebit_gate_up_job gate_up;
    moebit_activate_job activate;
    int rule;
};

/* A thread's place. Those beyond the row repeat its first vector, and store nothing. */
struct row_vector {
    int64_t row;
    int index;
    bool inside;

    __device__ explicit row_vector(const tokens_job &job)
        : row(blockIdx.x / job.row_blocks),
          index(static_cast<int>(blockIdx.x % job.row_blocks * blockDim.x + threadIdx.x)),
          inside(index < job.quantize.width / vector_size)
    {
    }
};

static __device__ __forceinline__ void store_wide(const tokens_job &job, moebit_format format,
                                                  row_vector at, const scaled_vector &values)
{
    vector wide;
#pragma unroll
    for (int i = 0; i < vector_size; i++)
        wide.at[i] = values.elements.at[i] * (values.scale * job.gain);
    if (at.inside)
        reinterpret_cast<uint4 *>(job.wide.data + at.row * job.wide.data_stride)[at.index] =
            pack_bf16(wide);
    if (moebit_scaling_of(format) != MOEBIT_SCALING_BLOCK || !job.wide.scales)
        return;
    constexpr int lanes = chunk_cols / vector_size;
    const uint32_t word =
        run_bounds::of_chunk(format, at.inside ? values : scaled_vector{}, run_cols(format));
    if (at.inside && at.index % lanes == 0)
        static_cast<uint32_t *>(
            job.wide.scales)[at.row * job.wide.scale_stride + at.index / lanes] = word;
}

/* The codes of a vector, and its block's scale byte. */
struct coded_vector {
    uint32_t codes[vector_size];
    uint8_t scale;
};

static __device__ __forceinline__ float largest_of_row(float amax)
{
    __shared__ float of_warps[most_row_threads / MOEBIT_WARP];
    amax = warp_max(fmaxf(amax, 0));
    __syncthreads();
    if (lane_index() == 0)
        of_warps[threadIdx.x / MOEBIT_WARP] = amax;
    __syncthreads();
    return warp_max(
        lane_index() * MOEBIT_WARP < static_cast<int>(blockDim.x) ? of_warps[lane_index()] : 0.0f);
}

/* Calls act(recipe), with a constant if it is one of those given. */
template <moebit_recipe... common, typename Act>
static __device__ __forceinline__ void with_recipe(moebit_recipe recipe, Act act)
{
    if (!((recipe == common && (act(common), true)) || ...))
        act(recipe);
}

static __device__ __forceinline__ coded_vector code_nvfp4(const moebit_quantize_job &job,
                                                          row_vector at, moebit_global_scale global,
                                                          const vector &x, float amax)
{
    if (job.per_token_base != 0) {
        global = moebit_nvfp4_token_scale(job.recipe, largest_of_row(amax), job.per_token_base);
        if (at.inside && at.index == 0)
            job.token_scale[at.row] = moebit_canonical(global.decode);
    }
    amax = largest_of_lanes<MOEBIT_NVFP4_BLOCK / vector_size>(amax);
    coded_vector out;
    with_recipe<MOEBIT_RECIPE_FLASHINFER, MOEBIT_RECIPE_FLASHINFER_IEEE, MOEBIT_RECIPE_CUTEDSL,
                MOEBIT_RECIPE_TRTLLM>(job.recipe, [&](moebit_recipe recipe) {
        const moebit_nvfp4_scale scale =
            moebit_nvfp4_block_scale(recipe, amax, global, job.source.x.dtype);
        out.scale = scale.byte;
#pragma unroll
        for (int i = 0; i < vector_size; i++)
            out.codes[i] = moebit_nvfp4_code(recipe, x.at[i], scale.factor, global.encode);
    });
    return out;
}

template <bool fp4>
static __device__ __forceinline__ coded_vector code_mx(const moebit_quantize_job &job,
                                                       const vector &x, float amax)
{
    constexpr int lanes = MOEBIT_MX_BLOCK / vector_size;
    bool finite = true;
#pragma unroll
    for (const float value : x.at)
        finite &= fabsf(value) <= FLT_MAX;
    finite = (__ballot_sync(all_lanes, !finite) >> (lane_index() & -lanes)) % (1 << lanes) == 0;
    amax = largest_of_lanes<lanes>(amax);
    coded_vector out;
    with_recipe<MOEBIT_RECIPE_FLASHINFER, MOEBIT_RECIPE_RCEIL>(
        job.recipe, [&](moebit_recipe recipe) {
            out.scale = moebit_mx_block_scale(recipe, fp4, amax, finite);
            const float factor = moebit_mx_factor(recipe, out.scale);
#pragma unroll
            for (int i = 0; i < vector_size; i++)
                out.codes[i] = moebit_mx_code(recipe, fp4, x.at[i], factor);
        });
    return out;
}

static __device__ __forceinline__ coded_vector code_fp8(const moebit_quantize_job &job,
                                                        row_vector at, moebit_global_scale global,
                                                        const vector &x, float amax)
{
    constexpr int block_lanes = MOEBIT_FP8_BLOCK / vector_size;
    moebit_fp8_encoding encoding =
        moebit_fp8_tensor_encoding(job.recipe, global.encode, global.decode);
    if (job.out.format == MOEBIT_FORMAT_FP8_TOKEN) {
        amax = largest_of_row(amax);
        const float scale =
            moebit_fp8_token_scale(job.recipe, job.source.x.dtype, amax, job.amax_limit);
        encoding = moebit_fp8_encoding_of(job.recipe, job.scale_type, amax, scale);
        if (at.inside && at.index == 0)
            job.token_scale[at.row] = scale;
    } else if (job.out.format == MOEBIT_FORMAT_FP8_BLOCK) {
        amax = largest_of_lanes<block_lanes>(fmaxf(amax, 0));
        const float scale =
            moebit_fp8_block_scale(job.recipe, job.scale_type, job.source.x.dtype, amax);
        encoding = moebit_fp8_encoding_of(job.recipe, job.scale_type, amax, scale);
        if (at.inside && at.index % block_lanes == 0)
            static_cast<float *>(
                job.out.scales)[at.row * job.out.scale_stride + at.index / block_lanes] = scale;
    }
    coded_vector out = {};
    const auto encode = [&](bool divides) {
        encoding.divides = divides;
#pragma unroll
        for (int i = 0; i < vector_size; i++)
            out.codes[i] = moebit_fp8_code(encoding, x.at[i]);
    };
    if (encoding.divides)
        encode(true);
    else
        encode(false);
    return out;
}

template <moebit_format format>
static __device__ __forceinline__ void store_coded(const tokens_job &job, row_vector at,
                                                   const coded_vector &coded)
{
    constexpr bool fp4 = moebit_is_fp4(format);
    constexpr bool has_byte = moebit_scaling_of(format) == MOEBIT_SCALING_BLOCK;
    const moebit_operand &out = job.quantize.out;
    if (out.data && at.inside) {
        uint32_t words[2] = {};
#pragma unroll
        for (int i = 0; i < vector_size; i++)
            words[fp4 ? 0 : i / 4] |= coded.codes[i] << (fp4 ? 4 * i : i % 4 * 8);
        uint8_t *row = out.data + at.row * out.data_stride;
        if constexpr (fp4)
            reinterpret_cast<uint32_t *>(row)[at.index] = words[0];
        else
            reinterpret_cast<uint2 *>(row)[at.index] = {words[0], words[1]};
        if constexpr (has_byte)
            if (constexpr int lanes = moebit_format_block(format) / vector_size;
                at.index % lanes == 0)
                static_cast<uint8_t *>(out.scales)[at.row * out.scale_stride + at.index / lanes] =
                    coded.scale;
    }
    if (!job.wide.data)
        return;
    scaled_vector values;
    values.scale = !has_byte              ? 1.0f
                   : moebit_is_mx(format) ? moebit_e8m0_decode(coded.scale)
                                          : moebit_ue4m3_decode(coded.scale);
#pragma unroll
    for (int i = 0; i < vector_size; i++) /* an E2M1 code is the low exponent bits of a float */
        values.elements.at[i] =
            fp4 ? moebit_float((coded.codes[i] << 22 | coded.codes[i] << 28) & 0x81C00000u) *
                      0x1p126f
                : moebit_e4m3_decode(static_cast<uint8_t>(coded.codes[i]));
    store_wide(job, format, at, values);
}

/* The whole block calls this. */
static __device__ __forceinline__ void quantize_vector(const tokens_job &job, row_vector at,
                                                       moebit_global_scale global, const vector &x)
{
    const float amax = vector_amax(x);
    const moebit_quantize_job &how = job.quantize;
    if (how.out.format == MOEBIT_FORMAT_NVFP4)
        store_coded<MOEBIT_FORMAT_NVFP4>(job, at, code_nvfp4(how, at, global, x, amax));
    else if (how.out.format == MOEBIT_FORMAT_MXFP4)
        store_coded<MOEBIT_FORMAT_MXFP4>(job, at, code_mx<true>(how, x, amax));
    else if (how.out.format == MOEBIT_FORMAT_MXFP8)
        store_coded<MOEBIT_FORMAT_MXFP8>(job, at, code_mx<false>(how, x, amax));
    else if (how.out.format == MOEBIT_FORMAT_BF16)
        store_wide(job, MOEBIT_FORMAT_BF16, at, {x, 1});
    else
        store_coded<MOEBIT_FORMAT_E4M3>(job, at, code_fp8(how, at, global, x, amax));
}

static __device__ __forceinline__ moebit_global_scale static_scale(const moebit_quantize_job &job,
                                                                   int64_t row)
{
    moebit_quantize_job known = job;
    known.per_token_base = 0;
    known.amax = nullptr;
    known.out.format = MOEBIT_FORMAT_NVFP4;
    return moebit_quantize_global(&known, row);
}

static __global__ void __launch_bounds__(most_row_threads)
    quantize_kernel(const __grid_constant__ tokens_job job)
{
    const moebit_source &source = job.quantize.source;
    const row_vector at(job);
    let_next_kernel_start();
    if (source.route_weights)
        wait_for_previous_kernel();
    if (moebit_source_is_live(&source, at.row)) {
        const moebit_global_scale global = static_scale(job.quantize, at.row);
        const int index = at.inside ? at.index : 0;
        vector x;
        if (source.x.dtype != MOEBIT_DTYPE_F32 && !source.route_weights &&
            (reinterpret_cast<uintptr_t>(source.x.data) | 2 * source.x.stride) % sizeof(uint4) ==
                0) {
            const uint4 bits = __ldcs(vector_at(source.x, at.row, index));
            x = source.x.dtype == MOEBIT_DTYPE_BF16 ? unpack_bf16(bits) : unpack_f16(bits);
        } else {
#pragma unroll
            for (int i = 0; i < vector_size; i++)
                x.at[i] = moebit_source_value(&source, at.row, index * vector_size + i);
        }
        quantize_vector(job, at, global, x);
    }
    if (blockIdx.x == 0) /* so that the next kernel, which waits for this one, has the routes too */
        wait_for_previous_kernel();
}

static __device__ __forceinline__ const float4 *sums_at(const moebit_gate_up_job &job,
                                                        int64_t route, int col)
{
    return reinterpret_cast<const float4 *>(static_cast<const float *>(job.values.data) +
                                            route * job.values.stride + col);
}

static __device__ __forceinline__ vector load_sums(const float4 *from)
{
    const float4 low = __ldcs(from), high = __ldcs(from + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/* Of gate's columns or of up's. */
static __device__ __forceinline__ void scale_sums(const moebit_gate_up_job &job, unsigned route,
                                                  int expert, int col,
                                                  const moebit_sum_scales &half, vector &sums)
{
    const moebit_sum_factors factors = moebit_gate_up_factors(&job, route, half);
    const int64_t first = expert * job.cols + col;
    const auto scale = [&](const moebit_gate_up_job &known) {
#pragma unroll
        for (int i = 0; i < vector_size; i++)
            sums.at[i] = moebit_gate_up_term(&known, factors,
                                             moebit_column_terms_at(known.channel_scale, known.bias,
                                                                    first + i, half.bias_divisor),
                                             sums.at[i]);
    };
    moebit_gate_up_job known = {}; /* the commonest cases are compiled without the rest */
    if (job.bias || job.channel_scale)
        return scale(job);
    if (!job.rounds_before_bias && !job.bf16)
        return scale(known);
    known.rounds_before_bias = job.rounds_before_bias;
    known.bf16 = job.bf16;
    known.saturates = job.saturates;
    scale(known);
}

static __global__ void __launch_bounds__(most_row_threads)
    activate_kernel(const __grid_constant__ tokens_job job,
                    const __grid_constant__ activation_job between)
{
    const row_vector at(job);
    let_next_kernel_start();
    const moebit_activate_job &activate = between.activate;
    const int col = at.inside ? at.index * vector_size : 0;
    const int up_col = col + static_cast<int>(activate.cols);
    const bool gated = between.gate_up.cols > activate.cols;
    prefetch_to_l2(sums_at(between.gate_up, at.row, col));
    prefetch_to_l2(sums_at(between.gate_up, at.row, gated ? up_col : col));
    const int expert = activate.routes.experts[at.row];
    if (expert < 0) {
        if (blockIdx.x == 0) /* the next kernel takes the end of this one for GEMM1's */
            wait_for_previous_kernel();
        return;
    }
    const moebit_global_scale global = static_scale(job.quantize, at.row);
    const moebit_expert_scales &scales = activate.routes.scales[expert];
    rehearse_then_run([&](bool real) {
        vector h = {}, up = {};
        if (real)
            h = load_sums(sums_at(between.gate_up, at.row, col));
        if (real && gated)
            up = load_sums(sums_at(between.gate_up, at.row, up_col));
        scale_sums(between.gate_up, at.row, expert, col, scales.gate, h);
        if (gated)
            scale_sums(between.gate_up, at.row, expert, up_col, scales.up, up);
        const moebit_activation_constants constants = scales.activation;
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const float4 gate = {h.at[0], h.at[1], h.at[2], h.at[3]},
                         linear = {up.at[0], up.at[1], up.at[2], up.at[3]};
            const float4 four =
                between.rule < known_rule_count
                    ? activate_four<known_rule_count>(between.rule, constants, gate, linear)
                    : activate_in_turn(activate.rule, constants, gate, linear);
            h = {{h.at[4], h.at[5], h.at[6], h.at[7], four.x, four.y, four.z, four.w}};
            up = {{up.at[4], up.at[5], up.at[6], up.at[7]}};
        }
        if (activate.weighted || activate.bf16)
#pragma unroll
            for (float &value : h.at)
                value = moebit_finish_activation(&activate, at.row, value);
        row_vector place = at;
        place.inside &= real;
        quantize_vector(job, place, global, h);
    });
}

static __global__ void __launch_bounds__(part_threads)
    widen_kernel(const __grid_constant__ tokens_job job)
{
    const row_vector at(job);
    with_known_format(job.quantize.out, [&](const moebit_operand &given) {
        store_wide(job, given.format, at,
                   load_scaled(given, at.row, at.inside ? at.index * vector_size : 0));
    });
}

moebit_operand take_quantized(moebit_context *context, moebit_format format, int64_t rows,
                              int64_t cols)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    const int64_t bytes = cols / traits->packing * moebit_dtype_size(traits->dtype);
    moebit_operand out = {
        format, MOEBIT_SCALE_LAYOUT_LINEAR, 1, take<uint8_t>(context, rows * bytes), bytes, nullptr,
        0};
    if (traits->block != 0) {
        out.scale_stride = cols / traits->block;
        out.scales =
            moebit_take(context, rows * out.scale_stride, moebit_dtype_size(traits->scale_dtype));
    }
    return out;
}

/* Sets job->row_blocks. */
static launch_shape cover_rows(tokens_job *job, bool overlaps)
{
    const int64_t vectors = moebit_round_up(job->quantize.width / vector_size, MOEBIT_WARP);
    const int64_t threads =
        moebit_scales_whole_rows(&job->quantize) ? vectors : moebit_least(vectors, part_threads);
    job->row_blocks = static_cast<unsigned>(moebit_ceil_div(vectors, threads));
    return {job->quantize.rows * job->row_blocks, static_cast<int>(threads), 0, overlaps};
}

void widen_tokens(moebit_context *context, const moebit_gemm_job &gemm,
                  const moebit_operand &tokens)
{
    tokens_job job = {{}, tokens, token_gain(gemm.b.plain.format, gemm.a.format), 0};
    job.quantize.rows = gemm.routes / gemm.routes_per_row;
    job.quantize.width = gemm.plan.depth;
    job.quantize.out.format = MOEBIT_FORMAT_BF16;
    const launch_shape shape = cover_rows(&job, false);
    job.quantize.out = gemm.a;
    launch(context, widen_kernel, shape, job);
}

bool can_make_tokens(const moebit_quantize_job &job)
{
    const moebit_format format = job.out.format;
    const bool known = format == MOEBIT_FORMAT_BF16 || moebit_is_mx(format) ||
                       format == MOEBIT_FORMAT_FP8_TENSOR || format == MOEBIT_FORMAT_FP8_TOKEN ||
                       format == MOEBIT_FORMAT_FP8_BLOCK ||
                       (format == MOEBIT_FORMAT_NVFP4 && !moebit_nvfp4_is_4over6(job.recipe));
    return known && job.rows * moebit_ceil_div(job.width, part_threads) <= INT32_MAX &&
           (!moebit_scales_whole_rows(&job) || job.width <= most_row_threads * vector_size);
}

static tokens_job plan_tokens(moebit_context *context, const moebit_quantize_job &quantize,
                              moebit_gemm_job *gemm, made_tokens *made)
{
    const gemm_method method = method_of(context, *gemm);
    tokens_job job = {quantize, {}, token_gain(gemm->b.plain.format, gemm->a.format), 0};
    *made = {take_tokens(context, *gemm),
             moebit_scales_whole_rows(&quantize) ? take<float>(context, quantize.rows) : nullptr};
    job.quantize.token_scale = made->row_scales;
    job.quantize.out.data = nullptr;
    if (method == gemm_method::fp8)
        job.quantize.out = made->tokens;
    else
        job.wide = made->tokens;
    if (method == gemm_method::checked)
        gemm->a = job.quantize.out =
            take_quantized(context, quantize.out.format, quantize.rows, quantize.width);
    return job;
}

made_tokens quantize_tokens(moebit_context *context, const moebit_quantize_job &quantize,
                            moebit_gemm_job *gemm)
{
    made_tokens made;
    tokens_job job = plan_tokens(context, quantize, gemm, &made);
    const launch_shape shape = cover_rows(&job, true);
    launch(context, quantize_kernel, shape, job);
    return made;
}

made_tokens activate_tokens(moebit_context *context, const moebit_layer &layer, const float *sums,
                            moebit_gemm_job *gemm)
{
    made_tokens made;
    tokens_job job = plan_tokens(context, layer.requantize, gemm, &made);
    activation_job between = {layer.gate_up, layer.activate, index_of(layer.activate.rule)};
    between.gate_up.values = {const_cast<float *>(sums), layer.gate_up.cols, MOEBIT_DTYPE_F32};
    const launch_shape shape = cover_rows(&job, true);
    launch(context, activate_kernel, shape, job, between);
    return made;
}

} // namespace moebit
