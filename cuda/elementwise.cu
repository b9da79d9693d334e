/* The stages that are a function of a row and a column. */
#include "cuda/elementwise.cuh"
#include "ref/evaluate.h"
#include "ref/experts.h"
#include "ref/layout.h"
#include "ref/partial_sums.h"
#include "ref/quantize.h"
#include "ref/slots.h"

namespace moebit
{

/* A warp for each group. */
static __global__ void amax_kernel(const __grid_constant__ moebit_amax_job job)
{
    for (int64_t i = grid_thread() / MOEBIT_WARP; i < job.rows * job.cols;
         i += grid_threads() / MOEBIT_WARP) {
        const float amax =
            warp_max(moebit_amax_part(&job, i / job.cols, i % job.cols, lane_index(), MOEBIT_WARP));
        if (lane_index() == 0)
            job.amax[i] = amax;
    }
}

static void amax(moebit_context *context, const moebit_amax_job *job)
{
    launch(context, amax_kernel, cover(job->rows * job->cols * MOEBIT_WARP), *job);
}

/* moebit_permute_rows_at() on 16 bytes at a time. The job's columns count those. */
static __device__ void permute_vector_at(const moebit_permute_rows_job *job, int64_t route,
                                         int64_t col)
{
    const int64_t row = job->row_map[route / job->slots * job->map_stride + route % job->slots];
    const bool placed = row >= 0 && row < job->permuted_rows;
    uint4 *expanded = reinterpret_cast<uint4 *>(job->expanded + route * job->expanded_stride);
    uint4 *permuted = reinterpret_cast<uint4 *>(job->permuted + row * job->permuted_stride);
    if (job->inverse)
        expanded[col] = placed ? permuted[col] : uint4{};
    else if (placed)
        permuted[col] = expanded[col];
}

static void permute_rows(moebit_context *context, const moebit_permute_rows_job *job)
{
    constexpr int width = sizeof(uint4);
    if (job->cols % width != 0 || !aligned(job->expanded, job->expanded_stride) ||
        !aligned(job->permuted, job->permuted_stride)) {
        each_position<moebit_permute_rows_job, moebit_permute_rows_at>(context, job);
        return;
    }
    moebit_permute_rows_job vectors = *job;
    vectors.cols /= width;
    each_position<moebit_permute_rows_job, permute_vector_at>(context, &vectors);
}

void fill_elementwise(moebit_backend_table *table)
{
    table->amax = amax;
    table->evaluate = each_position<moebit_evaluate_job, moebit_evaluate_at>;
    table->dequantize = each_position<moebit_dequantize_job, moebit_dequantize_at>;
    table->arrange = each_position<moebit_arrange_job, moebit_arrange_at>;
    table->permute_rows = permute_rows;
    table->pack_topk = each_position<moebit_pack_topk_job, moebit_pack_topk_at>;
    table->slots = each_position<moebit_slots_job, moebit_slots_at>;
    table->mask = each_position<moebit_mask_job, moebit_mask_at>;
    table->add_part = each_position<moebit_add_part_job, moebit_add_part_at>;
    table->gate_up = each_position<moebit_gate_up_job, moebit_gate_up_at>;
    table->activate = each_position<moebit_activate_job, moebit_activate_at>;
    table->down = each_position<moebit_down_job, moebit_down_at>;
}

} // namespace moebit
