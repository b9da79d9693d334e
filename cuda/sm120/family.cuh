/* Multiplying on sm_120: each of four warps takes 32 rows by up to 64 routes through all of K. */
#ifndef MOEBIT_CUDA_SM120_FAMILY_CUH
#define MOEBIT_CUDA_SM120_FAMILY_CUH

#include "cuda/blackwell/kernel.cuh"
#include "cuda/sm120/instructions.cuh"

namespace moebit::sm120
{

/* Scales of 1 where a format has none. */
template <typename Chunk>
__device__ __forceinline__ uint32_t load_scales(const uint8_t *tile, int row)
{
    return Chunk::scaled
               ? *reinterpret_cast<const uint32_t *>(tile + blackwell::scale_word_offset(row))
               : 0x7F7F7F7F;
}

/* Plain FP8 takes the instruction of MXFP8. */
template <typename Chunk, typename Instructions>
__device__ __forceinline__ void multiply(Instructions &core, float *d, const mma_operands &in)
{
    if constexpr (Chunk::kind == mma_kind::f8f6f4)
        core.template mma<mma_kind::mxf8f6f4, MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP8>(d, in);
    else
        core.template mma<Chunk::kind, Chunk::weights, Chunk::tokens>(d, in);
}

/* The 16 rows from `first_row` on, for one of a slab's instructions. */
template <typename Chunk>
__device__ __forceinline__ fragment load_weights(const uint8_t *slab, int first_row,
                                                 int instruction)
{
    constexpr blackwell::slab_shape shape(Chunk::weights, Chunk::padded);
    if constexpr (Chunk::padded) {
        /* Narrower loads of these rows would meet in the same banks. */
        const uint32_t own_bytes = 0x10 + 0x22 * (lane_index() % 4);
        fragment a;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint4 codes = *reinterpret_cast<const uint4 *>(
                slab +
                shape.code_offset(first_row + 8 * half + lane_index() / 4, 16 * instruction));
            a.registers[half] = spread_e2m1(__byte_perm(codes.x, codes.y, own_bytes) & 0xFFFF);
            a.registers[half + 2] = spread_e2m1(__byte_perm(codes.z, codes.w, own_bytes) & 0xFFFF);
        }
        return a;
    } else {
        return load_token_fragments(shared_address(
            slab + 2 * instruction * shape.piece_stride() +
            shape.code_offset(first_row + lane_index() % 16, lane_index() / 16 * 16)));
    }
}

struct family {
    static constexpr int routes = 64, stages = 3, shared_bytes = 101376;
    static constexpr int threads = (blackwell::weights_warp + 1) * MOEBIT_WARP;
    static constexpr int stage_readers = blackwell::unit_threads;
    static constexpr bool pads_e2m1 = false;
    using formats = blackwell::chained_formats;

    struct shared_part {
        __device__ void init() {}
    };
    using shared_state = blackwell::shared_state<family>;
    using tile_sums = float[unit_strips][routes / 2];

    template <typename Instructions, typename Shared>
    static __device__ void start(Instructions &, Shared &)
    {
        __syncthreads();
    }

    /* Routes 8 j to 8 j + 7, for two instructions along K. */
    static __device__ __forceinline__ fragment load_tokens(const blackwell::stage<routes> &in,
                                                           int j, int first)
    {
        const int line = lane_index() % 8, piece = 2 * first + lane_index() / 8;
        return load_token_fragments(shared_address(in.tokens) + j * swizzle_block_bytes +
                                    line * swizzle_row_bytes + (piece ^ line) * 16);
    }

    template <typename Chunk, typename Instructions>
    static __device__ __forceinline__ void
    multiply_pair(Instructions &core, const blackwell::stage<routes> &in, int first, int slabs,
                  int width, tile_sums &sums)
    {
        constexpr blackwell::slab_shape shape(Chunk::weights);
        const auto slab_of = [&](int i) { return (first + i) / Chunk::slab_instructions; };
        const auto step_of = [&](int i) { return (first + i) % Chunk::slab_instructions; };
        fragment a[2][unit_strips] = {};
        uint32_t a_scales[2][unit_strips] = {};
#pragma unroll
        for (int k = 0; k < 2 * unit_strips; k++) {
            const int i = k / unit_strips, strip = k % unit_strips;
            const int row = threadIdx.x / MOEBIT_WARP * unit_rows + strip * strip_rows;
            const uint8_t *slab = in.weights + slab_of(i) * shape.bytes();
            if (slab_of(i) >= slabs)
                continue;
            a[i][strip] = load_weights<Chunk>(slab, row, step_of(i));
            a_scales[i][strip] = load_scales<Chunk>(slab + shape.code_bytes(),
                                                    row + lane_index() / 4 + lane_index() % 2 * 8);
        }
#pragma unroll
        for (int j = 0; j < routes / 8; j++) {
            if (8 * j >= width)
                break;
            const fragment b = load_tokens(in, j, first);
#pragma unroll
            for (int k = 0; k < 2 * unit_strips; k++) {
                const int i = k / unit_strips, strip = k % unit_strips;
                const uint32_t *own = a[i][strip].registers;
                if (slab_of(i) < slabs)
                    multiply<Chunk>(
                        core, &sums[strip][4 * j],
                        {{own[0], own[1], own[2], own[3]},
                         {b.registers[2 * i], b.registers[2 * i + 1]},
                         a_scales[i][strip],
                         load_scales<Chunk>(in.token_scales[slab_of(i)], 8 * j + lane_index() / 4),
                         static_cast<uint16_t>(step_of(i) * blackwell::scale_count(Chunk::kind))});
            }
        }
    }

    template <typename Instructions>
    static __device__ __forceinline__ void
    compute(Instructions &core, const blackwell::native_job &job, shared_state &shared, int)
    {
        blackwell::stage_position<family> position;
        shared.each_tile([&](const tile &work) {
            tile_sums sums = {};
            formats::with_chunk(job, [&](auto chunk) {
                using Chunk = decltype(chunk);
                Chunk::each(job.experts.phases[work.phase].depth, [&](int slabs) {
                    shared.full[position.index].wait(position.parity);
#pragma unroll
                    for (int first = 0; first < blackwell::chunk_instructions; first += 2)
                        multiply_pair<Chunk>(core, shared.stages[position.index], first, slabs,
                                             blackwell::tile_width(work), sums);
                    blackwell::fence_async_proxy(); /* or the next copy could overtake a load */
                    shared.empty[position.index].arrive();
                    position.advance();
                });
            });
            blackwell::finish_from_registers<blackwell::native_requantizer<Instructions>>(
                job.experts, work, shared.finishing, sums);
        });
    }
};

} // namespace moebit::sm120

#endif
