/* Whether what the nearest variant leaves unexplained is noise.
 *
 * A quantizer turns a tiny error into a flipped code or into nothing, so the noise of a correct
 * kernel depends on the row. It is measured: probes disturb the computation by about two BF16
 * roundings, and a row's slack is the furthest that they move it. */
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
static float floor_of(const moebit_claim *claim)
{
    if (moebit_is_index(claim->dtype))
        return 0;
    if (moebit_result_format(claim) != MOEBIT_FORMAT_NONE &&
        (claim->first == claim->last || !moebit_is_float(claim->dtype)))
        return 1e-6f;
    bool through_bf16 = claim->inquiry->layer || claim->last == MOEBIT_STEP_ROUTE ||
                        claim->last == MOEBIT_STEP_FINALIZE;
    if (through_bf16 || claim->dtype == MOEBIT_DTYPE_BF16)
        return 0x1.8p-8f;
    return claim->dtype == MOEBIT_DTYPE_F16 ? 0x1.8p-11f : 0x1p-17f;
}

static bool is_lone_quantizer(const moebit_claim *claim)
{
    return claim->last == MOEBIT_STEP_QUANTIZE && moebit_result_format(claim) != MOEBIT_FORMAT_NONE;
}

typedef struct noise {
    const moebit_claim *claim;
    const float *ours;
    moebit_gap *slack; /* by row */
    moebit_gap *ties;  /* likewise, from the ties of the tokens' quantizer alone */
    float *leaning;    /* by row: the least distance with those ties settled any one way */
    float *low, *high; /* by element, for a lone quantizer: what either side of a tie gives */
} noise;

static void widen_slack(void *user, const float *moved, bool of_ties)
{
    noise *found = user;
    const moebit_claim *claim = found->claim;
    for (int64_t i = 0; found->low && i < claim->rows * claim->cols; i++) {
        found->low[i] = fminf(found->low[i], moved[i]);
        found->high[i] = fmaxf(found->high[i], moved[i]);
    }
    for (int64_t row = 0; !found->low && row < claim->rows; row++) {
        moebit_gap gap = moebit_row_gap(claim, found->ours, moved, row);
        moebit_gap *slack = of_ties ? &found->ties[row] : &found->slack[row];
        if (of_ties)
            found->leaning[row] =
                fminf(found->leaning[row],
                      moebit_row_gap(claim, moved, claim->theirs.data, row).distance);
        slack->distance = fmaxf(slack->distance, gap.distance);
        slack->peak = fmaxf(slack->peak, gap.peak);
        slack->slope = fmaxf(slack->slope, fabsf(gap.slope - 1));
    }
}

/* Computes every row under the nearest variant. */
static bool measure_gaps(moebit_claim *claim, moebit_assessment *assessment)
{
    claim->focused = false;
    moebit_trial trial;
    bool done = moebit_try(claim, &assessment->nearest, &trial);
    assessment->worst = 0;
    if (done)
        memcpy(assessment->ours.data, trial.values.data, moebit_count_bytes(&trial.values));
    for (int64_t row = 0; done && row < claim->rows; row++) {
        assessment->gaps[row] = moebit_row_gap(claim, trial.values.data, claim->theirs.data, row);
        assessment->worst = fmaxf(assessment->worst, assessment->gaps[row].distance);
    }
    moebit_trial_release(&trial);
    if (!done)
        MOEBIT_INQUIRE(claim->inquiry, MOEBIT_INVALID); /* the library's message stands */
    return done;
}

/* A choice may show in a few tokens only, so the search is repeated on those that it left. */
static void approach(moebit_claim *claim, moebit_assessment *assessment)
{
    for (int round = 0; round < 2; round++) {
        if (assessment->worst <= (round ? floor_of(claim) : 0))
            return;
        moebit_focus_on(claim, assessment->gaps);
        bool partial = claim->focused;
        moebit_find_nearest(claim, &assessment->nearest, round > 0);
        if (!measure_gaps(claim, assessment))
            return;
        int64_t ties = round ? 0 : moebit_break_ties(claim, &assessment->nearest, assessment->gaps);
        assessment->ties += ties;
        if ((ties && !measure_gaps(claim, assessment)) || !(partial || ties))
            return;
    }
}

static void judge_rows(const moebit_claim *claim, moebit_assessment *assessment, noise *found,
                       float floor)
{
    const float *theirs = claim->theirs.data;
    for (int64_t i = 0; found->low && i < claim->rows * claim->cols; i++)
        found->low[i] = fminf(fmaxf(theirs[i], found->low[i]), found->high[i]);
    int64_t peaked = 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        moebit_gap gap = assessment->gaps[row], slack = found->slack[row];
        slack.distance = hypotf(slack.distance, found->ties[row].distance);
        slack.peak = hypotf(slack.peak, found->ties[row].peak);
        if (found->low)
            gap = moebit_row_gap(claim, found->low, theirs, row);
        assessment->wrong[row] = gap.distance > floor + ROW_LIMIT * slack.distance ||
                                 gap.peak > PEAK_FLOORS * floor + PEAK_LIMIT * slack.peak;
        peaked += slack.peak > SPREAD_PEAK * slack.distance;
    }
    assessment->spread = 4 * peaked <= claim->rows;
}

/* Errors that no single row gives away: too many flipped codes, or a slope. Rows that are zero on
 * both sides say nothing. */
static moebit_verdict judge_together(const moebit_claim *claim, moebit_assessment *assessment,
                                     const noise *found, float *work)
{
    float *distances = work, *slacks = work + claim->rows, *slopes = work + 2 * claim->rows;
    float *unexplained = work + 3 * claim->rows, *leaning = work + 4 * claim->rows;
    float *tie_slopes = work + 5 * claim->rows;
    int64_t count = 0, below = 0, above = 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        moebit_gap gap = assessment->gaps[row];
        if (gap.rms == 0 && gap.distance == 0)
            continue;
        float ties = TIE_LIMIT * found->ties[row].distance;
        unexplained[count] = sqrtf(fmaxf(0, gap.distance * gap.distance - ties * ties));
        distances[count] = gap.distance;
        leaning[count] = found->leaning[row];
        tie_slopes[count] = found->ties[row].slope;
        slacks[count] = found->slack[row].distance;
        slopes[count++] = gap.slope;
        below += gap.slope < 1;
        above += gap.slope > 1;
    }
    float floor = floor_of(claim), slack = moebit_median(slacks, count);
    assessment->median = moebit_median(distances, count);
    assessment->slope = count ? moebit_median(slopes, count) : 1;
    assessment->noise = floor + MEDIAN_UNDECIDED * slack;
    if (found->low || moebit_is_index(claim->dtype))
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

/* A kernel that flips codes in many rows will, in a few, flip one that no probe did. */
static void doubt_rare_rows(const moebit_claim *claim, moebit_assessment *assessment, noise *found)
{
    int64_t wrong = 0, noisy = 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        wrong += assessment->wrong[row];
        noisy += !assessment->wrong[row] && assessment->gaps[row].distance > floor_of(claim);
    }
    if (!claim->inquiry->layer || claim->first > MOEBIT_STEP_GEMM1 ||
        claim->last < MOEBIT_STEP_REQUANTIZE || wrong == 0 || noisy < wrong ||
        RARE * (wrong - 1) > claim->rows || assessment->verdict == MOEBIT_VERDICT_WRONG)
        return;
    moebit_probe_widely(claim, &assessment->nearest, widen_slack, found);
    judge_rows(claim, assessment, found, 2 * floor_of(claim));
    assessment->verdict = MOEBIT_VERDICT_UNDECIDED;
}

void moebit_assess(moebit_claim *claim, moebit_assessment *assessment)
{
    moebit_inquiry *inquiry = claim->inquiry;
    moebit_pool *pool = &inquiry->pool;
    assessment->nearest.numerics = assessment->stated;
    assessment->ours = moebit_new_tensor(inquiry, pool, claim->theirs);
    assessment->gaps = moebit_pool_take(inquiry, pool, claim->rows, sizeof(moebit_gap));
    assessment->wrong = moebit_pool_take(inquiry, pool, claim->rows, sizeof(bool));
    noise found = {.claim = claim, .ours = assessment->ours.data};
    found.slack = moebit_pool_take(inquiry, pool, claim->rows, sizeof(moebit_gap));
    found.ties = moebit_pool_take(inquiry, pool, claim->rows, sizeof(moebit_gap));
    found.leaning = moebit_pool_take(inquiry, pool, claim->rows, sizeof(float));
    float *work = moebit_pool_take(inquiry, pool, 6 * claim->rows, sizeof(float));
    inquiry->task = "searching for the nearest variant";
    if (!work || !measure_gaps(claim, assessment))
        return;
    approach(claim, assessment);
    if (is_lone_quantizer(claim) && assessment->worst > 0 && moebit_lean_nearest(claim, assessment))
        measure_gaps(claim, assessment);

    inquiry->task = "measuring the noise";
    if (is_lone_quantizer(claim)) {
        found.low = moebit_widened(inquiry, pool, assessment->ours).data;
        found.high = moebit_widened(inquiry, pool, assessment->ours).data;
    }
    for (int64_t row = 0; row < claim->rows; row++)
        found.leaning[row] = assessment->gaps[row].distance;
    if (assessment->worst > 0)
        moebit_probe(claim, &assessment->nearest, widen_slack, &found);
    if (!moebit_inquiry_ok(inquiry))
        return;
    judge_rows(claim, assessment, &found, floor_of(claim));
    assessment->verdict = judge_together(claim, assessment, &found, work);
    if (assessment->worst > 0) {
        doubt_rare_rows(claim, assessment, &found);
        moebit_hold_to_strict(claim, assessment);
        moebit_find_patterns(claim, assessment, floor_of(claim));
        assessment->truncated = moebit_is_truncated(claim, assessment);
    }
    for (int64_t row = 0; row < claim->rows; row++)
        assessment->wrong_rows += assessment->wrong[row];
    if (assessment->wrong_rows || assessment->truncated)
        assessment->verdict = MOEBIT_VERDICT_WRONG;
}
