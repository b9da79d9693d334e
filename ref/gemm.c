#include "ref/gemm.h"
#include "common/runtime/interrupt.h"
#include "ref/ref.h"

/* Rows of `a` that are decoded at a time, so that a row of `b` is not decoded for each of them. */
#define BATCH 16

static void decode_row(const moebit_gemm_job *job, const moebit_operand *operand, int64_t row,
                       moebit_factor *factors)
{
    for (int64_t k = 0; k < job->plan.depth; k++)
        factors[k] = moebit_operand_factor(operand, job->plan.reading, row, k);
}

static void compute(const moebit_gemm_job *job, int64_t route, int64_t col, int64_t b_row,
                    const moebit_factor *a, const moebit_factor *b)
{
    moebit_dot_sum sum;
    moebit_dot_start(&job->plan, &sum, job->c ? job->c[route * job->c_stride + col] : 0.0f);
    for (int64_t k = 0; k < job->plan.depth; k += MOEBIT_DOT_SPAN) {
        const moebit_interval_scales scales = {
            moebit_operand_interval_scale(&job->a, route / job->routes_per_row, k),
            moebit_operand_interval_scale(&job->b.plain, b_row, k)};
        moebit_dot_feed(&job->plan, &sum, a + k, b + k, k, scales);
    }
    job->d[route * job->d_stride + col] = moebit_dot_result(&sum);
}

static void compute_pairs(const moebit_gemm_job *job, moebit_factor *a, moebit_factor *b)
{
    for (int64_t row = 0; row < job->routes; row++) {
        decode_row(job, &job->a, row, a);
        decode_row(job, &job->b.plain, row, b);
        compute(job, row, 0, row, a, b);
    }
}

static void compute_expert(const moebit_gemm_job *job, int64_t expert, moebit_factor *a,
                           moebit_factor *b)
{
    const int64_t depth = job->plan.depth;
    const int64_t end = moebit_gemm_offset(job, expert + 1);
    for (int64_t first = moebit_gemm_offset(job, expert); first < end; first += BATCH) {
        const int64_t count = moebit_least(BATCH, end - first);
        for (int64_t i = 0; i < count; i++)
            decode_row(job, &job->a, moebit_gemm_route(job, first + i) / job->routes_per_row,
                       a + i * depth);
        for (int64_t col = 0; col < job->b.rows && !moebit_interrupted(); col++) {
            const int64_t b_row = expert * job->b.rows + col;
            decode_row(job, &job->b.plain, b_row, b);
            for (int64_t i = 0; i < count; i++)
                compute(job, moebit_gemm_route(job, first + i), col, b_row, a + i * depth, b);
        }
    }
}

void moebit_ref_gemm(moebit_context *context, const moebit_gemm_job *job)
{
    moebit_factor *a =
        moebit_take(context, moebit_least(BATCH, job->routes) * job->plan.depth, sizeof *a);
    moebit_factor *b = moebit_take(context, job->plan.depth, sizeof *b);
    if (!moebit_running(context))
        return;
    if (job->paired)
        compute_pairs(job, a, b);
    else
        for (int64_t expert = 0; expert < job->b.experts; expert++)
            compute_expert(job, expert, a, b);
}
