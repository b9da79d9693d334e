/* The policy that places redundant experts. */
#ifndef MOEBIT_COMMON_BALANCE_PLACEMENT_H
#define MOEBIT_COMMON_BALANCE_PLACEMENT_H

#include "moebit/base.h"

/* `nodes` divides `groups` and `ranks`, `groups` the experts, and `ranks` the slots. */
typedef struct moebit_cluster {
    int32_t experts, slots;
    int32_t groups, nodes, ranks;
} moebit_cluster;

typedef struct moebit_replica {
    int32_t expert;
    int32_t number; /* among that expert's replicas */
} moebit_replica;

/* From a load for each expert to a replica for each slot. False if memory runs out. */
bool moebit_place_replicas(const moebit_cluster *cluster, const float *loads,
                           moebit_replica *slots);

#endif
