/* The GEMMs beside those of tiled/. */
#ifndef MOEBIT_CUDA_GEMM_CUH
#define MOEBIT_CUDA_GEMM_CUH

#include "cuda/blackwell/slabs.cuh"
#include "ref/gemm.h"

namespace moebit
{

using gemm_kernel = void(moebit_context *context, const moebit_gemm_job &job);

/* For packed weights; null to decline. */
gemm_kernel *emulation_of(const moebit_context *context, const moebit_gemm_job &job);
/* For two plain matrices of floats. Returns false, having done nothing, to decline. */
bool gate_gemm(moebit_context *context, const moebit_gemm_job &job);

/* Whether the plan's steps are those of this GPU's 16-bit instruction. */
bool is_own_16_bit_model(const moebit_context *context, const moebit_dot_plan &plan,
                         moebit_reading reading);

__device__ inline moebit_factor weight_factor(const moebit_matrices &weights, bool in_slabs,
                                              moebit_reading reading, int64_t expert, int64_t row,
                                              int64_t col)
{
    if (in_slabs)
        return blackwell::slab_factor(weights, reading, expert, row, col);
    return weights.packed
               ? packed_factor(weights, reading, expert, row, col)
               : moebit_operand_factor(&weights.plain, reading, expert * weights.rows + row, col);
}

/* `holds` is true of expert 0 and of none after the first of which it is false. */
template <typename Holds>
__device__ inline int64_t last_expert_that(const moebit_gemm_job &job, Holds holds)
{
    int64_t low = 0, high = job.b.experts - 1;
    while (low < high) {
        const int64_t middle = (low + high + 1) / 2;
        if (holds(middle))
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

} // namespace moebit

#endif
