/* Whether what the nearest variant leaves unexplained is noise. */
#include "validate/judge/assessment.h"

#include "common/numerics/formats.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* docs/explanation/how-the-judge-decides.md explains these. */
#define DOUBTFUL 1.1f     /* times a row's allowance; beyond it the row is wrong */
#define HIDDEN 2.0f       /* likewise: a fault before the quantizer is in part taken for flips */
#define MOST_HIDDEN 0.05f /* a result in which more could hide is undecided */
#define UNSEEN 2.5f       /* times the usual flips, for a row that was not examined */
#define SLOPE_SUSPECT 0.0015f
#define SLOPE_WRONG 0.008f
#define SLOPE_AGREEMENT 0.9
#define FAR_SUSPECT 0.015f

/* What roundings that no quantizer follows may add up to. */
static float floor_of(const moebit_stage_result *result)
{
    if (moebit_is_index(result->dtype))
        return 0;
    if (moebit_result_format(result) != MOEBIT_FORMAT_NONE &&
        (result->first == result->last || !moebit_is_float(result->dtype)))
        return 1e-6f;
    /* A softmax, its sum and their quotient may each be rounded. */
    if (result->last == MOEBIT_STEP_ROUTE && result->dtype == MOEBIT_DTYPE_BF16)
        return 0x1.8p-7f;
    bool through_bf16 = result->judge->layer || result->last == MOEBIT_STEP_ROUTE ||
                        result->last == MOEBIT_STEP_FINALIZE;
    if (through_bf16 || result->dtype == MOEBIT_DTYPE_BF16)
        return 0x1.8p-8f;
    return result->dtype == MOEBIT_DTYPE_F16 ? 0x1.8p-11f : 0x1p-17f;
}

/* Of the codes and scales, where the result has them. A NaN is as good as any other. */
static bool has_same_bits(const moebit_stage_result *result, const moebit_recomputation *run)
{
    const float *expected = run->values.data, *actual = result->actual.data;
    for (int64_t at = 0; at < result->rows * result->cols; at++)
        if (moebit_bits(expected[at]) != moebit_bits(actual[at]) &&
            !(isnan(expected[at]) && isnan(actual[at])))
            return false;
    if (moebit_result_format(result) == MOEBIT_FORMAT_NONE)
        return true;
    moebit_blocks ours = moebit_result_blocks(result, run->results);
    moebit_blocks theirs = moebit_result_blocks(result, result->file);
    for (int64_t row = 0; row < ours.rows; row++) {
        /* Rows of routes that are not local are not read. */
        bool read = !result->judge->layer || !moebit_stored_zeros(result, row, row + 1);
        for (int64_t col = 0; read && col < ours.cols; col += ours.block) {
            float scale = moebit_block_scale(&ours, row, col);
            if (scale != moebit_block_scale(&theirs, row, col) && !isnan(scale))
                return false;
        }
    }
    return true;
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
    assessment->same_bits = done && assessment->worst == 0 && has_same_bits(result, &run);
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
        const moebit_numerics before = assessment->nearest.numerics;
        moebit_find_nearest(result, &assessment->nearest, round > 0);
        result->focused = false;
        bool moved = memcmp(&before, &assessment->nearest.numerics, sizeof before) != 0;
        if (moved && !measure_rows(result, assessment))
            return;
        int64_t ties =
            round ? 0 : moebit_break_ties(result, &assessment->nearest, assessment->row_errors);
        assessment->ties += ties;
        if ((ties && !measure_rows(result, assessment)) || !((partial && moved) || ties))
            return;
    }
}

typedef enum row_measure {
    DISTANCE,
    DISTANCE_LEFT,
    SLOPE,
    FLIPPED,
} row_measure;

/* Rows that are zero on both sides say nothing. */
static bool is_telling(const moebit_assessment *assessment, int64_t row)
{
    return assessment->row_errors[row].rms != 0 || assessment->row_errors[row].distance != 0;
}

static float median_of(const moebit_stage_result *result, const moebit_assessment *assessment,
                       row_measure measure, float *work)
{
    int64_t count = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        const float measures[] = {[DISTANCE] = assessment->row_errors[row].distance,
                                  [DISTANCE_LEFT] = assessment->left[row].distance,
                                  [SLOPE] = assessment->left[row].slope - 1,
                                  [FLIPPED] = assessment->allowances[row].flipped};
        if (is_telling(assessment, row) && (measure != FLIPPED || measures[FLIPPED] > 0))
            work[count++] = measures[measure];
    }
    return moebit_median(work, count);
}

/* A fault may lie in what is left, may be taken for flips, and may cancel the kernel's roundings.
 */
static float hidden_in(const moebit_assessment *assessment, int64_t row)
{
    const moebit_allowance *allowed = &assessment->allowances[row];
    const moebit_row_error *raw = &assessment->row_errors[row];
    const float sloped = fabsf(raw->slope - 1) + allowed->distance;
    return fminf(raw->distance + allowed->distance,
                 fmaxf(fmaxf(HIDDEN * allowed->distance, sloped), allowed->unseen));
}

/* In a large layer, only the furthest rows have been examined. Another is no further than one that
 * passed, or else is held to what flips add to the examined ones. */
static moebit_verdict judge_rows(const moebit_stage_result *result, moebit_assessment *assessment,
                                 bool explained)
{
    const float floor = assessment->worst > 0 ? floor_of(result) : 0;
    float passed = 0;
    bool doubtful = false;
    for (int64_t row = 0; row < result->rows; row++) {
        const moebit_allowance *allowed = &assessment->allowances[row];
        float left = assessment->left[row].distance, raw = assessment->row_errors[row].distance;
        if (explained && !allowed->examined)
            continue;
        assessment->wrong[row] |= allowed->excess > (explained ? DOUBTFUL : 1) || allowed->peaked;
        doubtful |= allowed->excess > 1;
        passed = assessment->wrong[row] ? passed : fmaxf(passed, raw);
        assessment->hidden =
            fmaxf(assessment->hidden, explained ? hidden_in(assessment, row) : left + floor);
        doubtful |=
            (explained || moebit_file_find(result->inputs, "latent_w13")) && left > MOST_HIDDEN;
    }
    for (int64_t row = 0; explained && row < result->rows; row++) {
        float raw = assessment->row_errors[row].distance;
        if (assessment->allowances[row].examined)
            continue;
        assessment->wrong[row] |= raw > fmaxf(passed, UNSEEN * assessment->noise);
        assessment->hidden = fmaxf(assessment->hidden, raw + floor);
    }
    return doubtful ? MOEBIT_VERDICT_UNDECIDED : MOEBIT_VERDICT_CONSISTENT;
}

/* Errors that no single row gives away: a slope, or more flipped codes than a slack is meant for.
 */
static moebit_verdict judge_together(const moebit_stage_result *result,
                                     moebit_assessment *assessment, bool explained, float *work)
{
    if (moebit_is_lone_quantizer(result) || moebit_is_index(result->dtype))
        return MOEBIT_VERDICT_CONSISTENT;
    int64_t count = 0, below = 0, above = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        count += is_telling(assessment, row);
        below += assessment->left[row].slope < 1;
        above += assessment->left[row].slope > 1;
    }
    bool agree = count >= MOEBIT_ROWS_FOR_STATISTICS &&
                 (double)moebit_most(below, above) >= SLOPE_AGREEMENT * (double)count;
    float bias = agree ? fabsf(assessment->slope - 1) : 0;
    float left = median_of(result, assessment, DISTANCE_LEFT, work);
    assessment->suspect = bias > SLOPE_SUSPECT || (!explained && left > FAR_SUSPECT);
    if (bias > SLOPE_WRONG && bias > left / 3)
        return MOEBIT_VERDICT_WRONG;
    return !explained && left > assessment->noise ? MOEBIT_VERDICT_UNDECIDED
                                                  : MOEBIT_VERDICT_CONSISTENT;
}

/* Decoding is one product, so each value is ours but for its rounding. Only a subnormal may be
 * lost. */
static void hold_each_value(const moebit_stage_result *result, moebit_assessment *assessment)
{
    const float *expected = assessment->expected.data, *actual = result->actual.data;
    float least = result->dtype == MOEBIT_DTYPE_F16 ? 0x1p-14f : FLT_MIN;
    for (int64_t at = 0; at < result->rows * result->cols; at++) {
        float ours = expected[at], theirs = actual[at];
        if (ours == theirs || (isnan(ours) && isnan(theirs)) ||
            (fabsf(ours) < least && fabsf(theirs) <= least) ||
            (isfinite(ours) && fabsf(theirs - ours) <= 2 * floor_of(result) * fabsf(ours)))
            continue;
        int64_t row = at / result->cols;
        if (!assessment->wrong[row] && strlen(assessment->pattern) < sizeof assessment->pattern / 2)
            moebit_append(assessment->pattern, sizeof assessment->pattern,
                          "%srow %" PRId64 ", column %" PRId64 " is %.7g, not %.7g",
                          *assessment->pattern ? "; " : "", row, at % result->cols, (double)theirs,
                          (double)ours);
        assessment->wrong[row] = true;
    }
}

static void judge_noise(const moebit_stage_result *result, moebit_assessment *assessment,
                        float *work)
{
    moebit_judge_state *judge = result->judge;
    float floor = floor_of(result);
    judge->task = "explaining flipped codes";
    assessment->explained = moebit_widened(judge, &judge->pool, assessment->expected);
    memcpy(assessment->left, assessment->row_errors,
           (size_t)result->rows * sizeof(moebit_row_error));
    if (assessment->worst > 0)
        moebit_hold_to_strict(result, assessment);
    if (result->last == MOEBIT_STEP_OTHER)
        hold_each_value(result, assessment);
    bool explained =
        moebit_judge_ok(judge) && !assessment->strict && moebit_explain(result, assessment, floor);
    assessment->spread = explained;
    if (!explained)
        moebit_measure_slack(result, assessment, floor);
    if (!moebit_judge_ok(judge))
        return;
    assessment->median = median_of(result, assessment, DISTANCE, work);
    assessment->slope = 1 + median_of(result, assessment, SLOPE, work);
    assessment->noise = floor + median_of(result, assessment, FLIPPED, work);
    moebit_verdict of_rows = judge_rows(result, assessment, explained);
    moebit_verdict together = judge_together(result, assessment, explained, work);
    assessment->verdict = together == MOEBIT_VERDICT_CONSISTENT ? of_rows : together;
    if (assessment->worst > 0) {
        moebit_find_patterns(result, assessment, floor);
        assessment->truncated = moebit_is_truncated(result, assessment);
    }
    for (int64_t row = 0; row < result->rows; row++) {
        assessment->wrong_rows += assessment->wrong[row];
        assessment->flips += assessment->allowances[row].flips;
        assessment->worst_left = fmaxf(assessment->worst_left, assessment->left[row].distance);
    }
    if (assessment->wrong_rows || assessment->truncated)
        assessment->verdict = MOEBIT_VERDICT_WRONG;
    else if (assessment->same_bits)
        assessment->verdict = MOEBIT_VERDICT_IDENTICAL;
}

void moebit_assess(moebit_stage_result *result, moebit_assessment *assessment)
{
    moebit_judge_state *judge = result->judge;
    moebit_pool *pool = &judge->pool;
    assessment->named = assessment->nearest.numerics = assessment->stated;
    assessment->expected = moebit_new_tensor(judge, pool, result->actual);
    assessment->row_errors = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error));
    assessment->left = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error));
    assessment->allowances = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_allowance));
    assessment->wrong = moebit_pool_take(judge, pool, result->rows, sizeof(bool));
    float *work = moebit_pool_take(judge, pool, result->rows, sizeof(float));
    judge->task = "searching for the nearest variant";
    if (!work || !measure_rows(result, assessment))
        return;
    approach(result, assessment);
    if (moebit_is_lone_quantizer(result) && assessment->worst > 0 &&
        moebit_lean_nearest(result, assessment))
        measure_rows(result, assessment);
    assessment->named = assessment->nearest.numerics;
    if (assessment->worst > 0) {
        moebit_focus_on(result, assessment->row_errors);
        assessment->named = moebit_without_noise(result, &assessment->stated, &assessment->named);
        result->focused = false;
    }
    if (moebit_judge_ok(judge))
        judge_noise(result, assessment, work);
}
