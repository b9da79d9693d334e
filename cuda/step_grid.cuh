/* The two cuts of moebit_mma_step(), in few instructions. */
#ifndef MOEBIT_CUDA_STEP_GRID_CUH
#define MOEBIT_CUDA_STEP_GRID_CUH

#include "cuda/cuda.cuh"

namespace moebit
{

constexpr int zero_exponent = -5000; /* so that a product of zero is never the largest */

/* Adding a magnitude toward zero to `rounder`, whose last bit is the grid's, cuts it and leaves its
 * units in the low bits. */
struct step_grid {
    double rounder;

    /* `top` is the largest exponent among the products. */
    __device__ __forceinline__ step_grid(const moebit_mma_model &model, int top, float c)
    {
        top = max(top, c != 0 ? moebit_align_exponent(c, -126) : model.least_exponent);
        rounder = moebit_pow2_double(top - model.grid_bits + 52);
    }

    /* What is not finite stays as it is. */
    __device__ __forceinline__ double cut(double term) const
    {
        return copysign(__dadd_rz(fabs(term), rounder) - rounder, term);
    }
};

__device__ __forceinline__ float cut_sum(const moebit_mma_model &model, double sum)
{
    if (!(fabs(sum) < 0x1p128))
        return moebit_canonical(static_cast<float>(sum));
    const uint32_t bits = moebit_bits(__double2float_rz(sum));
    return moebit_float(bits & ~0u << (23 - model.result_bits)) + 0.0f;
}

/* Of the step of an FP4 instruction that holds column k. */
__device__ __forceinline__ int fp4_step_end(const moebit_dot_plan &plan, int k)
{
    const int at = k & (plan.tile - 1); /* a tile is a power of two */
    const bool is_long = at < plan.tile - plan.tile % (2 * MOEBIT_LONG_STEP);
    return min(is_long ? k - at % MOEBIT_LONG_STEP + MOEBIT_LONG_STEP
                       : (k & -MOEBIT_DOT_SPAN) + MOEBIT_DOT_SPAN,
               static_cast<int>(plan.depth));
}

} // namespace moebit

#endif
