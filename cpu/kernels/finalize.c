/* common/jobs/finalize.h for a stretch of columns, so that a slot is looked up once for all. */
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/norm.h"
#include "ref/finalize.h"

#define STRETCH 2048
#define VECTORS (STRETCH / LANES)

typedef struct stretch {
    const moebit_finalize_job *job;
    int64_t token, first, count;
    int32_t rank;
    int vectors;
} stretch;

typedef struct term {
    int64_t row;
    float weight;
    const float *bias; /* the expert's, or NULL */
    float bias_to_real;
    float rstd;
    int64_t first_gain;
} term;

static bool find_term(const stretch *at, int32_t slot, term *found)
{
    const moebit_finalize_job *job = at->job;
    const int64_t map_row = at->rank * job->rows + at->token;
    const int64_t row = moebit_load_index(job->row_map, map_row, slot);
    if (row < 0 || row >= job->rank_rows)
        return false;
    *found = (term){.row = at->rank * job->rank_rows + row, .weight = 1};
    if (moebit_has(job->weights))
        found->weight = moebit_load(job->weights, at->token, slot);
    if (job->bias) {
        const int32_t expert = job->routes.experts[at->token * job->slots + slot];
        const moebit_expert_scales *scales = &job->routes.scales[expert];
        found->bias = job->bias + expert * job->cols;
        found->bias_to_real = scales->down.bias_divisor == 1 ? scales->down_scale : 1.0f;
    }
    if (job->variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        found->rstd = job->rstd[map_row * job->slots + slot];
        found->first_gain = moebit_finalize_first_gain(job, map_row, slot);
    }
    return true;
}

/* The stretch of a row as it comes off the wire. A stretch starts where a block does. */
NOT_INLINED void receive_row(const stretch *at, int64_t row, float *values)
{
    const moebit_finalize_job *job = at->job;
    const int block = moebit_wire_block(job->wire);
    for (int64_t first = 0; first < at->count; first += block) {
        const moebit_wire_scale scale = moebit_finalize_wire_scale(job, row, at->first + first);
        for (int64_t i = first; i < moebit_least(first + block, at->count); i++)
            values[i] = moebit_wire_value(job->wire, scale,
                                          moebit_load(job->expert_rows, row, at->first + i));
    }
}

static void add_term(const stretch *at, term added, bool starts, vfloat *restrict sums)
{
    const moebit_finalize_job job = *at->job;
    const int64_t first = at->first, end = first + at->count;
    const vfloat weight = v_all(added.weight);
    float received[STRETCH];
    if (job.wire)
        receive_row(at, added.row, received);
    for (int64_t col = first; col < end; col += LANES, sums++) {
        vfloat value = job.wire ? v_load_floats(received + (col - first), end - col)
                                : v_load(job.expert_rows, added.row, col, end - col);
        if (added.bias)
            value = v_add(job.flush, value,
                          v_load_floats(added.bias + col, end - col) * added.bias_to_real);
        if (job.variant == MOEBIT_FINALIZE_EXPERT_NORM)
            value =
                v_norm_value(&job.norm, value,
                             v_norm_gain(&job.norm, added.first_gain + col, end - col), added.rstd);

        if (job.variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC ||
            job.variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE) {
            const bool flush = job.flush && job.variant != MOEBIT_FINALIZE_CUTEDSL_ATOMIC;
            const vfloat product = v_round_to(job.rounding, v_mul(flush, value, weight));
            *sums = v_round_to(job.rounding, v_add(flush, *sums, product));
        } else if (job.unfused) {
            *sums = v_add(job.flush, *sums, v_mul(job.flush, value, weight));
        } else if (job.rounds_products) {
            *sums =
                v_add(job.flush, *sums, v_round_to(job.rounding, v_mul(job.flush, value, weight)));
        } else if (job.variant == MOEBIT_FINALIZE_BOUNDARY && starts) {
            *sums = v_mul(job.flush, value, weight);
        } else {
            *sums = v_fma_flushing(job.flush, value, weight, *sums);
        }
    }
}

static void sum_slots(const stretch *at, int32_t first, int32_t end, float routed_scale,
                      vfloat *sums)
{
    const moebit_finalize_job *job = at->job;
    memset(sums, 0, (size_t)at->vectors * sizeof *sums);
    bool starts = true;
    int64_t now = INT64_MIN;
    for (int32_t turn = first; turn < end; turn++) {
        const int32_t slot =
            job->sorted ? moebit_next_arrival(job, at->token, first, end, &now) : turn;
        term added;
        if (!find_term(at, slot, &added))
            continue;
        if (job->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE) {
            if (job->rank_sum == MOEBIT_RANK_SUM_SWITCH && added.weight == 0)
                continue;
            added.weight *= routed_scale;
        }
        add_term(at, added, starts, sums);
        starts = false;
    }
}

static void sum_rank(const stretch *at, vfloat *restrict sums)
{
    const moebit_finalize_job *job = at->job;
    const moebit_dtype rounding = job->rounding;
    const bool flush = job->flush, apart = job->routed_slots < job->slots;
    vfloat shared[VECTORS];
    sum_slots(at, 0, job->routed_slots, job->routed_scale, sums);
    if (apart)
        sum_slots(at, job->routed_slots, job->slots, 1, shared);
    for (int i = 0; i < at->vectors; i++) {
        vfloat sum = sums[i];
        if (job->variant != MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE) {
            sum = v_round_to(rounding, sum);
            if (job->routed_scale != 1)
                sum = v_round_to(rounding, v_mul(flush, sum, v_all(job->routed_scale)));
        }
        if (apart)
            sum = v_round_to(rounding, v_add(flush, sum, v_round_to(rounding, shared[i])));
        if (moebit_has(job->shared))
            sum = v_add(flush, sum,
                        v_load(job->shared, at->rank * job->rows + at->token, at->first + i * LANES,
                               at->count - i * LANES));
        sums[i] = v_round_to(rounding, sum);
    }
}

static void finalize_stretch(stretch *at)
{
    const moebit_finalize_job *job = at->job;
    const bool two_lanes = job->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE &&
                           job->rank_sum == MOEBIT_RANK_SUM_TWO_LANES;
    vfloat totals[2][VECTORS], partial[VECTORS];
    for (int i = 0; i < at->vectors; i++) {
        totals[0][i] = v_all(moebit_finalize_has_ranks(job->variant) ? 0.0f : -0.0f);
        totals[1][i] = v_all(two_lanes ? 0.0f : -0.0f);
    }
    for (at->rank = 0; at->rank < job->ranks; at->rank++) {
        vfloat *total = totals[two_lanes && at->rank % 2 == 1];
        sum_rank(at, partial);
        for (int i = 0; i < at->vectors; i++)
            total[i] = job->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE
                           ? v_round_to(job->rounding, v_add(job->flush, total[i], partial[i]))
                           : total[i] + partial[i];
    }
    for (int i = 0; i < at->vectors; i++) {
        const int64_t col = at->first + i * LANES, count = at->count - i * LANES;
        v_store(job->y, at->token, col, count, totals[0][i] + totals[1][i]);
        if (moebit_has(job->wide))
            v_store(job->wide, at->token, col, count, totals[0][i] + totals[1][i]);
    }
}

static bool has_vector_code(moebit_finalize_variant variant)
{
    const unsigned variants =
        1u << MOEBIT_FINALIZE_TRTLLM | 1u << MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE |
        1u << MOEBIT_FINALIZE_CUTEDSL_ATOMIC | 1u << MOEBIT_FINALIZE_TRTLLM_ALLREDUCE |
        1u << MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE | 1u << MOEBIT_FINALIZE_EXPERT_NORM |
        1u << MOEBIT_FINALIZE_BOUNDARY;
    return variants >> variant & 1;
}

void KERNEL(finalize)(const void *any, int64_t token, int64_t first, int64_t end)
{
    const moebit_finalize_job *job = any;
    if (!has_vector_code(job->variant)) {
        for (int64_t col = first; col < end; col++)
            moebit_finalize_at(job, token, col);
        return;
    }
    for (int64_t col = first; col < end; col += STRETCH) {
        stretch at = {any, token, col, moebit_least(STRETCH, end - col), 0, 0};
        at.vectors = (int)moebit_ceil_div(at.count, LANES);
        finalize_stretch(&at);
    }
}
