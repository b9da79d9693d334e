#include "cuda/sm120/family.cuh"
#include "cuda/sm120/twin.cuh"

moebit::blackwell::kernel_set moebit::blackwell::sm120_twin_kernels()
{
    return kernels_of<sm120::family, sm120::twin>("sm_120 kernels on software twins");
}
