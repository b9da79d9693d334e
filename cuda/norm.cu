/* RMSNorm, a block for each row: the general path, and a streaming kernel for BF16 that keeps the
 * row in registers and can take it from finalize or give it to a quantizer. */
#include "cuda/finalize.cuh"
#include "cuda/quantize.cuh"

namespace moebit {

constexpr int streaming_threads = 256;
constexpr int thread_vectors = 4;

/* The block's threads are those of the tree, or a warp if that has fewer. */
static __device__ float add_up_squares(const moebit_square_tree &tree, float own)
{
    __shared__ float warp_sums[MOEBIT_WARP];
    const int warps = static_cast<int>(blockDim.x) / MOEBIT_WARP;
    const float warp_sum = butterfly_sum(own, tree.near_first);
    if (lane_index() == 0)
        warp_sums[threadIdx.x / MOEBIT_WARP] = warp_sum;
    __syncthreads();
    if (!tree.warps_in_order)
        return butterfly_sum(lane_index() < warps ? warp_sums[lane_index()] : 0.0f, tree.near_first);
    float sum = 0;
    for (int warp = 0; warp < warps; warp++)
        sum += warp_sums[warp];
    return sum;
}

static __global__ void __launch_bounds__(MOEBIT_MAX_NORM_THREADS) general_kernel(const __grid_constant__ moebit_norm_job job)
{
    const int64_t row = blockIdx.x, source = moebit_norm_source(&job, row);
    const int thread = static_cast<int>(threadIdx.x);
    if (source < 0)
        return;
    float rstd = 1;
    if (job.variant != MOEBIT_NORM_NONE)
        rstd = moebit_norm_rstd(&job, add_up_squares(job.tree, thread < job.tree.threads ? moebit_norm_thread_squares(&job, source, thread) : 0.0f));
    if (job.rstd && thread == 0)
        job.rstd[row] = rstd;
    if (moebit_norm_writes_rows(&job))
        for (int64_t col = thread; col < job.cols; col += blockDim.x)
            moebit_norm_apply(&job, row, col, rstd);
}

struct streaming_job {
    moebit_norm_job norm;
    moebit_finalize_job sum;
    moebit_quantize_job quantize;
    bool keep_sum;
};

static bool streams(const moebit_norm_job &job)
{
    const auto absent_or_aligned = [](moebit_view view) { return !moebit_has(view) || is_aligned_bf16(view); };
    return job.variant == MOEBIT_NORM_SINGLE_ROUNDING && !job.weight_before_norm && !job.flush && !job.rstd && job.branch_scale == 1 && job.residual_scale == 1 &&
           job.tree.vector == vector_size && job.tree.threads == streaming_threads && job.rows > 0 && job.cols > 0 && job.cols % vector_size == 0 &&
           job.cols <= streaming_threads * thread_vectors * vector_size && is_aligned_bf16(job.x) && is_aligned_bf16(job.y) &&
           absent_or_aligned(job.weight) && absent_or_aligned(job.residual) && absent_or_aligned(job.residual_out);
}

static __device__ vector add_residual(const moebit_norm_job &job, int64_t row, int index, vector x)
{
    const vector residual = unpack_bf16(*vector_at(job.residual, row, index));
#pragma unroll
    for (int k = 0; k < vector_size; k++)
        x.at[k] += residual.at[k];
    const uint4 rounded = pack_bf16(x);
    if (moebit_has(job.residual_out))
        *vector_at(job.residual_out, row, index) = rounded;
    return job.round_residual ? unpack_bf16(rounded) : x;
}

static __device__ uint4 normalise(const moebit_norm_job &job, int index, vector x, float rstd)
{
#pragma unroll
    for (int k = 0; k < vector_size; k++)
        x.at[k] *= rstd;
    if (moebit_has(job.weight)) {
        const vector weight = unpack_bf16(__ldg(vector_at(job.weight, 0, index)));
#pragma unroll
        for (int k = 0; k < vector_size; k++)
            x.at[k] *= weight.at[k] + job.gain_center;
    }
    return pack_bf16(x);
}

template <bool from_sum, bool to_nvfp4>
static __global__ void __launch_bounds__(streaming_threads) streaming_kernel(const __grid_constant__ streaming_job job)
{
    const moebit_norm_job &norm = job.norm;
    const int64_t row = blockIdx.x;
    const auto index = [](int i) { return i * streaming_threads + static_cast<int>(threadIdx.x); };
    const auto inside = [&](int i) { return index(i) < static_cast<int>(norm.cols) / vector_size; };
    const auto warp_inside = [&](int i) { return index(i) - lane_index() < static_cast<int>(norm.cols) / vector_size; };

    uint4 bits[thread_vectors] = {};
    if constexpr (from_sum) {
        const lane_slot own(job.sum, row);
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            if (warp_inside(i))
                bits[i] = sum_slots(job.sum, own, index(i), inside(i));
    } else {
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            if (inside(i))
                bits[i] = *vector_at(norm.x, row, index(i));
    }

    vector x[thread_vectors];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < thread_vectors; i++) {
        x[i] = unpack_bf16(bits[i]);
        if (from_sum && job.keep_sum && inside(i))
            *vector_at(norm.x, row, index(i)) = bits[i];
        if (moebit_has(norm.residual) && inside(i))
            x[i] = add_residual(norm, row, index(i), x[i]);
#pragma unroll
        for (int k = 0; k < vector_size; k++)
            squares = fmaf(x[i].at[k], x[i].at[k], squares);
    }
    const float rstd = moebit_norm_rstd(&norm, add_up_squares(norm.tree, squares));

#pragma unroll
    for (int i = 0; i < thread_vectors; i++) {
        const uint4 y = inside(i) ? normalise(norm, index(i), x[i], rstd) : uint4{};
        if (to_nvfp4 && warp_inside(i))
            quantize_vector<MOEBIT_FORMAT_NVFP4, MOEBIT_RECIPE_VLLM_NORM>(job.quantize, static_global_scale(job.quantize), row, index(i), inside(i), unpack_bf16(y));
        else if (inside(i))
            *vector_at(norm.y, row, index(i)) = y;
    }
}

void norm(moebit_context *context, const moebit_norm_job *job)
{
    if (streams(*job))
        launch(context, streaming_kernel<false, false>, {job->rows, streaming_threads}, streaming_job{*job, {}, {}, false});
    else
        launch(context, general_kernel, {job->rows, static_cast<int>(moebit_round_up(job->tree.threads, MOEBIT_WARP))}, *job);
}

bool fused_norm_quantize(moebit_context *context, const moebit_norm_job *norm, const moebit_quantize_job *quantize)
{
    if (!streams(*norm) || quantize->recipe != MOEBIT_RECIPE_VLLM_NORM || !quantizes_by_vectors(*quantize))
        return false;
    launch(context, streaming_kernel<false, true>, {norm->rows, streaming_threads}, streaming_job{*norm, {}, *quantize, false});
    return true;
}

bool fused_finalize_norm(moebit_context *context, const moebit_finalize_job *sum, const moebit_norm_job *norm, bool keep_sum)
{
    if (!streams(*norm) || !sums_by_vectors(*sum))
        return false;
    launch(context, streaming_kernel<true, false>, {norm->rows, streaming_threads}, streaming_job{*norm, *sum, {}, keep_sum});
    return true;
}

} // namespace moebit
