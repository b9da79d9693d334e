/* The tilings for FP4 weights on sm_90. */
#ifndef MOEBIT_CUDA_SM90_FP4_CUH
#define MOEBIT_CUDA_SM90_FP4_CUH

#include "cuda/sm90/bulk_copy.cuh"
#include "cuda/sm90/multiply.cuh"
#include "cuda/tiled/kernel.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit::sm90
{

/* A lone token: each tile has a multiprocessor to itself, and asks for all its weights at once.
 * Few routes: small tiles keep every multiprocessor reading, and two blocks hide each other's gaps.
 * Many: 256 rows by 128 routes is the most that the registers hold. */
template <decoding kind>
using lone_tiling = tiling<kind, mma_multiplier, bulk_copier<true>, 8, 8, 1, 36, 1>;
template <decoding kind>
using narrow_tiling = tiling<kind, mma_multiplier, bulk_copier<true>, 8, 32, 1, 11, 2>;
template <decoding kind>
using wide_tiling = tiling<kind, wgmma_multiplier, bulk_copier<false>, 32, 128, 2, 8, 1>;
constexpr int most_narrow_routes = 20; /* expected for an expert */

template <decoding kind>
void run(moebit_context *context, const experts_job &job, experts_launch size)
{
    /* As if each route had an expert, and so its tiles, to itself. */
    const int64_t most_tiles =
        size.routes * moebit_most(job.phases[0].groups, job.phases[1].groups);
    if (most_tiles <= state_of(context)->multiprocessors)
        run_tiled<lone_tiling<kind>>(context, job, size.routes);
    else if (size.routes_per_expert <= most_narrow_routes)
        run_tiled<narrow_tiling<kind>>(context, job, size.routes);
    else
        run_tiled<wide_tiling<kind>>(context, job, size.routes);
}

} // namespace moebit::sm90

#endif
