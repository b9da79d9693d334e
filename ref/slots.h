/* Routing results as the rest of the layer wants them: unpacked, local, and with shared slots. */
#ifndef MOEBIT_REF_SLOTS_H
#define MOEBIT_REF_SLOTS_H

#include "common/jobs/slots.h"
#include "ref/layout.h"

MOEBIT_INLINE void moebit_count_route(int32_t *load)
{
#ifdef __CUDACC__
    atomicAdd(load, 1);
#else
    *load = (int32_t)((uint32_t)*load + 1); /* the host backends run this stage on one thread */
#endif
}

/* Also counts the route. */
MOEBIT_INLINE int32_t moebit_take_replica(const moebit_replica_tables *tables, int64_t token,
                                          int64_t id)
{
    if (id < 0 || id >= tables->experts)
        return -1;
    token += tables->first_token;
    const uint32_t count =
        (uint32_t)moebit_least(moebit_most(tables->counts[id], 1), tables->width);
    const int32_t slot = tables->slots[id * tables->width + (uint32_t)token * 2654435769u % count];
    if (tables->load && token < tables->real_tokens && slot >= 0 && slot < tables->load_slots)
        moebit_count_route(tables->load + slot);
    return slot;
}

MOEBIT_INLINE int32_t moebit_local_expert(const moebit_slots_job *job, int64_t id)
{
    if (id < 0 || id >= job->num_experts)
        return -1;
    const int64_t local = job->expert_map ? job->expert_map[id] : id - job->local_offset;
    return local >= 0 && local < job->local_experts ? (int32_t)local : -1;
}

/* Records one route and returns its expert. */
MOEBIT_INLINE int32_t moebit_slots_put(const moebit_slots_job *job, int64_t token, int64_t slot,
                                       int64_t id, float weight)
{
    const int64_t route = token * job->cols + slot;
    if (job->replicas.slots && slot < job->top_k)
        id = moebit_take_replica(&job->replicas, token, id);
    const int32_t expert = slot < job->top_k ? moebit_local_expert(job, id)
                                             : job->local_experts + (int32_t)slot - job->top_k;
    job->route_experts[route] = expert;
    if (job->route_ids)
        job->route_ids[route] = id >= INT32_MIN && id <= INT32_MAX ? (int32_t)id : -1;
    if (job->route_weights)
        job->route_weights[route] = weight;
    if (job->route_rows)
        job->route_rows[route] = expert < 0 ? -1 : (int32_t)(job->first_row + route);
    return expert;
}

MOEBIT_INLINE void moebit_slots_at(const moebit_slots_job *job, int64_t token, int64_t slot)
{
    if (slot >= job->top_k) {
        moebit_slots_put(
            job, token, slot, job->num_experts + slot - job->top_k,
            moebit_has(job->shared_weights) ? moebit_load(job->shared_weights, token, 0) : 1.0f);
    } else if (moebit_has(job->packed)) {
        const int32_t word = (int32_t)moebit_load_index(job->packed, token, slot);
        moebit_slots_put(job, token, slot, moebit_packed_id(word), moebit_packed_weight(word));
    } else {
        moebit_slots_put(job, token, slot, moebit_load_index(job->ids, token, slot),
                         moebit_has(job->weights) ? moebit_load(job->weights, token, slot) : 1.0f);
    }
}

#endif
