/* A unit's sums for up to 32 routes, as the lanes of a warp hold them. */
#ifndef MOEBIT_CUDA_TILED_BATCH_CUH
#define MOEBIT_CUDA_TILED_BATCH_CUH

#include "cuda/tiled/job.cuh"
#include "cuda/vector.cuh"

namespace moebit
{

constexpr int lane_routes = 8;

/* What follows from lane_index() is worked out once, and then takes registers from the sums. */
__device__ __forceinline__ int fresh_lane_index()
{
    unsigned lane;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(lane));
    return static_cast<int>(lane % MOEBIT_WARP);
}

/* A lane's route i is route 8 (i / 2) + 2 (lane % 4) + i % 2 of the batch; it has `count`. */
template <int count> struct batch {
    float at[unit_strips][2][count]; /* by strip, half and route; scaled */
    int lane_row;                    /* lane i has the row of the batch's route i, or -1 */
    int unit;
    int first_route = 2 * (fresh_lane_index() % 4);

    __device__ __forceinline__ int row(int i) const
    {
        return of_route(lane_row, i);
    }

    /* From the lane that has the row of this lane's route i. */
    template <typename T> __device__ __forceinline__ T of_route(T value, int i) const
    {
        return __shfl_sync(all_lanes, value, first_route + 8 * (i / 2) + i % 2);
    }

    __device__ row_place place(int strip, int half) const
    {
        return {unit, strip, lane_index() / 4, half};
    }
};

template <int count>
__device__ __forceinline__ void store_sums(const experts_job &job, const batch<count> &sums)
{
    const gemm_phase &phase = job.phases[0];
    int cols[unit_strips]; /* the other half has the next */
#pragma unroll
    for (int strip = 0; strip < unit_strips; strip++)
        cols[strip] = static_cast<int>(row_at(phase.rows, phase.gated, sums.place(strip, 0)));
    const bool in_pairs =
        (phase.rows | job.sums_stride) % 2 == 0 && reinterpret_cast<uintptr_t>(job.sums) % 8 == 0;
    const auto each_pair = [&](auto store) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            const int row = sums.row(i);
#pragma unroll
            for (int strip = 0; strip < unit_strips; strip++)
                store(row >= 0 ? phase.rows - cols[strip] : 0,
                      job.sums + row * job.sums_stride + cols[strip],
                      uint2{moebit_bits(sums.at[strip][0][i]), moebit_bits(sums.at[strip][1][i])});
        }
    };
    if (in_pairs)
        each_pair([](int room, float *out, uint2 pair) {
            store_if(room > 0, reinterpret_cast<uint2 *>(out), pair);
        });
    else
        each_pair([](int room, float *out, uint2 pair) {
            store_if(room > 0, reinterpret_cast<uint32_t *>(out), pair.x);
            store_if(room > 1, reinterpret_cast<uint32_t *>(out + 1), pair.y);
        });
}

} // namespace moebit

#endif
