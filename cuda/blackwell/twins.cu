/* Both families on their twins, together so that what they share is compiled once. */
#define MOEBIT_APPROX_IN_HARDWARE /* state.cu holds them against the models */
#include "cuda/sm100/promoting.cuh"
#include "cuda/sm100/twin.cuh"
#include "cuda/sm120/promoting.cuh"
#include "cuda/sm120/twin.cuh"

namespace moebit::blackwell
{

kernel_set sm100_twin_kernels()
{
    return kernels_of<sm100::family, sm100::promoting_family, sm100::twin>(
        "sm_100 kernels on software twins");
}

kernel_set sm120_twin_kernels()
{
    return kernels_of<sm120::family, sm120::promoting_family, sm120::twin>(
        "sm_120 kernels on software twins");
}

} // namespace moebit::blackwell
