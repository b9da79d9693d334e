/* The block-scaled mma.sync of sm_120. */
#ifndef MOEBIT_PROBE_GPU_SCALED_MMA_CUH
#define MOEBIT_PROBE_GPU_SCALED_MMA_CUH

#include "cuda/sm120/instructions.cuh"
#include "probe/gpu/blackwell.cuh"

namespace moebit::probe
{

__device__ inline uint32_t load_register(const moebit_tensor &data, int row, int word)
{
    if (fills_instruction(data))
        return load_word(data, row, word);
    return sm120::spread_e2m1(static_cast<const uint16_t *>(data.data)[row * row_words + word]);
}

template <typename Instructions>
static __global__ void scaled_mma_kernel(moebit_dot_args args, bool as_layer,
                                         const __grid_constant__ instruction_setup setup)
{
    constexpr moebit_format nv4 = MOEBIT_FORMAT_NVFP4, mx4 = MOEBIT_FORMAT_MXFP4,
                            mx8 = MOEBIT_FORMAT_MXFP8;
    Instructions core(setup);
    lane_tile tile(args);
    sm120::mma_operands in = {};
    tile.load_a(in.a, args.a, load_register);
    tile.load_b(in.b, args.b, load_register);
    const uint32_t rest = as_layer ? filler : 0;
    in.scale_byte = as_layer ? scale_byte_of(kind_of(args), blockIdx.x % 4) : 0;
    in.a_scales = load_scales(args.a_scale, tile.a_row + tile.quarter % 2 * 8, in.scale_byte, rest);
    in.b_scales = load_scales(args.b_scale, tile.b_row, in.scale_byte, rest);
    if (kind_of(args) == mma_kind::mxf4nvf4)
        core.template mma<mma_kind::mxf4nvf4, nv4, nv4>(tile.sums, in);
    else if (kind_of(args) == mma_kind::mxf4)
        core.template mma<mma_kind::mxf4, mx4, mx4>(tile.sums, in);
    else if (args.a_format == mx8 && args.b_format == mx8)
        core.template mma<mma_kind::mxf8f6f4, mx8, mx8>(tile.sums, in);
    else if (args.a_format == mx8)
        core.template mma<mma_kind::mxf8f6f4, mx8, mx4>(tile.sums, in);
    else if (args.b_format == mx8)
        core.template mma<mma_kind::mxf8f6f4, mx4, mx8>(tile.sums, in);
    else
        core.template mma<mma_kind::mxf8f6f4, mx4, mx4>(tile.sums, in);
    tile.store(args);
}

template <typename Instructions>
static probe_launch launch_scaled_mma(const moebit_dot_args *args, bool as_layer)
{
    return run_reporting(scaled_mma_kernel<Instructions>, args, as_layer, count_blocks(args),
                         MOEBIT_WARP, Instructions::bytes);
}

} // namespace moebit::probe

#endif
