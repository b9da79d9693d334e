/* wgmma, with a in registers and b in shared memory as in the layer's kernels. */
#include "cuda/sm90/wgmma.cuh"
#include "probe/gpu/fragments.cuh"

/* 16-bit types take one more operand, which says that b is not transposed. */
#define WGMMA(shape, types, last)                                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." types " {%0, %1, %2, %3}, " \
                 "{%4, %5, %6, %7}, %8, 1, 1, 1" last ";"                                  \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)                      \
                 : "memory")

namespace moebit::probe
{

template <moebit_format a_format, moebit_format b_format>
static __device__ void multiply(float (&d)[4], const uint32_t (&a)[4], uint64_t b)
{
    if constexpr (a_format == MOEBIT_FORMAT_BF16)
        WGMMA("m64n8k16", "bf16.bf16", ", 0");
    else if constexpr (a_format == MOEBIT_FORMAT_FP16)
        WGMMA("m64n8k16", "f16.f16", ", 0");
    else if constexpr (a_format == MOEBIT_FORMAT_E5M2)
        WGMMA("m64n8k32", "e5m2.e5m2", "");
    else if constexpr (b_format == MOEBIT_FORMAT_E5M2)
        WGMMA("m64n8k32", "e4m3.e5m2", "");
    else
        WGMMA("m64n8k32", "e4m3.e4m3", "");
}

template <moebit_format a_format, moebit_format b_format = a_format>
static __global__ void wgmma_kernel(moebit_dot_args args)
{
    __shared__ __align__(1024) uint32_t b[block_pairs][32]; /* swizzled rows of 128 bytes */
    lane_tile tile(args);
    if (threadIdx.x < block_pairs * row_words) {
        const int row = threadIdx.x / row_words, word = threadIdx.x % row_words;
        b[row][word ^ 4 * row] = load_word(args.b, tile.first_b_row + row, word);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();

    uint32_t a[4];
    tile.load_a(a, args.a);
    for (int i = 0; i < 4; i++) {
        pin(tile.sums[i]);
        pin(a[i]);
    }
    sm90::wgmma_fence();
    multiply<a_format, b_format>(tile.sums, a, sm90::token_descriptor(shared_address(b)));
    sm90::wgmma_commit();
    sm90::wgmma_wait<0>();
    for (float &sum : tile.sums)
        pin(sum);
    tile.store(args);
}

/* Null for formats that the instruction does not take. */
static void (*choose_kernel(const moebit_dot_args *args))(moebit_dot_args)
{
    if (args->a_format == MOEBIT_FORMAT_BF16)
        return wgmma_kernel<MOEBIT_FORMAT_BF16>;
    if (args->a_format == MOEBIT_FORMAT_FP16)
        return wgmma_kernel<MOEBIT_FORMAT_FP16>;
    if (args->a_format == MOEBIT_FORMAT_E5M2)
        return wgmma_kernel<MOEBIT_FORMAT_E5M2>;
    if (args->a_format == MOEBIT_FORMAT_E4M3 && args->b_format == MOEBIT_FORMAT_E5M2)
        return wgmma_kernel<MOEBIT_FORMAT_E4M3, MOEBIT_FORMAT_E5M2>;
    if (args->a_format == MOEBIT_FORMAT_E4M3)
        return wgmma_kernel<MOEBIT_FORMAT_E4M3>;
    return nullptr;
}

} // namespace moebit::probe

probe_launch probe_launch_wgmma(const moebit_dot_args *args, bool)
{
    using namespace moebit::probe;
    const auto kernel = choose_kernel(args);
    if (!kernel)
        return {cudaErrorInvalidValue, nullptr};
    kernel<<<count_blocks(args), 4 * MOEBIT_WARP>>>(*args);
    return {cudaGetLastError(), nullptr};
}
