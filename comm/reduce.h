/* Finalize, cut in two by an exchange: the sums that ranks make of their own routes, and what
 * follows once those have met. */
#ifndef MOEBIT_COMM_REDUCE_H
#define MOEBIT_COMM_REDUCE_H

#include "comm/comm.h"
#include "common/ops/finalize.h"

/* As the caller gave it, and checked. The steps below expect `comm->call` to begin with one. */
typedef struct moebit_reduction {
    moebit_finalize_args args;
    moebit_numerics numerics;
    int64_t tokens, hidden;
    moebit_dtype dtype; /* of the outputs, and so of the ranks' sums */
} moebit_reduction;

/* Takes the extents from the checked plan, and has the ranks agree on all but the tokens. */
void moebit_settle_reduction(moebit_comm *comm, moebit_reduction *reduction,
                             const moebit_finalize_plan *plan);

/* A rank's own sum into `y`: all of finalize that comes before the residual and the sum's norms. */
moebit_finalize_args moebit_partial_args(const moebit_reduction *reduction, moebit_tensor y);

/* Runs what moebit_partial_args() leaves out, with the rows and the map of `args`, whose
 * routed_scale and shared_output are those still to be applied. */
void moebit_finalize_partials(moebit_comm *comm, const moebit_reduction *reduction,
                              moebit_finalize_args args);

/* The all-reduce. Each rank adds the partial sums of its share of the tokens, and gathers the
 * results of the others. */
void moebit_post_partials(moebit_comm *comm, moebit_tensor partials);
extern moebit_comm_step *const moebit_all_reduce_steps[];

/* The all-gather. The first narrows the residual and the outputs of `args` to this rank's share of
 * the tokens and posts those outputs; the step stores all ranks'. */
void moebit_post_share(moebit_comm *comm, const moebit_reduction *reduction,
                       moebit_finalize_args *args);
void moebit_store_shares(moebit_comm *comm);

static inline moebit_range moebit_own_tokens(const moebit_comm *comm, int64_t tokens)
{
    return moebit_sequence_share(tokens, comm->config.ranks, comm->config.rank);
}

static inline moebit_tensor moebit_rows_in(const moebit_tensor *tensor, moebit_range range)
{
    return moebit_slice(tensor, range.first, range.count);
}

#endif
