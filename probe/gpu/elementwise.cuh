/* A scalar instruction on every element. */
#ifndef MOEBIT_PROBE_GPU_ELEMENTWISE_CUH
#define MOEBIT_PROBE_GPU_ELEMENTWISE_CUH

#include "common/numerics/formats.h"
#include "probe/gpu/launch.h"

/* Converts `x` in the half that `high` names. */
#define MOEBIT_CONVERT_PAIR(instruction, kind, pair) \
    asm(instruction " %0, %1, %2;" : "=" kind(pair) : "f"(high ? x : 0), "f"(high ? 0 : x))

namespace moebit::probe
{

template <float (*apply)(moebit_function, float, bool)>
static __global__ void elementwise_kernel(moebit_evaluate_args args, int64_t count)
{
    const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    /* Paired conversions use either half. Kinds of input repeat every four elements, so the index's
     * low bit alone would give each kind the same half. */
    if (i < count)
        static_cast<float *>(args.y.data)[i] =
            apply(args.function, static_cast<const float *>(args.x.data)[i], __popcll(i) % 2);
}

template <float (*apply)(moebit_function, float, bool high)>
static probe_launch launch_elementwise(const moebit_evaluate_args *args)
{
    constexpr int threads = 256;
    const int64_t count = moebit_tensor_rows(&args->x) * moebit_tensor_cols(&args->x);
    elementwise_kernel<apply>
        <<<static_cast<unsigned>(moebit_ceil_div(count, threads)), threads>>>(*args, count);
    return {cudaGetLastError(), nullptr};
}

} // namespace moebit::probe

#endif
