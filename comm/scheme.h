/* Which part of the layer a scheme gives to a rank. */
#ifndef MOEBIT_COMM_SCHEME_H
#define MOEBIT_COMM_SCHEME_H

#include "comm/comm.h"
#include "moebit/parallel.h"

#define MOEBIT_USUAL_TOKEN_THRESHOLD 16

typedef struct moebit_rank_share {
    moebit_parallel parallel; /* as given */
    int32_t slices, slice;    /* of the intermediate size */
    int32_t shares, share;    /* of the experts */
    bool rank_input_scales;
    bool dispatches; /* as against an all-reduce */
    bool per_route;
    bool gathers; /* it dispatches a share of tokens that every rank has */
} moebit_rank_share;

/* `parallel` may be NULL. The hybrid scheme starts on its path for few tokens. */
bool moebit_share_layer(const moebit_comm *comm, const moebit_parallel *parallel,
                        moebit_rank_share *rank_share);

/* Sets how rows travel, as a scheme other than hybrid has it. */
void moebit_take_path(moebit_rank_share *rank_share, moebit_scheme path);

/* The ids of this rank's experts. Every rank must have one. */
bool moebit_own_experts(moebit_context *context, const moebit_rank_share *rank_share,
                        int32_t experts, moebit_range *own);

#endif
