/* A stable counting sort of routes by expert. */
#ifndef MOEBIT_STAGES_PERMUTE_H
#define MOEBIT_STAGES_PERMUTE_H

#include "common/numerics/typed.h"

typedef struct moebit_permute_job {
    int64_t tokens, slots;
    moebit_view ids;
    int32_t first_id, experts;
    int32_t tile; /* each expert's rows are padded to a multiple of this */

    int32_t *offsets; /* [experts + 1] */
    int32_t *row_map; /* optional: each route's row or -1; may be `ids` */
    int32_t *sources; /* optional: each row's route / source_divisor */
    int32_t source_divisor;
} moebit_permute_job;

/* -1 if the route is not local. */
MOEBIT_INLINE int32_t moebit_permute_expert(const moebit_permute_job *job, int64_t route)
{
    const int64_t id = job->ids.stride == job->slots
                           ? moebit_load_index(job->ids, 0, route)
                           : moebit_load_index(job->ids, route / job->slots, route % job->slots);
    return id >= job->first_id && id - job->first_id < job->experts ? (int32_t)(id - job->first_id)
                                                                    : -1;
}

MOEBIT_INLINE void moebit_permute_place(const moebit_permute_job *job, int64_t route, int32_t row)
{
    if (job->row_map)
        job->row_map[route] = row;
    if (job->sources && row >= 0)
        job->sources[row] = (int32_t)route / job->source_divisor;
}

#endif
