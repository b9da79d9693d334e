#include "ref/finalize.h"
#include "ref/ref.h"

void moebit_ref_finalize(moebit_context *context, const moebit_finalize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_finalize_at(job, row, col);
}
