/* The sum over a token's slots and over the ranks, one column at a time. */
#ifndef MOEBIT_REF_FINALIZE_H
#define MOEBIT_REF_FINALIZE_H

#include "common/jobs/finalize.h"
#include "common/numerics/wire.h"
#include "ref/experts.h"
#include "ref/norm.h"

typedef struct moebit_finalize_term {
    bool live;
    float value, weight;
} moebit_finalize_term;

/* Of the block that holds a column of expert_rows. */
MOEBIT_INLINE moebit_wire_scale moebit_finalize_wire_scale(const moebit_finalize_job *job,
                                                           int64_t row, int64_t col)
{
    const int block = moebit_wire_block(job->wire);
    const int64_t first = col - col % block;
    float amax = fabsf(moebit_load(job->expert_rows, row, first));
    for (col = first + 1; col < moebit_least(first + block, job->cols); col++)
        amax = moebit_max(amax, fabsf(moebit_load(job->expert_rows, row, col)));
    return moebit_wire_scale_of(job->wire, amax);
}

/* Where a live route's gains start in the norm's weight. */
MOEBIT_INLINE int64_t moebit_finalize_first_gain(const moebit_finalize_job *job, int64_t token,
                                                 int32_t slot)
{
    return job->gain_stride ? job->routes.experts[token * job->slots + slot] * job->gain_stride : 0;
}

MOEBIT_INLINE moebit_finalize_term moebit_finalize_read(const moebit_finalize_job *job,
                                                        int32_t rank, int64_t token, int32_t slot,
                                                        int64_t col)
{
    moebit_finalize_term term = {false, 0, 1};
    const int64_t row = moebit_load_index(job->row_map, rank * job->rows + token, slot);
    if (row < 0 || row >= job->rank_rows)
        return term;
    term.live = true;
    term.value = moebit_load(job->expert_rows, rank * job->rank_rows + row, col);
    if (job->wire)
        term.value = moebit_wire_value(
            job->wire, moebit_finalize_wire_scale(job, rank * job->rank_rows + row, col),
            term.value);
    if (moebit_has(job->weights))
        term.weight = moebit_load(job->weights, token, slot);
    if (job->bias) {
        const int32_t expert = job->routes.experts[token * job->slots + slot];
        const moebit_expert_scales *scales = &job->routes.scales[expert];
        /* Only a bias that came folded is not in real units. */
        const float to_real = scales->down.bias_divisor == 1 ? scales->down_scale : 1.0f;
        term.value =
            moebit_add(job->flush, term.value, job->bias[expert * job->cols + col] * to_real);
    }
    if (job->variant == MOEBIT_FINALIZE_EXPERT_NORM)
        term.value = moebit_norm_value(
            &job->norm, term.value,
            moebit_norm_gain(&job->norm, moebit_finalize_first_gain(job, token, slot) + col),
            job->rstd[(rank * job->rows + token) * job->slots + slot]);
    return term;
}

MOEBIT_INLINE float moebit_finalize_round(const moebit_finalize_job *job, float x)
{
    return moebit_round_to(job->rounding, x);
}

/* Terms arrive by rising value of this, which is distinct for each slot. */
MOEBIT_INLINE int64_t moebit_arrival_time(const moebit_finalize_job *job, int64_t token,
                                          int32_t slot)
{
    int64_t key = 0;
    if (moebit_has(job->arrival))
        return moebit_load_index(job->arrival, token, slot) * job->slots + slot;
    switch (job->atomic_order) {
    case MOEBIT_ATOMIC_ORDER_SLOT:
        break;
    case MOEBIT_ATOMIC_ORDER_SLOT_REVERSED:
        key = -slot;
        break;
    case MOEBIT_ATOMIC_ORDER_EXPERT:
        key = job->routes.experts ? job->routes.experts[token * job->slots + slot]
                                  : moebit_load_index(job->row_map, token, slot);
        break;
    }
    return key * job->slots + slot;
}

/* The slot in [first, end) that arrives next after `*now`, which it advances. */
MOEBIT_INLINE int32_t moebit_next_arrival(const moebit_finalize_job *job, int64_t token,
                                          int32_t first, int32_t end, int64_t *now)
{
    int64_t soonest = INT64_MAX;
    int32_t next = first;
    for (int32_t slot = first; slot < end; slot++) {
        const int64_t time = moebit_arrival_time(job, token, slot);
        if (time > *now && time < soonest) {
            soonest = time;
            next = slot;
        }
    }
    *now = soonest;
    return next;
}

MOEBIT_INLINE float moebit_finalize_add(const moebit_finalize_job *job, float sum,
                                        moebit_finalize_term term, float scale, bool started)
{
    const bool flush = job->flush;
    if (job->variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC) {
        sum =
            moebit_finalize_round(job, sum + moebit_finalize_round(job, term.weight * term.value));
    } else if (job->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE) {
        const float product =
            moebit_finalize_round(job, moebit_mul(flush, term.value, term.weight));
        sum = moebit_finalize_round(job, moebit_add(flush, sum, product));
    } else if (job->unfused) {
        sum = moebit_add(flush, sum, moebit_mul(flush, term.value, term.weight));
    } else if (job->rounds_products) {
        sum = moebit_add(flush, sum,
                         moebit_finalize_round(job, moebit_mul(flush, term.value, term.weight)));
    } else if (job->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE) {
        if (job->rank_sum != MOEBIT_RANK_SUM_SWITCH || term.weight != 0)
            sum = moebit_fma(flush, term.value, term.weight * scale, sum);
    } else if (job->variant == MOEBIT_FINALIZE_BOUNDARY && !started) {
        sum = moebit_mul(flush, term.value, term.weight); /* keeps a -0 */
    } else {
        sum = moebit_fma(flush, term.value, term.weight, sum);
    }
    return sum;
}

/* One rank's routed slots or its shared ones, before the rounding that ends the sum. */
MOEBIT_INLINE float moebit_finalize_slots(const moebit_finalize_job *job, int32_t rank,
                                          int64_t token, int64_t col, bool routed)
{
    const int32_t first = routed ? 0 : job->routed_slots;
    const int32_t end = routed ? job->routed_slots : job->slots;
    const float scale = routed ? job->routed_scale : 1.0f;
    float sum = 0;
    bool started = false;
    int64_t now = INT64_MIN;
    for (int32_t turn = first; turn < end; turn++) {
        const int32_t slot = job->sorted ? moebit_next_arrival(job, token, first, end, &now) : turn;
        const moebit_finalize_term term = moebit_finalize_read(job, rank, token, slot, col);
        if (!term.live)
            continue;
        sum = moebit_finalize_add(job, sum, term, scale, started);
        started = true;
    }
    return sum;
}

/* One rank's rounded sum, from those of its routed and of its shared slots. */
MOEBIT_INLINE float moebit_finalize_partial(const moebit_finalize_job *job, int32_t rank,
                                            int64_t token, int64_t col, float sum, float shared)
{
    const bool flush = job->flush;
    if (job->variant != MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE) {
        sum = moebit_finalize_round(job, sum);
        if (job->routed_scale != 1)
            sum = moebit_finalize_round(job, moebit_mul(flush, sum, job->routed_scale));
    }
    if (job->routed_slots < job->slots)
        sum =
            moebit_finalize_round(job, moebit_add(flush, sum, moebit_finalize_round(job, shared)));
    if (moebit_has(job->shared))
        sum = moebit_add(flush, sum, moebit_load(job->shared, rank * job->rows + token, col));
    return moebit_finalize_round(job, sum);
}

MOEBIT_INLINE void moebit_finalize_at(const moebit_finalize_job *job, int64_t token, int64_t col)
{
    const bool cutedsl = job->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE;
    const bool two_lanes = cutedsl && job->rank_sum == MOEBIT_RANK_SUM_TWO_LANES;
    /* Ranks start from +0, as a partial of -0 travels as +0; a lone sum keeps its sign. */
    float sum = moebit_finalize_has_ranks(job->variant) ? 0.0f : -0.0f;
    float odd_sum = 0;
    for (int32_t rank = 0; rank < job->ranks; rank++) {
        const float partial = moebit_finalize_partial(
            job, rank, token, col, moebit_finalize_slots(job, rank, token, col, true),
            moebit_finalize_slots(job, rank, token, col, false));
        if (two_lanes && rank % 2 == 1)
            odd_sum += partial;
        else if (job->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE)
            sum = moebit_finalize_round(job, moebit_add(job->flush, sum, partial));
        else
            sum += partial;
    }
    if (two_lanes)
        sum += odd_sum;
    moebit_store(job->y, token, col, sum);
    if (moebit_has(job->wide))
        moebit_store(job->wide, token, col, sum);
}

#endif
