/* Exact sums in two doubles. One is rounded down at each addition and the other up; they nearly
 * always round to the same fp32, which is then the true sum's. */
#ifndef MOEBIT_CUDA_EXACT_CUH
#define MOEBIT_CUDA_EXACT_CUH

#include "cuda/gemm.cuh"

namespace moebit
{

/* The way back: the reference's sum of the products from `first` to `end`. */
template <bool in_slabs = false>
static __device__ __noinline__ float exact_chain(const moebit_gemm_job &job, int64_t a_row,
                                                 int64_t expert, int64_t col, int64_t first,
                                                 int64_t end)
{
    constexpr moebit_reading reading = MOEBIT_READ_NATIVE;
    moebit_exact_sum sum;
    moebit_exact_start(&sum, 0);
#pragma unroll 1
    for (int64_t k = first; k < end; k++) {
        const moebit_factor b = weight_factor(job.b, in_slabs, reading, expert, col, k);
        sum.head = moebit_exact_add_to(
            &sum, sum.head, moebit_operand_factor(&job.a, reading, a_row, k).value * b.value);
    }
    return moebit_exact_round(&sum);
}

/* A sum of zero is +0. */
__device__ inline float round_exact_sum(double sum)
{
    return moebit_canonical(static_cast<float>(sum + 0.0));
}

struct interval {
    double lower, upper;

    __device__ void add(interval other)
    {
        lower = __dadd_rd(lower, other.lower);
        upper = __dadd_ru(upper, other.upper);
    }

    __device__ bool decides() const
    {
        return moebit_bits(round_exact_sum(lower)) == moebit_bits(round_exact_sum(upper));
    }
};

} // namespace moebit

#endif
