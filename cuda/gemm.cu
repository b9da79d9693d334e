/* The choice of a GEMM's kernel, and the last resort: the reference's loop, a thread a result. */
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/gemm.cuh"

namespace moebit
{

constexpr int tile_side = 16;

static __device__ moebit_interval_scales interval_scales(const moebit_gemm_job &job, bool in_slabs,
                                                         int64_t a_row, int64_t expert, int64_t col,
                                                         int64_t k)
{
    return {moebit_operand_interval_scale(&job.a, a_row, k),
            in_slabs ? blackwell::slab_interval_scale(job.b, expert, col, k)
            : job.b.packed
                ? packed_interval_scale(job.b, expert, col, k)
                : moebit_operand_interval_scale(&job.b.plain, expert * job.b.rows + col, k)};
}

/* Up to 16 of one expert's routes by 16 columns, a thread for each result. */
static __device__ void compute_tile(const moebit_gemm_job &job, bool in_slabs, int64_t expert,
                                    int64_t first, int64_t end, int64_t first_col)
{
    /* One spare factor in a row spreads the rows over the banks. */
    __shared__ moebit_factor a[tile_side][MOEBIT_DOT_SPAN + 1], b[tile_side][MOEBIT_DOT_SPAN + 1];
    const int y = threadIdx.x / tile_side, x = threadIdx.x % tile_side;
    const bool has_route = first + y < end, computes = has_route && first_col + x < job.b.rows;
    const int64_t route = has_route ? moebit_gemm_route(&job, first + y) : 0;
    const int64_t a_row = route / job.routes_per_row, col = first_col + x;

    moebit_dot_sum sum;
    moebit_dot_start(&job.plan, &sum, computes && job.c ? job.c[route * job.c_stride + col] : 0.0f);
    for (int64_t span = 0; span < job.plan.depth; span += MOEBIT_DOT_SPAN) {
        for (int k = x; k < MOEBIT_DOT_SPAN && span + k < job.plan.depth; k += tile_side) {
            if (has_route)
                a[y][k] = moebit_operand_factor(&job.a, job.plan.reading, a_row, span + k);
            if (first_col + y < job.b.rows)
                b[y][k] = weight_factor(job.b, in_slabs, job.plan.reading, expert, first_col + y,
                                        span + k);
        }
        __syncthreads();
        if (computes)
            moebit_dot_feed(&job.plan, &sum, a[y], b[x], span,
                            interval_scales(job, in_slabs, a_row, expert, col, span));
        __syncthreads();
    }
    if (computes)
        job.d[route * job.d_stride + col] = moebit_dot_result(&sum);
}

/* A tile is 16 positions of the sorted routes, and is computed once for each expert among them.
 * Unless told to fit two blocks on an SM, the compiler takes registers for one on sm_80. */
static __global__ void __launch_bounds__(tile_side *tile_side, 2)
    reference_kernel(const __grid_constant__ moebit_gemm_job job, bool in_slabs)
{
    const int64_t col_tiles = moebit_ceil_div(job.b.rows, tile_side);
    const int64_t positions = moebit_gemm_offset(&job, job.b.experts);
    for (int64_t tile = blockIdx.x; tile / col_tiles * tile_side < positions; tile += gridDim.x) {
        int64_t first = tile / col_tiles * tile_side;
        const int64_t tile_end = moebit_least(first + tile_side, positions);
        while (first < tile_end) {
            const int64_t expert = last_expert_that(
                job, [&](int64_t e) { return moebit_gemm_offset(&job, e) <= first; });
            const int64_t end = moebit_least(tile_end, moebit_gemm_offset(&job, expert + 1));
            compute_tile(job, in_slabs, expert, first, end, tile % col_tiles * tile_side);
            first = end;
        }
    }
}

static __global__ void pairs_kernel(const __grid_constant__ moebit_gemm_job job)
{
    for (int64_t row = grid_thread(); row < job.routes; row += grid_threads()) {
        moebit_dot_sum sum;
        moebit_dot_start(&job.plan, &sum, job.c ? job.c[row * job.c_stride] : 0.0f);
        for (int64_t span = 0; span < job.plan.depth; span += MOEBIT_DOT_SPAN) {
            moebit_factor a[MOEBIT_DOT_SPAN], b[MOEBIT_DOT_SPAN];
            for (int k = 0; k < MOEBIT_DOT_SPAN && span + k < job.plan.depth; k++) {
                a[k] = moebit_operand_factor(&job.a, job.plan.reading, row, span + k);
                b[k] = moebit_operand_factor(&job.b.plain, job.plan.reading, row, span + k);
            }
            moebit_dot_feed(&job.plan, &sum, a, b, span,
                            interval_scales(job, false, row, 0, row, span));
        }
        job.d[row * job.d_stride] = moebit_dot_result(&sum);
    }
}

static gemm_kernel *emulation_for(const moebit_context *context, const moebit_gemm_job &job)
{
    return job.b.packed ? emulation_of(context, job) : nullptr;
}

bool splits(const moebit_context *context, const moebit_gemm_job *job)
{
    if (method_of(context, *job) != gemm_method::none)
        return true;
    moebit_gemm_job part = *job;
    part.split = {};
    const int64_t parts = job->split.warps * moebit_ceil_div(job->plan.depth, job->split.slice);
    /* So many whole GEMMs in the pipeline take about as long as one that is emulated. */
    const gemm_method method = method_of(context, part);
    const int affordable = method == gemm_method::fp8 ? 12 : method == gemm_method::wide ? 2 : 0;
    return parts > affordable && emulation_for(context, *job);
}

void gemm(moebit_context *context, const moebit_gemm_job *job)
{
    const bool in_slabs = job->b.packed && blackwell::serves(context, job->b);
    if (method_of(context, *job) != gemm_method::none)
        return tensor_gemm(context, *job);
    if (gemm_kernel *emulate = emulation_for(context, *job)) {
        if (job->split.warps != 0)
            note(context, path::emulated_split);
        return emulate(context, *job);
    }
    if (!job->b.packed && gate_gemm(context, *job))
        return;
    if (job->paired)
        launch(context, pairs_kernel, cover(job->routes), *job);
    else
        launch(
            context, reference_kernel,
            cover(moebit_ceil_div(job->routes, tile_side) * moebit_ceil_div(job->b.rows, tile_side),
                  1),
            *job, in_slabs);
}

} // namespace moebit
