#include "cuda/sm100/family.cuh"
#include "cuda/sm100/twin.cuh"

moebit::blackwell::kernel_set moebit::blackwell::sm100_twin_kernels()
{
    return kernels_of<sm100::family, sm100::twin>("sm_100 kernels on software twins");
}
