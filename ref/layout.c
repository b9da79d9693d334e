#include "ref/layout.h"
#include "ref/ref.h"

void moebit_ref_permute(moebit_context *context, const moebit_permute_job *job)
{
    int32_t *placed = moebit_take(context, job->experts, sizeof *placed);
    if (!moebit_running(context))
        return;
    const int64_t routes = job->tokens * job->slots;

    memset(placed, 0, (size_t)job->experts * sizeof *placed);
    for (int64_t route = 0; route < routes; route++) {
        const int32_t expert = moebit_permute_expert(job, route);
        if (expert >= 0)
            placed[expert]++;
    }
    job->offsets[0] = 0;
    for (int32_t e = 0; e < job->experts; e++) {
        job->offsets[e + 1] = job->offsets[e] + (int32_t)moebit_round_up(placed[e], job->tile);
        placed[e] = 0;
    }
    for (int64_t route = 0; route < routes; route++) {
        const int32_t expert = moebit_permute_expert(job, route);
        moebit_permute_place(job, route, expert < 0 ? -1 : job->offsets[expert] + placed[expert]++);
    }
}

void moebit_ref_arrange(moebit_context *context, const moebit_arrange_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_arrange_at(job, row, col);
}

void moebit_ref_permute_rows(moebit_context *context, const moebit_permute_rows_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_permute_rows_at(job, row, col);
}

void moebit_ref_pack_topk(moebit_context *context, const moebit_pack_topk_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_pack_topk_at(job, row, col);
}
