/* Multiplying on sm_100: one thread issues 128 rows by up to 128 routes into one of two
 * accumulators in tensor memory, while four warps finish the tile in the other.
 *
 * The issuer runs as far ahead as the stages are filled. Only the retiring warp waits for
 * tcgen05, and under a time limit; it tells the others through ordinary barriers. So no mistake
 * about the tensor core can leave a warp waiting. */
#ifndef MOEBIT_CUDA_SM100_FAMILY_CUH
#define MOEBIT_CUDA_SM100_FAMILY_CUH

#include "cuda/blackwell/kernel.cuh"
#include "cuda/sm100/instructions.cuh"

namespace moebit::sm100
{

struct family {
    static constexpr int routes = 128, stages = 6, shared_bytes = 232448;
    static constexpr int issuing_warp = blackwell::weights_warp + 1,
                         retiring_warp = issuing_warp + 1;
    static constexpr int threads = (retiring_warp + 1) * MOEBIT_WARP;
    static constexpr int stage_readers = MOEBIT_WARP;
    static constexpr bool pads_e2m1 = true; /* see tensor_map.cuh */
    using formats = blackwell::chained_formats;

    /* Each stage has its own columns for the scales of both operands. */
    static constexpr int scale_columns = 2 * blackwell::most_chunk_slabs * scale_tile_columns;
    static_assert(2 * routes + stages * scale_columns <= tensor_memory_columns &&
                  group_rows == mma_rows);

    struct shared_part {
        mbarrier issued[stages], committed[stages], sums_ready[2], sums_free[2];
        uint32_t base; /* of tensor memory */

        __device__ void init()
        {
            for (int i = 0; i < stages; i++) {
                issued[i].init(MOEBIT_WARP);
                committed[i].init(1);
            }
            for (int i = 0; i < 2; i++) {
                sums_ready[i].init(MOEBIT_WARP);
                sums_free[i].init(blackwell::unit_threads);
            }
        }
    };
    using shared_state = blackwell::shared_state<family>;

    template <typename Instructions>
    static void map_weights(moebit_context *context, blackwell::native_job &job)
    {
        constexpr blackwell::slab_shape shape(MOEBIT_FORMAT_MXFP4, true);
        for (int i = 0; i < (job.experts.part == experts_part::both ? 2 : 1); i++) {
            const gemm_phase &phase = job.experts.phases[i];
            const int64_t groups = int64_t{job.experts.experts} * phase.groups;
            if (!Instructions::encode(
                    context, codes_of_slabs(phase.weights, groups * shape.slabs(phase.depth)),
                    &job.maps[i]))
                return;
        }
    }

    template <typename Instructions, typename Shared>
    static __device__ __forceinline__ void start(Instructions &core, Shared &shared)
    {
        if (threadIdx.x / MOEBIT_WARP == issuing_warp) {
            core.allocate(&shared.own.base, tensor_memory_columns);
            core.relinquish_allocation();
        }
        core.fence_before_sync();
        __syncthreads();
        core.fence_after_sync();
    }

    struct chunk_target {
        uint32_t sums, scales; /* in tensor memory */
        uint32_t width;
        bool accumulates;
    };

    template <typename Chunk, typename Instructions, typename Stage>
    static __device__ __forceinline__ void issue_chunk(Instructions &core, const Stage &in,
                                                       int slabs, chunk_target to)
    {
        /* Padded, MXFP4 takes the room of MXFP8. */
        constexpr blackwell::slab_shape shape(Chunk::tokens);
        const auto weights = [&](int slab) {
            return shared_address(in.weights) + slab * shape.bytes();
        };
        const auto scales = [&](int slab, int operand) {
            return to.scales + (2 * slab + operand) * scale_tile_columns;
        };
#pragma unroll
        for (int slab = 0; Chunk::scaled && slab < Chunk::slabs && slab < slabs; slab++) {
            core.copy_scales(scales(slab, 0),
                             scales_descriptor(weights(slab) + shape.code_bytes()));
            core.copy_scales(scales(slab, 1),
                             scales_descriptor(shared_address(in.token_scales[slab])));
        }
#pragma unroll
        for (int i = 0; i < blackwell::chunk_instructions; i++) {
            const int slab = i / Chunk::slab_instructions, step = i % Chunk::slab_instructions;
            if (slab < slabs)
                core.template mma<Chunk::kind>(
                    {to.sums,
                     Chunk::padded
                         ? swizzled_descriptor(weights(slab) + step * blackwell::instruction_bytes)
                         : plain_descriptor(weights(slab) + 2 * step * shape.piece_stride(),
                                            shape.piece_stride()),
                     swizzled_descriptor(shared_address(in.tokens) +
                                         i * blackwell::instruction_bytes),
                     instruction_descriptor(Chunk::kind, Chunk::weights, Chunk::tokens, to.width,
                                            step * blackwell::scale_count(Chunk::kind)),
                     scales(slab, 0), scales(slab, 1), to.accumulates || i > 0});
        }
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    issue_tiles(Instructions &core, const blackwell::native_job &job, shared_state &shared)
    {
        shared_part &own = shared.own;
        const uint32_t base = own.base;
        blackwell::stage_position<family> filled;
        ring_position<2> sums;
        shared.each_tile([&](const tile &work) {
            own.sums_free[sums.index].wait(sums.parity ^ 1);
            chunk_target to = {base + sums.index * routes, 0,
                               static_cast<uint32_t>(blackwell::tile_width(work)), false};
            formats::with_chunk(job, [&](auto chunk) {
                using Chunk = decltype(chunk);
                Chunk::each(job.experts.phases[work.phase].depth, [&](int slabs) {
                    shared.full[filled.index].wait(filled.parity);
                    core.fence_shared_memory();
                    core.fence_after_sync();
                    to.scales = base + 2 * routes + filled.index * scale_columns;
                    if (lane_index() == 0) {
                        issue_chunk<Chunk>(core, shared.stages[filled.index], slabs, to);
                        core.commit(own.committed[filled.index]);
                    }
                    __syncwarp();
                    own.issued[filled.index].arrive();
                    filled.advance();
                    to.accumulates = true;
                });
            });
            sums.advance();
        });
        for (int i = 0; i < 2; i++, sums.advance())
            own.sums_free[sums.index].wait(sums.parity ^ 1);
        core.fence_after_sync();
        __syncwarp();
        core.deallocate(base, tensor_memory_columns);
    }

    /* The time limit starts once a chunk is issued, since its operands may take any time. */
    template <typename Instructions>
    static __device__ __forceinline__ void
    retire_tiles(Instructions &core, const blackwell::native_job &job, shared_state &shared)
    {
        shared_part &own = shared.own;
        commit_waiter waiter(job.setup);
        blackwell::stage_position<family> oldest;
        ring_position<2> sums;
        shared.each_tile([&](const tile &work) {
            formats::with_chunk(job, [&](auto chunk) {
                decltype(chunk)::each(job.experts.phases[work.phase].depth, [&](int) {
                    own.issued[oldest.index].wait(oldest.parity);
                    waiter.wait(core, own.committed[oldest.index], oldest.parity);
                    core.fence_before_sync();
                    shared.empty[oldest.index].arrive();
                    oldest.advance();
                });
            });
            own.sums_ready[sums.index].arrive();
            sums.advance();
        });
    }

    template <typename Instructions>
    static __device__ __forceinline__ void finish_tiles(Instructions &core, const experts_job &job,
                                                        shared_state &shared, int warp)
    {
        shared_part &own = shared.own;
        ring_position<2> sums;
        shared.each_tile([&](const tile &work) {
            own.sums_ready[sums.index].wait(sums.parity);
            core.fence_after_sync();
            const uint32_t unit = tensor_address(own.base, warp * unit_rows, sums.index * routes);
            blackwell::finish_tile<blackwell::native_requantizer<Instructions>>(
                job, work, shared.finishing, [&](int first, blackwell::batch_sums &next) {
                    __syncwarp();
#pragma unroll
                    for (int k = 0; k < unit_strips * blackwell::batch_routes / 8; k++) {
                        const int strip = k % unit_strips, j = k / unit_strips;
                        if (first + 8 * j < work.routes)
                            core.load_fragment(
                                tensor_address(unit, strip * strip_rows, first + 8 * j),
                                &next[strip][4 * j]);
                    }
                });
            core.fence_before_sync();
            own.sums_free[sums.index].arrive();
            sums.advance();
        });
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    compute(Instructions &core, const blackwell::native_job &job, shared_state &shared, int warp)
    {
        if (warp == issuing_warp)
            issue_tiles(core, job, shared);
        else if (warp == retiring_warp)
            retire_tiles(core, job, shared);
        else
            finish_tiles(core, job.experts, shared, warp);
    }
};

} // namespace moebit::sm100

#endif
