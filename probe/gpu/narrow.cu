/* The conversions that both Blackwell families have. */
#include "probe/gpu/narrow.cuh"

namespace moebit::probe
{

static __device__ float round_narrow(moebit_function function, float x, bool high)
{
    if (function == MOEBIT_FUNCTION_ROUND_E2M1)
        return round_e2m1<blackwell::hardware_conversion>(function, x, high);
    uint16_t bytes;
    x = fabsf(x); /* scales come from magnitudes, and PTX does not say what a sign does */
    MOEBIT_CONVERT_PAIR("cvt.rp.satfinite.ue8m0x2.f32", "h", bytes);
    return moebit_e8m0_decode(bytes >> 8 * high);
}

} // namespace moebit::probe

probe_launch probe_launch_narrow(const moebit_evaluate_args *args)
{
    return moebit::probe::launch_elementwise<moebit::probe::round_narrow>(args);
}
