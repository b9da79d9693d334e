/* The general path of a stage that is a function of a row and a column: a thread for each. */
#ifndef MOEBIT_CUDA_ELEMENTWISE_CUH
#define MOEBIT_CUDA_ELEMENTWISE_CUH

#include "cuda/cuda.cuh"

namespace moebit
{

template <typename Job, void (*at)(const Job *, int64_t, int64_t)>
__global__ void each_position_kernel(const __grid_constant__ Job job)
{
    for (int64_t i = grid_thread(); i < job.rows * job.cols; i += grid_threads())
        at(&job, i / job.cols, i % job.cols);
}

template <typename Job, void (*at)(const Job *, int64_t, int64_t)>
void each_position(moebit_context *context, const Job *job)
{
    launch(context, each_position_kernel<Job, at>, cover(job->rows * job->cols), *job);
}

} // namespace moebit

#endif
