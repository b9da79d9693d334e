#include "cpu/kernels/kernels.h"

#include "cpu/kernels/norm.h"
#include "ref/norm.h"
#include "ref/ref.h"

#define MAX_VECTOR 8

INLINE vfloat scaled(const moebit_norm_job *job, vfloat x, float scale)
{
    return scale == 1 ? x : v_round_to(job->rounding, v_mul(job->flush, x, v_all(scale)));
}

INLINE vfloat read_input(const moebit_norm_job *job, int64_t row, int64_t col, int64_t count)
{
    const vfloat x = v_load(job->x, row, col, count);
    if (!moebit_has(job->residual))
        return x;
    const vfloat sum =
        v_add(job->flush, scaled(job, x, job->branch_scale),
              scaled(job, v_load(job->residual, row, col, count), job->residual_scale));
    return job->round_residual ? v_round_to(job->rounding, sum) : sum;
}

/* What is squared: `count` columns from `col` on, then zeros to fill `vectors`. */
NOT_INLINED void read_squared(const moebit_norm_job *job, int64_t row, int64_t col, int64_t count,
                              int vectors, vint *restrict x)
{
    for (int i = 0; i < vectors; i++, col += LANES, count -= LANES) {
        vfloat value = v_all(0);
        if (count > 0) {
            value = read_input(job, row, col, count);
            if (job->weight_before_norm)
                value = v_mul(job->flush, value, v_norm_gain(job, col, count));
            value = v_keep(value, count);
        }
        x[i] = (vint)value;
    }
}

/* The sums of the tree's threads from `thread` on, one in each lane. */
INLINE vfloat thread_squares(const moebit_norm_job *job, int64_t row, int64_t thread, int vector)
{
    const int64_t width = moebit_least(LANES, job->tree.threads - thread) * vector;
    vfloat sum = v_all(0);
    for (int64_t first = thread * vector; first < job->cols;
         first += (int64_t)job->tree.threads * vector) {
        const int64_t count = moebit_least(width, job->cols - first);
        vint x[MAX_VECTOR];
        read_squared(job, row, first, count, vector, x);
        v_transpose(x, vector);
        for (int i = 0; i < vector; i++)
            sum = v_fma_flushing(job->flush, (vfloat)x[i], (vfloat)x[i], sum);
    }
    return sum;
}

static vfloat lane_squares(const moebit_norm_job *job, int64_t row, int32_t thread)
{
    if (job->tree.vector == 8)
        return thread_squares(job, row, thread, 8);
    if (job->tree.vector == 4)
        return thread_squares(job, row, thread, 4);
    if (job->tree.vector == 1)
        return thread_squares(job, row, thread, 1);
    vfloat sums = v_all(0);
    for (int i = 0; i < LANES && thread + i < job->tree.threads; i++)
        sums[i] = moebit_norm_thread_squares(job, row, thread + i);
    return sums;
}

static float sum_of_squares(const moebit_norm_job *job, int64_t row)
{
    const moebit_square_tree *tree = &job->tree;
    float warps[MOEBIT_WARP] = {0};
    for (int32_t warp = 0; warp * MOEBIT_WARP < tree->threads; warp++) {
        float lanes[MOEBIT_WARP];
        for (int lane = 0; lane < MOEBIT_WARP; lane += LANES) {
            const vfloat sums = lane_squares(job, row, warp * MOEBIT_WARP + lane);
            memcpy(lanes + lane, &sums, sizeof sums);
        }
        warps[tree->warps_in_order ? 0 : warp] += moebit_ref_butterfly(lanes, tree->near_first);
    }
    return moebit_ref_butterfly(warps, tree->near_first);
}

void KERNEL(norm)(const void *any, int64_t row, int64_t first, int64_t end)
{
    const moebit_norm_job job = *(const moebit_norm_job *)any;
    const int64_t source = moebit_norm_source(any, row);
    if (source < 0)
        return;
    const float rstd =
        job.variant == MOEBIT_NORM_NONE ? 1.0f : moebit_norm_rstd(any, sum_of_squares(any, source));
    if (job.rstd)
        job.rstd[row] = rstd;
    if (!moebit_norm_writes_rows(&job))
        return;
    for (int64_t col = first; col < end; col += LANES) {
        const vfloat input = read_input(&job, row, col, end - col);
        if (moebit_has(job.residual_out))
            v_store(job.residual_out, row, col, end - col, input);
        if (moebit_has(job.y))
            v_store(job.y, row, col, end - col,
                    v_norm_value(&job, input, v_norm_gain(&job, col, end - col), rstd));
    }
}
