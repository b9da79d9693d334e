/* RMSNorm straight to NVFP4. Instructions bound it, so a thread takes whole blocks of the format,
 * which need no shuffle, and stands for two neighbouring threads of the tree. */
#include "cuda/norm.cuh"
#include "cuda/quantize.cuh"
#include "ref/norm.h"

namespace moebit
{

constexpr int pair_threads = streaming_threads / 2;
constexpr int tree_warps = streaming_threads / MOEBIT_WARP;
constexpr int blocks_per_multiprocessor = 4; /* a fifth spills registers */

struct norm_quantize_job {
    moebit_norm_job norm;
    moebit_quantize_job quantize;
};

/* The tree's two butterflies. A warp of the tree is 16 lanes here, and its last round joins the two
 * sides; of the second butterfly only the last three rounds add anything but zeros. */
static __device__ float add_up_squares(const float (&sides)[2], float (&warp_sums)[tree_warps])
{
    const bool upper = lane_index() & 8;
    float sum =
        (upper ? sides[1] : sides[0]) + __shfl_xor_sync(all_lanes, upper ? sides[0] : sides[1], 8);
#pragma unroll
    for (const int offset : {4, 2, 1, 8})
        sum += __shfl_xor_sync(all_lanes, sum, offset);
    if (threadIdx.x % 16 == 0)
        warp_sums[threadIdx.x / 16] = sum;
    __syncthreads();
    const float *w = warp_sums;
    return ((w[0] + w[4]) + (w[2] + w[6])) + ((w[1] + w[5]) + (w[3] + w[7]));
}

struct quantized_block {
    uint2 codes;
    uint32_t scale_byte;
};

/* The recipe keeps subnormals and has no -0, which adding zero removes. One fused instruction does
 * that too unless a product underflows, and from this global scale up none can. */
constexpr float least_ordinary_encode = 0x1p-6f;

template <bool ordinary>
static __device__ quantized_block quantize_block(uint4 low, uint4 high, float encode)
{
    const moebit_nvfp4_scale scale = moebit_nvfp4_block_scale(
        MOEBIT_RECIPE_VLLM_NORM, pair_amax(larger_pair(largest_pair(low), largest_pair(high))),
        {encode, 0, 0}, MOEBIT_DTYPE_BF16);
    const auto scaled = [&](float x) {
        return ordinary ? fmaf(x, scale.factor, 0.0f) : x * scale.factor + 0.0f;
    };
    return {{e2m1_codes(unpack_bf16(low), scaled), e2m1_codes(unpack_bf16(high), scaled)},
            scale.byte};
}

static __device__ int own_block(int i)
{
    return i * pair_threads + static_cast<int>(threadIdx.x);
}

static __device__ void prefetch_row(const moebit_norm_job &norm, unsigned row, int blocks)
{
#pragma unroll
    for (int i = 0; i < thread_vectors / 2; i++)
        if (row < norm.rows && own_block(i) * line_vectors < 2 * blocks)
            prefetch_to_l2(vector_at(norm.x, row, own_block(i) * line_vectors));
}

/* Returns the sum of the row's squares. */
template <bool has_residual>
static __device__ float read_row(const moebit_norm_job &norm, unsigned row, int blocks,
                                 vector (&x)[thread_vectors][2], float (&warp_sums)[tree_warps])
{
    const uint4 *const from = vector_at(norm.x, row, 2 * own_block(0));
    uint4 bits[thread_vectors][2];
#pragma unroll
    for (int i = 0; i < 2 * thread_vectors; i++)
        if (own_block(i / 2) < blocks)
            bits[i / 2][i % 2] = from[i / 2 * streaming_threads + i % 2];
    prefetch_row(norm, row + gridDim.x, blocks);

    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < thread_vectors; i++) {
        if (own_block(i) >= blocks)
            continue;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            x[i][side] = unpack_bf16(bits[i][side]);
            if (has_residual)
                x[i][side] = add_residual(norm, row, 2 * own_block(i) + side, x[i][side]);
#pragma unroll
            for (const float value : x[i][side].at)
                squares[side] = fmaf(value, value, squares[side]);
        }
    }
    return add_up_squares(squares, warp_sums);
}

/* With no branch between them, the loads wait for memory together. */
static __device__ void fill_table(const moebit_norm_job &norm, int blocks, gain_table &table)
{
    uint4 bits[2 * thread_vectors];
#pragma unroll
    for (int i = 0; i < 2 * thread_vectors; i++)
        bits[i] = weights_at(norm, 2 * min(own_block(i / 2), blocks - 1) + i % 2);
#pragma unroll
    for (int i = 0; i < 2 * thread_vectors; i++)
        table.put(own_block(i), gains_of(norm, bits[i]));
}

struct block_memory {
    gain_table table;
    float warp_sums[2][tree_warps]; /* rows take turns, which saves a barrier */
};

template <bool has_residual, bool ordinary>
static __device__ void quantize_rows(const norm_quantize_job &job, int blocks, float encode,
                                     block_memory &shared)
{
    const moebit_norm_job &norm = job.norm;
    const moebit_operand &out = job.quantize.out;
    /* In every layout a scale's offset is that of its row plus that of its column. */
    uint8_t *const own_scales = moebit_scale_byte(&out, 0, threadIdx.x);
    const int scale_step =
        static_cast<int>(moebit_scale_offset(out.scale_layout, out.scale_stride, 0, pair_threads));

    for (unsigned row = blockIdx.x, turn = 0; row < norm.rows; row += gridDim.x, turn ^= 1) {
        vector x[thread_vectors][2];
        const float rstd = moebit_norm_rstd(
            &norm, read_row<has_residual>(norm, row, blocks, x, shared.warp_sums[turn]));
        uint2 *const codes =
            reinterpret_cast<uint2 *>(out.data + row * out.data_stride) + own_block(0);
        uint8_t *const scales =
            own_scales + moebit_scale_offset(out.scale_layout, out.scale_stride, row, 0);
#pragma unroll
        for (int i = 0; i < thread_vectors; i++) {
            if (own_block(i) >= blocks)
                continue;
            const quantized_block block = quantize_block<ordinary>(
                normalise(x[i][0], rstd, shared.table.get(own_block(2 * i))),
                normalise(x[i][1], rstd, shared.table.get(own_block(2 * i + 1))), encode);
            codes[i * pair_threads] = block.codes;
            scales[i * scale_step] = static_cast<uint8_t>(block.scale_byte);
        }
    }
}

template <bool has_residual>
static __global__ void __launch_bounds__(pair_threads, blocks_per_multiprocessor)
    norm_quantize_kernel(const __grid_constant__ norm_quantize_job job)
{
    __shared__ block_memory shared;
    const int blocks = static_cast<int>(job.norm.cols) / MOEBIT_NVFP4_BLOCK;
    prefetch_row(job.norm, blockIdx.x, blocks);
    const float encode = static_global_scale(job.quantize).encode;
    fill_table(job.norm, blocks, shared.table);
    if (encode >= least_ordinary_encode)
        quantize_rows<has_residual, true>(job, blocks, encode, shared);
    else
        quantize_rows<has_residual, false>(job, blocks, encode, shared);
}

bool fused_norm_quantize(moebit_context *context, const moebit_norm_job *norm,
                         const moebit_quantize_job *quantize)
{
    if (!streams(*norm) || quantize->recipe != MOEBIT_RECIPE_VLLM_NORM ||
        !quantizes_by_vectors(*quantize))
        return false;
    const int64_t blocks =
        moebit_least(norm->rows, blocks_per_multiprocessor * state_of(context)->multiprocessors);
    launch(context,
           moebit_has(norm->residual) ? norm_quantize_kernel<true> : norm_quantize_kernel<false>,
           {blocks, pair_threads}, norm_quantize_job{*norm, *quantize});
    return true;
}

} // namespace moebit
