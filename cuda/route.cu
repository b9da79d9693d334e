#include "cuda/route.cuh"
#include "ref/route.h"

namespace moebit
{

constexpr int block_warps = block_threads / MOEBIT_WARP;
constexpr int most_blocks = 512; /* bounds the scratch */

static __global__ void route_kernel(const __grid_constant__ moebit_route_job job, float *scratch)
{
    const int64_t warp = grid_thread() / MOEBIT_WARP;
    for (int64_t token = warp; token < job.tokens; token += grid_threads() / MOEBIT_WARP) {
        route_token(&job, token, scratch + warp * moebit_route_scratch(&job),
                    [&](int slot, int id, float weight) {
                        moebit_route_put(&job, token, slot, id, weight);
                    });
        for (int shared = lane_index(); shared < job.shared; shared += MOEBIT_WARP)
            moebit_route_put(&job, token, job.top_k + shared, job.experts + shared, 1);
    }
}

void route(moebit_context *context, const moebit_route_job *job)
{
    const int64_t blocks = moebit_least(moebit_ceil_div(job->tokens, block_warps), most_blocks);
    float *scratch = take<float>(context, blocks * block_warps * moebit_route_scratch(job));
    launch(context, route_kernel, {blocks}, *job, scratch);
}

} // namespace moebit
