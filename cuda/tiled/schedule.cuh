/* Dealing tiles to persistent blocks.
 *
 * Tiles are numbered phase by phase, then by expert, band of routes, rows and routes, and blocks
 * draw numbers from one counter. A tile waits only for lower numbers, which running blocks hold, so
 * none can hang. */
#ifndef MOEBIT_CUDA_TILED_SCHEDULE_CUH
#define MOEBIT_CUDA_TILED_SCHEDULE_CUH

#include "cuda/tiled/job.cuh"

namespace moebit
{

constexpr int route_granule = 16; /* tiles of an expert are near equal, in multiples of this */

/* The widths that kernels are compiled for: 8, then the multiples of the granule. */
__host__ __device__ constexpr int wider(int routes)
{
    return routes < route_granule ? route_granule : routes + route_granule;
}

struct schedule_table {
    int routes[max_tiled_experts];
    int tiles_before[max_tiled_experts]; /* rows of tiles, within the expert's run */
};

/* Used by one whole warp. Each lane counts the tiles of a run of neighbouring experts. */
template <int tile_routes, int tile_groups> class schedule
{
    /* A band's tiles of the same rows run together, so their weights come from memory once, and
     * its tokens stay in L2 for the next rows. */
    static constexpr int band_rows = 2560 / tile_routes;

    static constexpr int run_granule = 8; /* counts that a lane waits for together */

    const experts_job &job;
    schedule_table &table;
    const int run;
    int lane_expert = -1;     /* of a lone token's routes, which take the place of the runs */
    int run_start, tile_rows; /* rows of tiles before the lane's run, and in all */

    static __device__ __forceinline__ int tiles_of(int routes)
    {
        return static_cast<int>((static_cast<unsigned>(routes) + tile_routes - 1) / tile_routes);
    }

    static __device__ __forceinline__ int last_lane(bool wanted)
    {
        return MOEBIT_WARP - 1 - __clz(__ballot_sync(all_lanes, wanted));
    }

    __device__ __forceinline__ int read_routes(int expert) const
    {
        if (expert >= job.experts)
            return 0;
        if (job.is_layer())
            return __ldcg(&job.counters->routes[expert * count_stride]);
        return job.offsets ? job.offsets[expert + 1] - job.offsets[expert] : job.capacity;
    }

    __device__ __forceinline__ int tile_cols(int phase) const
    {
        return (job.phases[phase].groups + tile_groups - 1) / tile_groups;
    }

    __device__ __forceinline__ int count_run() const
    {
        int tiles = 0;
#pragma unroll 1
        for (int first = lane_index() * run; first < (lane_index() + 1) * run;
             first += run_granule) {
            int routes[run_granule];
#pragma unroll
            for (int i = 0; i < run_granule; i++)
                routes[i] = read_routes(first + i);
#pragma unroll
            for (int i = 0; i < run_granule; i++) {
                table.routes[first + i] = routes[i];
                table.tiles_before[first + i] = tiles;
                tiles += tiles_of(routes[i]);
            }
        }
        __syncwarp();
        return tiles;
    }

  public:
    __device__ __forceinline__ schedule(const experts_job &work, schedule_table &storage)
        : job(work), table(storage), run((job.experts + run_granule * MOEBIT_WARP - 1) /
                                         (run_granule * MOEBIT_WARP) * run_granule)
    {
        if (job.is_lone_token() && lane_index() < job.capacity)
            lane_expert = __ldcg(job.gate_up.routes.experts + lane_index());
        const int own = job.is_lone_token() ? lane_expert >= 0 : count_run();
        const int through = running_sum(own);
        run_start = through - own;
        tile_rows = __shfl_sync(all_lanes, through, MOEBIT_WARP - 1);
    }

    /* While routing runs: the counts of experts that get no route may have left the cache. */
    static __device__ __forceinline__ void prefetch(const experts_job &job)
    {
        const unsigned expert = blockIdx.x * MOEBIT_WARP + lane_index();
        if (expert < static_cast<unsigned>(job.experts))
            prefetch_to_l2(&job.counters->routes[expert * count_stride]);
    }

    /* The number is in lane 0. */
    static __device__ unsigned draw(const experts_job &job)
    {
        return lane_index() == 0 ? atomicAdd(&job.queue().next_tile, 1) : 0;
    }

    __device__ __forceinline__ tile at(unsigned drawn) const
    {
        int number = static_cast<int>(__shfl_sync(all_lanes, drawn, 0));
        tile work = {};
        int cols = tile_cols(0), earlier_cols = 0;
        const auto move_on_to = [&](int phase, int next_cols) {
            if (number < tile_rows * cols)
                return;
            number -= tile_rows * cols;
            earlier_cols += cols;
            cols = next_cols;
            work.phase = phase;
        };
        move_on_to(rows_phase, job.activated ? 1 : 0);
        move_on_to(1, job.part == experts_part::both ? tile_cols(1) : 0);
        move_on_to(-1, 0);
        if (work.phase < 0)
            return work;
        const int tile_row = number / cols;
        const int owner = last_lane(run_start <= tile_row);
        if (job.is_lone_token()) {
            work.expert = __shfl_sync(all_lanes, lane_expert, owner);
            work.group = (number - tile_row * cols) * tile_groups;
            work.routes = 1;
            work.first = owner;
            work.awaited_tiles =
                earlier_cols * __popc(__ballot_sync(all_lanes, lane_expert == work.expert));
            return work;
        }
        const int place = owner * run + min(lane_index(), run - 1);
        const int before = __shfl_sync(all_lanes, run_start, owner) + table.tiles_before[place];
        const int found = last_lane(lane_index() < run && before <= tile_row);
        const int routes = __shfl_sync(all_lanes, table.routes[place], found);
        const int tiles = tiles_of(routes);
        work.expert = owner * run + found;
        int row = tile_row - __shfl_sync(all_lanes, before, found);
        int col = number - tile_row * cols, size = routes;
        if (tiles > 1) { /* a lone token would wait for these divisions */
            constexpr int granule = tile_routes < route_granule ? tile_routes : route_granule;
            size = ((routes + tiles - 1) / tiles + granule - 1) / granule * granule;
            const int band = row / band_rows * band_rows, height = min(band_rows, tiles - band);
            const int within = (row - band) * cols + col;
            col = within / height;
            row = band + within - col * height;
        }
        const int skipped = row * size;
        work.group = col * tile_groups;
        work.routes = min(size, routes - skipped);
        work.first = skipped +
                     (job.offsets ? job.offsets[work.expert] : int64_t{work.expert} * job.capacity);
        work.awaited_tiles = tiles * earlier_cols;
        return work;
    }

    /* After the block's last draw. The last block leaves the counters zero for the next call. */
    __device__ __forceinline__ void finish() const
    {
        unsigned finished = 0;
        if (lane_index() == 0) {
            __threadfence();
            finished = atomicInc(&job.queue().finished_blocks, gridDim.x - 1);
        }
        if (__shfl_sync(all_lanes, finished, 0) != gridDim.x - 1)
            return;
        __threadfence();
        if (lane_index() == 0)
            job.queue().next_tile = 0;
#pragma unroll 1
        for (int e = lane_index(); job.ends_layer() && e < job.experts; e += MOEBIT_WARP)
            job.counters->routes[e * count_stride] = 0;
    }
};

} // namespace moebit

#endif
