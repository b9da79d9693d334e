/* Faults of the GEMMs and the final rounding. */
#include "validate/judge/faults/faults.h"

#define F16_MAX 65504.0f
#define MOST_K_STEPS 64
#define SUM_BITS 20 /* of a sum that is recovered from its scaled value */

/* A negative parameter is a tile, of which only whole ones are summed. */
static bool drop_tail(moebit_recomputation *run)
{
    moebit_blocks operand = moebit_edit_operand(run);
    int64_t size = (int64_t)moebit_parameter_of(run);
    int64_t tail = size < 0 ? operand.cols % -size : size;
    if (operand.rows == 0 || tail == 0 || tail >= operand.cols)
        return false;
    moebit_keep_columns(&operand, 0, operand.cols - tail);
    return true;
}

static const char *bias_name(const moebit_recomputation *run)
{
    return !run->judge->layer ? "c" : moebit_in_first_half(run) ? "w13_bias" : "w2_bias";
}

static bool drop_bias(moebit_recomputation *run)
{
    const moebit_tensor bias = moebit_edit_wide(run, bias_name(run));
    if (!bias.data)
        return false;
    memset(bias.data, 0, moebit_count_bytes(&bias));
    return run->reweighted = true;
}

static bool use_first_experts_bias(moebit_recomputation *run)
{
    return moebit_repeat_first_expert(run, bias_name(run));
}

static float round_to_f16(float sum)
{
    return moebit_f16_decode(moebit_f16_encode(sum));
}

static void add_step(moebit_recomputation *run, moebit_tensor part, float *sums, moebit_tensor out,
                     float (*narrow)(float))
{
    int64_t cols = moebit_tensor_cols(&out);
    for (int64_t row = 0; row < moebit_tensor_rows(&out); row++) {
        int64_t expert = run->judge->layer ? moebit_expert_of(run->judge, run->inputs, row) : 0;
        float scales[] = {moebit_sum_scale(run, expert, 0), moebit_sum_scale(run, expert, 1)};
        for (int64_t col = 0, at = row * cols; expert >= 0 && col < cols; col++, at++) {
            float scale = scales[col >= cols / 2];
            uint32_t unit = 1U << (24 - SUM_BITS);
            float raw = ((float *)part.data)[at] / scale;
            raw = isfinite(raw) ? moebit_float((moebit_bits(raw) + unit / 2) & ~(unit - 1)) : raw;
            sums[at] = narrow(sums[at] + raw);
            ((float *)out.data)[at] = sums[at] * scale;
            if (isinf(sums[at]) && run->step < run->result->last)
                moebit_mark_poisoned(run, row / (moebit_tensor_rows(&out) / run->result->tokens));
        }
    }
}

/* GEMM1 is run once for each step of K, with the other activations zero. The parameter is the step,
 * or if negative the number of steps. */
static bool sum_narrowly(moebit_recomputation *run, float (*narrow)(float))
{
    moebit_judge_state *judge = run->judge;
    const char *name = judge->layer ? "out.gemm1" : "out.d";
    moebit_blocks operand = moebit_edit_operand(run);
    int64_t step = (int64_t)moebit_parameter_of(run);
    if (step < 0)
        step = moebit_whole_parts(moebit_parts(operand.cols, -step), 2);
    bool biased = moebit_file_find(run->inputs, "w13_bias") || moebit_file_find(run->inputs, "c");
    if (operand.rows == 0 ||
        operand.cols > step * (run->result->focused ? MOST_K_STEPS / 2 : MOST_K_STEPS) ||
        (biased && step < operand.cols))
        return false;
    moebit_tensor out = moebit_edit_result(run, name);
    moebit_tensor whole = moebit_new_tensor(judge, &run->pool, operand.data);
    float *sums = moebit_new_tensor(judge, &run->pool, out).data;
    moebit_file *parts = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&parts, judge->error));
    moebit_change_key(run, "gemm1_out", "fp32");
    bool done = sums && whole.data && moebit_judge_ok(judge);
    if (done)
        memcpy(whole.data, operand.data.data, moebit_count_bytes(&whole));
    for (int64_t k = 0; done && k < operand.cols; k += step) {
        memcpy(operand.data.data, whole.data, moebit_count_bytes(&whole));
        moebit_keep_columns(&operand, k, k + step);
        done = moebit_recompute_step(run, run->inputs, parts);
        moebit_tensor part = moebit_tensor_named(judge, parts, name);
        if (done && part.data)
            add_step(run, part, sums, out, narrow);
    }
    moebit_file_close(parts);
    return done;
}

static bool sum_in_bf16(moebit_recomputation *run)
{
    return sum_narrowly(run, moebit_round_bf16);
}

static bool sum_in_f16(moebit_recomputation *run)
{
    return sum_narrowly(run, round_to_f16);
}

/* The largest value that an element passes through: its own, or that of a row of GEMM2. */
static float reach_of(const moebit_stage_result *result, const float *values,
                      const moebit_tensor *rows, int64_t at)
{
    int64_t slots = moebit_tensor_rows(rows) / result->rows, cols = result->cols;
    float reach = fabsf(values[at]);
    for (int64_t slot = 0; rows->data && slot < slots; slot++)
        reach = fmaxf(reach, fabsf((float)moebit_element_value(
                                 rows, (at / cols * slots + slot) * cols + at % cols)));
    return reach;
}

/* Partial sums may overflow where the whole one does not, so in a row that nears the limit any
 * element may be lost. With a parameter of 1 the rows of GEMM2 count, and not only their sum. */
static bool overflow_f16(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    const float *actual = result->actual.data;
    if (run->step != result->last || moebit_result_format(result) != MOEBIT_FORMAT_NONE)
        return false;
    moebit_tensor rows = moebit_parameter_of(run) ? moebit_input(run, "gemm2") : (moebit_tensor){0};
    if (rows.data && moebit_tensor_cols(&rows) != result->cols) /* latent rows are narrower */
        return false;
    float *values = moebit_edit_result(run, result->name).data;
    bool any = false;
    for (int64_t first = 0; values && first < result->rows * result->cols; first += result->cols) {
        float peak = 0;
        bool numbers = false; /* a row of NaN has other causes */
        for (int64_t at = first; at < first + result->cols; at++) {
            peak = fmaxf(peak, reach_of(result, values, &rows, at));
            numbers |= !isnan(actual[at]);
        }
        bool overflows = numbers && peak > F16_MAX / 2;
        for (int64_t at = first; overflows && at < first + result->cols; at++)
            if (!isfinite(actual[at]))
                values[at] = actual[at];
            else if (reach_of(result, values, &rows, at) > 1.25f * F16_MAX)
                values[at] = INFINITY;
        any |= overflows;
    }
    return any;
}

static bool widen_output(moebit_recomputation *run)
{
    moebit_change_key(run, MOEBIT_OUT_DTYPE_KEY, "f32");
    return false;
}

static bool truncate_output(moebit_recomputation *run)
{
    moebit_tensor y = moebit_edit_result(run, run->result->name);
    for (int64_t i = 0; y.data && i < moebit_count_elements(&y); i++)
        ((float *)y.data)[i] = moebit_float(moebit_bits(((float *)y.data)[i]) & 0xffff0000);
    return y.data && run->result->dtype == MOEBIT_DTYPE_BF16;
}

#define TAIL(size, what)                                                         \
    {"G1", MOEBIT_AT(GEMM1), drop_tail, NULL, size, "GEMM1 drops " what, 0},     \
        {"G1", MOEBIT_AT(GEMM2), drop_tail, NULL, size, "GEMM2 drops " what, 0}, \
    {                                                                            \
        "G1", MOEBIT_GEMMS, drop_tail, NULL, size, "both GEMMs drop " what, 0    \
    }
#define NARROW(step)                                                                 \
    {                                                                                \
        "G2", MOEBIT_AT(GEMM1), NULL, sum_in_bf16, step,                             \
            "partial sums are kept in BF16, in steps of " #step, MOEBIT_FAULT_COSTLY \
    }

#define BIAS(change, text)                                                  \
    {"G6", MOEBIT_AT(GEMM1), change, NULL, 0, "GEMM1's bias " text, 0},     \
        {"G6", MOEBIT_AT(GEMM2), change, NULL, 0, "GEMM2's bias " text, 0}, \
    {                                                                       \
        "G6", MOEBIT_GEMMS, change, NULL, 0, "each GEMM's bias " text, 0    \
    }

const moebit_fault_model moebit_gemm_faults[] = {
    BIAS(drop_bias, "is left out"),
    BIAS(use_first_experts_bias, "is the first expert's"),
    TAIL(16, "the last 16 of K"),
    TAIL(32, "the last 32 of K"),
    TAIL(64, "the last 64 of K"),
    TAIL(128, "the last 128 of K"),
    TAIL(-128, "what is left of K after whole tiles of 128"),
    NARROW(128),
    NARROW(64),
    NARROW(32),
    NARROW(16),
    /* FP16 that does not overflow is finer than BF16. */
    {"G3", MOEBIT_AT(GEMM1), NULL, sum_in_f16, -1, "sums are rounded to FP16",
     MOEBIT_FAULT_INCONCLUSIVE},
    {"G3", MOEBIT_AT(GEMM1), NULL, sum_in_f16, -4, "partial sums are kept in FP16",
     MOEBIT_FAULT_INCONCLUSIVE},
    {"G3", MOEBIT_AT(GEMM1), NULL, sum_in_f16, 64, "partial sums are kept in FP16",
     MOEBIT_FAULT_INCONCLUSIVE | MOEBIT_FAULT_COSTLY},
    {"G3", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), NULL, overflow_f16, 1,
     "GEMM2's sums are FP16, and overflow past 65504", MOEBIT_FAULT_FITTED},
    {"G3", MOEBIT_AT(FINALIZE), NULL, overflow_f16, 0,
     "the output is FP16, and overflows past 65504", MOEBIT_FAULT_FITTED},
    {"G4", MOEBIT_AT(FINALIZE), widen_output, truncate_output, 0, "the output is truncated to BF16",
     0},
    {0},
};
