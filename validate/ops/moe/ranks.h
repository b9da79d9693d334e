/* A case of the layer across ranks: it holds the whole layer, and every rank takes its part. */
#ifndef MOEBIT_VALIDATE_OPS_MOE_RANKS_H
#define MOEBIT_VALIDATE_OPS_MOE_RANKS_H

#include "validate/case/runner.h"

#define MOEBIT_PARALLEL_KEY "parallel"
#define MOEBIT_RANKS_KEY "ranks"

typedef struct moebit_rank_keys {
    moebit_parallel parallel;
    int32_t ranks;
} moebit_rank_keys;

extern const moebit_field moebit_rank_fields[];

/* Whether the case names a scheme. Keys that need one fail the runner without it. */
bool moebit_has_ranks(moebit_runner *runner, const moebit_rank_keys *keys);

/* Whether the intermediates are wanted, and are those of the unsplit layer. */
bool moebit_ranks_show_stages(const moebit_runner *runner, const moebit_rank_keys *keys);

/* Fills the outputs of `call`, which has no weights yet. */
void moebit_run_on_ranks(moebit_runner *runner, const moebit_rank_keys *keys,
                         const moebit_weights_args *whole, moebit_moe_args call);

#endif
