/* Quantization: a streaming kernel for BF16 under the presets' recipes, and the general path. */
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/quantize_kernel.cuh"
#include "ref/quantize.h"

namespace moebit
{

static streaming choose_kernel(const cuda_state &state, const moebit_quantize_job &job)
{
    if (!quantizes_by_vectors(job) || !is_aligned_bf16(job.source.x))
        return nullptr;
    if (job.out.format == MOEBIT_FORMAT_MXFP8 && job.recipe == MOEBIT_RECIPE_FLASHINFER)
        return streaming_kernel<MOEBIT_FORMAT_MXFP8, MOEBIT_RECIPE_FLASHINFER, software_encoder>;
    return state.native && !state.native->approximations_differ
               ? state.native->kernels.choose_quantizer(job)
               : choose_fp4_kernel<software_encoder>(job);
}

void quantize(moebit_context *context, const moebit_quantize_job *job)
{
    constexpr int threads = 128;
    const streaming kernel = choose_kernel(*state_of(context), *job);
    const int64_t row_blocks = moebit_ceil_div(job->width, threads * vector_size);
    const int64_t blocks = row_blocks * moebit_ceil_div(job->rows, rows_in_flight);
    if (kernel && blocks <= INT32_MAX)
        launch(context, kernel, {blocks, threads}, *job, static_cast<unsigned>(row_blocks));
    else
        each_position<moebit_quantize_job, moebit_quantize_at>(context, job);
}

} // namespace moebit
