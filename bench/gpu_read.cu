#include "bench/gpu_read.h"

namespace
{

constexpr int threads = 256;
constexpr int loads = BENCH_READ_MULTIPLE / (threads * sizeof(uint4));

__global__ void __launch_bounds__(threads) read_zeros(uint4 *zeros)
{
    uint4 *first = zeros + static_cast<size_t>(blockIdx.x) * threads * loads + threadIdx.x;
    unsigned seen = 0;
#pragma unroll
    for (int i = 0; i < loads; i++) {
        const uint4 value = first[i * threads];
        seen |= value.x | value.y | value.z | value.w;
    }
    /* Never taken, so no line is left dirty; but the compiler has to keep the loads. */
    if (seen != 0)
        first->x = seen;
}

} // namespace

cudaError_t bench_gpu_read(void *zeros, size_t bytes, cudaStream_t stream)
{
    const auto blocks = static_cast<unsigned>(bytes / BENCH_READ_MULTIPLE);
    read_zeros<<<blocks, threads, 0, stream>>>(static_cast<uint4 *>(zeros));
    return cudaGetLastError();
}
