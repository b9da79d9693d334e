/* FP8 x FP8 without promotion. Only wgmma has the instruction, however few the routes. */
#include "cuda/sm90/tilings.cuh"

namespace moebit::sm90
{

template <>
void run<decoding::fp8>(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (size.routes_per_expert <= most_slim_routes)
        run_tiled<slim_tiling<decoding::fp8, wgmma_multiplier>>(context, job, size.routes);
    else if (size.routes_per_expert <= most_narrow_routes)
        run_tiled<narrow_tiling<decoding::fp8, wgmma_multiplier>>(context, job, size.routes);
    else
        run_tiled<wide_tiling<decoding::fp8>>(context, job, size.routes);
}

} // namespace moebit::sm90
