/* Where a rank's routes go, and how their outputs are added. */
#ifndef MOEBIT_COMM_ROUTES_H
#define MOEBIT_COMM_ROUTES_H

#include "comm/comm.h"

/* The rows that a rank sends: by target, and in the order of their routes. Outputs come back in
 * the same order. The arrays are in host memory. */
typedef struct moebit_dispatch_plan {
    int64_t tokens;
    int32_t slots;
    int64_t rows;
    moebit_range of[MOEBIT_MAX_COMM_RANKS];
    int32_t *targets; /* [tokens, slots]: a rank, or -1 for a slot that sends nothing */
    int32_t *row_map; /* [tokens, slots]: its row, or -1 */
} moebit_dispatch_plan;

/* Refuses ids other than -1 outside [0, experts). Gives them in host memory. */
moebit_view moebit_check_ids(moebit_comm *comm, const moebit_tensor *ids, int32_t experts,
                             int64_t first_token);

/* Slots from `top_k` on are shared experts, which stay on this rank. `per_route` sends a row for
 * every slot and not for every target. `first_token` is for messages. */
typedef struct moebit_dispatch_plan_args {
    const moebit_tensor *ids;
    int32_t top_k, experts;
    bool per_route;
    int64_t first_token;
} moebit_dispatch_plan_args;

bool moebit_plan_dispatch(moebit_comm *comm, moebit_dispatch_plan_args args,
                          moebit_dispatch_plan *plan);

/* I32 [rows, 1] in the context's memory: each row's route, divided by `divisor`. */
moebit_tensor moebit_row_sources(moebit_comm *comm, const moebit_dispatch_plan *plan,
                                 int32_t divisor);

/* Posts an output for each row that was received, `of` each rank. */
void moebit_post_combine(moebit_comm *comm, moebit_tensor rows, const moebit_range *of, bool fp8);

/* Adds the outputs in the inbox, as moebit_combine_rows() describes. `row_map` is dense. */
void moebit_finish_combine(moebit_comm *comm, const moebit_tensor *row_map, const moebit_tensor *y);

#endif
