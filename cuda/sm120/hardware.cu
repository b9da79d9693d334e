#define MOEBIT_APPROX_IN_HARDWARE /* state.cu holds them against the models */
#include "cuda/sm120/promoting.cuh"

moebit::blackwell::kernel_set moebit::blackwell::sm120_kernels()
{
    return kernels_of<sm120::family, sm120::promoting_family, sm120::hardware>("sm_120 kernels");
}
