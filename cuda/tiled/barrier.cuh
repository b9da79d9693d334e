/* Thin wrappers of the barriers and asynchronous copies that sm_80 and later have. */
#ifndef MOEBIT_CUDA_TILED_BARRIER_CUH
#define MOEBIT_CUDA_TILED_BARRIER_CUH

#include "cuda/cuda.cuh"

#if __CUDA_ARCH__ >= 900
#define MOEBIT_MBARRIER_WAIT "mbarrier.try_wait"
#else
#define MOEBIT_MBARRIER_WAIT "mbarrier.test_wait"
#endif

namespace moebit
{

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

struct mbarrier {
    uint64_t bits;

    __device__ void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* When this thread's copies have landed. */
    __device__ void arrive_after_copies()
    {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

    __device__ bool has_completed(uint32_t parity)
    {
        int completed;
        asm volatile("{\n.reg .pred done;\n" MOEBIT_MBARRIER_WAIT
                     ".parity.shared::cta.b64 done, [%1], %2;\n"
                     "selp.b32 %0, 1, 0, done;\n}"
                     : "=r"(completed)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return completed != 0;
    }

    /* For warps with time to spare: spinning takes issue slots and power from those that compute.
     */
    __device__ void wait_idly(uint32_t parity, unsigned nanoseconds)
    {
        while (!has_completed(parity))
            __nanosleep(nanoseconds);
    }

    /* The loop is in the assembly so that the compiler still takes the warp as converged. */
    __device__ void wait(uint32_t parity)
    {
        asm volatile("{\n.reg .pred done;\nagain:\n" MOEBIT_MBARRIER_WAIT
                     ".parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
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

/* With `zeros` it reads nothing and writes those. */
__device__ __forceinline__ void copy_16_bytes(uint32_t to, const void *from, bool zeros = false)
{
    asm volatile("{\n.reg .pred zeros;\nsetp.ne.b32 zeros, %2, 0;\n"
                 "cp.async.cg.shared.global [%0], [%1], 16, zeros;\n}" ::"r"(to),
                 "l"(from), "r"(int{zeros})
                 : "memory");
}

__device__ __forceinline__ void copy_4_bytes(uint32_t to, const void *from)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void wait_for_own_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Keeps the compiler from moving a register's uses across fences and waits. */
__device__ __forceinline__ void pin(float &value)
{
    asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void pin(uint32_t &value)
{
    asm volatile("" : "+r"(value)::"memory");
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

} // namespace moebit

#endif
