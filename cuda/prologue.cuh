/* The layer's first kernel: it routes the tokens, and quantizes them under the commonest recipes.
 */
#ifndef MOEBIT_CUDA_PROLOGUE_CUH
#define MOEBIT_CUDA_PROLOGUE_CUH

#include "cuda/tokens.cuh"

namespace moebit
{

/* Whether the prologue and the fused epilogue have this quantizer, for the tokens of `gemm`. */
bool has_fused_quantizer(const moebit_context *context, const moebit_quantize_job &job,
                         const moebit_gemm_job &gemm);

/* Fills the lists of routes in `experts`, and the tokens in `made` unless that is null. */
void run_prologue(moebit_context *context, const moebit_layer &layer, experts_job *experts,
                  const made_tokens *made);

} // namespace moebit

#endif
