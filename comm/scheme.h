/* Which part of the layer a scheme gives to a rank. */
#ifndef MOEBIT_COMM_SCHEME_H
#define MOEBIT_COMM_SCHEME_H

#include "comm/comm.h"
#include "moebit/parallel.h"

typedef struct moebit_placement {
    moebit_parallel parallel;
    int32_t slices, slice; /* of the intermediate size */
    int32_t shares, share; /* of the experts */
    bool dispatches;       /* as against an all-reduce */
    bool per_route;
    bool hybrid;  /* `parallel` then names one of its paths */
    bool gathers; /* it dispatches a share of tokens that every rank has */
} moebit_placement;

/* `parallel` may be NULL. */
bool moebit_place(const moebit_comm *comm, const moebit_parallel *parallel,
                  moebit_placement *placement);

/* The ids of this rank's experts. Every rank must have one. */
bool moebit_own_experts(moebit_context *context, const moebit_placement *placement, int32_t experts,
                        moebit_range *own);

#endif
