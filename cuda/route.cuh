/* Routing one token with one warp. */
#ifndef MOEBIT_CUDA_ROUTE_CUH
#define MOEBIT_CUDA_ROUTE_CUH

#include "cuda/cuda.cuh"
#include "ref/route.h"

namespace moebit
{

/* The candidates of some keys, best first. The first 128 stay in registers: a lone token waits for
 * every round, and would wait for shared memory in each. */
class warp_ranking
{
    static constexpr int held_count = 4;
    const float *keys;
    int count;
    uint64_t held[held_count];
    uint64_t last = UINT64_MAX;

  public:
    __device__ warp_ranking(const float *all_keys, int key_count) : keys(all_keys), count(key_count)
    {
#pragma unroll
        for (int i = 0; i < held_count; i++) {
            const int index = i * MOEBIT_WARP + lane_index();
            held[i] = index < count ? moebit_candidate(keys[index], index) : 0;
        }
    }

    __device__ uint64_t next()
    {
        const auto unused = [&](int i) { return held[i] < last ? held[i] : 0; };
        uint64_t own = max(max(unused(0), unused(1)), max(unused(2), unused(3)));
        if (count > held_count * MOEBIT_WARP)
            own = max(own, moebit_best_below(keys, held_count * MOEBIT_WARP + lane_index(), count,
                                             MOEBIT_WARP, last));
        const unsigned rank = __reduce_max_sync(all_lanes, static_cast<unsigned>(own >> 32));
        const unsigned tie =
            __reduce_max_sync(all_lanes, own >> 32 == rank ? static_cast<unsigned>(own) : 0u);
        return last = uint64_t{rank} << 32 | tie;
    }
};

__device__ inline float warp_add_up(const float *terms, int count, moebit_sum_order order)
{
    const bool by_slot = order == MOEBIT_SUM_ORDER_SLOT;
    float sum = 0;
#pragma unroll 1
    for (int i = by_slot ? 0 : lane_index(); i < count; i += by_slot ? 1 : MOEBIT_WARP)
        sum += terms[i];
    return by_slot ? sum : butterfly_sum(sum);
}

/* With the type known and no branch between them, the loads wait for memory together. */
template <moebit_dtype dtype>
__device__ inline void load_logits(const moebit_route_job *job, int64_t token, float *logits)
{
    constexpr int in_flight = 4;
    const moebit_view view = {job->logits.data, job->logits.stride, dtype};
#pragma unroll 1
    for (int first = lane_index(); first < job->experts; first += in_flight * MOEBIT_WARP) {
        float loaded[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            loaded[i] = moebit_load(view, token, min(first + i * MOEBIT_WARP, job->experts - 1));
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            if (first + i * MOEBIT_WARP < job->experts)
                logits[first + i * MOEBIT_WARP] = loaded[i];
    }
}

/* Each lane touches only its own experts here. */
__device__ inline void score_experts(const moebit_route_job *job, int64_t token, float *scores,
                                     float *keys)
{
    const int lane = lane_index();
    float largest = -moebit_inf();
    if (job->logits.dtype == MOEBIT_DTYPE_F32)
        load_logits<MOEBIT_DTYPE_F32>(job, token, scores);
    else if (job->logits.dtype == MOEBIT_DTYPE_BF16)
        load_logits<MOEBIT_DTYPE_BF16>(job, token, scores);
    else
        load_logits<MOEBIT_DTYPE_F16>(job, token, scores);
#pragma unroll 1
    for (int e = lane; e < job->experts; e += MOEBIT_WARP) {
        scores[e] = moebit_route_finish_logit(job, scores[e], e);
        largest = fmaxf(largest, scores[e]);
    }
    float sum = 0;
    if (job->score == MOEBIT_SCORE_SOFTMAX) {
        largest = warp_max(largest);
        for (int e = lane; e < job->experts; e += MOEBIT_WARP)
            scores[e] = moebit_route_exp(job, scores[e], largest);
        sum = warp_add_up(scores, job->experts, MOEBIT_SUM_ORDER_BUTTERFLY);
    }
#pragma unroll 1
    for (int e = lane; e < job->experts; e += MOEBIT_WARP) {
        scores[e] = moebit_route_score(job, scores[e], sum);
        keys[e] = moebit_route_key(job, scores[e], e);
    }
    __syncwarp();
}

__device__ inline void drop_weak_groups(const moebit_route_job *job, float *keys,
                                        float *group_scores)
{
    for (int group = lane_index(); group < job->groups; group += MOEBIT_WARP)
        group_scores[group] = moebit_route_group_score(job, keys, group);
    __syncwarp();
    warp_ranking ranking(group_scores, job->groups);
    uint64_t last_kept = UINT64_MAX;
    for (int kept = 0; kept < job->groups_kept; kept++)
        last_kept = ranking.next();
    for (int e = lane_index(); e < job->experts; e += MOEBIT_WARP) {
        const int group = e / (job->experts / job->groups);
        if (moebit_candidate(group_scores[group], group) < last_kept)
            keys[e] = -moebit_inf();
    }
    __syncwarp();
}

/* Calls put(slot, id, weight) for each routed slot, from the lane slot % 32. `scratch` holds
 * moebit_route_scratch() floats of the warp's own. */
template <typename Put>
__device__ inline void route_token(const moebit_route_job *job, int64_t token, float *scratch,
                                   Put put)
{
    float *scores = scratch;
    float *keys = scores + job->experts;
    float *group_scores = keys + job->experts;
    float *terms = group_scores + job->groups;
    int *ids = reinterpret_cast<int *>(terms + job->top_k);

    score_experts(job, token, scores, keys);
    if (job->groups > 1)
        drop_weak_groups(job, keys, group_scores);
    if (moebit_has(job->hash_table)) {
#pragma unroll 1
        for (int slot = lane_index(); slot < job->top_k; slot += MOEBIT_WARP)
            ids[slot] = moebit_route_hashed(job, token, slot);
    } else {
        warp_ranking ranking(keys, job->experts);
#pragma unroll 1
        for (int slot = 0; slot < job->top_k; slot++) {
            const uint64_t chosen = ranking.next();
            if (lane_index() == 0)
                ids[slot] = moebit_candidate_index(chosen);
        }
    }
    __syncwarp();
#pragma unroll 1
    for (int slot = lane_index(); slot < job->top_k; slot += MOEBIT_WARP)
        terms[slot] = moebit_route_term(job, scores, ids, slot);
    __syncwarp();
    const float sum = warp_add_up(terms, job->top_k, job->sum_order);
#pragma unroll 1
    for (int slot = lane_index(); slot < job->top_k; slot += MOEBIT_WARP)
        put(slot, ids[slot], moebit_route_weight(job, ids[slot], terms[slot], sum));
    __syncwarp();
}

} // namespace moebit

#endif
