/* Thin wrappers of Hopper's barriers and asynchronous copies. */
#ifndef MOEBIT_CUDA_SM90_PTX_CUH
#define MOEBIT_CUDA_SM90_PTX_CUH

#include "cuda/cuda.cuh"

namespace moebit::sm90 {

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

struct mbarrier {
    uint64_t bits;

    __device__ void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* Once for the warp, after all its lanes have come here. */
    __device__ void arrive_as_warp()
    {
        __syncwarp();
        if (lane_index() == 0)
            arrive();
    }

    __device__ void arrive_expecting(uint32_t bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    /* When this thread's copy_16_bytes() calls have landed. */
    __device__ void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    __device__ void wait(uint32_t parity)
    {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

/* A place in a ring of barriers. A fresh barrier counts as having completed parity 1. */
template <int size> struct ring_position {
    int index = 0;
    uint32_t parity = 0;

    __device__ void advance()
    {
        if (++index == size) {
            index = 0;
            parity ^= 1;
        }
    }
};

__device__ __forceinline__ uint64_t cache_policy(bool read_once)
{
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ __forceinline__ void copy_bulk(void *to, const void *from, uint32_t bytes, mbarrier *landed, uint64_t policy)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(landed)), "l"(policy) : "memory");
}

/* Reads `bytes`, 16 or 0, and fills the rest with zeros. */
__device__ __forceinline__ void copy_16_bytes(uint32_t to, const void *from, uint32_t bytes)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/* Orders ordinary accesses to shared memory before those of the copy engine and tensor cores. */
__device__ __forceinline__ void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ int load_acquire(const int *flag)
{
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

__device__ __forceinline__ void increment_release(int *flag)
{
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(flag) : "memory");
}

template <int registers> __device__ __forceinline__ void shrink_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}

template <int registers> __device__ __forceinline__ void grow_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

} // namespace moebit::sm90

#endif
