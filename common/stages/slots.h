/* Routing results as the rest of the layer wants them: unpacked, local, and with shared slots. */
#ifndef MOEBIT_STAGES_SLOTS_H
#define MOEBIT_STAGES_SLOTS_H

#include "common/stages/pack_topk.h"
#include "common/stages/replicas.h"

/* Rows are tokens and columns slots. The outputs have an entry per route. */
typedef struct moebit_slots_job {
    int64_t rows, cols;
    int32_t top_k;
    moebit_view ids, weights; /* [rows, top_k]; may be the outputs; without weights they are 1 */
    moebit_view packed;       /* instead of the two */

    moebit_replica_tables replicas;

    int32_t num_experts;
    int32_t local_offset;
    int32_t local_experts; /* the routed ones; shared experts follow them */
    const int32_t *expert_map;

    int32_t *route_ids;     /* optional */
    float *route_weights;   /* optional */
    int32_t *route_experts; /* the index in the weights, or -1 */
    int32_t *route_rows;    /* optional: first_row plus the route's own index, or -1 */
    int64_t first_row;
} moebit_slots_job;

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
        moebit_slots_put(job, token, slot, job->num_experts + slot - job->top_k, 1);
    } else if (moebit_has(job->packed)) {
        const int32_t word = (int32_t)moebit_load_index(job->packed, token, slot);
        moebit_slots_put(job, token, slot, moebit_packed_id(word), moebit_packed_weight(word));
    } else {
        moebit_slots_put(job, token, slot, moebit_load_index(job->ids, token, slot),
                         moebit_has(job->weights) ? moebit_load(job->weights, token, slot) : 1.0f);
    }
}

#endif
