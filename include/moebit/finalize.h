/* The weighted sum of each token's expert rows, and the norms that kernels fuse with it. */
#ifndef MOEBIT_FINALIZE_H
#define MOEBIT_FINALIZE_H

#include "moebit/context.h"
#include "moebit/norm.h"
#include "moebit/tensor.h"

#define MOEBIT_MAX_FINALIZE_RANKS 1024
#define MOEBIT_NO_NORM (-1.0f) /* as post_eps or next_eps */

typedef enum moebit_finalize_variant {
    /* One rank; then routed_scale, shared_output, residual and norm_variant, each if given. */
    MOEBIT_FINALIZE_TRTLLM,
    MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE, /* the same sum, whatever `combine` says */
    MOEBIT_FINALIZE_CUTEDSL_ATOMIC,    /* what `combine` = atomic makes of trtllm */
    /* R ranks, a residual, and the norm of the result. */
    MOEBIT_FINALIZE_TRTLLM_ALLREDUCE,
    MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE,
    /* R ranks; each expert's row is normalised before it is weighted. */
    MOEBIT_FINALIZE_EXPERT_NORM,
    /* One rank; the sum, a norm, a scaled residual and the next norm. */
    MOEBIT_FINALIZE_BOUNDARY,
} moebit_finalize_variant;

/* The outputs have one float type, and every rounding is to it. Ask for those you need. */
typedef struct moebit_finalize_args {
    size_t size;
    const moebit_numerics *numerics;
    moebit_finalize_variant variant;  /* default trtllm */
    moebit_norm_variant norm_variant; /* of the sum; default none, or the variant's own */
    moebit_order residual_rounding;   /* the first three variants; default after */
    float routed_scale;               /* default 1 */
    float eps;                        /* default 1e-6 */
    float gain_center;
    float post_eps;       /* boundary; default MOEBIT_NO_NORM */
    float next_eps;       /* likewise */
    float branch_scale;   /* boundary; default 1 */
    float residual_scale; /* likewise */
    bool weight_before_norm;

    moebit_tensor rows;          /* float [P, >= H] or [R, P, >= H]; unnamed rows are never read */
    moebit_tensor row_map;       /* I32 [T, K] or [R, T, K]; an entry outside [0, P) is skipped */
    moebit_tensor weights;       /* optional: float [T, K] */
    moebit_tensor arrival;       /* optional, atomic: I32 [T, K]; terms are added by rising value.
                                  * Without it, `atomic_order` = expert means by rising row */
    moebit_tensor shared_output; /* optional: float [T, H] or [R, T, H] */
    moebit_tensor residual;      /* float [T, H] */
    moebit_tensor norm_weight;   /* optional: float [H] */
    moebit_tensor post_weight;   /* optional, boundary: float [H] */
    moebit_tensor next_weight;   /* likewise */

    moebit_tensor y;            /* out: [T, H], before the residual */
    moebit_tensor residual_out; /* out: [T, H], the new residual stream; may be `residual` */
    moebit_tensor norm_out;     /* out: [T, H], the last norm */
} moebit_finalize_args;

MOEBIT_API void moebit_finalize_defaults(moebit_finalize_args *args, size_t size);
MOEBIT_API moebit_status moebit_finalize(moebit_context *context, const moebit_finalize_args *args);

#endif
