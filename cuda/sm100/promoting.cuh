/* Promoted FP8 on sm_100. Each stage has an accumulator of its own for its chain. The four warps
 * that keep the sums in registers promote it, and then release the stage. */
#ifndef MOEBIT_CUDA_SM100_PROMOTING_CUH
#define MOEBIT_CUDA_SM100_PROMOTING_CUH

#include "cuda/blackwell/promote.cuh"
#include "cuda/sm100/family.cuh"

namespace moebit::sm100
{

struct promoting_family : family {
    static constexpr int routes = 64, stages = 7;
    static constexpr int stage_readers = blackwell::unit_threads;
    static constexpr bool pads_e2m1 = false;
    using formats = blackwell::promoted_formats;
    static_assert(stages * routes <= tensor_memory_columns);

    struct shared_part {
        mbarrier issued[stages], committed[stages], chain_ready[stages];
        uint32_t base; /* of tensor memory */

        __device__ void init()
        {
            for (int i = 0; i < stages; i++) {
                issued[i].init(MOEBIT_WARP);
                committed[i].init(1);
                chain_ready[i].init(MOEBIT_WARP);
            }
        }
    };
    using shared_state = blackwell::shared_state<promoting_family>;
    using position = blackwell::stage_position<promoting_family>;

    /* Calls work(tile, position) for every chunk of the block. Returns the position after them. */
    template <typename Work>
    static __device__ __forceinline__ position each_chunk(const experts_job &job,
                                                          shared_state &shared, Work work)
    {
        position at;
        shared.each_tile([&](const tile &next) {
            blackwell::fp8_chunk::each(job.phases[0].depth, [&](int) {
                work(next, at);
                at.advance();
            });
        });
        return at;
    }

    template <typename Instructions>
    static __device__ __forceinline__ void issue_chains(Instructions &core, const experts_job &job,
                                                        shared_state &shared)
    {
        shared_part &own = shared.own;
        position last = each_chunk(job, shared, [&](const tile &work, position at) {
            shared.full[at.index].wait(at.parity);
            core.fence_shared_memory();
            core.fence_after_sync();
            if (lane_index() == 0) {
                issue_chunk<blackwell::fp8_chunk>(
                    core, shared.stages[at.index], 1,
                    {own.base + at.index * routes, 0,
                     static_cast<uint32_t>(blackwell::tile_width(work)), false});
                core.commit(own.committed[at.index]);
            }
            __syncwarp();
            own.issued[at.index].arrive();
        });
        for (int i = 0; i < stages; i++, last.advance())
            shared.empty[last.index].wait(last.parity ^ 1);
        core.fence_after_sync();
        __syncwarp();
        core.deallocate(own.base, tensor_memory_columns);
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    retire_chains(Instructions &core, const blackwell::native_job &job, shared_state &shared)
    {
        commit_waiter waiter(job.setup);
        each_chunk(job.experts, shared, [&](const tile &, position at) {
            shared.own.issued[at.index].wait(at.parity);
            waiter.wait(core, shared.own.committed[at.index], at.parity);
            core.fence_before_sync();
            shared.own.chain_ready[at.index].arrive();
        });
    }

    template <moebit_scale_order order, typename Instructions>
    static __device__ __forceinline__ void
    add_chain(Instructions &core, const blackwell::native_job &job, shared_state &shared,
              position at, int width, float (&sums)[unit_strips][routes / 2])
    {
        shared.full[at.index].wait(at.parity); /* for the scales */
        const blackwell::chunk_scales scales(job, shared.stages[at.index]);
        const uint32_t unit = tensor_address(shared.own.base, threadIdx.x / MOEBIT_WARP * unit_rows,
                                             at.index * routes);
        shared.own.chain_ready[at.index].wait(at.parity);
        core.fence_after_sync();
        __syncwarp();
#pragma unroll
        for (int j = 0; j < routes / 8; j++) {
            if (8 * j >= width)
                break;
            float chains[unit_strips][4];
#pragma unroll
            for (int strip = 0; strip < unit_strips; strip++)
                core.load_fragment(tensor_address(unit, strip * strip_rows, 8 * j), chains[strip]);
            scales.promote<order>(j, chains, sums);
        }
        core.fence_before_sync();
        blackwell::fence_async_proxy(); /* or the next copy could overtake a load */
        shared.empty[at.index].arrive();
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    promote_tiles(Instructions &core, const blackwell::native_job &job, shared_state &shared)
    {
        position at;
        shared.each_tile([&](const tile &work) {
            float sums[unit_strips][routes / 2] = {};
            blackwell::with_scale_order(job.experts.gemm.plan.scale_order, [&](auto order) {
                blackwell::fp8_chunk::each(job.experts.phases[0].depth, [&](int) {
                    add_chain<decltype(order)::value>(core, job, shared, at,
                                                      blackwell::tile_width(work), sums);
                    at.advance();
                });
            });
            blackwell::finish_from_registers<void>(job.experts, work, shared.finishing, sums);
        });
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    compute(Instructions &core, const blackwell::native_job &job, shared_state &shared, int warp)
    {
        if (warp == issuing_warp)
            issue_chains(core, job.experts, shared);
        else if (warp == retiring_warp)
            retire_chains(core, job, shared);
        else
            promote_tiles(core, job, shared);
    }
};

} // namespace moebit::sm100

#endif
