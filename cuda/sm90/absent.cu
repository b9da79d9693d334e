/* For a build without sm_90's own kernels. `uses_sm90` is then false, so nothing calls these. */
#include "cuda/tiled/job.cuh"

namespace moebit::sm90
{

template <decoding kind> void run(moebit_context *context, const experts_job &, experts_launch)
{
    moebit_fail(context, MOEBIT_UNSUPPORTED, "this build has no kernels for sm_90");
}

template void run<decoding::nvfp4>(moebit_context *, const experts_job &, experts_launch);
template void run<decoding::nvfp4_any>(moebit_context *, const experts_job &, experts_launch);
template void run<decoding::mxfp4>(moebit_context *, const experts_job &, experts_launch);

template <>
void run<decoding::fp8_block>(moebit_context *context, const experts_job &job, experts_launch size)
{
    run<decoding::mxfp4>(context, job, size);
}

} // namespace moebit::sm90
