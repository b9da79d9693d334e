/* The tcgen05 and TMA instructions of sm_100a and sm_103a. twin.cuh has the same in software.
 *
 * Every thread of the block makes one `hardware` first thing, and keeps it to the end. */
#ifndef MOEBIT_CUDA_SM100_INSTRUCTIONS_CUH
#define MOEBIT_CUDA_SM100_INSTRUCTIONS_CUH

#include "cuda/blackwell/convert.cuh"
#include "cuda/blackwell/copy.cuh"
#include "cuda/sm100/descriptors.cuh"
#include "cuda/sm100/tensor_map.cuh"

namespace moebit::sm100
{

#define MOEBIT_TCGEN05_MMA(name, scales)                                              \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %4, 0;\n"                    \
                 "tcgen05.mma.cta_group::1.kind::" name " [%0], %1, %2, %3, " scales  \
                 "adds;\n}" ::"r"(in.d),                                              \
                 "l"(in.a), "l"(in.b), "r"(in.instruction), "r"(int{in.accumulates}), \
                 "r"(in.a_scales), "r"(in.b_scales)                                   \
                 : "memory")

struct hardware : blackwell::hardware_conversion {
    static constexpr size_t bytes = 0;

    __device__ explicit hardware(const instruction_setup &) {}

    static bool encode(moebit_context *context, const code_tensor &tensor,
                       blackwell::tensor_map *map);

    /* By one thread, to a multiple of 1024. `landed` counts the codes' bytes, without the gaps. */
    __device__ void copy_box(void *to, const blackwell::tensor_map &from, int plane,
                             mbarrier &landed)
    {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %2, %3}], [%4];" ::"r"(shared_address(to)),
                     "l"(&from), "r"(0), "r"(plane), "r"(shared_address(&landed))
                     : "memory");
    }

    /* The next three are for one whole warp. `base` is in shared memory. */
    __device__ void allocate(uint32_t *base, uint32_t columns)
    {
        asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                         shared_address(base)),
                     "r"(columns)
                     : "memory");
    }

    __device__ void relinquish_allocation()
    {
        asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
    }

    __device__ void deallocate(uint32_t base, uint32_t columns)
    {
        asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(base),
                     "r"(columns)
                     : "memory");
    }

    /* These two surround any barrier that orders one thread's tcgen05 work after another's. */
    __device__ void fence_before_sync()
    {
        asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
    }

    __device__ void fence_after_sync()
    {
        asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
    }

    /* Between ordinary writes to shared memory and the instructions that read it. */
    __device__ void fence_shared_memory()
    {
        blackwell::fence_async_proxy();
    }

    /* The next three are for one thread, and are asynchronous. */
    __device__ void copy_scales(uint32_t to, uint64_t from)
    {
        asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from)
                     : "memory");
    }

    template <mma_kind kind> __device__ void mma(const mma_operands &in)
    {
        if constexpr (kind == mma_kind::mxf4nvf4)
            MOEBIT_TCGEN05_MMA("mxf4nvf4.block_scale.block16", "[%5], [%6], ");
        else if constexpr (kind == mma_kind::mxf4)
            MOEBIT_TCGEN05_MMA("mxf4.block_scale.block32", "[%5], [%6], ");
        else if constexpr (kind == mma_kind::mxf8f6f4)
            MOEBIT_TCGEN05_MMA("mxf8f6f4.block_scale.block32", "[%5], [%6], ");
        else if constexpr (kind == mma_kind::f8f6f4)
            MOEBIT_TCGEN05_MMA("f8f6f4", "");
        else
            MOEBIT_TCGEN05_MMA("f16", "");
    }

    /* One arrival, once this thread's earlier copies and multiplications are done. */
    __device__ void commit(mbarrier &done)
    {
        asm volatile(
            "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                shared_address(&done))
            : "memory");
    }

    /* The rest are for whole warps. Use this one through commit_waiter. */
    __device__ bool has_committed(mbarrier &done, uint32_t parity)
    {
        return done.has_completed(parity);
    }

    /* Warp w reaches the 32 lanes from 32 (w % 4). Loads and stores come with their waits.
     * This one reads 16 lanes by 8 columns, spread over the warp as mma.sync's results are. */
    __device__ void load_fragment(uint32_t address, float *d)
    {
        asm volatile("tcgen05.ld.sync.aligned.16x256b.x1.b32 {%0, %1, %2, %3}, [%4];\n"
                     "tcgen05.wait::ld.sync.aligned;"
                     : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
                     : "r"(address)
                     : "memory");
    }

    /* One column, a lane for each thread. */
    __device__ float load_column(uint32_t address)
    {
        float value;
        asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];\n"
                     "tcgen05.wait::ld.sync.aligned;"
                     : "=f"(value)
                     : "r"(address)
                     : "memory");
        return value;
    }

    __device__ void store_column(uint32_t address, float value)
    {
        asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};\n"
                     "tcgen05.wait::st.sync.aligned;" ::"r"(address),
                     "f"(value)
                     : "memory");
    }
};

#undef MOEBIT_TCGEN05_MMA

/* A commit that never came would hang the GPU. After the limit this reports a fault and stops
 * waiting for good, so that the kernel runs to its end and frees its tensor memory. */
class commit_waiter
{
    static constexpr uint64_t limit_nanoseconds = 1000000000;

    const instruction_setup &setup;
    bool gave_up = false;

    static __device__ uint64_t now()
    {
        uint64_t nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        return nanoseconds;
    }

  public:
    __device__ explicit commit_waiter(const instruction_setup &given) : setup(given) {}

    /* For one whole warp, after the commit has been issued. */
    template <typename Instructions>
    __device__ __forceinline__ void wait(Instructions &core, mbarrier &done, uint32_t parity)
    {
        /* The limit counts short pauses only: a long one means that the kernel was suspended. */
        constexpr uint64_t longest_pause = limit_nanoseconds / 16;
        uint64_t waited = 0, last = 0;
        while (!__all_sync(all_lanes, core.has_committed(done, parity)) && !gave_up) {
            const uint64_t time = now();
            waited += last == 0 ? 0 : min(time - last, longest_pause);
            last = time;
            gave_up = __any_sync(all_lanes, waited > limit_nanoseconds);
            setup.require(!gave_up, blackwell::fault::timed_out);
        }
        core.fence_after_sync();
    }
};

} // namespace moebit::sm100

#endif
