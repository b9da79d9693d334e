/* How near a hypothesis comes to the stored result, on the tokens that are worth computing. */
#include "validate/judge/trial.h"

#include <math.h>
#include <string.h>

#define EXCUSED_DISTANCE 0.04f /* behind a model that says what the result is */
#define PLAINLY_WRONG 0.2f     /* noise is not excused */
#define REFUTED_DISTANCE 1.0f  /* of a row that should be wrong, and is not */
#define FAR_OCTAVES 4
#define FOCUS_PRODUCTS 8e7 /* a few milliseconds */
#define LEAST_FOCUS 2
#define MOST_FOCUS 64

/* A row's distance, less what a model gets right about a result that depends on the kernel. */
static float credited_distance(const moebit_trial *trial, int64_t row, bool *circumstantial)
{
    const moebit_claim *claim = trial->claim;
    moebit_gap gap = moebit_row_gap(claim, trial->values.data, claim->theirs.data, row);
    if (!trial->hypothesis.model || !claim->gaps)
        return gap.distance;
    moebit_gap unchanged = claim->gaps[row];
    bool excused = trial->excused[moebit_token_of(claim, row)];
    if (excused && unchanged.distance < EXCUSED_DISTANCE)
        return REFUTED_DISTANCE;
    if (excused && unchanged.distance > PLAINLY_WRONG && gap.distance > EXCUSED_DISTANCE) {
        *circumstantial = true;
        return EXCUSED_DISTANCE;
    }
    if (gap.distance == 0 && unchanged.distance >= MOEBIT_ALL_NONFINITE) {
        *circumstantial = true; /* many faults give a row of NaN */
        return EXCUSED_DISTANCE / 2;
    }
    /* A scale that is far off saturates h, and then any rounding changes the result. */
    bool right_size = unchanged.octaves > FAR_OCTAVES && gap.octaves > 0 && gap.octaves < 1;
    return right_size && !gap.nonfinite ? gap.distance / 2 : gap.distance;
}

moebit_trial_score moebit_score_of(const moebit_claim *claim, const moebit_hypothesis *hypothesis)
{
    moebit_trial_score score = {INFINITY, INFINITY, false};
    moebit_trial trial;
    if (moebit_try(claim, hypothesis, &trial)) {
        double sum = 0, roots = 0, rows = 0;
        for (int64_t row = 0; row < claim->rows; row++) {
            if (!moebit_in_focus(claim, row))
                continue;
            float distance = credited_distance(&trial, row, &score.circumstantial);
            sum += distance;
            roots += sqrtf(distance);
            rows++;
        }
        score = (moebit_trial_score){sum / rows, roots / rows, score.circumstantial};
    }
    moebit_trial_release(&trial);
    return score;
}

static int64_t focus_size(const moebit_claim *claim)
{
    moebit_inquiry *inquiry = claim->inquiry;
    if (!inquiry->layer || claim->last < MOEBIT_STEP_GEMM1)
        return claim->tokens;
    moebit_tensor w2 = moebit_tensor_named(inquiry, claim->inputs, "w2");
    moebit_tensor ids = moebit_tensor_named(inquiry, claim->inputs, "topk_ids");
    double top_k = moebit_number_key(claim->inputs, "top_k", (float)moebit_tensor_cols(&ids));
    /* Three matrices, at up to two elements a byte. */
    double products = 6 * top_k * (double)moebit_count_elements(&w2) / (double)w2.shape[0];
    return (int64_t)fmax(LEAST_FOCUS, fmin(MOST_FOCUS, FOCUS_PRODUCTS / products));
}

void moebit_focus_on(moebit_claim *claim, const moebit_gap *gaps)
{
    int64_t size = focus_size(claim);
    claim->focused = size < claim->tokens;
    if (!claim->focused)
        return;
    memset(claim->focus, 0, (size_t)claim->tokens * sizeof(bool));
    for (int64_t i = 0; i < size / 2; i++)
        claim->focus[i * claim->tokens / (size / 2)] = true;
    for (int64_t i = size / 2; i < size; i++) {
        int64_t worst = -1;
        for (int64_t row = 0; row < claim->rows; row++)
            if (!moebit_in_focus(claim, row) &&
                (worst < 0 || gaps[row].distance > gaps[worst].distance))
                worst = row;
        claim->focus[moebit_token_of(claim, worst)] = true;
    }
}
