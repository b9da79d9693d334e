/* RMSNorm, a block for each row: the general path, and a streaming kernel for BF16 that keeps the
 * row in registers and can take it from finalize. */
#include "cuda/finalize.cuh"
#include "cuda/norm.cuh"
#include "ref/norm.h"

namespace moebit
{

constexpr moebit_square_tree block256 = {vector_size, streaming_threads, false, false,
                                         MOEBIT_MEAN_DIVIDE};

/* The block's threads are those of the tree, or a warp if that has fewer. */
static __device__ float add_up_squares(moebit_square_tree tree, float own, float *warp_sums)
{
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
    __shared__ float warp_sums[MOEBIT_WARP];
    if (source < 0)
        return;
    float rstd = 1;
    if (job.variant != MOEBIT_NORM_NONE)
        rstd = moebit_norm_rstd(
            &job, add_up_squares(job.tree,
                                 thread < job.tree.threads
                                     ? moebit_norm_thread_squares(&job, source, thread)
                                     : 0.0f,
                                 warp_sums));
    if (job.rstd && thread == 0)
        job.rstd[row] = rstd;
    if (moebit_norm_writes_rows(&job))
        for (int64_t col = thread; col < job.cols; col += blockDim.x)
            moebit_norm_apply(&job, row, col, rstd);
}

/* To a multiprocessor; the sum needs registers for its rows in flight. */
constexpr __host__ __device__ int streaming_blocks(bool from_sum)
{
    return from_sum ? 3 : 4;
}

struct streaming_job {
    moebit_norm_job norm;
    moebit_finalize_job sum;
    bool keep_sum;
};

static __device__ int own_index(int i)
{
    return i * streaming_threads + static_cast<int>(threadIdx.x);
}

/* Vectors beyond the row's `vectors` are zero. */
template <bool from_sum>
static __device__ void read_row(const streaming_job &job, int64_t row, int vectors,
                                uint4 (&bits)[thread_vectors])
{
    const moebit_norm_job &norm = job.norm;
    if constexpr (from_sum) {
        const lane_slot own(job.sum, row);
#pragma unroll
        for (int i = 0; i < thread_vectors; i++) {
            bits[i] = own_index(i) - lane_index() < vectors
                          ? sum_slots(job.sum, own, own_index(i), own_index(i) < vectors)
                          : uint4{};
            if (job.keep_sum && own_index(i) < vectors)
                *vector_at(norm.x, row, own_index(i)) = bits[i];
        }
    } else {
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            bits[i] = own_index(i) < vectors ? *vector_at(norm.x, row, own_index(i)) : uint4{};
        if (row + gridDim.x < norm.rows && own_index(0) * line_vectors < vectors)
            prefetch_to_l2(vector_at(norm.x, row + gridDim.x, own_index(0) * line_vectors));
    }
}

template <bool from_sum>
static __global__ void __launch_bounds__(streaming_threads, streaming_blocks(from_sum))
    streaming_kernel(const __grid_constant__ streaming_job job)
{
    __shared__ gain_table table; /* unused by a sum, whose blocks have one row each */
    __shared__ float warp_sums[2][MOEBIT_WARP]; /* rows take turns, which saves a barrier */
    const moebit_norm_job &norm = job.norm;
    const int vectors = static_cast<int>(norm.cols) / vector_size;
#pragma unroll
    for (int i = 0; i < thread_vectors; i++)
        if (!from_sum && own_index(i) < vectors)
            table.put(own_index(i), gains_at(norm, own_index(i)));

    for (unsigned row = blockIdx.x, turn = 0; row < norm.rows; row += gridDim.x, turn ^= 1) {
        uint4 bits[thread_vectors];
        read_row<from_sum>(job, row, vectors, bits);
        vector x[thread_vectors];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < thread_vectors; i++) {
            x[i] = unpack_bf16(bits[i]);
            if (moebit_has(norm.residual) && own_index(i) < vectors)
                x[i] = add_residual(norm, row, own_index(i), x[i]);
#pragma unroll
            for (const float value : x[i].at)
                squares = fmaf(value, value, squares);
        }
        const float rstd =
            moebit_norm_rstd(&norm, add_up_squares(block256, squares, warp_sums[turn]));
#pragma unroll
        for (int i = 0; i < thread_vectors; i++)
            if (own_index(i) < vectors)
                *vector_at(norm.y, row, own_index(i)) = normalise(
                    x[i], rstd, from_sum ? gains_at(norm, own_index(i)) : table.get(own_index(i)));
        if (from_sum)
            break;
    }
}

template <bool from_sum> static void stream_rows(moebit_context *context, const streaming_job &job)
{
    /* Blocks that stay spread the cost of the gains, but a sum is faster when blocks come and go.
     */
    const int64_t blocks = moebit_least(
        job.norm.rows,
        from_sum ? INT32_MAX : streaming_blocks(from_sum) * state_of(context)->multiprocessors);
    launch(context, streaming_kernel<from_sum>, {blocks, streaming_threads}, job);
}

void norm(moebit_context *context, const moebit_norm_job *job)
{
    if (streams(*job))
        stream_rows<false>(context, {*job, {}, false});
    else
        launch(context, general_kernel,
               {job->rows, static_cast<int>(moebit_round_up(job->tree.threads, MOEBIT_WARP))},
               *job);
}

bool fused_finalize_norm(moebit_context *context, const moebit_finalize_job *sum,
                         const moebit_norm_job *norm, bool keep_sum)
{
    if (!streams(*norm) || !sums_by_vectors(*sum))
        return false;
    stream_rows<true>(context, {*norm, *sum, keep_sum});
    return true;
}

} // namespace moebit
