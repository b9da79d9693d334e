/* A whole dot product: steps chained along K, promoted and split as its plan says. */
#ifndef MOEBIT_NUMERICS_DOT_H
#define MOEBIT_NUMERICS_DOT_H

#include "common/numerics/exact_sum.h"
#include "common/numerics/mma.h"
#include "moebit/numerics.h"

#define MOEBIT_DOT_SPAN 64      /* elements fed at a time: a multiple of every model's step */
#define MOEBIT_DOT_INTERVAL 128 /* between promotions, and the block of fp8_block */

/* What an operand's elements are turned into before the instruction sees them. */
typedef enum moebit_reading {
    MOEBIT_READ_NATIVE,
    MOEBIT_READ_GROUPED, /* the FP4 instructions, which align on the block scales alone */
    MOEBIT_READ_AS_BF16, /* no instruction for the pair: element times scale, rounded to BF16 */
    MOEBIT_READ_AS_FP16, /* the lowered FP8 step */
} moebit_reading;

typedef struct moebit_dot_plan {
    moebit_accumulate accumulate;
    moebit_mma_model model; /* unless exact */
    moebit_reading reading;
    bool promoted;
    moebit_scale_order scale_order; /* of fp8_block's scales; a is the input */
    int64_t depth;                  /* K */
    int64_t slice; /* elements in a chain of split-K; at least K if there is no split */
    int32_t tile;  /* with long steps, the elements after which they restart; else 0 */
} moebit_dot_plan;

/* Where the long step that holds element k starts and ends. A tile has pairs of long steps while
 * they fit, and then short ones. */
typedef struct moebit_step_range {
    int64_t first, end;
} moebit_step_range;

MOEBIT_INLINE moebit_step_range moebit_long_step_at(const moebit_dot_plan *plan, int64_t k)
{
    const int32_t at = (int32_t)(k % plan->tile),
                  paired = plan->tile - plan->tile % (2 * MOEBIT_LONG_STEP);
    const int32_t length = at < paired ? MOEBIT_LONG_STEP : MOEBIT_DOT_SPAN;
    const moebit_step_range step = {k - at % length,
                                    moebit_least(k - at % length + length, plan->depth)};
    return step;
}

/* What the chains that have ended add up to. */
typedef struct moebit_dot_totals {
    float intervals;
    float slices;
} moebit_dot_totals;

typedef struct moebit_dot_sum {
    float chain;
    moebit_dot_totals totals;
    moebit_exact_sum exact;                                    /* stands in for `chain` */
    moebit_factor groups[MOEBIT_LONG_STEP / MOEBIT_FP4_GROUP]; /* of a long step, so far */
} moebit_dot_sum;

MOEBIT_INLINE void moebit_dot_restart_chain(moebit_dot_sum *sum, float c)
{
    sum->chain = c;
    moebit_exact_start(&sum->exact, c);
}

MOEBIT_INLINE void moebit_dot_start(const moebit_dot_plan *plan, moebit_dot_sum *sum, float c)
{
    sum->totals.intervals = c;
    sum->totals.slices = c;
    moebit_dot_restart_chain(sum, plan->promoted ? 0.0f : c);
}

MOEBIT_INLINE void moebit_dot_extend_chain(const moebit_dot_plan *plan, moebit_dot_sum *sum,
                                           const moebit_factor *a, const moebit_factor *b,
                                           int count)
{
    if (plan->accumulate == MOEBIT_ACCUMULATE_EXACT) {
        double head = sum->exact.head;
        for (int k = 0; k < count; k++)
            head = moebit_exact_add_to(&sum->exact, head, a[k].value * b[k].value);
        sum->exact.head = head;
        return;
    }
    for (int k = 0; k < count; k += plan->model.products) {
        const int step = (int)moebit_least(plan->model.products, count - k);
        sum->chain = plan->reading == MOEBIT_READ_AS_FP16
                         ? moebit_mma_lowered_step(&plan->model, a + k, b + k, step, sum->chain)
                         : moebit_mma_step(&plan->model, a + k, b + k, step, sum->chain);
    }
}

MOEBIT_INLINE void moebit_dot_extend_long(const moebit_dot_plan *plan, moebit_dot_sum *sum,
                                          const moebit_factor *a, const moebit_factor *b,
                                          int64_t first, int64_t end)
{
    for (int64_t k = first; k < end; k += MOEBIT_FP4_GROUP) {
        const moebit_step_range step = moebit_long_step_at(plan, k);
        const int group = (int)(k - step.first) / MOEBIT_FP4_GROUP;
        sum->groups[group] = moebit_mma_group(&plan->model, a + (k - first), b + (k - first));
        if (k + MOEBIT_FP4_GROUP == step.end)
            sum->chain =
                moebit_mma_step_of_groups(&plan->model, sum->groups, group + 1, sum->chain);
    }
}

MOEBIT_INLINE float moebit_dot_end_chain(const moebit_dot_plan *plan, moebit_dot_sum *sum)
{
    const float chain =
        plan->accumulate == MOEBIT_ACCUMULATE_EXACT ? moebit_exact_round(&sum->exact) : sum->chain;
    moebit_dot_restart_chain(sum, 0);
    return chain;
}

/* The fp32 scales of fp8_block in an interval, else 1. */
typedef struct moebit_interval_scales {
    float a, b;
} moebit_interval_scales;

MOEBIT_INLINE float moebit_promote(moebit_scale_order order, moebit_interval_scales scales,
                                   float part, float sum)
{
    float first = 1, second = scales.a * scales.b;
    switch (order) {
    case MOEBIT_SCALE_ORDER_INPUT_FIRST:
        first = scales.a, second = scales.b;
        break;
    case MOEBIT_SCALE_ORDER_WEIGHT_FIRST:
        first = scales.b, second = scales.a;
        break;
    case MOEBIT_SCALE_ORDER_TOGETHER:
        break;
    }
    return fmaf(part * first, second, sum);
}

/* For the end of a span. */
MOEBIT_INLINE bool moebit_dot_ends_slice(const moebit_dot_plan *plan, int64_t end)
{
    return end == plan->depth || (end >= plan->slice && end % plan->slice == 0);
}

MOEBIT_INLINE bool moebit_dot_ends_chain(const moebit_dot_plan *plan, int64_t end)
{
    return (plan->promoted && end % MOEBIT_DOT_INTERVAL == 0) || moebit_dot_ends_slice(plan, end);
}

MOEBIT_INLINE void moebit_dot_add_chain(const moebit_dot_plan *plan, moebit_dot_totals *totals,
                                        float chain, int64_t end, moebit_interval_scales scales)
{
    if (plan->promoted)
        chain = totals->intervals =
            moebit_promote(plan->scale_order, scales, chain, totals->intervals);
    if (moebit_dot_ends_slice(plan, end)) {
        totals->slices = end <= plan->slice ? chain : totals->slices + chain;
        totals->intervals = 0;
    }
}

/* Feeds the span that starts at element `first`; spans come in order. */
MOEBIT_INLINE void moebit_dot_feed(const moebit_dot_plan *plan, moebit_dot_sum *sum,
                                   const moebit_factor *a, const moebit_factor *b, int64_t first,
                                   moebit_interval_scales scales)
{
    const int64_t end = moebit_least(first + MOEBIT_DOT_SPAN, plan->depth);
    if (plan->tile)
        moebit_dot_extend_long(plan, sum, a, b, first, end);
    else
        moebit_dot_extend_chain(plan, sum, a, b, (int)(end - first));
    if (moebit_dot_ends_chain(plan, end))
        moebit_dot_add_chain(plan, &sum->totals, moebit_dot_end_chain(plan, sum), end, scales);
}

MOEBIT_INLINE float moebit_dot_result(const moebit_dot_sum *sum)
{
    return moebit_canonical(sum->totals.slices);
}

#endif
