/* Asynchronous copies from global to shared memory. The twins run the same instructions. */
#ifndef MOEBIT_CUDA_BLACKWELL_COPY_CUH
#define MOEBIT_CUDA_BLACKWELL_COPY_CUH

#include "cuda/tiled/barrier.cuh"

/* On sm_120 a copy to shared::cluster may call into the driver, which reserves gigabytes for that.
 * Toolkits without the other spelling build only the twins. */
#if CUDART_VERSION >= 12080
#define MOEBIT_BULK_TARGET "shared::cta"
#else
#define MOEBIT_BULK_TARGET "shared::cluster"
#endif

namespace moebit::blackwell
{

/* Bulk copies and tcgen05 reach shared memory by another path than loads and stores do. A barrier
 * orders the two only with this fence, even where the earlier access is a load. */
__device__ __forceinline__ void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* What TMA knows of a tensor in global memory. It is a kernel's parameter. */
struct alignas(128) tensor_map {
    uint8_t bytes[128];
};

/* The phase then also waits for so many bytes of bulk copies, begun before this or after. */
__device__ __forceinline__ void arrive_expecting(mbarrier &landed, int bytes)
{
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&landed)),
        "r"(bytes)
        : "memory");
}

/* By one thread. Addresses and `bytes` are multiples of 16. */
__device__ __forceinline__ void copy_in_bulk(void *to, const void *from, int bytes,
                                             mbarrier &landed)
{
    asm volatile("cp.async.bulk." MOEBIT_BULK_TARGET ".global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&landed))
                 : "memory");
}

} // namespace moebit::blackwell

#undef MOEBIT_BULK_TARGET

#endif
