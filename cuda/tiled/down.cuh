/* From a batch of GEMM2's sums to the experts' rows. */
#ifndef MOEBIT_CUDA_TILED_DOWN_CUH
#define MOEBIT_CUDA_TILED_DOWN_CUH

#include "cuda/tiled/batch.cuh"
#include "ref/experts.h"

namespace moebit
{

/* `value(i)` is the lane's four columns of its route i. */
template <int count, typename Value>
__device__ __forceinline__ void store_rows(const moebit_down_job &down, const batch<count> &sums,
                                           Value value)
{
    const int col = sums.unit * unit_rows + lane_index() / 4 * 4;
    uint16_t *out = static_cast<uint16_t *>(down.out.data) + col;
#pragma unroll
    for (int i = 0; i < count; i++) {
        const int row = sums.row(i);
        const float4 values = value(i);
        store_if(row >= 0 && col < down.cols,
                 reinterpret_cast<uint2 *>(out + uint64_t{static_cast<unsigned>(row)} *
                                                     static_cast<unsigned>(down.out.stride)),
                 uint2{bf16_pair(values.x, values.y), bf16_pair(values.z, values.w)});
    }
}

/* Column k of the lane's four. One beyond the last is not stored, and reads the last. */
__device__ __forceinline__ int64_t down_col(const moebit_down_job &down, int unit, int k)
{
    return min(unit * unit_rows + lane_index() / 4 * 4, static_cast<int>(down.cols) - 4) + k;
}

template <bool biased, int count>
__device__ __forceinline__ void store_plain_rows(const moebit_down_job &down, int expert,
                                                 const batch<count> &sums)
{
    float bias[4];
#pragma unroll
    for (int k = 0; k < 4; k++)
        bias[k] =
            biased ? __ldg(down.bias + expert * down.cols + down_col(down, sums.unit, k)) : -0.0f;
    store_rows(down, sums, [&](int i) {
        const auto value = [&](int k) { return sums.at[k / 2][k % 2][i] + bias[k]; };
        return float4{value(0), value(1), value(2), value(3)};
    });
}

/* Under any options, from sums that are not scaled. Lane i works out the factors of route i. */
template <int count>
__device__ __forceinline__ void store_any_rows(const moebit_down_job &down, int expert, int route,
                                               const batch<count> &sums)
{
    moebit_down_job of_lane = down;
    if (route < 0) { /* a rehearsal must not read what is still being written */
        of_lane.routes.weights = &down.routes.scales->x_encode;
        of_lane.token_scale = nullptr;
    }
    const moebit_down_factors own = moebit_down_factors_of(&of_lane, max(route, 0), expert);
    moebit_column_terms columns[4];
#pragma unroll
    for (int k = 0; k < 4; k++)
        columns[k] = moebit_down_column_of(&down, expert, down_col(down, sums.unit, k));
    const auto store = [&](const moebit_down_job &known, bool rounds) {
        store_rows(down, sums, [&](int i) {
            const auto of_route = [&](float value) { return sums.of_route(value, i); };
            const moebit_down_factors row = {
                {of_route(own.sum.first), own.sum.second, of_route(own.sum.last)},
                known.bias ? of_route(own.bias_weight) : 1.0f,
                own.scale,
                of_route(own.weight),
                rounds};
            const auto value = [&](int k) {
                return moebit_down_value(&known, row, columns[k], sums.at[k / 2][k % 2][i]);
            };
            return float4{value(0), value(1), value(2), value(3)};
        });
    };
    moebit_down_job products = down; /* the commonest case is compiled without the rest */
    products.bias = nullptr;
    products.rounds_before_bias = products.saturates = false;
    if (down.bias || down.rounds_before_bias || down.saturates || own.rounds)
        store(down, own.rounds);
    else
        store(products, false);
}

} // namespace moebit

#endif
