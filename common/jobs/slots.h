/* The jobs that ref/slots.h defines. */
#ifndef MOEBIT_COMMON_JOBS_SLOTS_H
#define MOEBIT_COMMON_JOBS_SLOTS_H

#include "common/numerics/typed.h"

typedef struct moebit_replica_tables {
    const int32_t *slots; /* [experts, width]; NULL if there are no replicas */
    const int32_t *counts;
    int32_t experts, width;
    int32_t *load; /* optional */
    int32_t load_slots, real_tokens;
    int64_t first_token; /* of the job, within the batch */
} moebit_replica_tables;

/* Rows are tokens and columns slots. The outputs have an entry per route. */
typedef struct moebit_slots_job {
    int64_t rows, cols;
    int32_t top_k;
    moebit_view ids, weights;   /* [rows, top_k]; may be the outputs; without weights they are 1 */
    moebit_view shared_weights; /* optional: [rows, 1]; else the shared slots have weight 1 */
    moebit_view packed;         /* instead of the two */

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

#endif
