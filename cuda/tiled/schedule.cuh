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
    int tiles_through[max_tiled_experts]; /* rows of tiles up to and including each expert */
};

/* Used by one whole warp. */
template <int tile_routes, int tile_groups> class schedule
{
    /* A band's tiles of the same rows run together, so their weights come from memory once, and
     * its tokens stay in L2 for the next rows. */
    static constexpr int band_rows = 2560 / tile_routes;

    const experts_job &job;
    schedule_table &table;
    int tile_rows = 0;

    __device__ __forceinline__ void read_routes()
    {
        constexpr int in_flight = 8;
#pragma unroll 1
        for (int first = lane_index(); first < job.experts; first += in_flight * MOEBIT_WARP) {
            int routes[in_flight];
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                const int e = min(first + i * MOEBIT_WARP, job.experts - 1);
                routes[i] = __ldcg(&job.counters->routes[e * count_stride]);
            }
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                table.routes[first + i * MOEBIT_WARP] = routes[i];
        }
    }

    __device__ __forceinline__ void read_offsets()
    {
#pragma unroll 1
        for (int e = lane_index(); e < job.experts; e += MOEBIT_WARP)
            table.routes[e] = job.offsets ? job.offsets[e + 1] - job.offsets[e] : job.capacity;
    }

    __device__ __forceinline__ int tile_cols(int phase) const
    {
        return (job.phases[phase].groups + tile_groups - 1) / tile_groups;
    }

    __device__ __forceinline__ int expert_of(int tile_row) const
    {
        int before = 0;
#pragma unroll 1
        for (int e = lane_index(); e < job.experts; e += MOEBIT_WARP)
            before += table.tiles_through[e] <= tile_row;
        return __reduce_add_sync(all_lanes, before);
    }

  public:
    __device__ __forceinline__ schedule(const experts_job &work, schedule_table &storage)
        : job(work), table(storage)
    {
        if (job.is_layer())
            read_routes();
        else
            read_offsets();
#pragma unroll 1
        for (int first = 0; first < job.experts; first += MOEBIT_WARP) {
            const int e = first + lane_index();
            const int through =
                tile_rows + running_sum(e < job.experts
                                            ? (table.routes[e] + tile_routes - 1) / tile_routes
                                            : 0);
            table.tiles_through[e] = through;
            tile_rows = __shfl_sync(all_lanes, through, MOEBIT_WARP - 1);
        }
        __syncwarp();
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
        if (number >= tile_rows * tile_cols(0)) {
            number -= tile_rows * tile_cols(0);
            work.phase =
                job.part == experts_part::both && number < tile_rows * tile_cols(1) ? 1 : -1;
        }
        if (work.phase < 0)
            return work;
        const int cols = tile_cols(work.phase), tile_row = number / cols;
        work.expert = expert_of(tile_row);
        const int routes = table.routes[work.expert];
        const int tiles = (routes + tile_routes - 1) / tile_routes;
        int row = tile_row - (table.tiles_through[work.expert] - tiles);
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
        work.awaited_tiles = tiles * tile_cols(0);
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
