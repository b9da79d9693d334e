#include "probe/gpu/tcgen05.cuh"

probe_launch probe_launch_tcgen05(const moebit_dot_args *args, bool as_layer)
{
    return moebit::probe::launch_tcgen05<moebit::sm100::hardware>(args, as_layer);
}
