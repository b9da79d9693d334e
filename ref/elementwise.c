/* The stages that are a function of a row and a column; common/stages/ has the functions. */
#include "ref/ref.h"

#define FOR_EACH_POSITION(job)                      \
    for (int64_t row = 0; row < (job)->rows; row++) \
        for (int64_t col = 0; col < (job)->cols; col++)

static void evaluate(moebit_context *context, const moebit_evaluate_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_evaluate_at(job, row, col);
}

static void amax(moebit_context *context, const moebit_amax_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_amax_at(job, row, col);
}

static void quantize(moebit_context *context, const moebit_quantize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_quantize_at(job, row, col);
}

static void dequantize(moebit_context *context, const moebit_dequantize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_dequantize_at(job, row, col);
}

static void arrange(moebit_context *context, const moebit_arrange_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_arrange_at(job, row, col);
}

static void permute_rows(moebit_context *context, const moebit_permute_rows_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_permute_rows_at(job, row, col);
}

static void pack_topk(moebit_context *context, const moebit_pack_topk_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_pack_topk_at(job, row, col);
}

static void slots(moebit_context *context, const moebit_slots_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_slots_at(job, row, col);
}

static void gate_up(moebit_context *context, const moebit_gate_up_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_gate_up_at(job, row, col);
}

static void activate(moebit_context *context, const moebit_activate_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_activate_at(job, row, col);
}

static void down(moebit_context *context, const moebit_down_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_down_at(job, row, col);
}

static void finalize(moebit_context *context, const moebit_finalize_job *job)
{
    (void)context;
    FOR_EACH_POSITION (job)
        moebit_finalize_at(job, row, col);
}

void moebit_ref_elementwise(moebit_backend_table *table)
{
    table->evaluate = evaluate;
    table->amax = amax;
    table->quantize = quantize;
    table->dequantize = dequantize;
    table->arrange = arrange;
    table->permute_rows = permute_rows;
    table->pack_topk = pack_topk;
    table->slots = slots;
    table->gate_up = gate_up;
    table->activate = activate;
    table->down = down;
    table->finalize = finalize;
}
