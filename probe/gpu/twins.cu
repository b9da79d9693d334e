/* The Blackwell probes' own kernels, on the software twins of their instructions. */
#include "cuda/sm100/twin.cuh"
#include "cuda/sm120/twin.cuh"
#include "probe/gpu/narrow.cuh"
#include "probe/gpu/scaled_mma.cuh"
#include "probe/gpu/tcgen05.cuh"

using namespace moebit;

probe_launch probe_launch_scaled_mma_twin(const moebit_dot_args *args, bool as_layer)
{
    return probe::launch_scaled_mma<sm120::twin>(args, as_layer);
}

probe_launch probe_launch_tcgen05_twin(const moebit_dot_args *args, bool as_layer)
{
    return probe::launch_tcgen05<sm100::twin>(args, as_layer);
}

probe_launch probe_launch_narrow_twin(const moebit_evaluate_args *args)
{
    return probe::launch_elementwise<probe::round_e2m1<blackwell::twin_conversion>>(args);
}
