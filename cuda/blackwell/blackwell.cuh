/* What the rest of the backend sees of the native Blackwell kernels.
 *
 * They do the jobs of tiled/job.cuh. Weights are the A operand and tokens the B operand, and both
 * reach the instructions as they were quantized. */
#ifndef MOEBIT_CUDA_BLACKWELL_BLACKWELL_CUH
#define MOEBIT_CUDA_BLACKWELL_BLACKWELL_CUH

#include "cuda/blackwell/setup.cuh"
#include "cuda/blackwell/slabs.cuh"
#include "cuda/tiled/job.cuh"

namespace moebit::blackwell
{

using quantizer_kernel = void (*)(moebit_quantize_job, unsigned);
using experts_runner = void(moebit_context *, const experts_job &, int64_t routes);

/* One family's kernels, on its instructions or on their twins. */
struct kernel_set {
    const char *name;
    experts_runner *run_experts, *run_promoted;
    quantizer_kernel (*choose_quantizer)(const moebit_quantize_job &); /* for FP4; or null */
};

kernel_set sm100_kernels(), sm100_twin_kernels(), sm120_kernels(), sm120_twin_kernels();

/* In pinned memory, so that the host sees a report without waiting. */
struct native_state {
    kernel_set kernels;
    volatile fault report;
    unsigned checked_formats[2]; /* by padding, a bit for each that has passed its first use */
    planted_fault planted;
    volatile bool approximations_differ; /* from the models, so no kernel here may use them */
    char name[96];                       /* of the kernels, if so */
};

/* A scale for a tensor or a row is no part of the multiplication. */
inline moebit_format kernel_format(moebit_format weights)
{
    return moebit_has_outer_scale(weights) ? MOEBIT_FORMAT_E4M3 : weights;
}

/* Whether such weights are packed in slabs, for these kernels. */
inline bool serves(const moebit_context *context, const moebit_matrices &weights)
{
    const moebit_format format = weights.plain.format, tokens = weights.partner;
    const packing layout = packing_of(weights);
    if (!state_of(context)->native)
        return false;
    if (layout == packing::fp8)
        return moebit_is_plain_fp8(tokens) && moebit_element_of(tokens) == MOEBIT_ELEMENT_E4M3;
    return is_padded(weights) ||
           (tokens == format &&
            (moebit_is_fp4(format) || moebit_is_mx(format) || layout == packing::bf16));
}

/* state.cu. Opening leaves state->native null on other GPUs. */
void open(moebit_context *context);
void close(moebit_context *context);
bool check_approximations(moebit_context *context);
void report_fault(moebit_context *context);
bool passes_first_use(moebit_context *context, const moebit_matrices &weights);

/* operands.cu. The last two are as in tiled/job.cuh. */
size_t packed_bytes(const moebit_matrices &matrices);
void pack(moebit_context *context, const moebit_matrices &matrices, int64_t expert,
          const moebit_operand &plain);
moebit_operand quantize_tokens(moebit_context *context, moebit_quantize_job job);
moebit_operand take_tokens(moebit_context *context, moebit_format format, int64_t rows,
                           int64_t cols);
moebit_operand tokens_for(moebit_context *context, const moebit_gemm_job &job);

inline void run_experts(moebit_context *context, const experts_job &job, int64_t routes)
{
    const kernel_set &kernels = state_of(context)->native->kernels;
    (job.gemm.plan.promoted ? kernels.run_promoted : kernels.run_experts)(context, job, routes);
}

} // namespace moebit::blackwell

#endif
