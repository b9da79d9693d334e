/* The streaming quantizer, for BF16 under the presets' recipes. */
#ifndef MOEBIT_CUDA_QUANTIZE_KERNEL_CUH
#define MOEBIT_CUDA_QUANTIZE_KERNEL_CUH

#include "cuda/quantize.cuh"

namespace moebit
{

constexpr int rows_in_flight = 4;

/* A thread has one column of vectors, in a few rows. */
template <moebit_format format, moebit_recipe recipe, typename Encoder>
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
        quantize_vectors<format, recipe, Encoder>(job.out, global, placed(i), placed(i + 1));
}

using streaming = void (*)(moebit_quantize_job, unsigned);

/* Null for other formats and recipes. */
template <typename Encoder> streaming choose_fp4_kernel(const moebit_quantize_job &job)
{
    constexpr moebit_recipe fast = MOEBIT_RECIPE_FLASHINFER, ieee = MOEBIT_RECIPE_FLASHINFER_IEEE;
    if (job.out.format == MOEBIT_FORMAT_NVFP4 && job.recipe == ieee)
        return streaming_kernel<MOEBIT_FORMAT_NVFP4, ieee, Encoder>;
    if (job.out.format == MOEBIT_FORMAT_NVFP4 && job.recipe == fast)
        return streaming_kernel<MOEBIT_FORMAT_NVFP4, fast, Encoder>;
    if (job.out.format == MOEBIT_FORMAT_MXFP4 && job.recipe == fast)
        return streaming_kernel<MOEBIT_FORMAT_MXFP4, fast, Encoder>;
    return nullptr;
}

} // namespace moebit

#endif
