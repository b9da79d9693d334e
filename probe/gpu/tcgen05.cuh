/* tcgen05.mma of sm_100, with a thread for each row of a, and with c stored to tensor memory. */
#ifndef MOEBIT_PROBE_GPU_TCGEN05_CUH
#define MOEBIT_PROBE_GPU_TCGEN05_CUH

#include "cuda/sm100/instructions.cuh"
#include "probe/gpu/blackwell.cuh"

namespace moebit::probe
{

constexpr int tile_pairs = 32; /* N */
constexpr int allocated_columns = 64;

/* Unswizzled, and with room for 128 rows whichever operand it is. */
struct alignas(128) shared_operand {
    uint32_t pieces[2][sm100::mma_rows][4];
    uint32_t scales[MOEBIT_WARP][4]; /* a tile of the 128x4 layout */

    /* Under mxf8f6f4, 16 E2M1 codes are followed by as many bytes of padding. */
    __device__ void fill(const moebit_tensor &data, const moebit_tensor &all_scales, int row)
    {
        const int own = threadIdx.x;
        const uint32_t *packed = static_cast<const uint32_t *>(data.data) + row * row_words / 2;
        for (int word = 0; word < row_words; word++)
            pieces[word / 4][own][word % 4] = fills_instruction(data) ? load_word(data, row, word)
                                              : word % 4 < 2 ? packed[word / 4 * 2 + word % 4]
                                                             : 0;
        scales[own % MOEBIT_WARP][own / MOEBIT_WARP] = load_scales(all_scales, row);
    }

    __device__ uint64_t descriptor() const
    {
        return sm100::plain_descriptor(shared_address(pieces), sizeof pieces[0]);
    }
};

template <typename Instructions> static __device__ void synchronize(Instructions &core)
{
    core.fence_shared_memory();
    core.fence_before_sync();
    __syncthreads();
    core.fence_after_sync();
}

template <typename Instructions>
static __device__ void issue(Instructions &core, const moebit_dot_args &args,
                             const shared_operand &a, const shared_operand &b, uint32_t base)
{
    const mma_kind kind = kind_of(args);
    const sm100::mma_operands in = {
        base,
        a.descriptor(),
        b.descriptor(),
        sm100::instruction_descriptor(kind, args.a_format, args.b_format, tile_pairs),
        base + tile_pairs,
        base + tile_pairs + sm100::scale_tile_columns,
        true};
    if (blackwell::scale_count(kind) > 0) {
        core.copy_scales(in.a_scales, sm100::scales_descriptor(shared_address(a.scales)));
        core.copy_scales(in.b_scales, sm100::scales_descriptor(shared_address(b.scales)));
    }
    if (kind == mma_kind::mxf4nvf4)
        core.template mma<mma_kind::mxf4nvf4>(in);
    else if (kind == mma_kind::mxf4)
        core.template mma<mma_kind::mxf4>(in);
    else if (kind == mma_kind::mxf8f6f4)
        core.template mma<mma_kind::mxf8f6f4>(in);
    else if (kind == mma_kind::f8f6f4)
        core.template mma<mma_kind::f8f6f4>(in);
    else
        core.template mma<mma_kind::f16>(in);
}

template <typename Instructions>
static __global__ void tcgen05_kernel(moebit_dot_args args,
                                      const __grid_constant__ instruction_setup setup)
{
    __shared__ shared_operand a, b;
    __shared__ mbarrier done;
    __shared__ uint32_t base;
    Instructions core(setup);
    const int warp = threadIdx.x / MOEBIT_WARP, first_pair = blockIdx.x * tile_pairs;
    const int row = first_pair / sm100::mma_rows * sm100::mma_rows + threadIdx.x;
    if (warp == 0) {
        core.allocate(&base, allocated_columns);
        core.relinquish_allocation();
    }
    if (threadIdx.x == 0)
        done.init(1);
    a.fill(args.a, args.a_scale, row);
    b.fill(args.b, args.b_scale, first_pair + threadIdx.x % tile_pairs);
    synchronize(core);

    const uint32_t sums = sm100::tensor_address(base, warp * MOEBIT_WARP, 0);
    const float c = static_cast<const float *>(args.c.data)[row];
#pragma unroll 1
    for (int n = 0; n < tile_pairs; n++)
        core.store_column(sums + n, c);
    synchronize(core);

    if (threadIdx.x == 0) {
        issue(core, args, a, b, base);
        core.commit(done);
    }
    __syncwarp();
    sm100::commit_waiter(setup).wait(core, done, 0);
#pragma unroll 1
    for (int n = 0; n < tile_pairs; n++) {
        const float d = core.load_column(sums + n);
        if (row == first_pair + n)
            static_cast<float *>(args.d.data)[row] = d;
        __syncwarp();
    }
    synchronize(core);
    if (warp == 0)
        core.deallocate(base, allocated_columns);
}

template <typename Instructions> static probe_launch launch_tcgen05(const moebit_dot_args *args)
{
    return run_reporting(tcgen05_kernel<Instructions>, args, count_blocks(args, tile_pairs),
                         sm100::mma_rows, Instructions::bytes);
}

} // namespace moebit::probe

#endif
