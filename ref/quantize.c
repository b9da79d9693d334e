#include "ref/quantize.h"
#include "ref/ref.h"

void moebit_ref_amax(moebit_context *context, const moebit_amax_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_amax_at(job, row, col);
}

void moebit_ref_quantize(moebit_context *context, const moebit_quantize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_quantize_at(job, row, col);
}

void moebit_ref_dequantize(moebit_context *context, const moebit_dequantize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_dequantize_at(job, row, col);
}
