/* How near a hypothesis comes to the stored result, on the tokens that are worth computing. */
#include "validate/judge/assessment.h"

#include <math.h>
#include <string.h>

#define UNPREDICTED_DISTANCE 0.04f /* behind a model that says what the result is */
#define PLAINLY_WRONG 0.2f         /* noise does not count as unpredicted */
#define REFUTED_DISTANCE 1.0f      /* of a row that should be wrong, and is not */
#define FOCUS_PRODUCTS 8e7         /* a few milliseconds */
#define LARGE 2e6                  /* elements of w2 for each token */
#define LEAST_FOCUS 2
#define MOST_FOCUS 64

/* A row's distance, less what a model gets right about a result that depends on the kernel. */
static float credited_distance(const moebit_recomputation *run, int64_t row, bool *circumstantial)
{
    const moebit_stage_result *result = run->result;
    moebit_row_error row_error =
        moebit_measure_row(result, run->values.data, result->actual.data, row);
    if (!run->hypothesis.model || !result->row_errors)
        return row_error.distance;
    moebit_row_error unchanged = result->row_errors[row];
    bool unpredicted = run->unpredicted[moebit_token_of(result, row)];
    if (unpredicted && unchanged.distance < UNPREDICTED_DISTANCE)
        return REFUTED_DISTANCE;
    if (unpredicted && unchanged.distance > PLAINLY_WRONG &&
        row_error.distance > UNPREDICTED_DISTANCE) {
        *circumstantial = true;
        return UNPREDICTED_DISTANCE;
    }
    if (row_error.distance == 0 && unchanged.distance >= MOEBIT_ALL_NONFINITE) {
        *circumstantial = true; /* many faults give a row of NaN */
        return UNPREDICTED_DISTANCE / 2;
    }
    /* A scale that is far off saturates h, and then any rounding changes the result. */
    bool right_size =
        unchanged.octaves > MOEBIT_FAR_OCTAVES && row_error.octaves > 0 && row_error.octaves < 1;
    return right_size && !row_error.nonfinite ? row_error.distance / 2 : row_error.distance;
}

moebit_hypothesis_score moebit_score_of(const moebit_stage_result *result,
                                        const moebit_hypothesis *hypothesis)
{
    moebit_hypothesis_score score = {INFINITY, INFINITY, false};
    moebit_recomputation run;
    if (moebit_recompute(result, hypothesis, &run)) {
        double sum = 0, roots = 0, rows = 0;
        for (int64_t row = 0; row < result->rows; row++) {
            if (!moebit_in_focus(result, row))
                continue;
            float distance = credited_distance(&run, row, &score.circumstantial);
            sum += distance;
            roots += sqrtf(distance);
            rows++;
        }
        score = (moebit_hypothesis_score){sum / rows, roots / rows, score.circumstantial};
    }
    moebit_recomputation_release(&run);
    return score;
}

double moebit_weights_of_a_token(const moebit_stage_result *result)
{
    moebit_judge_state *judge = result->judge;
    if (!judge->layer || result->last < MOEBIT_STEP_GEMM1)
        return 0;
    moebit_tensor w2 = moebit_tensor_named(judge, result->inputs, "w2");
    moebit_tensor ids = moebit_tensor_named(judge, result->inputs, "topk_ids");
    moebit_format format = moebit_choice_key(result->inputs, "format", "format", 0);
    double slots = moebit_number_key(result->inputs, "top_k", (float)moebit_tensor_cols(&ids)) +
                   (double)moebit_count_key(result->inputs, "num_shared_experts");
    return slots * moebit_format_describe(format)->packing * (double)moebit_count_elements(&w2) /
           (double)w2.shape[0];
}

bool moebit_is_large(const moebit_stage_result *result)
{
    return moebit_weights_of_a_token(result) > LARGE;
}

static int64_t focus_size(const moebit_stage_result *result)
{
    double products = 3 * moebit_weights_of_a_token(result);
    return products > 0 ? (int64_t)fmax(LEAST_FOCUS, fmin(MOST_FOCUS, FOCUS_PRODUCTS / products))
                        : result->tokens;
}

void moebit_focus_on(moebit_stage_result *result, const moebit_row_error *row_errors)
{
    int64_t size = focus_size(result);
    result->focused = size < result->tokens;
    if (!result->focused)
        return;
    memset(result->focus, 0, (size_t)result->tokens * sizeof(bool));
    for (int64_t i = 0; i < size / 2; i++)
        result->focus[i * result->tokens / (size / 2)] = true;
    for (int64_t i = size / 2; i < size; i++) {
        int64_t worst = -1;
        for (int64_t row = 0; row < result->rows; row++)
            if (!moebit_in_focus(result, row) &&
                (worst < 0 || row_errors[row].distance > row_errors[worst].distance))
                worst = row;
        result->focus[moebit_token_of(result, worst)] = true;
    }
}
