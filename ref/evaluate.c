#include "ref/evaluate.h"
#include "ref/ref.h"

void moebit_ref_evaluate(moebit_context *context, const moebit_evaluate_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_evaluate_at(job, row, col);
}
