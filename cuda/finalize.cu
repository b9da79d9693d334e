#include "cuda/elementwise.cuh"
#include "cuda/finalize.cuh"
#include "ref/finalize.h"

namespace moebit
{

constexpr int sum_threads = 128;

/* It may start while the experts kernel runs, which routing has finished before. With more
 * blocks to a multiprocessor, ptxas saves registers by waiting for each row in turn. */
static __global__ void __launch_bounds__(sum_threads, 8)
    sum_kernel(const __grid_constant__ moebit_finalize_job job, unsigned row_blocks)
{
    const int64_t token = blockIdx.x / row_blocks;
    const int index = static_cast<int>(blockIdx.x % row_blocks * sum_threads + threadIdx.x);
    const bool inside = index < job.cols / vector_size;
    const lane_slot own(job, token);
    wait_for_previous_kernel();
    const uint4 sum = sum_slots(job, own, index, inside);
    if (inside)
        *vector_at(job.y, token, index) = sum;
}

void finalize(moebit_context *context, const moebit_finalize_job *job)
{
    const int64_t row_blocks = moebit_ceil_div(job->cols, sum_threads * vector_size);
    const cuda_state *state = state_of(context);
    if (sums_by_vectors(*job) && job->rows * row_blocks <= INT32_MAX)
        launch(context, sum_kernel, {job->rows * row_blocks, sum_threads, 0, state->after_experts},
               *job, static_cast<unsigned>(row_blocks));
    else
        each_position<moebit_finalize_job, moebit_finalize_at>(context, job);
}

} // namespace moebit
