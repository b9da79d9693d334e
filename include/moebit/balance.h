/* Redundant experts. The router chooses among E logical experts, and the ranks hold P >= E physical
 * slots, each a copy of one. To fill a rank's slots, give its part of physical_to_logical to
 * moebit_weights_create as `keep`: scales, biases and constants then follow their weights. */
#ifndef MOEBIT_BALANCE_H
#define MOEBIT_BALANCE_H

#include "moebit/context.h"
#include "moebit/tensor.h"

/* The token at index t takes replica (t * 2654435769 mod 2^32) mod replica_count of each expert.
 * An id outside [0, E) becomes -1. The tables and outputs have no row stride. */
typedef struct moebit_replicas_args {
    size_t size;
    int32_t real_tokens; /* later ones are padding and add no load; default INT32_MAX */

    moebit_tensor topk_ids;            /* I32 or I64 [T, K] */
    moebit_tensor logical_to_physical; /* I32 [E, P - E + 1], or wider; padded with -1 */
    moebit_tensor replica_count;       /* I32 [E]; clamped to between 1 and the table's width */

    moebit_tensor physical_ids; /* out: I32 [T, K] */
    moebit_tensor expert_load;  /* optional, in and out: I32 [P]; each route adds 1 to its slot */
} moebit_replicas_args;

MOEBIT_API void moebit_replicas_defaults(moebit_replicas_args *args, size_t size);
MOEBIT_API moebit_status moebit_choose_replicas(moebit_context *context,
                                                const moebit_replicas_args *args);

/* Places the experts as vLLM's default policy does: groups on nodes, a node's spare slots to its
 * heaviest experts, and its slots on its ranks. Rank r has slots [r P / R, (r + 1) P / R). */
typedef struct moebit_rebalance_args {
    size_t size;
    int32_t ranks;  /* R, which divides P; default 1 */
    int32_t nodes;  /* divides R; default 1. Unless it divides `groups`, both are taken as 1 */
    int32_t groups; /* of consecutive experts, each kept on one node; divides E; default 1 */

    /* Optional: float or integer [S, E], or [S, P] with `placement`. The rows, such as steps and
     * ranks, are added up, and so are replicas. Without it the tables are those of `placement`, or
     * else of the first one, in which slot p holds expert p mod E. */
    moebit_tensor load;
    moebit_tensor placement; /* optional: the physical_to_logical in use, which may be the output */

    /* Outputs, I32 with no row stride. Their shapes give E and P. */
    moebit_tensor physical_to_logical; /* [P] */
    moebit_tensor logical_to_physical; /* [E, P - E + 1], or wider */
    moebit_tensor replica_count;       /* [E] */
} moebit_rebalance_args;

MOEBIT_API void moebit_rebalance_defaults(moebit_rebalance_args *args, size_t size);

/* Runs on the host and waits. Each tensor may lie in host memory or in the context's. */
MOEBIT_API moebit_status moebit_rebalance(moebit_context *context,
                                          const moebit_rebalance_args *args);

#endif
