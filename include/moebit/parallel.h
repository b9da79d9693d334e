/* The layer and its last stage across ranks, under the rules of moebit/comm.h. The scheme and the
 * number of ranks are numerics: they decide where partial sums are rounded. */
#ifndef MOEBIT_PARALLEL_H
#define MOEBIT_PARALLEL_H

#include "moebit/comm.h"
#include "moebit/moe.h"

/* Experts are placed by moebit_linear_share(). */
typedef enum moebit_scheme {
    /* Each rank has tokens of its own, in any number. A token goes once to each rank that it needs,
     * and their rounded sums are added as moebit_combine_rows() adds. */
    MOEBIT_SCHEME_EP,
    /* Every rank has all tokens, and the ranks' rounded sums are added in rank order. */
    MOEBIT_SCHEME_TEP,
    /* The same, but a rank holds a slice of the intermediate size of every expert. */
    MOEBIT_SCHEME_TP,
    /* Every rank has all tokens, runs ep on its moebit_sequence_share() and gathers the rest. */
    MOEBIT_SCHEME_SP,
    /* As ep and sp, but each route's row comes back, which gives the bits of one rank. */
    MOEBIT_SCHEME_EP_PER_ROUTE,
    MOEBIT_SCHEME_SP_PER_ROUTE,
    /* Every rank has all tokens. Up to `token_threshold` of them, NVFP4 weights run tep with each
     * rank's own maxima as input scales; otherwise sp_per_route runs with the experts' own. The
     * presets trtllm and deepgemm_nvfp4 both mean the first below and the second above. */
    MOEBIT_SCHEME_HYBRID,
} moebit_scheme;

typedef struct moebit_parallel {
    size_t size;
    moebit_scheme scheme; /* default ep */
    /* tep and tp: the slices of each expert; default 0, which is 1 for tep and all ranks for tp.
     * With P = ranks / tp_size, rank r has slice r / P of the experts of share r % P. */
    int32_t tp_size;
    bool fp8_combine; /* ep and sp; see moebit_combine_rows_args */
    /* tep and tp: MOEBIT_INPUT_SCALES_MAX runs over the rank's own experts and not over all. */
    bool rank_input_scales;
    int32_t token_threshold; /* hybrid; default 16; 0 means never tep */
} moebit_parallel;

MOEBIT_API void moebit_parallel_defaults(moebit_parallel *parallel, size_t size);

/* Prepares this rank's part of the layer that `whole` describes, for this rank and `parallel` only.
 * It reads no other matrices, involves no other rank and needs no wait. `keep` lists the experts of
 * all ranks, repeats allowed. Every rank gets the shared experts. Slices are whole blocks, shared
 * out linearly, need the layout gate_up or interleaved, and have w2_bias only in the first. */
MOEBIT_API moebit_status moebit_parallel_weights_create(moebit_comm *comm,
                                                        const moebit_parallel *parallel,
                                                        const moebit_weights_args *whole,
                                                        moebit_weights **weights);

/* Starts the layer. `args` are those of moebit_moe() with this rank's weights, ids over all ranks'
 * experts and, without a router, their number in `num_experts`. It runs from the quantizer or from
 * GEMM1 to the end and gives no intermediates. `local_expert_offset` stays 0; tep and tp take an
 * `expert_map` for another placement.
 *
 * Shared experts count once. `shared_output` is the rank's own part under tep and tp, and the whole
 * term otherwise. The variants trtllm_allreduce and cutedsl_allreduce are not for ep and sp, nor is
 * expert_norm for sliced experts. Tokens are quantized before they are dispatched, so ranks that
 * dispatch must agree on their input scale. */
MOEBIT_API moebit_status moebit_parallel_moe(moebit_comm *comm, const moebit_parallel *parallel,
                                             const moebit_moe_args *args);

/* Starts finalize fused with an all-reduce. `rows`, `row_map` and `shared_output` are this rank's,
 * and every rank gets what moebit_finalize() makes of all of theirs. For a variant of one rank, the
 * ranks' rounded sums are added in fp32 in rank order, before the residual and the norms. */
MOEBIT_API moebit_status moebit_finalize_all_reduce(moebit_comm *comm,
                                                    const moebit_finalize_args *args);

/* Starts finalize fused with an all-gather. The residual and the outputs have all T tokens; the
 * other inputs have the rank's moebit_sequence_share() of them first, and further rows are not
 * read. Every rank gets the bits of moebit_finalize() on one rank. */
MOEBIT_API moebit_status moebit_finalize_all_gather(moebit_comm *comm,
                                                    const moebit_finalize_args *args);

#endif
