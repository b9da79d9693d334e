/* mma.sync without scales, built for each architecture: ptxas decides what FP8 runs on. */
#include "probe/gpu/fragments.cuh"

#define HAS_FP8_MMA (CUDART_VERSION >= 12040)

#define MMA(shape, types)                                                                \
    asm("mma.sync.aligned." shape ".row.col.f32." types ".f32 {%0, %1, %2, %3}, "        \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
        : "+f"(tile.sums[0]), "+f"(tile.sums[1]), "+f"(tile.sums[2]), "+f"(tile.sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

namespace moebit::probe
{

static __global__ void mma_kernel(moebit_dot_args args)
{
    lane_tile tile(args);
    uint32_t a[4], b[2];
    tile.load_a(a, args.a);
    tile.load_b(b, args.b);
    if (args.a_format == MOEBIT_FORMAT_BF16)
        MMA("m16n8k16", "bf16.bf16");
    else if (args.a_format == MOEBIT_FORMAT_FP16)
        MMA("m16n8k16", "f16.f16");
#if __CUDA_ARCH__ >= 890 && HAS_FP8_MMA
    else if (args.a_format == MOEBIT_FORMAT_E5M2)
        MMA("m16n8k32", "e5m2.e5m2");
    else if (args.b_format == MOEBIT_FORMAT_E5M2)
        MMA("m16n8k32", "e4m3.e5m2");
    else
        MMA("m16n8k32", "e4m3.e4m3");
#endif
    tile.store(args);
}

} // namespace moebit::probe

probe_launch probe_launch_mma(const moebit_dot_args *args, bool)
{
    using namespace moebit::probe;
    if (!HAS_FP8_MMA && moebit_dtype_size(args->a.dtype) == 1)
        return {PROBE_NOT_BUILT, nullptr};
    mma_kernel<<<count_blocks(args), MOEBIT_WARP>>>(*args);
    return {cudaGetLastError(), nullptr};
}
