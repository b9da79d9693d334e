/* Promoted FP8 on sm_120. */
#ifndef MOEBIT_CUDA_SM120_PROMOTING_CUH
#define MOEBIT_CUDA_SM120_PROMOTING_CUH

#include "cuda/blackwell/promote.cuh"
#include "cuda/sm120/family.cuh"

namespace moebit::sm120
{

struct promoting_family : family {
    using formats = blackwell::promoted_formats;
    using shared_state = blackwell::shared_state<promoting_family>;

    template <moebit_scale_order order, typename Instructions>
    static __device__ __forceinline__ void
    add_chunk(Instructions &core, const blackwell::native_job &job,
              const blackwell::stage<routes> &in, int width, tile_sums &sums)
    {
        constexpr int steps = blackwell::chunk_instructions;
        constexpr uint32_t one = 127;
        fragment a[steps][unit_strips];
#pragma unroll
        for (int k = 0; k < steps * unit_strips; k++)
            a[k / unit_strips][k % unit_strips] = load_weights<blackwell::fp8_chunk>(
                in.weights, threadIdx.x / MOEBIT_WARP * unit_rows + k % unit_strips * strip_rows,
                k / unit_strips);
        const blackwell::chunk_scales scales(job, in);
#pragma unroll
        for (int j = 0; j < routes / 8; j++) {
            if (8 * j >= width)
                break;
            const fragment b[] = {load_tokens(in, j, 0), load_tokens(in, j, 2)};
            float chains[unit_strips][4] = {};
#pragma unroll
            for (int k = 0; k < steps * unit_strips; k++) {
                const int step = k / unit_strips, strip = k % unit_strips;
                const uint32_t *own = a[step][strip].registers;
                const uint32_t *tokens = b[step / 2].registers + step % 2 * 2;
                multiply<blackwell::fp8_chunk>(
                    core, chains[strip],
                    {{own[0], own[1], own[2], own[3]}, {tokens[0], tokens[1]}, one, one, 0});
            }
            scales.promote<order>(j, chains, sums);
        }
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    compute(Instructions &core, const blackwell::native_job &job, shared_state &shared, int)
    {
        blackwell::stage_position<promoting_family> position;
        shared.each_tile([&](const tile &work) {
            tile_sums sums = {};
            blackwell::with_scale_order(job.experts.gemm.plan.scale_order, [&](auto order) {
                blackwell::fp8_chunk::each(job.experts.phases[0].depth, [&](int) {
                    shared.full[position.index].wait(position.parity);
                    add_chunk<decltype(order)::value>(core, job, shared.stages[position.index],
                                                      blackwell::tile_width(work), sums);
                    blackwell::fence_async_proxy(); /* or the next copy could overtake a load */
                    shared.empty[position.index].arrive();
                    position.advance();
                });
            });
            blackwell::finish_from_registers<void>(job.experts, work, shared.finishing, sums);
        });
    }
};

} // namespace moebit::sm120

#endif
