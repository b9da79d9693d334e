/* Whether this GPU's approximate instructions are the models. Include it where the models are
 * compiled, under MOEBIT_APPROX_AS_MODELS. */
#ifndef MOEBIT_CUDA_BLACKWELL_APPROXIMATIONS_CUH
#define MOEBIT_CUDA_BLACKWELL_APPROXIMATIONS_CUH

#include "common/numerics/approx.h"
#include "cuda/cuda.cuh"

#ifdef MOEBIT_APPROX_IN_HARDWARE
#error "the instructions would be compared with themselves"
#endif

namespace moebit::blackwell
{

constexpr int compared_bits = 22; /* of a thread's number */

static __device__ bool differs_from_models(float x, uint32_t planted_error)
{
    float ex2, rcp, tanh;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(ex2) : "f"(x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rcp) : "f"(x));
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
    return (moebit_bits(ex2) ^ planted_error) != moebit_bits(moebit_ex2_approx(x)) ||
           moebit_bits(rcp) != moebit_bits(moebit_rcp_approx(x)) ||
           moebit_bits(tanh) != moebit_bits(moebit_tanh_approx(x));
}

/* Each thread takes its own sign, exponent and leading bits, once with zeros after them and once
 * with noise. So every row of the tables is read, and zeros, infinities and NaNs are met. */
static __global__ void compare_approximations(volatile bool *differ, bool planted)
{
    const uint32_t number = static_cast<uint32_t>(grid_thread());
    const uint32_t round = number << (32 - compared_bits);
    const uint32_t noise = number * 0x9E3779B1u >> compared_bits;
    if (differs_from_models(moebit_float(round), planted && round == moebit_bits(0.75f)) ||
        differs_from_models(moebit_float(round | noise), 0))
        *differ = true;
}

} // namespace moebit::blackwell

#endif
