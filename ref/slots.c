#include "ref/slots.h"
#include "ref/ref.h"

void moebit_ref_slots(moebit_context *context, const moebit_slots_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_slots_at(job, row, col);
}
