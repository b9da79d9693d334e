/* Whether what the nearest variant leaves unexplained is noise.
 *
 * A quantizer turns a tiny error into a flipped code or into nothing, so the noise of a correct
 * kernel depends on the row. It is measured: perturbations disturb the computation by about two
 * BF16 roundings, and a row's slack is the furthest that they move it. */
#include "validate/judge/assessment.h"

#include <math.h>
#include <string.h>

/* Multiples of the slack. docs/validating.md tells how they were set. */
#define ROW_LIMIT 1.5f
#define TIE_LIMIT 1.4f
#define PEAK_LIMIT 2.5f
#define MEDIAN_WRONG 1.0f
#define MEDIAN_UNDECIDED 0.35f
#define PEAK_FLOORS 6 /* the largest of many rounding errors, against their RMS */
#define SPREAD_PEAK 6 /* likewise, of noise that no column has to itself */
#define RARE 16       /* one row in so many */
#define ROW_SUSPECT 0.06f
#define MEDIAN_SUSPECT 0.015f
#define SLOPE_SUSPECT 0.0015f
#define SLOPE_WRONG 0.008f
#define SLOPE_AGREEMENT 0.9

/* What roundings that no quantizer follows may add up to. */
static float floor_of(const moebit_stage_result *result)
{
    if (moebit_is_index(result->dtype))
        return 0;
    if (moebit_result_format(result) != MOEBIT_FORMAT_NONE &&
        (result->first == result->last || !moebit_is_float(result->dtype)))
        return 1e-6f;
    bool through_bf16 = result->judge->layer || result->last == MOEBIT_STEP_ROUTE ||
                        result->last == MOEBIT_STEP_FINALIZE;
    if (through_bf16 || result->dtype == MOEBIT_DTYPE_BF16)
        return 0x1.8p-8f;
    return result->dtype == MOEBIT_DTYPE_F16 ? 0x1.8p-11f : 0x1p-17f;
}

static bool is_lone_quantizer(const moebit_stage_result *result)
{
    return result->last == MOEBIT_STEP_QUANTIZE &&
           moebit_result_format(result) != MOEBIT_FORMAT_NONE;
}

typedef struct noise {
    const moebit_stage_result *result;
    const float *expected;
    moebit_row_error *slack; /* by row */
    moebit_row_error *ties;  /* likewise, from the ties of the tokens' quantizer alone */
    float *leaning;          /* by row: the least distance with those ties settled any one way */
    float *low, *high;       /* by element, for a lone quantizer: what either side of a tie gives */
} noise;

static void widen_slack(void *user, const float *moved, bool of_ties)
{
    noise *found = user;
    const moebit_stage_result *result = found->result;
    for (int64_t i = 0; found->low && i < result->rows * result->cols; i++) {
        found->low[i] = fminf(found->low[i], moved[i]);
        found->high[i] = fmaxf(found->high[i], moved[i]);
    }
    for (int64_t row = 0; !found->low && row < result->rows; row++) {
        moebit_row_error row_error = moebit_measure_row(result, found->expected, moved, row);
        moebit_row_error *slack = of_ties ? &found->ties[row] : &found->slack[row];
        if (of_ties)
            found->leaning[row] =
                fminf(found->leaning[row],
                      moebit_measure_row(result, moved, result->actual.data, row).distance);
        slack->distance = fmaxf(slack->distance, row_error.distance);
        slack->peak = fmaxf(slack->peak, row_error.peak);
        slack->slope = fmaxf(slack->slope, fabsf(row_error.slope - 1));
    }
}

/* Computes every row under the nearest variant. */
static bool measure_rows(moebit_stage_result *result, moebit_assessment *assessment)
{
    result->focused = false;
    moebit_recomputation run;
    bool done = moebit_recompute(result, &assessment->nearest, &run);
    assessment->worst = 0;
    if (done)
        memcpy(assessment->expected.data, run.values.data, moebit_count_bytes(&run.values));
    for (int64_t row = 0; done && row < result->rows; row++) {
        assessment->row_errors[row] =
            moebit_measure_row(result, run.values.data, result->actual.data, row);
        assessment->worst = fmaxf(assessment->worst, assessment->row_errors[row].distance);
    }
    moebit_recomputation_release(&run);
    if (!done)
        MOEBIT_JUDGE_CALL(result->judge, MOEBIT_INVALID); /* the library's message stands */
    return done;
}

/* A choice may show in a few tokens only, so the search is repeated on those that it left. */
static void approach(moebit_stage_result *result, moebit_assessment *assessment)
{
    for (int round = 0; round < 2; round++) {
        if (assessment->worst <= (round ? floor_of(result) : 0))
            return;
        moebit_focus_on(result, assessment->row_errors);
        bool partial = result->focused;
        moebit_find_nearest(result, &assessment->nearest, round > 0);
        if (!measure_rows(result, assessment))
            return;
        int64_t ties =
            round ? 0 : moebit_break_ties(result, &assessment->nearest, assessment->row_errors);
        assessment->ties += ties;
        if ((ties && !measure_rows(result, assessment)) || !(partial || ties))
            return;
    }
}

static void judge_rows(const moebit_stage_result *result, moebit_assessment *assessment,
                       noise *found, float floor)
{
    const float *actual = result->actual.data;
    for (int64_t i = 0; found->low && i < result->rows * result->cols; i++)
        found->low[i] = fminf(fmaxf(actual[i], found->low[i]), found->high[i]);
    int64_t peaked = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        moebit_row_error row_error = assessment->row_errors[row], slack = found->slack[row];
        slack.distance = hypotf(slack.distance, found->ties[row].distance);
        slack.peak = hypotf(slack.peak, found->ties[row].peak);
        if (found->low)
            row_error = moebit_measure_row(result, found->low, actual, row);
        assessment->wrong[row] = row_error.distance > floor + ROW_LIMIT * slack.distance ||
                                 row_error.peak > PEAK_FLOORS * floor + PEAK_LIMIT * slack.peak;
        peaked += slack.peak > SPREAD_PEAK * slack.distance;
    }
    assessment->spread = 4 * peaked <= result->rows;
}

/* Errors that no single row gives away: too many flipped codes, or a slope. Rows that are zero on
 * both sides say nothing. */
static moebit_verdict judge_together(const moebit_stage_result *result,
                                     moebit_assessment *assessment, const noise *found, float *work)
{
    float *distances = work, *slacks = work + result->rows, *slopes = work + 2 * result->rows;
    float *unexplained = work + 3 * result->rows, *leaning = work + 4 * result->rows;
    float *tie_slopes = work + 5 * result->rows;
    int64_t count = 0, below = 0, above = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        moebit_row_error row_error = assessment->row_errors[row];
        if (row_error.rms == 0 && row_error.distance == 0)
            continue;
        float ties = TIE_LIMIT * found->ties[row].distance;
        unexplained[count] = sqrtf(fmaxf(0, row_error.distance * row_error.distance - ties * ties));
        distances[count] = row_error.distance;
        leaning[count] = found->leaning[row];
        tie_slopes[count] = found->ties[row].slope;
        slacks[count] = found->slack[row].distance;
        slopes[count++] = row_error.slope;
        below += row_error.slope < 1;
        above += row_error.slope > 1;
    }
    float floor = floor_of(result), slack = moebit_median(slacks, count);
    assessment->median = moebit_median(distances, count);
    assessment->slope = count ? moebit_median(slopes, count) : 1;
    assessment->noise = floor + MEDIAN_UNDECIDED * slack;
    if (found->low || moebit_is_index(result->dtype))
        return MOEBIT_VERDICT_CONSISTENT;

    bool many = count >= MOEBIT_ROWS_FOR_STATISTICS;
    bool agree = many && (double)moebit_most(below, above) >= SLOPE_AGREEMENT * (double)count;
    float bias =
        agree ? fabsf(assessment->slope - 1) - TIE_LIMIT * moebit_median(tie_slopes, count) : 0;
    assessment->suspect =
        bias > SLOPE_SUSPECT || (many && moebit_median(leaning, count) > MEDIAN_SUSPECT);
    for (int64_t i = 0; i < count; i++)
        assessment->suspect |= leaning[i] > ROW_SUSPECT;
    if (many && moebit_median(unexplained, count) > floor + MEDIAN_WRONG * slack)
        return MOEBIT_VERDICT_WRONG;
    if (bias > SLOPE_WRONG && bias > assessment->median / 3)
        return MOEBIT_VERDICT_WRONG;
    /* Ties that go both ways may account for it, but then they would hide a fault as well. */
    return moebit_median(leaning, count) > assessment->noise ? MOEBIT_VERDICT_UNDECIDED
                                                             : MOEBIT_VERDICT_CONSISTENT;
}

/* A kernel that flips codes in many rows will, in a few, flip one that no perturbation did. */
static void doubt_rare_rows(const moebit_stage_result *result, moebit_assessment *assessment,
                            noise *found)
{
    int64_t wrong = 0, noisy = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        wrong += assessment->wrong[row];
        noisy += !assessment->wrong[row] && assessment->row_errors[row].distance > floor_of(result);
    }
    if (!result->judge->layer || result->first > MOEBIT_STEP_GEMM1 ||
        result->last < MOEBIT_STEP_REQUANTIZE || wrong == 0 || noisy < wrong ||
        RARE * (wrong - 1) > result->rows || assessment->verdict == MOEBIT_VERDICT_WRONG)
        return;
    moebit_perturb_widely(result, &assessment->nearest, widen_slack, found);
    judge_rows(result, assessment, found, 2 * floor_of(result));
    assessment->verdict = MOEBIT_VERDICT_UNDECIDED;
}

void moebit_assess(moebit_stage_result *result, moebit_assessment *assessment)
{
    moebit_judge_state *judge = result->judge;
    moebit_pool *pool = &judge->pool;
    assessment->nearest.numerics = assessment->stated;
    assessment->expected = moebit_new_tensor(judge, pool, result->actual);
    assessment->row_errors = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error));
    assessment->wrong = moebit_pool_take(judge, pool, result->rows, sizeof(bool));
    noise found = {.result = result, .expected = assessment->expected.data};
    found.slack = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error));
    found.ties = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error));
    found.leaning = moebit_pool_take(judge, pool, result->rows, sizeof(float));
    float *work = moebit_pool_take(judge, pool, 6 * result->rows, sizeof(float));
    judge->task = "searching for the nearest variant";
    if (!work || !measure_rows(result, assessment))
        return;
    approach(result, assessment);
    if (is_lone_quantizer(result) && assessment->worst > 0 &&
        moebit_lean_nearest(result, assessment))
        measure_rows(result, assessment);

    judge->task = "measuring the noise";
    if (is_lone_quantizer(result)) {
        found.low = moebit_widened(judge, pool, assessment->expected).data;
        found.high = moebit_widened(judge, pool, assessment->expected).data;
    }
    for (int64_t row = 0; row < result->rows; row++)
        found.leaning[row] = assessment->row_errors[row].distance;
    if (assessment->worst > 0)
        moebit_perturb(result, &assessment->nearest, widen_slack, &found);
    if (!moebit_judge_ok(judge))
        return;
    judge_rows(result, assessment, &found, floor_of(result));
    assessment->verdict = judge_together(result, assessment, &found, work);
    if (assessment->worst > 0) {
        doubt_rare_rows(result, assessment, &found);
        moebit_hold_to_strict(result, assessment);
        moebit_find_patterns(result, assessment, floor_of(result));
        assessment->truncated = moebit_is_truncated(result, assessment);
    }
    for (int64_t row = 0; row < result->rows; row++)
        assessment->wrong_rows += assessment->wrong[row];
    if (assessment->wrong_rows || assessment->truncated)
        assessment->verdict = MOEBIT_VERDICT_WRONG;
}
