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
bool moebit_is_truncated(const moebit_claim *claim, const moebit_assessment *assessment)
{
    if (claim->dtype != MOEBIT_DTYPE_BF16 || claim->last != MOEBIT_STEP_FINALIZE)
        return false;
    double product = 0, size = 0, variance = 0, loss = 0, steps = 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        const float *ours = (const float *)assessment->ours.data + row * claim->cols;
        const float *theirs = (const float *)claim->theirs.data + row * claim->cols;
        moebit_gap gap = assessment->gaps[row];
        double along = 0, squares = 0;
        for (int64_t col = 0; col < claim->cols; col++) {
            along += outward_step(ours[col]) * ours[col];
            squares += (double)ours[col] * ours[col];
        }
        if (gap.nonfinite || !isfinite(squares) || squares == 0)
            continue;
        double weight = 1 / pow(fmaxf(gap.distance, BF16_ULP / 4) * gap.rms, 2);
        for (int64_t col = 0; col < claim->cols; col++) {
            double step = outward_step(ours[col]), tooth = step - along / squares * ours[col];
            double part = weight * tooth * (theirs[col] - (double)gap.slope * ours[col]);
            product += part;
            variance += part * part;
            size += weight * tooth * tooth;
            loss += weight * step * ((double)theirs[col] - ours[col]);
            steps += weight * step * step;
        }
    }
    return -product > LIKELY * sqrt(variance) && is_half_a_step_down(product / size) &&
           is_half_a_step_down(loss / steps);
}

/* Two BF16 values that nearly cancel leave a multiple of their own step, which ends in zeros. */
bool moebit_is_summed_in_bf16(const moebit_claim *claim, const moebit_assessment *assessment)
{
    if (claim->dtype != MOEBIT_DTYPE_BF16 || claim->last != MOEBIT_STEP_FINALIZE)
        return false;
    moebit_trial trial;
    bool done = moebit_try(claim, &(moebit_hypothesis){.numerics = assessment->stated}, &trial);
    double only_theirs = 0, only_ours = 0;
    for (int64_t at = 0; done && at < claim->rows * claim->cols; at++) {
        float ours = ((const float *)trial.values.data)[at];
        float theirs = ((const float *)claim->theirs.data)[at];
        if (!(fabsf(ours) < CANCELLED * assessment->gaps[at / claim->cols].rms) || theirs == 0)
            continue;
        only_theirs += !(moebit_bits(theirs) & LOW_BITS) && moebit_bits(ours) & LOW_BITS;
        only_ours += moebit_bits(theirs) & LOW_BITS && !(moebit_bits(ours) & LOW_BITS);
    }
    moebit_trial_release(&trial);
    return only_theirs - only_ours > CERTAIN * sqrt(only_theirs + only_ours);
}
