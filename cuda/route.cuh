/* Routing one token with one warp. */
#ifndef MOEBIT_CUDA_ROUTE_CUH
#define MOEBIT_CUDA_ROUTE_CUH

#include "cuda/cuda.cuh"
#include "ref/route.h"

namespace moebit
{

/* The candidates of some keys, best first. A lone token waits for every round, so each lane keeps
 * its best few in order, and reads its keys again only if all of those are taken. */
class warp_ranking
{
    static constexpr int held_count = 3;
    const float *keys;
    int count;
    uint64_t held[held_count];
    uint64_t last = UINT64_MAX;
    int left = 0;

    __device__ void refill()
    {
        left = held_count;
#pragma unroll
        for (uint64_t &candidate : held)
            candidate = 0;
#pragma unroll 4
        for (int index = lane_index(); index < count; index += MOEBIT_WARP) {
            uint64_t candidate = moebit_candidate(keys[index], index);
            candidate = candidate < last ? candidate : 0;
#pragma unroll
            for (uint64_t &better : held) {
                const uint64_t worse = min(better, candidate);
                better = max(better, candidate);
                candidate = worse;
            }
        }
    }

  public:
    __device__ warp_ranking(const float *all_keys, int key_count) : keys(all_keys), count(key_count)
    {
    }

    __device__ uint64_t next()
    {
        if (__any_sync(all_lanes, left == 0))
            refill();
        const unsigned own_rank = held[0] >> 32, own_tie = static_cast<unsigned>(held[0]);
        const unsigned rank = __reduce_max_sync(all_lanes, own_rank);
        const unsigned tie = __reduce_max_sync(all_lanes, own_rank == rank ? own_tie : 0u);
        const bool taken = own_tie == tie;
        left -= taken;
#pragma unroll
        for (int i = 0; i + 1 < held_count; i++)
            held[i] = taken ? held[i + 1] : held[i];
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

/* In this function and the next two, each lane touches only its own experts. */
__device__ inline void load_logits(const moebit_route_job *job, int64_t token, float *logits)
{
    if (job->logits.dtype == MOEBIT_DTYPE_F32)
        load_logits<MOEBIT_DTYPE_F32>(job, token, logits);
    else if (job->logits.dtype == MOEBIT_DTYPE_BF16)
        load_logits<MOEBIT_DTYPE_BF16>(job, token, logits);
    else
        load_logits<MOEBIT_DTYPE_F16>(job, token, logits);
}

/* For a softmax, leaves the exponentials and returns their sum. */
__device__ inline float finish_logits(const moebit_route_job *job, float *scores)
{
    const int lane = lane_index();
    float largest = -moebit_inf();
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
    return sum;
}

__device__ inline void score_experts(const moebit_route_job *job, float sum, float *scores,
                                     float *keys)
{
#pragma unroll 1
    for (int e = lane_index(); e < job->experts; e += MOEBIT_WARP) {
        scores[e] = moebit_route_score(job, scores[e], sum);
        keys[e] = moebit_route_key(job, scores[e], e);
    }
    __syncwarp();
}

/* The two largest of some keys' ranks. */
struct best_ranks {
    uint32_t best = 0, second = 0;

    __device__ void add(uint32_t rank)
    {
        second = max(second, min(best, rank));
        best = max(best, rank);
    }

    static __device__ float key_of(uint32_t rank)
    {
        return moebit_float(rank & MOEBIT_SIGN_BIT ? rank ^ MOEBIT_SIGN_BIT : ~rank);
    }
};

/* As many lanes share a group as there are to spare. */
__device__ inline void drop_weak_groups(const moebit_route_job *job, float *keys,
                                        float *group_scores)
{
    const int size = job->experts / job->groups;
    const int shift = max(__clz(job->groups - 1) - __clz(MOEBIT_WARP - 1), 0), lanes = 1 << shift;
    const int own_group = lane_index() >> shift, own_first = lane_index() & (lanes - 1);
#pragma unroll 1
    for (int first = 0; first < job->groups; first += MOEBIT_WARP) {
        const int group = min(first + own_group, job->groups - 1);
        best_ranks ranks;
#pragma unroll 1
        for (int i = own_first; i < size; i += lanes)
            ranks.add(moebit_key_rank(keys[group * size + i]));
#pragma unroll 1
        for (int offset = 1; offset < lanes; offset *= 2) {
            const uint32_t second = __shfl_xor_sync(all_lanes, ranks.second, offset);
            ranks.add(__shfl_xor_sync(all_lanes, ranks.best, offset));
            ranks.add(second);
        }
        if (own_first == 0 && first + own_group < job->groups)
            group_scores[group] = moebit_route_score_of_keys(job, ranks.key_of(ranks.best),
                                                             ranks.key_of(ranks.second));
    }
    __syncwarp();
#pragma unroll 1
    for (int group = own_group; group < job->groups; group += MOEBIT_WARP) {
        const uint64_t own = moebit_candidate(group_scores[group], group);
        int better = 0;
#pragma unroll 1
        for (int other = 0; other < job->groups; other++)
            better += moebit_candidate(group_scores[other], other) > own;
#pragma unroll 1
        for (int i = own_first; better >= job->groups_kept && i < size; i += lanes)
            keys[group * size + i] = -moebit_inf();
    }
    __syncwarp();
}

__device__ inline void choose_experts(const moebit_route_job *job, int64_t token, const float *keys,
                                      int *ids)
{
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
}

constexpr int route_steps = 6;

/* Calls put(slot, id, weight) for each routed slot, from the lane slot % 32. `scratch` holds
 * moebit_route_scratch() floats of the warp's own. Given a `rehearsed` step, it runs only that one,
 * on zeros, to fetch its code. */
template <typename Put>
__device__ inline void route_token(const moebit_route_job *job, int64_t token, float *scratch,
                                   Put put, int rehearsed = -1)
{
    float *scores = scratch;
    float *keys = scores + job->experts;
    float *group_scores = keys + job->experts;
    float *terms = group_scores + job->groups;
    int *ids = reinterpret_cast<int *>(terms + job->top_k);

    const auto runs = [&](int step) { return rehearsed < 0 || rehearsed == step; };
    if (rehearsed < 0)
        load_logits(job, token, scores);
    else
#pragma unroll 1
        for (int i = lane_index(); i < moebit_route_scratch(job); i += MOEBIT_WARP)
            scratch[i] = 0;
    __syncwarp();
    float sum = 0;
    if (runs(0))
        sum = finish_logits(job, scores);
    if (runs(1))
        score_experts(job, sum, scores, keys);
    if (runs(2) && job->groups > 1)
        drop_weak_groups(job, keys, group_scores);
    if (runs(3))
        choose_experts(job, token, keys, ids);
    if (runs(4)) {
#pragma unroll 1
        for (int slot = lane_index(); slot < job->top_k; slot += MOEBIT_WARP)
            terms[slot] = moebit_route_term(job, scores, ids, slot);
        __syncwarp();
        sum = warp_add_up(terms, job->top_k, job->sum_order);
    }
#pragma unroll 1
    for (int slot = lane_index(); runs(5) && slot < job->top_k; slot += MOEBIT_WARP) {
        const float weight = moebit_route_weight(job, ids[slot], terms[slot], sum);
        if (rehearsed < 0)
            put(slot, ids[slot], weight);
    }
    __syncwarp();
}

} // namespace moebit

#endif
