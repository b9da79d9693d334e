/* The stages that have only a general path. */
#include "cuda/elementwise.cuh"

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

void fill_elementwise(moebit_backend_table *table)
{
    table->amax = amax;
    table->evaluate = each_position<moebit_evaluate_job, moebit_evaluate_at>;
    table->dequantize = each_position<moebit_dequantize_job, moebit_dequantize_at>;
    table->arrange = each_position<moebit_arrange_job, moebit_arrange_at>;
    table->permute_rows = each_position<moebit_permute_rows_job, moebit_permute_rows_at>;
    table->pack_topk = each_position<moebit_pack_topk_job, moebit_pack_topk_at>;
    table->slots = each_position<moebit_slots_job, moebit_slots_at>;
    table->gate_up = each_position<moebit_gate_up_job, moebit_gate_up_at>;
    table->activate = each_position<moebit_activate_job, moebit_activate_at>;
    table->down = each_position<moebit_down_job, moebit_down_at>;
}

} // namespace moebit
