/* The conversion to E2M1. */
#ifndef MOEBIT_PROBE_GPU_NARROW_CUH
#define MOEBIT_PROBE_GPU_NARROW_CUH

#include "cuda/blackwell/convert.cuh"
#include "probe/gpu/elementwise.cuh"

namespace moebit::probe
{

template <typename Conversion>
static __device__ float round_e2m1(moebit_function, float x, bool high)
{
    return moebit_e2m1_decode(Conversion::e2m1_pair(high ? 0 : x, high ? x : 0) >> 4 * high & 0xF);
}

} // namespace moebit::probe

#endif
