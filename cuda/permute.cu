/* A stable counting sort. Each warp owns a stretch of routes and a row of per-expert counts, which
 * a scan turns into the rows where that stretch's routes begin. */
#include "cuda/cuda.cuh"
#include "ref/layout.h"

namespace moebit
{

constexpr int most_stretches = 256;
constexpr int least_stretch = 256;

struct stretches {
    int count;
    int64_t length;
    int32_t *table; /* [count, experts] */
};

/* Counts the stretch's routes into its row of the table. Once the row holds where they begin, the
 * same walk gives each route its place. */
template <bool places>
static __global__ void walk_kernel(const __grid_constant__ moebit_permute_job job, stretches parts)
{
    int32_t *next = parts.table + int64_t{blockIdx.x} * job.experts;
    if (!places)
        for (int e = lane_index(); e < job.experts; e += MOEBIT_WARP)
            next[e] = 0;
    __syncwarp();
    const int64_t end = moebit_least((blockIdx.x + 1) * parts.length, job.tokens * job.slots);
    for (int64_t first = blockIdx.x * parts.length; first < end; first += MOEBIT_WARP) {
        const int64_t route = first + lane_index();
        const int expert = route < end ? moebit_permute_expert(&job, route) : -1;
        const unsigned peers = __match_any_sync(all_lanes, expert);
        const int rank = __popc(peers & ((1u << lane_index()) - 1));
        const int32_t start = expert < 0 ? 0 : next[expert];
        __syncwarp();
        if (expert >= 0 && rank == 0)
            next[expert] = start + __popc(peers);
        if (places && route < end)
            moebit_permute_place(&job, route, expert < 0 ? -1 : job.offsets[expert] + start + rank);
        __syncwarp();
    }
}

/* One block. */
static __global__ void scan_kernel(const __grid_constant__ moebit_permute_job job, stretches parts)
{
    for (int e = threadIdx.x; e < job.experts; e += blockDim.x) {
        int32_t total = 0;
        for (int part = 0; part < parts.count; part++) {
            int32_t *entry = &parts.table[int64_t{part} * job.experts + e];
            const int32_t count = *entry;
            *entry = total;
            total += count;
        }
        job.offsets[e + 1] = static_cast<int32_t>(moebit_round_up(total, job.tile));
    }
    __syncthreads();
    if (threadIdx.x >= MOEBIT_WARP)
        return;
    int32_t before = 0;
    for (int first = 0; first <= job.experts; first += MOEBIT_WARP) {
        const int e = first + lane_index();
        const int32_t end = before + running_sum(e > 0 && e <= job.experts ? job.offsets[e] : 0);
        if (e <= job.experts)
            job.offsets[e] = end;
        before = __shfl_sync(all_lanes, end, MOEBIT_WARP - 1);
    }
}

void permute(moebit_context *context, const moebit_permute_job *job)
{
    const int64_t routes = job->tokens * job->slots;
    stretches parts;
    parts.count =
        static_cast<int>(moebit_least(moebit_ceil_div(routes, least_stretch), most_stretches));
    parts.length = moebit_ceil_div(routes, moebit_most(parts.count, 1));
    parts.table = take<int32_t>(context, int64_t{parts.count} * job->experts);
    launch(context, walk_kernel<false>, {parts.count, MOEBIT_WARP}, *job, parts);
    launch(context, scan_kernel, {1}, *job, parts);
    launch(context, walk_kernel<true>, {parts.count, MOEBIT_WARP}, *job, parts);
}

} // namespace moebit
