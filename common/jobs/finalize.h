/* The jobs that ref/finalize.h defines. */
#ifndef MOEBIT_COMMON_JOBS_FINALIZE_H
#define MOEBIT_COMMON_JOBS_FINALIZE_H

#include "common/jobs/experts.h"
#include "common/jobs/norm.h"
#include "moebit/finalize.h"

typedef struct moebit_finalize_job {
    int64_t rows, cols; /* tokens and hidden size */
    int32_t ranks, slots;
    int32_t routed_slots; /* the slots after these are shared experts that are summed apart */
    moebit_finalize_variant variant; /* never cutedsl_two_stage, which is trtllm */
    moebit_atomic_order atomic_order;
    moebit_rank_sum rank_sum;
    moebit_dtype rounding;
    float routed_scale;
    bool flush;
    bool rounds_products;      /* trtllm only */
    bool unfused;              /* with rounds_products: they are rounded to fp32 only */
    bool sorted;               /* slots are added as they arrive; always with cutedsl_atomic */
    moebit_combine_dtype wire; /* 0 if the rows arrive as they are */

    moebit_view expert_rows; /* [ranks * rank_rows, >= cols] */
    int64_t rank_rows;
    moebit_view row_map; /* [ranks * rows, slots] */
    moebit_view weights; /* optional */
    moebit_view arrival; /* optional: overrides atomic_order */
    moebit_view shared;  /* optional: [ranks * rows, cols] */

    /* A bias that is added to the rounded rows, by the experts of `routes`. */
    const float *bias;
    moebit_routes routes;

    /* expert_norm: how a row is normalised, and the rstd of each rank's routes. */
    moebit_norm_job norm;
    const float *rstd;
    int64_t gain_stride; /* if not 0, norm.weight has so many entries for each expert of `routes` */

    moebit_view y;
    moebit_view wide; /* optional F32: the sum as cutedsl_allreduce gives it to the residual */
} moebit_finalize_job;

typedef struct moebit_finalize_traits {
    bool has_ranks; /* it sums over ranks too */
    bool gives_sum; /* y is the sum, before any norm */
} moebit_finalize_traits;

MOEBIT_HOST_INLINE moebit_finalize_traits moebit_finalize_describe(moebit_finalize_variant variant)
{
    moebit_finalize_traits traits = {false, false};
    switch (variant) {
    case MOEBIT_FINALIZE_TRTLLM:
    case MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE:
    case MOEBIT_FINALIZE_CUTEDSL_ATOMIC:
        traits.gives_sum = true;
        break;
    case MOEBIT_FINALIZE_TRTLLM_ALLREDUCE:
    case MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE:
        traits.has_ranks = traits.gives_sum = true;
        break;
    case MOEBIT_FINALIZE_EXPERT_NORM:
        traits.has_ranks = true;
        break;
    case MOEBIT_FINALIZE_BOUNDARY:
        break;
    }
    return traits;
}

MOEBIT_HOST_INLINE bool moebit_finalize_has_ranks(moebit_finalize_variant variant)
{
    return moebit_finalize_describe(variant).has_ranks;
}

MOEBIT_HOST_INLINE bool moebit_finalize_gives_sum(moebit_finalize_variant variant)
{
    return moebit_finalize_describe(variant).gives_sum;
}

MOEBIT_HOST_INLINE bool moebit_finalize_is_plain_sum(moebit_finalize_variant variant)
{
    return moebit_finalize_gives_sum(variant) && !moebit_finalize_has_ranks(variant);
}

#endif
