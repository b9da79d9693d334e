#include "ref/norm.h"
#include "ref/ref.h"

static float sum_of_squares(const moebit_norm_job *job, int64_t row)
{
    const moebit_square_tree *tree = &job->tree;
    float warps[MOEBIT_WARP] = {0};
    for (int32_t first = 0; first < tree->threads; first += MOEBIT_WARP) {
        float lanes[MOEBIT_WARP] = {0};
        for (int32_t lane = 0; lane < MOEBIT_WARP && first + lane < tree->threads; lane++)
            lanes[lane] = moebit_norm_thread_squares(job, row, first + lane);
        warps[tree->warps_in_order ? 0 : first / MOEBIT_WARP] +=
            moebit_ref_butterfly(lanes, tree->near_first);
    }
    return moebit_ref_butterfly(warps, tree->near_first);
}

static void norm_row(const moebit_norm_job *job, int64_t row)
{
    const int64_t source = moebit_norm_source(job, row);
    if (source < 0)
        return;
    const float rstd = job->variant == MOEBIT_NORM_NONE
                           ? 1.0f
                           : moebit_norm_rstd(job, sum_of_squares(job, source));
    if (job->rstd)
        job->rstd[row] = rstd;
    if (moebit_norm_writes_rows(job))
        for (int64_t col = 0; col < job->cols; col++)
            moebit_norm_apply(job, row, col, rstd);
}

void moebit_ref_norm(moebit_context *context, const moebit_norm_job *job)
{
    (void)context;
    for (int64_t row = 0; row < job->rows; row++)
        norm_row(job, row);
}
