#include "comm/tree_sum.h"
#include "cuda/elementwise.cuh"

void moebit_cuda_tree_sum(moebit_context *context, const moebit_tree_sum_job *job)
{
    moebit::each_position<moebit_tree_sum_job, moebit_tree_sum_run>(context, job);
}
