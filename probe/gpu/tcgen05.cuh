/* tcgen05.mma of sm_100, with a thread for each row of a, and with c stored to tensor memory. */
#ifndef MOEBIT_PROBE_GPU_TCGEN05_CUH
#define MOEBIT_PROBE_GPU_TCGEN05_CUH

#include "cuda/sm100/instructions.cuh"
#include "probe/gpu/blackwell.cuh"

namespace moebit::probe
{

constexpr int allocated_columns = 256;
constexpr int operand_scale_columns = 2 * sm100::scale_tile_columns; /* K = 96 has six scales */

__host__ __device__ constexpr int tile_pairs(bool as_layer)
{
    return as_layer ? 8 : 32;
}

/* Where a block puts an operand. Blocks that do as the layer does take turns with each choice. */
struct placement {
    bool swizzled;
    int instruction; /* of the four in a swizzled row */
    int scale_byte;
    uint32_t filler; /* for what the instruction must not read */
};

/* With room for 128 rows, whichever operand it is. */
struct alignas(1024) shared_operand {
    static constexpr int row_pieces = 8, piece_words = 4;

    uint32_t pieces[sm100::mma_rows * row_pieces][piece_words];
    uint32_t scales[2][MOEBIT_WARP][4]; /* tiles of the 128x4 layout */

    /* Under mxf8f6f4, 16 E2M1 codes are followed by as many bytes of padding. */
    __device__ void fill(const moebit_tensor &data, const moebit_tensor &all_scales, int row,
                         placement at)
    {
        const int own = threadIdx.x, taken = fills_instruction(data) ? piece_words : 2;
        const int words =
            data.dtype == MOEBIT_DTYPE_U8 ? static_cast<int>(data.shape[1]) / 4 : row_words;
        const uint32_t *from = static_cast<const uint32_t *>(data.data) + row * words;
        for (int piece = 0; piece < row_pieces; piece++) {
            uint32_t *to = pieces[at.swizzled ? own * row_pieces + (piece ^ own % row_pieces)
                                              : piece * sm100::mma_rows + own];
            for (int i = 0; i < piece_words; i++) {
                const int word = (piece - 2 * at.instruction) * taken + i;
                to[i] = i < taken && word >= 0 && word < words ? from[word] : at.filler;
            }
        }
        for (int tile = 0; tile < 2; tile++)
            scales[tile][own % MOEBIT_WARP][own / MOEBIT_WARP] =
                load_scales(all_scales, row, at.scale_byte - 4 * tile, at.filler);
    }

    __device__ uint64_t descriptor(placement at) const
    {
        const uint32_t first = shared_address(pieces);
        return at.swizzled ? sm100::swizzled_descriptor(first + at.instruction *
                                                                    blackwell::instruction_bytes)
                           : sm100::plain_descriptor(first, sm100::mma_rows * sizeof pieces[0]);
    }

    template <typename Instructions>
    __device__ void copy_scales(Instructions &core, uint32_t to) const
    {
        for (int tile = 0; tile < 2; tile++)
            core.copy_scales(to + tile * sm100::scale_tile_columns,
                             sm100::scales_descriptor(shared_address(scales[tile])));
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
static __device__ void multiply(Instructions &core, mma_kind kind, const sm100::mma_operands &in)
{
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

/* Column n from `sums` on belongs to row first_pair + n. `row` is the thread's own. */
template <typename Instructions>
static __device__ void store_by_columns(Instructions &core, uint32_t sums, int row, int first_pair,
                                        float *d)
{
#pragma unroll 1
    for (int n = 0; n < tile_pairs(false); n++) {
        const float sum = core.load_column(sums + n);
        if (row == first_pair + n)
            d[row] = sum;
        __syncwarp();
    }
}

template <typename Instructions>
static __device__ void store_by_fragments(Instructions &core, uint32_t sums, int row,
                                          int first_pair, float *d)
{
    for (int strip = 0; strip < MOEBIT_WARP; strip += 16) {
        float fragment[4];
        core.load_fragment(sm100::tensor_address(sums, strip, 0), fragment);
        for (int i = 0; i < 4; i++) {
            const int pair = first_pair + 2 * (lane_index() % 4) + i % 2;
            if (row - lane_index() + strip + lane_index() / 4 + 8 * (i / 2) == pair)
                d[pair] = fragment[i];
        }
        __syncwarp();
    }
}

/* The rows of b repeat to fill N, and the last copy is read. */
template <typename Instructions>
static __global__ void tcgen05_kernel(moebit_dot_args args, bool as_layer,
                                      const __grid_constant__ instruction_setup setup)
{
    __shared__ shared_operand a, b;
    __shared__ mbarrier done;
    __shared__ uint32_t base;
    Instructions core(setup);
    const mma_kind kind = kind_of(args);
    const bool long_step = args.a_scale.shape[1] > 4;
    const int pairs = tile_pairs(as_layer), first_pair = blockIdx.x * pairs;
    const int width = as_layer ? pairs * (1 + blockIdx.x / 16 % 16) : pairs;
    const int warp = threadIdx.x / MOEBIT_WARP;
    const int row = first_pair / sm100::mma_rows * sm100::mma_rows + threadIdx.x;
    const int turn = as_layer ? blockIdx.x % 4 : 0, scale_byte = scale_byte_of(kind, turn);
    const bool from_tma = as_layer && !fills_instruction(args.a);
    const placement of_a = {long_step || from_tma, from_tma ? turn : 0, scale_byte,
                            as_layer ? filler : 0};
    const placement of_b = {long_step || as_layer, turn, scale_byte, of_a.filler};
    if (warp == 0) {
        core.allocate(&base, allocated_columns);
        core.relinquish_allocation();
    }
    if (threadIdx.x == 0)
        done.init(1);
    a.fill(args.a, args.a_scale, row, of_a);
    b.fill(args.b, args.b_scale, first_pair + threadIdx.x % pairs, of_b);
    synchronize(core);

    const uint32_t sums = sm100::tensor_address(base, warp * MOEBIT_WARP, 0);
    const float c = static_cast<const float *>(args.c.data)[row];
#pragma unroll 1
    for (int n = 0; n < width; n++)
        core.store_column(sums + n, c);
    synchronize(core);

    if (threadIdx.x == 0) {
        const uint32_t scales = base + allocated_columns - 2 * operand_scale_columns;
        if (blackwell::scale_count(kind) > 0) {
            a.copy_scales(core, scales);
            b.copy_scales(core, scales + operand_scale_columns);
        }
        multiply(
            core, kind,
            {base, a.descriptor(of_a), b.descriptor(of_b),
             sm100::instruction_descriptor(kind, args.a_format, args.b_format, width, scale_byte) |
                 (long_step ? sm100::long_step_bit : 0),
             scales, scales + operand_scale_columns, true});
        core.commit(done);
    }
    __syncwarp();
    if (warp == 0)
        sm100::commit_waiter(setup).wait(core, done, 0);
    synchronize(core);

    float *d = static_cast<float *>(args.d.data);
    if (as_layer)
        store_by_fragments(core, sums + width - pairs, row, first_pair, d);
    else
        store_by_columns(core, sums, row, first_pair, d);
    synchronize(core);
    if (warp == 0)
        core.deallocate(base, allocated_columns);
}

template <typename Instructions>
static probe_launch launch_tcgen05(const moebit_dot_args *args, bool as_layer)
{
    return run_reporting(tcgen05_kernel<Instructions>, args, as_layer,
                         count_blocks(args, tile_pairs(as_layer)), sm100::mma_rows,
                         Instructions::bytes);
}

} // namespace moebit::probe

#endif
