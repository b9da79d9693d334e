/* The approximations and the conversions from before Blackwell. The library's own wrappers would
 * not do, since they run the models on any GPU that is not known to agree. */
#include "probe/gpu/elementwise.cuh"

#define APPROXIMATE(instruction) asm(instruction " %0, %0;" : "+f"(x))

namespace moebit::probe
{

static __device__ float convert(moebit_function function, float x, bool high)
{
    uint32_t halves = 0;
    if (function == MOEBIT_FUNCTION_ROUND_BF16) {
        MOEBIT_CONVERT_PAIR("cvt.rn.bf16x2.f32", "r", halves);
        return moebit_bf16_decode(halves >> 16 * high);
    }
    if (function == MOEBIT_FUNCTION_ROUND_F16) {
        MOEBIT_CONVERT_PAIR("cvt.rn.f16x2.f32", "r", halves);
        return moebit_f16_decode(halves >> 16 * high);
    }
    uint16_t bytes = 0;
#if __CUDA_ARCH__ >= 890
    if (function == MOEBIT_FUNCTION_ROUND_E4M3) {
        MOEBIT_CONVERT_PAIR("cvt.rn.satfinite.e4m3x2.f32", "h", bytes);
        return moebit_e4m3_decode(bytes >> 8 * high);
    }
    MOEBIT_CONVERT_PAIR("cvt.rn.satfinite.e5m2x2.f32", "h", bytes);
#endif
    return moebit_e5m2_decode(bytes >> 8 * high);
}

static __device__ float apply(moebit_function function, float x, bool high)
{
    if (function == MOEBIT_FUNCTION_RCP_APPROX)
        APPROXIMATE("rcp.approx.ftz.f32");
    else if (function == MOEBIT_FUNCTION_RSQRT_APPROX)
        APPROXIMATE("rsqrt.approx.ftz.f32");
    else if (function == MOEBIT_FUNCTION_EX2_APPROX)
        APPROXIMATE("ex2.approx.ftz.f32");
    else if (function == MOEBIT_FUNCTION_TANH_APPROX)
        APPROXIMATE("tanh.approx.f32");
    else
        x = moebit_canonical(convert(function, x, high));
    return x;
}

} // namespace moebit::probe

probe_launch probe_launch_function(const moebit_evaluate_args *args)
{
    return moebit::probe::launch_elementwise<moebit::probe::apply>(args);
}
