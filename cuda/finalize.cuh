/* The plain weighted sum of BF16 rows, a vector at a time. */
#ifndef MOEBIT_CUDA_FINALIZE_CUH
#define MOEBIT_CUDA_FINALIZE_CUH

#include "cuda/vector.cuh"

namespace moebit
{

constexpr int slots_in_flight = 8;

/* Of one rank, with rows that need no more than their weights. */
inline bool reads_by_vectors(const moebit_finalize_job &job)
{
    return moebit_finalize_is_plain_sum(job.variant) && job.slots <= MOEBIT_WARP && !job.wire &&
           !job.bias && job.cols > 0 && job.cols % vector_size == 0 &&
           is_aligned_bf16(job.expert_rows);
}

inline bool sums_by_vectors(const moebit_finalize_job &job)
{
    return reads_by_vectors(job) && job.variant == MOEBIT_FINALIZE_TRTLLM &&
           job.routed_slots == job.slots && job.routed_scale == 1 && !job.flush &&
           !job.rounds_products && !job.sorted && !moebit_has(job.shared) && is_aligned_bf16(job.y);
}

/* Lane k holds slot k of a token. */
struct lane_slot {
    int row = -1;
    float weight = 1;

    __device__ lane_slot(const moebit_finalize_job &job, int64_t token)
    {
        if (lane_index() >= job.slots)
            return;
        row = static_cast<const int32_t *>(
            job.row_map.data)[token * job.row_map.stride + lane_index()];
        if (moebit_has(job.weights))
            weight = moebit_load(job.weights, token, lane_index());
        row = row < job.rank_rows ? row : -1;
    }
};

/* Over the slots of the lanes from `first` to below `end`; the whole warp calls this.
 * `add(sum, value, weight, live)` gives the next sum. */
template <typename Add>
__device__ __forceinline__ vector add_slots(const moebit_finalize_job &job, lane_slot own,
                                            int index, bool inside, int first, int end, Add add)
{
    vector sum = {};
#pragma unroll 1
    for (; first < end; first += slots_in_flight) {
        uint4 bits[slots_in_flight];
        bool live[slots_in_flight];
#pragma unroll
        for (int i = 0; i < slots_in_flight; i++) {
            const int row = __shfl_sync(all_lanes, own.row, first + i);
            live[i] = row >= 0 && first + i < end;
            bits[i] = inside && live[i] ? __ldcg(vector_at(job.expert_rows, row, index)) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < slots_in_flight; i++) {
            const float weight = __shfl_sync(all_lanes, own.weight, first + i);
            const vector values = unpack_bf16(bits[i]);
#pragma unroll
            for (int k = 0; k < vector_size; k++)
                sum.at[k] = add(sum.at[k], values.at[k], weight, live[i]);
        }
    }
    return sum;
}

/* Rounded to BF16. The whole warp calls this. */
__device__ inline uint4 sum_slots(const moebit_finalize_job &job, lane_slot own, int index,
                                  bool inside)
{
    const auto add = [](float sum, float value, float weight, bool live) {
        return fmaf(value, live ? weight : -0.0f, sum); /* a product of -0 changes no sum */
    };
    return pack_bf16(add_slots(job, own, index, inside, 0, job.slots, add));
}

} // namespace moebit

#endif
