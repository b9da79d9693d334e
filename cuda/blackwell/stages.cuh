/* A block's shared memory: a queue of tiles, and a ring of stages that each hold a chunk of K. */
#ifndef MOEBIT_CUDA_BLACKWELL_STAGES_CUH
#define MOEBIT_CUDA_BLACKWELL_STAGES_CUH

#include "cuda/blackwell/blackwell.cuh"
#include "cuda/blackwell/copy.cuh"
#include "cuda/tiled/pipeline.cuh"

namespace moebit::blackwell
{

/* The block's first warps finish a unit of rows each, and the next two gather tokens. */
constexpr int unit_warps = group_units;
constexpr int unit_threads = unit_warps * MOEBIT_WARP;
constexpr int weights_warp = unit_warps + gather_threads / MOEBIT_WARP;

constexpr int chunk_instructions = swizzle_row_bytes / instruction_bytes;

/* A chunk is 128 bytes of each token. */
template <moebit_format format, bool padded_ = false> struct chunk_of {
    static constexpr bool padded = padded_;
    static constexpr moebit_format weights = format, tokens = padded ? MOEBIT_FORMAT_MXFP8 : format;
    static constexpr mma_kind kind = tokens == MOEBIT_FORMAT_NVFP4   ? mma_kind::mxf4nvf4
                                     : tokens == MOEBIT_FORMAT_MXFP4 ? mma_kind::mxf4
                                     : tokens == MOEBIT_FORMAT_MXFP8 ? mma_kind::mxf8f6f4
                                     : tokens == MOEBIT_FORMAT_BF16  ? mma_kind::f16
                                                                     : mma_kind::f8f6f4;
    static constexpr bool scaled = scale_count(kind) > 0; /* by the instruction */
    static constexpr int slab_instructions = slab_shape(tokens).row_bytes() / instruction_bytes;
    static constexpr int slabs = chunk_instructions / slab_instructions;

    /* Calls `work` with the number of slabs in each chunk; the last may be short. */
    template <typename Work> static __device__ __forceinline__ void each(int depth, Work work)
    {
#pragma unroll 1
        for (int left = slab_shape(format).slabs(depth); left > 0; left -= slabs)
            work(min(left, slabs));
    }
};

/* NVFP4 has the most slabs in a chunk, and the most bytes. */
constexpr int most_chunk_slabs = chunk_of<MOEBIT_FORMAT_NVFP4>::slabs;

template <int routes> struct alignas(swizzle_block_bytes) stage {
    uint8_t tokens[routes * swizzle_row_bytes];
    uint8_t weights[most_chunk_slabs * slab_shape(MOEBIT_FORMAT_NVFP4).bytes()];
    uint8_t token_scales[most_chunk_slabs][scale_tile_bytes];
};

constexpr int batch_routes = 16; /* that are finished at a time */

/* A batch's codes of h meet here, so that they leave in whole sectors. */
struct finish_memory {
    float exchange[unit_threads]; /* first, since the shared epilogue passes on only this */
    int rows[batch_routes];
    uint2 codes[batch_routes][unit_warps * strip_rows / 8 + 1]; /* one more, to spread the banks */
    mbarrier met; /* racecheck loses a named barrier that waits while the epilogue's own complete */

    /* All of the units' threads, twice for each batch. */
    __device__ __forceinline__ void meet(uint32_t parity)
    {
        met.arrive();
        met.wait(parity);
    }
};

struct native_job {
    experts_job experts;
    moebit_format weights;
    bool padded;
    instruction_setup setup;
    tensor_map maps[2]; /* of each phase's weights, if they are padded */
};

/* A kernel serves several formats, so that its epilogue, which is most of it, is compiled once. */
template <typename... Chunks> struct format_list {
    template <typename Work>
    static __device__ __forceinline__ void with_chunk(const native_job &job, Work work)
    {
        (void)((job.weights == Chunks::weights && job.padded == Chunks::padded &&
                (work(Chunks{}), true)) ||
               ...);
    }
};

/* Those whose sums can be one chain of instructions, and those that can be promoted. */
using chained_formats =
    format_list<chunk_of<MOEBIT_FORMAT_NVFP4>, chunk_of<MOEBIT_FORMAT_MXFP4>,
                chunk_of<MOEBIT_FORMAT_MXFP4, true>, chunk_of<MOEBIT_FORMAT_MXFP8>,
                chunk_of<MOEBIT_FORMAT_E4M3>, chunk_of<MOEBIT_FORMAT_BF16>>;
using promoted_formats =
    format_list<chunk_of<MOEBIT_FORMAT_FP8_BLOCK>, chunk_of<MOEBIT_FORMAT_E4M3>>;

template <typename Family> using stage_position = ring_position<Family::stages>;

template <typename Family> struct shared_state {
    stage<Family::routes> stages[Family::stages];
    mbarrier full[Family::stages], empty[Family::stages];
    tile tiles[queued_tiles];
    mbarrier tile_posted[queued_tiles], tile_free[queued_tiles];
    schedule_table table;
    finish_memory finishing;
    typename Family::shared_part own;

    /* By one thread. */
    __device__ __forceinline__ void init()
    {
        for (int i = 0; i < Family::stages; i++) {
            full[i].init(gather_threads + 1);
            empty[i].init(Family::stage_readers);
        }
        for (int i = 0; i < queued_tiles; i++) {
            tile_posted[i].init(1);
            tile_free[i].init(Family::threads - MOEBIT_WARP);
        }
        finishing.met.init(unit_threads);
        own.init();
    }

    /* For every warp but the one that posts them. */
    template <typename Work> __device__ __forceinline__ void each_tile(Work work)
    {
        for (ring_position<queued_tiles> position;; position.advance()) {
            tile_posted[position.index].wait(position.parity);
            const tile next = tiles[position.index];
            tile_free[position.index].arrive();
            if (next.phase < 0)
                return;
            work(next);
        }
    }
};

} // namespace moebit::blackwell

#endif
