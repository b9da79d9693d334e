/* Bringing weights and tokens into the form that the native kernels read. */
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/blackwell/slabs.cuh"
#include "cuda/elementwise.cuh"

namespace moebit::blackwell
{

constexpr int data_alignment = 16; /* of rows, for the asynchronous copies */

size_t packed_bytes(const moebit_matrices &matrices)
{
    return static_cast<size_t>(slab_offset(matrices, matrices.experts, 0, 0));
}

/* The reference ignores the sign of an NVFP4 scale, and the instructions demand that it be 0. */
static __device__ uint8_t hardware_scale(const moebit_operand &from, int64_t row, int64_t block)
{
    if (from.format == MOEBIT_FORMAT_FP8_BLOCK)
        return static_cast<uint8_t>(
            moebit_bits(moebit_operand_interval_scale(&from, row, block * MOEBIT_MX_BLOCK)) >>
            8 * (block % slab_scales));
    return *moebit_scale_byte(&from, row, block) &
           (from.format == MOEBIT_FORMAT_NVFP4 ? 0x7F : 0xFF);
}

struct pack_job {
    int64_t rows, cols; /* with padding; cols counts bytes of codes */
    moebit_matrices matrices;
    int64_t expert;
    moebit_operand plain;
};

static __device__ void pack_at(const pack_job *job, int64_t position, int64_t byte)
{
    const moebit_matrices &matrices = job->matrices;
    const slab_shape shape(matrices);
    const int within = static_cast<int>(position % group_rows);
    const int64_t group = position / group_rows, col = byte * shape.cols() / shape.row_bytes();
    const int64_t row = row_at(matrices.rows, matrices.gated, place_in_group(group, within));
    const bool inside = row < matrices.rows && col < matrices.cols;
    uint8_t *slab = static_cast<uint8_t *>(matrices.packed) +
                    slab_offset(matrices, job->expert, group, col / shape.cols());
    slab[shape.code_offset(within, static_cast<int>(byte % shape.row_bytes()))] =
        inside ? job->plain.data[row * job->plain.data_stride + byte] : 0;
    if (shape.has_scales && col % shape.block == 0)
        slab[shape.code_bytes() + scale_word_offset(within) + col / shape.block % slab_scales] =
            inside ? hardware_scale(job->plain, row, col / shape.block) : 0;
}

void pack(moebit_context *context, const moebit_matrices &matrices, int64_t expert,
          const moebit_operand &plain)
{
    const slab_shape shape(matrices);
    const pack_job job = {moebit_round_up(matrices.rows, group_rows),
                          shape.slabs(matrices.cols) * shape.row_bytes(), matrices, expert, plain};
    if (passes_first_use(context, matrices))
        each_position<pack_job, pack_at>(context, &job);
}

static int64_t row_bytes(moebit_format format, int64_t cols)
{
    return cols / moebit_format_describe(format)->packing;
}

struct padded_rows {
    uint8_t *first;
    int64_t stride;
};

/* The kernels copy whole `multiple`s, and a stray NaN scale would spoil sums even of zero codes. */
static padded_rows take_padded(moebit_context *context, int64_t rows, int64_t bytes, int multiple)
{
    const int64_t stride = moebit_round_up(bytes, multiple);
    uint8_t *first = take<uint8_t>(context, rows * stride);
    if (stride > bytes && rows > 0 && moebit_running(context))
        context->backend.fill(context, first + bytes, 0, stride - bytes, rows, stride);
    return {first, stride};
}

static bool is_whole(const void *first, int64_t stride, int64_t bytes, int multiple)
{
    return aligned(first, stride, multiple) && bytes % multiple == 0 && stride <= INT32_MAX;
}

moebit_operand take_tokens(moebit_context *context, moebit_format format, int64_t rows,
                           int64_t cols)
{
    const padded_rows codes = take_padded(context, rows, row_bytes(format, cols), data_alignment);
    const padded_rows scales =
        take_padded(context, rows, cols / slab_shape(format).block, slab_scales);
    return {format,       MOEBIT_SCALE_LAYOUT_LINEAR, 1, codes.first, codes.stride, scales.first,
            scales.stride};
}

moebit_operand quantize_tokens(moebit_context *context, moebit_quantize_job job)
{
    job.out = take_tokens(context, job.out.format, job.rows, job.width);
    MOEBIT_RUN(context, quantize, &job);
    return job.out;
}

struct realign_job {
    int64_t rows, cols; /* cols counts bytes of codes, or scales if the codes stay */
    int64_t blocks;
    moebit_operand from, to;
};

static __device__ void realign_at(const realign_job *job, int64_t row, int64_t byte)
{
    if (job->to.data != job->from.data)
        job->to.data[row * job->to.data_stride + byte] =
            job->from.data[row * job->from.data_stride + byte];
    if (byte < job->blocks)
        *moebit_scale_byte(&job->to, row, byte) = hardware_scale(job->from, row, byte);
}

moebit_operand tokens_for(moebit_context *context, const moebit_gemm_job &job)
{
    const moebit_operand &a = job.a;
    const int64_t rows = job.routes / job.routes_per_row, depth = job.plan.depth;
    const int64_t bytes = row_bytes(a.format, depth), blocks = depth / slab_shape(a.format).block;
    const bool codes_stay = is_whole(a.data, a.data_stride, bytes, data_alignment);
    if (codes_stay && a.format != MOEBIT_FORMAT_NVFP4 && /* whose scales may have signs */
        is_whole(a.scales, a.scale_stride, blocks, slab_scales))
        return a;
    realign_job realign = {rows, codes_stay ? blocks : bytes, blocks, a,
                           take_tokens(context, a.format, rows, depth)};
    if (codes_stay) {
        realign.to.data = a.data;
        realign.to.data_stride = a.data_stride;
    }
    each_position<realign_job, realign_at>(context, &realign);
    return realign.to;
}

} // namespace moebit::blackwell
