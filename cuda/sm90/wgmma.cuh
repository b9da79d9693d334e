/* The warpgroup's instructions, with weights in registers and tokens in shared memory. */
#ifndef MOEBIT_CUDA_SM90_WGMMA_CUH
#define MOEBIT_CUDA_SM90_WGMMA_CUH

#include "cuda/tiled/pipeline.cuh"

namespace moebit::sm90
{

__device__ __forceinline__ uint64_t token_descriptor(uint32_t address)
{
    constexpr uint64_t swizzle_128 = uint64_t{1} << 62,
                       block_stride = uint64_t{swizzle_block_bytes >> 4} << 32;
    return swizzle_128 | block_stride | 1u << 16 | (address & 0x3FFFF) >> 4;
}

constexpr unsigned step_bytes = 32; /* of a token */

/* No carry reaches the upper half, which then costs no instruction. */
__device__ __forceinline__ uint64_t advanced(uint64_t descriptor, unsigned bytes)
{
    return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + bytes / 16;
}

__device__ __forceinline__ void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending> __device__ __forceinline__ void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/* Inline assembly needs every register spelt out. */
#define MOEBIT_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MOEBIT_SUMS_8 MOEBIT_FOUR(0)
#define MOEBIT_LIST_8 "%0, %1, %2, %3"
#define MOEBIT_SUMS_16 MOEBIT_SUMS_8, MOEBIT_FOUR(4)
#define MOEBIT_LIST_16 MOEBIT_LIST_8 ", %4, %5, %6, %7"
#define MOEBIT_SUMS_32 MOEBIT_SUMS_16, MOEBIT_FOUR(8), MOEBIT_FOUR(12)
#define MOEBIT_LIST_32 MOEBIT_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOEBIT_SUMS_48 MOEBIT_SUMS_32, MOEBIT_FOUR(16), MOEBIT_FOUR(20)
#define MOEBIT_LIST_48 MOEBIT_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MOEBIT_SUMS_64 MOEBIT_SUMS_48, MOEBIT_FOUR(24), MOEBIT_FOUR(28)
#define MOEBIT_LIST_64 MOEBIT_LIST_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEBIT_SUMS_80 MOEBIT_SUMS_64, MOEBIT_FOUR(32), MOEBIT_FOUR(36)
#define MOEBIT_LIST_80 MOEBIT_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MOEBIT_SUMS_96 MOEBIT_SUMS_80, MOEBIT_FOUR(40), MOEBIT_FOUR(44)
#define MOEBIT_LIST_96 MOEBIT_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MOEBIT_SUMS_112 MOEBIT_SUMS_96, MOEBIT_FOUR(48), MOEBIT_FOUR(52)
#define MOEBIT_LIST_112 MOEBIT_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MOEBIT_SUMS_128 MOEBIT_SUMS_112, MOEBIT_FOUR(56), MOEBIT_FOUR(60)
#define MOEBIT_LIST_128 MOEBIT_LIST_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEBIT_INPUTS                                                                           \
    "r"(a.registers[0]), "r"(a.registers[1]), "r"(a.registers[2]), "r"(a.registers[3]), "l"(b), \
        "n"(int{adds})
#define MOEBIT_WGMMA(width, inputs)                                                   \
    if constexpr (n == width && fp8)                                                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #width                       \
                     "k32.f32.e4m3.e4m3 {" MOEBIT_LIST_##width "}, " inputs ", 1, 1;" \
                     : MOEBIT_SUMS_##width                                            \
                     : MOEBIT_INPUTS);                                                \
    else if constexpr (n == width)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width                           \
                 "k16.f32.bf16.bf16 {" MOEBIT_LIST_##width "}, " inputs ", 1, 1, 0;"  \
                 : MOEBIT_SUMS_##width                                                \
                 : MOEBIT_INPUTS)

/* d[0 .. n / 2) = a b^T over 32 bytes of n tokens, on top of d if `adds`. */
template <int n, bool fp8 = false, bool adds = true>
__device__ __forceinline__ void wgmma(float *d, const fragment &a, uint64_t b)
{
    static_assert(n == 8 || (n % 16 == 0 && n <= 128));
    MOEBIT_WGMMA(8, "{%4, %5, %6, %7}, %8, %9");
    MOEBIT_WGMMA(16, "{%8, %9, %10, %11}, %12, %13");
    MOEBIT_WGMMA(32, "{%16, %17, %18, %19}, %20, %21");
    MOEBIT_WGMMA(48, "{%24, %25, %26, %27}, %28, %29");
    MOEBIT_WGMMA(64, "{%32, %33, %34, %35}, %36, %37");
    MOEBIT_WGMMA(80, "{%40, %41, %42, %43}, %44, %45");
    MOEBIT_WGMMA(96, "{%48, %49, %50, %51}, %52, %53");
    MOEBIT_WGMMA(112, "{%56, %57, %58, %59}, %60, %61");
    MOEBIT_WGMMA(128, "{%64, %65, %66, %67}, %68, %69");
}

} // namespace moebit::sm90

#endif
