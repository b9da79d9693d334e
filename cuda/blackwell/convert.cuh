/* The conversion to E2M1 that both Blackwell families have, and its twin. */
#ifndef MOEBIT_CUDA_BLACKWELL_CONVERT_CUH
#define MOEBIT_CUDA_BLACKWELL_CONVERT_CUH

#include "cuda/cuda.cuh"

namespace moebit::blackwell
{

struct hardware_conversion {
    /* One byte, with `even` in its low nibble. */
    static __device__ __forceinline__ uint32_t e2m1_pair(float even, float odd)
    {
        uint32_t codes;
        asm("{\n.reg .b8 pair;\ncvt.rn.satfinite.e2m1x2.f32 pair, %1, %2;\ncvt.u32.u8 %0, pair;\n}"
            : "=r"(codes)
            : "f"(odd), "f"(even));
        return codes;
    }
};

struct twin_conversion {
    static __device__ __forceinline__ uint32_t e2m1_pair(float even, float odd)
    {
        return moebit_e2m1_encode(even) | uint32_t{moebit_e2m1_encode(odd)} << 4;
    }
};

} // namespace moebit::blackwell

#endif
