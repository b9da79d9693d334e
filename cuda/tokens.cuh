/* Making a GEMM's tokens under any options. `tokens` is from take_tokens(). */
#ifndef MOEBIT_CUDA_TOKENS_CUH
#define MOEBIT_CUDA_TOKENS_CUH

#include "cuda/tiled/job.cuh"

namespace moebit
{

/* Uninitialised, in the workspace. A scale for a whole row is not part of it. */
moebit_operand take_quantized(moebit_context *context, moebit_format format, int64_t rows,
                              int64_t cols);

/* From `gemm.a`. */
void widen_tokens(moebit_context *context, const moebit_gemm_job &gemm,
                  const moebit_operand &tokens);

bool can_make_tokens(const moebit_quantize_job &job);

struct made_tokens {
    moebit_operand tokens;
    float *row_scales; /* null unless each row has a scale */
};

/* These two set gemm->a where the GEMM reads it too. They may start before the kernel ahead of them
 * has ended: the prologue, and GEMM1. */
made_tokens quantize_tokens(moebit_context *context, const moebit_quantize_job &job,
                            moebit_gemm_job *gemm);
/* `sums` are GEMM1's. */
made_tokens activate_tokens(moebit_context *context, const moebit_layer &layer, const float *sums,
                            moebit_gemm_job *gemm);

} // namespace moebit

#endif
