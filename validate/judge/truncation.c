/* What the last bits of a BF16 result tell of its last rounding, whatever noise came before. */
#include "validate/judge/assessment.h"

#include "common/numerics/formats.h"

#define CERTAIN 5.5 /* standard errors */
#define LIKELY 3.5  /* enough beside a loss of the right size, which is rare in itself */
#define BF16_ULP 0x1p-7f
#define LOW_BITS 0x30000U /* the last two of a BF16 value */
#define CANCELLED 0.25f   /* of the row's RMS */

/* The step from a value to the next one away from zero. */
static double outward_step(float value)
{
    return moebit_float(moebit_bits(value) & (MOEBIT_INF_BITS | 0x80000000U)) * BF16_ULP;
}

static bool is_half_a_step_down(double steps)
{
    return steps < -0.3 && steps > -1.5;
}

/* Truncation loses half a step, which is a larger part of a value just above a power of two than
 * of one just below the next. No slope does that, so the errors are fitted with both. */
bool moebit_is_truncated(const moebit_stage_result *result, const moebit_assessment *assessment)
{
    if (result->dtype != MOEBIT_DTYPE_BF16 || result->last != MOEBIT_STEP_FINALIZE)
        return false;
    double product = 0, size = 0, variance = 0, loss = 0, steps = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        const float *expected = (const float *)assessment->explained.data + row * result->cols;
        const float *actual = (const float *)result->actual.data + row * result->cols;
        moebit_row_error row_error = assessment->left[row];
        double along = 0, squares = 0;
        for (int64_t col = 0; col < result->cols; col++) {
            along += outward_step(expected[col]) * expected[col];
            squares += (double)expected[col] * expected[col];
        }
        if (row_error.nonfinite || !isfinite(squares) || squares == 0)
            continue;
        double weight = 1 / pow(fmaxf(row_error.distance, BF16_ULP / 4) * row_error.rms, 2);
        for (int64_t col = 0; col < result->cols; col++) {
            double step = outward_step(expected[col]),
                   tooth = step - along / squares * expected[col];
            double part = weight * tooth * (actual[col] - (double)row_error.slope * expected[col]);
            product += part;
            variance += part * part;
            size += weight * tooth * tooth;
            loss += weight * step * ((double)actual[col] - expected[col]);
            steps += weight * step * step;
        }
    }
    return -product > LIKELY * sqrt(variance) && is_half_a_step_down(product / size) &&
           is_half_a_step_down(loss / steps);
}

/* Two BF16 values that nearly cancel leave a multiple of their own step, which ends in zeros. */
bool moebit_is_summed_in_bf16(const moebit_stage_result *result,
                              const moebit_assessment *assessment)
{
    if (result->dtype != MOEBIT_DTYPE_BF16 || result->last != MOEBIT_STEP_FINALIZE)
        return false;
    moebit_recomputation run;
    bool done =
        moebit_recompute(result, &(moebit_hypothesis){.numerics = assessment->stated}, &run);
    double only_actual = 0, only_ours = 0;
    for (int64_t at = 0; done && at < result->rows * result->cols; at++) {
        float expected = ((const float *)run.values.data)[at];
        float actual = ((const float *)result->actual.data)[at];
        if (!(fabsf(expected) < CANCELLED * assessment->row_errors[at / result->cols].rms) ||
            actual == 0)
            continue;
        only_actual += !(moebit_bits(actual) & LOW_BITS) && moebit_bits(expected) & LOW_BITS;
        only_ours += moebit_bits(actual) & LOW_BITS && !(moebit_bits(expected) & LOW_BITS);
    }
    moebit_recomputation_release(&run);
    return only_actual - only_ours > CERTAIN * sqrt(only_actual + only_ours);
}
