#define MOEBIT_APPROX_IN_HARDWARE /* state.cu holds them against the models */
#include "cuda/sm100/promoting.cuh"

moebit::blackwell::kernel_set moebit::blackwell::sm100_kernels()
{
    return kernels_of<sm100::family, sm100::promoting_family, sm100::hardware>("sm_100 kernels");
}
