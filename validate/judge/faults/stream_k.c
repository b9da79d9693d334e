/* Stream-K in BF16. Each stretch of K is scaled and rounded, and the stretches are added in BF16,
 * from the last to the first. Humming does this on purpose, and strict inputs expose it. */
#include "validate/judge/faults/faults.h"
#include "validate/judge/faults/guesses.h"

#define MOST_STRETCHES 8
#define TILE 128
#define LIKE_SIZE 2.5f /* times the error of a model that cuts K elsewhere */
#define ON_PURPOSE ", as Humming's stream-K does on purpose"

/* The result of the current GEMM with the operand's other columns zero. */
static const float *stretch_of(moebit_recomputation *run, const char *name, int64_t from,
                               int64_t to)
{
    moebit_file *own = run->inputs, *results = NULL;
    run->inputs = moebit_alias(run->judge, own);
    moebit_blocks operand = moebit_edit_operand(run);
    MOEBIT_JUDGE_CALL(run->judge, moebit_file_create(&results, run->judge->error));
    if (moebit_judge_ok(run->judge))
        moebit_keep_columns(&operand, from, to);
    const float *values =
        moebit_recompute_step(run, run->inputs, results)
            ? moebit_widened(run->judge, &run->pool, moebit_tensor_named(run->judge, results, name))
                  .data
            : NULL;
    moebit_file_close(results);
    moebit_file_close(run->inputs);
    run->inputs = own;
    return values;
}

/* The parameter is the length of a stretch, or if negative their number. */
static bool add_stretches(moebit_recomputation *run)
{
    if (!run->judge->layer || moebit_format_key(run, "act_format") != MOEBIT_FORMAT_BF16)
        return false;
    bool first = moebit_in_first_half(run);
    const char *name = first ? "out.gemm1" : "out.gemm2";
    moebit_tensor operand = moebit_input(run, first ? "x" : "h");
    int64_t cols = moebit_tensor_cols(&operand), length = (int64_t)moebit_parameter_of(run);
    if (length < 0)
        length = moebit_whole_parts(moebit_parts(cols, -length), TILE);
    if (length >= cols || cols > MOST_STRETCHES * length)
        return false;
    moebit_tensor out = moebit_tensor_named(run->judge, run->results, name);
    int64_t count = moebit_count_elements(&out);
    bool biased = moebit_file_find(run->inputs, first ? "w13_bias" : "w2_bias");
    const float *bias = biased ? stretch_of(run, name, 0, 0) : NULL;
    float *sums = moebit_pool_take(run->judge, &run->pool, count, sizeof *sums);
    for (int64_t from = (cols - 1) / length * length; from >= 0; from -= length) {
        const float *part = stretch_of(run, name, from, from + length);
        if (!part)
            return false;
        for (int64_t i = 0; i < count; i++)
            sums[i] = moebit_round_bf16(sums[i] +
                                        moebit_round_bf16(part[i] - (bias && from ? bias[i] : 0)));
    }
    for (int64_t i = 0; i < count; i++)
        moebit_element_put(&out, i, first ? moebit_bits(sums[i]) : moebit_bf16_encode(sums[i]));
    return true;
}

#define STRETCHES(steps, length, text)                                                  \
    {                                                                                   \
        "G2", steps, NULL, add_stretches, length, text " are added in BF16" ON_PURPOSE, \
            MOEBIT_FAULT_COSTLY | MOEBIT_FAULT_INCONCLUSIVE | MOEBIT_FAULT_WHOLE        \
    }

const moebit_fault_model moebit_stream_k_faults[] = {
    STRETCHES(MOEBIT_GEMMS, 256, "partial sums of 256"),
    STRETCHES(MOEBIT_AT(GEMM1), 256, "GEMM1's partial sums of 256"),
    STRETCHES(MOEBIT_GEMMS, -2, "the sums of the two halves of K"),
    STRETCHES(MOEBIT_GEMMS, -4, "the sums of the quarters of K"),
    {0},
};

/* The cuts of stream-K follow the grid, and differ from tile to tile. Then no model gives the
 * values, but the errors have the size of the models' errors. */
int moebit_guess_at_stream_k(const moebit_stage_result *result, const moebit_assessment *assessment,
                             moebit_cause *causes)
{
    moebit_format format = moebit_choice_key(result->inputs, "format", "format", 0);
    moebit_format act_format = moebit_choice_key(result->inputs, "act_format", "format", 0);
    if (!result->judge->layer ||
        !moebit_preset_has_kernel(MOEBIT_PRESET_HUMMING, format, act_format))
        return 0;
    float reach = 0;
    for (const moebit_fault_model *model = moebit_stream_k_faults; model->id; model++) {
        moebit_recomputation run;
        bool done = moebit_recompute(result, &(moebit_hypothesis){assessment->named, model}, &run);
        for (int64_t row = 0; done && row < result->rows; row++)
            reach = fmaxf(
                reach, moebit_measure_row(result, assessment->expected.data, run.values.data, row)
                           .distance);
        moebit_recomputation_release(&run);
    }
    if (!(assessment->worst <= LIKE_SIZE * reach && reach <= 2 * LIKE_SIZE * assessment->worst) ||
        fabsf(assessment->slope - 1) > assessment->worst / 3)
        return 0;
    causes[0] =
        (moebit_cause){"G2", moebit_step_name(MOEBIT_STEP_GEMM1),
                       "the errors are as large as where partial sums are added in BF16" ON_PURPOSE,
                       assessment->median, .circumstantial = true};
    return 1;
}
