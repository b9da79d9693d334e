#include "ref/partial_sums.h"
#include "ref/ref.h"

void moebit_ref_mask(moebit_context *context, const moebit_mask_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_mask_at(job, row, col);
}

void moebit_ref_add_part(moebit_context *context, const moebit_add_part_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_add_part_at(job, row, col);
}
