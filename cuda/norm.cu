/* RMSNorm, a block for each row: the general path, and a streaming kernel for BF16 that keeps the
 * row in registers and can take it from finalize or give it to a quantizer. */
#include "cuda/finalize.cuh"
#include "cuda/quantize.cuh"

namespace moebit
{

constexpr int streaming_threads = 256;
constexpr int thread_vectors = 4;
constexpr int line_vectors = 4; /* in the 64 bytes that a prefetch brings */
constexpr moebit_square_tree block256 = {vector_size, streaming_threads, false, false,
                                         MOEBIT_MEAN_DIVIDE};

/* The block's threads are those of the tree, or a warp if that has fewer. */
static __device__ float add_up_squares(moebit_square_tree tree, float own)
{
    __shared__ float warp_sums[MOEBIT_WARP];
    const int warps = static_cast<int>(blockDim.x) / MOEBIT_WARP;
    const float warp_sum = butterfly_sum(own, tree.near_first);
    if (lane_index() == 0)
        warp_sums[threadIdx.x / MOEBIT_WARP] = warp_sum;
    __syncthreads();
    if (!tree.warps_in_order)
        return butterfly_sum(lane_index() < warps ? warp_sums[lane_index()] : 0.0f,
                             tree.near_first);
    float sum = 0;
    for (int warp = 0; warp < warps; warp++)
        sum += warp_sums[warp];
    return sum;
}

static __global__ void __launch_bounds__(MOEBIT_MAX_NORM_THREADS)
    general_kernel(const __grid_constant__ moebit_norm_job job)
{
    const int64_t row = blockIdx.x, source = moebit_norm_source(&job, row);
    const int thread = static_cast<int>(threadIdx.x);
    if (source < 0)
        return;
    float rstd = 1;
    if (job.variant != MOEBIT_NORM_NONE)
        rstd = moebit_norm_rstd(
            &job, add_up_squares(job.tree, thread < job.tree.threads
                                               ? moebit_norm_thread_squares(&job, source, thread)
                                               : 0.0f));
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
    int rows_ahead;
};

static bool streams(const moebit_norm_job &job)
{
    const auto absent_or_aligned = [](moebit_view view) {
        return !moebit_has(view) || is_aligned_bf16(view);
    };
    return job.variant == MOEBIT_NORM_SINGLE_ROUNDING && !job.weight_before_norm && !job.flush &&
           !job.rstd && job.branch_scale == 1 && job.residual_scale == 1 &&
           job.tree.vector == vector_size && job.tree.threads == streaming_threads &&
           !job.tree.near_first && !job.tree.warps_in_order && job.rows > 0 && job.cols > 0 &&
           job.cols % vector_size == 0 &&
           job.cols <= streaming_threads * thread_vectors * vector_size && is_aligned_bf16(job.x) &&
           is_aligned_bf16(job.y) && absent_or_aligned(job.weight) &&
           absent_or_aligned(job.residual) && absent_or_aligned(job.residual_out);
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

__device__ static int own_index(int i)
{
    return i * streaming_threads + static_cast<int>(threadIdx.x);
}

/* From a row's vectors, zero where they lie outside it, to the normalised ones. */
static __device__ void normalise_row(const moebit_norm_job &job, int64_t row,
                                     uint4 (&bits)[thread_vectors])
{
    const int vectors = static_cast<int>(job.cols) / vector_size;
    vector x[thread_vectors];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < thread_vectors; i++) {
        x[i] = unpack_bf16(bits[i]);
        if (moebit_has(job.residual) && own_index(i) < vectors)
            x[i] = add_residual(job, row, own_index(i), x[i]);
#pragma unroll
        for (int k = 0; k < vector_size; k++)
            squares = fmaf(x[i].at[k], x[i].at[k], squares);
    }
    const float rstd = moebit_norm_rstd(&job, add_up_squares(block256, squares));
#pragma unroll
    for (int i = 0; i < thread_vectors; i++)
        if (own_index(i) < vectors)
            bits[i] = normalise(job, own_index(i), x[i], rstd);
}

template <bool from_sum, bool to_nvfp4>
static __global__ void __launch_bounds__(streaming_threads, from_sum ? 3 : 4)
    streaming_kernel(const __grid_constant__ streaming_job job)
{
    const moebit_norm_job &norm = job.norm;
    const int64_t row = blockIdx.x;
    const auto inside = [&](int i) {
        return own_index(i) < static_cast<int>(norm.cols) / vector_size;
    };
    const auto warp_inside = [&](int i) {
        return own_index(i) - lane_index() < static_cast<int>(norm.cols) / vector_size;
    };

    uint4 bits[thread_vectors] = {};
    if constexpr (from_sum) {
        const lane_slot own(job.sum, row);
#pragma unroll
        for (int i = 0; i < thread_vectors; i++) {
            if (warp_inside(i))
                bits[i] = sum_slots(job.sum, own, own_index(i), inside(i));
            if (job.keep_sum && inside(i))
                *vector_at(norm.x, row, own_index(i)) = bits[i];
        }
    } else {
        /* For the block that will run here next, which computes too long to hide its own loads. */
        const int64_t ahead = row + job.rows_ahead;
        if (ahead < norm.rows && threadIdx.x * line_vectors < norm.cols / vector_size)
            prefetch_to_l2(vector_at(norm.x, ahead, threadIdx.x * line_vectors));
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            if (inside(i))
                bits[i] = *vector_at(norm.x, row, own_index(i));
    }
    normalise_row(norm, row, bits);

    if constexpr (to_nvfp4) {
        const moebit_global_scale global = static_global_scale(job.quantize);
        const auto placed = [&](int i) {
            return placed_vector{bits[i], row, own_index(i), inside(i)};
        };
#pragma unroll
        for (int i = 0; i < thread_vectors; i += 2)
            if (warp_inside(i))
                quantize_vectors<MOEBIT_FORMAT_NVFP4, MOEBIT_RECIPE_VLLM_NORM>(
                    job.quantize.out, global, placed(i), placed(i + 1));
    } else {
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            if (inside(i))
                *vector_at(norm.y, row, own_index(i)) = bits[i];
    }
}

template <bool from_sum, bool to_nvfp4>
static void stream_rows(moebit_context *context, streaming_job job)
{
    job.rows_ahead = 4 * state_of(context)->multiprocessors;
    launch(context, streaming_kernel<from_sum, to_nvfp4>, {job.norm.rows, streaming_threads}, job);
}

void norm(moebit_context *context, const moebit_norm_job *job)
{
    if (streams(*job))
        stream_rows<false, false>(context, {*job, {}, {}, false, 0});
    else
        launch(context, general_kernel,
               {job->rows, static_cast<int>(moebit_round_up(job->tree.threads, MOEBIT_WARP))},
               *job);
}

bool fused_norm_quantize(moebit_context *context, const moebit_norm_job *norm,
                         const moebit_quantize_job *quantize)
{
    if (!streams(*norm) || quantize->recipe != MOEBIT_RECIPE_VLLM_NORM ||
        !quantizes_by_vectors(*quantize))
        return false;
    stream_rows<false, true>(context, {*norm, {}, *quantize, false, 0});
    return true;
}

bool fused_finalize_norm(moebit_context *context, const moebit_finalize_job *sum,
                         const moebit_norm_job *norm, bool keep_sum)
{
    if (!streams(*norm) || !sums_by_vectors(*sum))
        return false;
    stream_rows<true, false>(context, {*norm, *sum, {}, keep_sum, 0});
    return true;
}

} // namespace moebit
