#include "ref/experts.h"
#include "ref/ref.h"

void moebit_ref_gate_up(moebit_context *context, const moebit_gate_up_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_gate_up_at(job, row, col);
}

void moebit_ref_activate(moebit_context *context, const moebit_activate_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_activate_at(job, row, col);
}

void moebit_ref_down(moebit_context *context, const moebit_down_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_down_at(job, row, col);
}
