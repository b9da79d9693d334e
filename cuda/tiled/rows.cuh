/* Requantizing h where a row has one scale, which no tile of GEMM1 can know. Those tiles store h in
 * fp32, and a tile of the phase between the GEMMs quantizes it, with a warp for each route. */
#ifndef MOEBIT_CUDA_TILED_ROWS_CUH
#define MOEBIT_CUDA_TILED_ROWS_CUH

#include "cuda/row_scales.cuh"

namespace moebit
{

/* A lane's share of as much of a row as is read at once. Zeros stand beyond the row. */
struct row_part {
    static constexpr int count = 4, vectors = count * MOEBIT_WARP;
    vector at[count];

    __device__ __forceinline__ row_part(const float *row, int first, int end)
    {
#pragma unroll
        for (int i = 0; i < count; i++) {
            const int index = first + i * MOEBIT_WARP + lane_index();
            const auto *from = reinterpret_cast<const float4 *>(row) + 2 * index;
            const float4 low = index < end ? __ldcg(from) : float4{};
            const float4 high = index < end ? __ldcg(from + 1) : float4{};
            at[i] = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
        }
    }

    /* The others move down, since registers cannot be indexed at run time. */
    __device__ __forceinline__ vector take()
    {
        const vector first = at[0];
#pragma unroll
        for (int i = 1; i < count; i++)
            at[i - 1] = at[i];
        return first;
    }
};

/* A rehearsal has no route, and touches no memory. */
template <typename Row>
__device__ __forceinline__ void requantize_row(const experts_job &job, int64_t route)
{
    const gemm_phase &next = job.phases[1];
    const int vectors = next.depth / vector_size;
    const int end = route < 0 ? 0 : vectors;
    const float *row = job.activated + route * next.depth;
    float amax = 0;
    int first = 0;
    row_part part(row, 0, 0);
#pragma unroll 1
    for (; first < vectors; first += row_part::vectors) {
        part = {row, first, end};
#pragma unroll
        for (const vector &x : part.at)
            amax = fmaxf(amax, vector_amax(x));
    }
    const Row how(job.requantize, warp_max(amax));
    if (lane_index() == 0 && route >= 0)
        job.requantize.token_scale[route] = how.scale;
    uint8_t *out = static_cast<uint8_t *>(job.h) + route * next.token_stride;
#pragma unroll 1
    for (first -= row_part::vectors;; part = {row, first -= row_part::vectors, end}) {
#pragma unroll 1
        for (int at = first; at < min(first + row_part::vectors, vectors); at += MOEBIT_WARP)
            how.store(at + lane_index() < end, out, at + lane_index(), part.take());
        if (first == 0)
            break;
    }
}

template <typename Row, int warps>
__device__ __forceinline__ void requantize_rows(const experts_job &job, const tile &work)
{
    const int warp = uniform(static_cast<int>(threadIdx.x) / MOEBIT_WARP);
    const int index = warp + warps * lane_index();
    const int own = index < work.routes ? tile_route(job, work, index) : -1;
#pragma unroll 1
    for (int i = 0; warp + warps * i < max(work.routes, 1); i++)
        requantize_row<Row>(job, __shfl_sync(all_lanes, own, i));
}

} // namespace moebit

#endif
