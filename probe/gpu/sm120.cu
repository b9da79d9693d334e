#include "probe/gpu/scaled_mma.cuh"

probe_launch probe_launch_scaled_mma(const moebit_dot_args *args, bool as_layer)
{
    return moebit::probe::launch_scaled_mma<moebit::sm120::hardware>(args, as_layer);
}
