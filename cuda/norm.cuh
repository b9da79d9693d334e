/* What the streaming norms share: BF16 rows that fit in registers, under the tree block256. */
#ifndef MOEBIT_CUDA_NORM_CUH
#define MOEBIT_CUDA_NORM_CUH

#include "cuda/vector.cuh"

namespace moebit
{

constexpr int streaming_threads = 256;
constexpr int thread_vectors = 4;
constexpr int most_vectors = streaming_threads * thread_vectors;
constexpr int line_vectors = 4; /* in the 64 bytes that a prefetch brings */

inline bool streams(const moebit_norm_job &job)
{
    const auto absent_or_aligned = [](moebit_view view) {
        return !moebit_has(view) || is_aligned_bf16(view);
    };
    return job.variant == MOEBIT_NORM_SINGLE_ROUNDING && !job.weight_before_norm && !job.flush &&
           !job.rstd && job.branch_scale == 1 && job.residual_scale == 1 &&
           job.tree.vector == vector_size && job.tree.threads == streaming_threads &&
           !job.tree.near_first && !job.tree.warps_in_order && job.rows > 0 && job.cols > 0 &&
           job.cols % vector_size == 0 && job.cols <= most_vectors * vector_size &&
           is_aligned_bf16(job.x) && is_aligned_bf16(job.y) && absent_or_aligned(job.weight) &&
           absent_or_aligned(job.residual) && absent_or_aligned(job.residual_out);
}

__device__ inline vector add_residual(const moebit_norm_job &job, int64_t row, int index, vector x)
{
    const vector residual = unpack_bf16(*vector_at(job.residual, row, index));
#pragma unroll
    for (int k = 0; k < vector_size; k++)
        x.at[k] += residual.at[k];
    const uint4 rounded = pack_bf16(x);
    if (moebit_has(job.residual_out))
        *vector_at(job.residual_out, row, index) = rounded;
    return job.round_residual ? unpack_bf16(rounded) : x;
}

__device__ inline uint4 weights_at(const moebit_norm_job &job, int index)
{
    constexpr uint32_t ones = 0x3F803F80u;
    return moebit_has(job.weight) ? *vector_at(job.weight, 0, index)
                                  : uint4{ones, ones, ones, ones};
}

__device__ inline vector gains_of(const moebit_norm_job &job, uint4 weights)
{
    const float center = moebit_has(job.weight) ? job.gain_center : 0.0f;
    vector gains = unpack_bf16(weights);
#pragma unroll
    for (float &gain : gains.at)
        gain += center;
    return gains;
}

__device__ inline vector gains_at(const moebit_norm_job &job, int index)
{
    return gains_of(job, weights_at(job, index));
}

/* A block's gains, worked out once for all its rows. Each thread reads only what it wrote. */
struct gain_table {
    float4 halves[2][most_vectors];

    __device__ void put(int place, const vector &gains)
    {
        halves[0][place] = {gains.at[0], gains.at[1], gains.at[2], gains.at[3]};
        halves[1][place] = {gains.at[4], gains.at[5], gains.at[6], gains.at[7]};
    }

    __device__ vector get(int place) const
    {
        const float4 low = halves[0][place], high = halves[1][place];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
};

__device__ inline uint4 normalise(vector x, float rstd, const vector &gains)
{
#pragma unroll
    for (int k = 0; k < vector_size; k++)
        x.at[k] = (x.at[k] * rstd) * gains.at[k];
    return pack_bf16(x);
}

} // namespace moebit

#endif
