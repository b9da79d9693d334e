/* The tilings on sm_90. */
#ifndef MOEBIT_CUDA_SM90_TILINGS_CUH
#define MOEBIT_CUDA_SM90_TILINGS_CUH

#include "cuda/sm90/bulk_copy.cuh"
#include "cuda/sm90/multiply.cuh"
#include "cuda/tiled/kernel.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit::sm90
{

/* Chunks of 4-bit weights are small, and take long to decode. */
template <decoding kind> constexpr int stage_chunks(int if_small)
{
    return has_nibbles(packing_of(kind)) ? if_small : 1;
}

/* Few routes: small tiles keep every multiprocessor reading, and two blocks hide each other's gaps.
 * More: a warpgroup decodes while it does not multiply, so it takes three to keep the cores busy.
 * Many: 256 rows by 128 routes is the most that the registers hold. */
template <decoding kind, typename Multiplier = mma_multiplier>
using slim_tiling =
    tiling<kind, Multiplier, bulk_copier<true>, 8, 8, 1, 102, 2, stage_chunks<kind>(4)>;
template <decoding kind, typename Multiplier = mma_multiplier, int least_routes = 8>
using narrow_tiling =
    tiling<kind, Multiplier, bulk_copier<true>, least_routes, 32, 1, 102, 2, stage_chunks<kind>(2)>;
template <decoding kind>
using tall_tiling = tiling<kind, wgmma_multiplier, bulk_copier<true>, 32, 80, 3, 205, 1, 2>;
template <decoding kind> constexpr bool has_tall_tiling = has_nibbles(packing_of(kind));
template <decoding kind>
using wide_tiling = tiling<kind, wgmma_multiplier, bulk_copier<false>,
                           has_tall_tiling<kind> ? 64 : 32, 128, 2, 208, 1, stage_chunks<kind>(2)>;
/* Expected for an expert. */
constexpr int most_slim_routes = 1, most_narrow_routes = 20, most_tall_routes = 74;

template <decoding kind>
void run(moebit_context *context, const experts_job &job, experts_launch size)
{
    if (size.routes_per_expert <= most_slim_routes)
        return run_tiled<slim_tiling<kind>>(context, job, size.routes);
    if (size.routes_per_expert <= most_narrow_routes)
        return run_tiled<narrow_tiling<kind>>(context, job, size.routes);
    if constexpr (has_tall_tiling<kind>)
        if (size.routes_per_expert <= most_tall_routes)
            return run_tiled<tall_tiling<kind>>(context, job, size.routes);
    run_tiled<wide_tiling<kind>>(context, job, size.routes);
}

} // namespace moebit::sm90

#endif
