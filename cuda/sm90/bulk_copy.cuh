/* Streaming weights with the copy engine. */
#ifndef MOEBIT_CUDA_SM90_BULK_COPY_CUH
#define MOEBIT_CUDA_SM90_BULK_COPY_CUH

#include "cuda/tiled/barrier.cuh"

namespace moebit::sm90
{

/* `read_once` keeps weights that one tile uses from pushing the tokens out of L2. */
template <bool read_once> struct bulk_copier {
    static constexpr int arrivals = 1;

    /* Orders this thread's use of shared memory before later copies. An arrival alone does not. */
    static __device__ __forceinline__ void fence()
    {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    /* Into L2, by one warp of each block. */
    static __device__ __forceinline__ void prefetch(const uint8_t *from, int bytes)
    {
        constexpr int piece = 4096;
#pragma unroll 1
        for (int at = (blockIdx.x + lane_index() * gridDim.x) * piece; at + piece <= bytes;
             at += MOEBIT_WARP * gridDim.x * piece)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + at), "n"(piece));
        __syncwarp();
    }

    /* Copies `count` pieces that lie `stride` apart, to places that lie `room` apart. The whole
     * warp calls this. */
    template <int room, int most>
    static __device__ __forceinline__ void copy(uint8_t *to, const uint8_t *from, int64_t stride,
                                                int count, int bytes, mbarrier &landed)
    {
        if (lane_index() != 0)
            return;
        uint64_t policy;
        if (read_once)
            asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        else
            asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&landed)),
            "r"(count * bytes)
            : "memory");
#pragma unroll
        for (int i = 0; i < most; i++)
            if (i < count)
                asm volatile(
                    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
                    "hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to + i * room)),
                    "l"(from + i * stride), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
                    : "memory");
    }
};

} // namespace moebit::sm90

#endif
