/* From logical experts to physical slots. */
#ifndef MOEBIT_STAGES_REPLICAS_H
#define MOEBIT_STAGES_REPLICAS_H

#include "common/numerics/bits.h"

typedef struct moebit_replica_tables {
    const int32_t *slots; /* [experts, width]; NULL if there are no replicas */
    const int32_t *counts;
    int32_t experts, width;
    int32_t *load; /* optional */
    int32_t load_slots, real_tokens;
    int64_t first_token; /* of the job, within the batch */
} moebit_replica_tables;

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

#endif
