/* Quantization: a streaming kernel for BF16 under the presets' recipes, and the general path. */
#include "cuda/elementwise.cuh"
#include "cuda/quantize.cuh"

namespace moebit
{

constexpr int rows_in_flight = 4;

/* A thread has one column of vectors, in a few rows. */
template <moebit_format format, moebit_recipe recipe>
static __global__ void __launch_bounds__(128)
    streaming_kernel(const __grid_constant__ moebit_quantize_job job, unsigned row_blocks)
{
    const int index = static_cast<int>(blockIdx.x % row_blocks * blockDim.x + threadIdx.x);
    const int64_t first_row = int64_t{blockIdx.x / row_blocks} * rows_in_flight;
    const bool inside = index < job.width / vector_size;
    uint4 bits[rows_in_flight] = {};
#pragma unroll
    for (int i = 0; i < rows_in_flight; i++)
        if (inside && first_row + i < job.rows)
            bits[i] = __ldcs(vector_at(job.source.x, first_row + i, index));
    const moebit_global_scale global = static_global_scale(job);
    const auto placed = [&](int i) {
        return placed_vector{bits[i], first_row + i, index, inside && first_row + i < job.rows};
    };
#pragma unroll
    for (int i = 0; i < rows_in_flight; i += 2)
        quantize_vectors<format, recipe>(job.out, global, placed(i), placed(i + 1));
}

using streaming = void (*)(moebit_quantize_job, unsigned);

static streaming choose_kernel(const moebit_quantize_job &job)
{
    constexpr moebit_recipe fast = MOEBIT_RECIPE_FLASHINFER, ieee = MOEBIT_RECIPE_FLASHINFER_IEEE;
    if (!quantizes_by_vectors(job) || !is_aligned_bf16(job.source.x))
        return nullptr;
    if (job.out.format == MOEBIT_FORMAT_NVFP4 && job.recipe == ieee)
        return streaming_kernel<MOEBIT_FORMAT_NVFP4, ieee>;
    if (job.recipe != fast)
        return nullptr;
    switch (job.out.format) {
    case MOEBIT_FORMAT_NVFP4:
        return streaming_kernel<MOEBIT_FORMAT_NVFP4, fast>;
    case MOEBIT_FORMAT_MXFP4:
        return streaming_kernel<MOEBIT_FORMAT_MXFP4, fast>;
    case MOEBIT_FORMAT_MXFP8:
        return streaming_kernel<MOEBIT_FORMAT_MXFP8, fast>;
    default:
        return nullptr;
    }
}

void quantize(moebit_context *context, const moebit_quantize_job *job)
{
    constexpr int threads = 128;
    const streaming kernel = choose_kernel(*job);
    const int64_t row_blocks = moebit_ceil_div(job->width, threads * vector_size);
    const int64_t blocks = row_blocks * moebit_ceil_div(job->rows, rows_in_flight);
    if (kernel && blocks <= INT32_MAX)
        launch(context, kernel, {blocks, threads}, *job, static_cast<unsigned>(row_blocks));
    else
        each_position<moebit_quantize_job, moebit_quantize_at>(context, job);
}

} // namespace moebit
