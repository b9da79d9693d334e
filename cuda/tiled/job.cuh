/* What the tensor-core kernels are asked to do: one grouped GEMM, or both GEMMs of the layer with
 * the activation and requantization between them.
 *
 * Weights are the A operand, decoded in registers. Tokens are the B operand, "wide": each element
 * times its block scale, in BF16, as the model has them too. FP8 x FP8 needs neither: both operands
 * go to the FP8 instruction as they are. */
#ifndef MOEBIT_CUDA_TILED_JOB_CUH
#define MOEBIT_CUDA_TILED_JOB_CUH

#include "cuda/packed.cuh"

namespace moebit
{

/* NVFP4 weights decode to 2^-8 of their value with one multiply less. NVFP4 tokens, which cannot
 * overflow, make up for it. */
constexpr float nvfp4_token_gain = 256;

inline float token_gain(moebit_format weights, moebit_format tokens)
{
    return weights == MOEBIT_FORMAT_NVFP4 && tokens == MOEBIT_FORMAT_NVFP4 ? nvfp4_token_gain : 1;
}

struct gemm_phase {
    const uint8_t *weights;
    const uint8_t *tokens;               /* wide, or FP8; 16-byte aligned rows */
    const float *token_scales;           /* a word a chunk: fp8_block's scale, or run_bounds */
    const uint32_t *weight_bounds;       /* FP4: a run_bounds for each chunk of each unit */
    unsigned token_stride, scale_stride; /* in bytes and in scales */
    int token_bytes;
    int routes_per_row;
    int rows, depth;
    int groups, chunks;
    bool gated, fp16_scales;
    moebit_split split;

    __device__ const uint8_t *chunk_at(packing layout, int expert, int unit, int chunk) const
    {
        const int64_t group = int64_t{expert} * groups + unit / group_units;
        return weights + ((group * chunks + chunk) * group_units + unit % group_units) *
                             unit_chunk_bytes(layout);
    }
};

/* The order in which a tile takes its chunks. */
template <int stage_chunks> struct chunks_in_turn {
    int chunk = 0; /* the first of a stage */

    __device__ explicit chunks_in_turn(const gemm_phase &) {}

    __device__ void advance()
    {
        chunk += stage_chunks;
    }
};

enum class ending {
    nothing,
    pass,
    slice
};

/* The slices come last first. A slice is one pass over its chunks for each warp, or for each two
 * warps if they take turns within a chunk. */
struct chunks_by_part {
    int chunk, first, pass = 0;
    const int chunks, length, passes, reversal;

    __device__ explicit chunks_by_part(const gemm_phase &phase)
        : chunks(phase.chunks), length(phase.split.warps != 0 && phase.split.slice < phase.depth
                                           ? static_cast<int>(phase.split.slice) / chunk_cols
                                           : 1 << 30),
          passes(max(phase.split.warps * phase.split.turn / chunk_cols, 1)),
          reversal(phase.split.last_first ? passes - 1 : 0)
    {
        first = (chunks - 1) & -length;
        start_pass();
        settle(ending::nothing);
    }

    __device__ __forceinline__ void start_pass()
    {
        chunk = first + (((pass ^ reversal) - first) & (passes - 1));
    }

    __device__ __forceinline__ ending settle(ending ended)
    {
        while (chunk >= min(first + length, chunks) && first >= 0) {
            pass = (pass + 1) & (passes - 1);
            first -= pass == 0 ? length : 0;
            ended = pass == 0 || ended == ending::slice ? ending::slice : ending::pass;
            start_pass();
        }
        return ended;
    }

    /* Returns what the chunk before has ended. */
    __device__ __forceinline__ ending advance()
    {
        chunk += passes;
        return settle(ending::nothing);
    }
};

enum class experts_part {
    alone,  /* a GEMM that is a stage of its own, into `sums` */
    first,  /* the layer's GEMM1, into `sums` */
    second, /* the layer's GEMM2, into its rows */
    both,   /* the only one with two phases */
};

/* Its tiles come between those of the two GEMMs, if h has a scale for each row. One chunk with no
 * weights and no tokens passes their wait for GEMM1 on to the computing warps. */
constexpr int rows_phase = 2;

struct experts_job {
    gemm_phase phases[3];
    experts_part part;
    int experts;
    tile_counters *counters;

    /* In a layer, expert e has counters->routes[e * count_stride] routes at order + e * capacity.
     * A lone token has no such lists: `order` is null, and each of its routes is a tile.
     * Otherwise as in moebit_gemm_job, with `capacity` routes if there are no offsets. */
    const int32_t *order;
    const int32_t *offsets;
    int capacity;

    int speculated_bytes; /* of the first weights, which are fetched while routing runs */

    float *sums;
    int64_t sums_stride;

    moebit_gate_up_job gate_up;
    moebit_activate_job activate;
    bool plain_rows;       /* GEMM2's sums take one scale and perhaps a bias */
    bool plain_activation; /* plain_rule, with one scale and no bias, limit or rounding */
    int rule;              /* its index in known_rules */
    moebit_format act_format;
    moebit_quantize_job requantize;
    float *activated; /* h in fp32, if there is a rows_phase */
    void *h;          /* a row per route: the second phase's tokens */
    float *h_scales;
    int *first_phase_done; /* each expert's tiles that come before GEMM2's; zero at the start */
    moebit_down_job down;
    moebit_gemm_job gemm; /* the first phase's, with its tokens as they were quantized */

    __host__ __device__ bool is_layer() const
    {
        return part != experts_part::alone;
    }

    __host__ __device__ bool ends_layer() const
    {
        return part == experts_part::second || part == experts_part::both;
    }

    __device__ bool is_lone_token() const
    {
        return is_layer() && !order;
    }

    __device__ tile_queue &queue() const
    {
        return counters->queues[part == experts_part::second];
    }
};

/* One block's piece of work: some of an expert's routes by some groups of its rows. */
struct tile {
    int phase; /* -1 after the last */
    int expert;
    int group;
    int routes;        /* none in a rehearsal */
    int64_t first;     /* index in `order` */
    int awaited_tiles; /* of this expert, from earlier phases */
};

__device__ inline int tile_route(const experts_job &job, const tile &work, int index)
{
    return job.order ? __ldcg(job.order + work.first + index)
                     : static_cast<int>(work.first) + index;
}

struct experts_launch {
    int64_t routes;
    int64_t routes_per_expert; /* expected */
};

enum class decoding {
    nvfp4,     /* to 2^-8 of the value, for NVFP4 tokens */
    nvfp4_any, /* to the value */
    mxfp4,
    int4,
    mxfp8,
    bf16,
    fp8,       /* one chain on the FP8 instruction */
    fp8_block, /* promoted, with or without scales */
};

/* How a GEMM runs on the tensor cores. */
enum class gemm_method {
    none,
    native,  /* on Blackwell's block-scaled instructions */
    wide,    /* the GPU's own BF16 chain */
    fp8,     /* sm_90's FP8 instruction */
    checked, /* BF16 runs that are proven exact, added as another model would */
};

gemm_method method_of(const moebit_context *context, const moebit_gemm_job &job);
void tensor_gemm(moebit_context *context, const moebit_gemm_job &job);

/* `job.a` as the kernels read it: in the workspace if it has to be made wide. */
moebit_operand tokens_for(moebit_context *context, const moebit_gemm_job &job);
/* Uninitialised tokens of that kind in the workspace. */
moebit_operand take_tokens(moebit_context *context, const moebit_gemm_job &job);
gemm_phase describe_phase(const moebit_gemm_job &job, const moebit_operand &tokens);
void run_experts(moebit_context *context, const experts_job &job, experts_launch size);

/* Each is instantiated in a file of its own, since they take long to compile. */
template <decoding kind>
void run_portable(moebit_context *context, const experts_job &job, experts_launch size);
namespace sm90
{
template <decoding kind>
void run(moebit_context *context, const experts_job &job, experts_launch size);
template <>
void run<decoding::fp8>(moebit_context *context, const experts_job &job, experts_launch size);
template <moebit_scale_order order>
void run_promoted(moebit_context *context, const experts_job &job, experts_launch size);
template <decoding kind>
void run_split(moebit_context *context, const experts_job &job, experts_launch size);
template <decoding kind, int run_length>
void run_checked(moebit_context *context, const experts_job &job, experts_launch size);
} // namespace sm90

} // namespace moebit

#endif
