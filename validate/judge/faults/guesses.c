/* Causes that no model can reproduce, since the wrong values come from outside the case or are all
 * zero. Each is offered only where the result looks so in several ways. */
#include "validate/judge/faults/guesses.h"

#include "validate/judge/faults/faults.h"

#include <stdlib.h>

#define RELATED 4.5    /* standard errors of a correlation */
#define RESEMBLES 0.6  /* a cosine that the rows of one expert do not have by chance */
#define LARGE 0.1f     /* a distance that flipped codes do not reach */
#define SAME_SIZE 0.03 /* octaves: values that were only moved keep their norm */
#define SIZES_FOLLOW 0.5
#define COMPARED 64 /* rows */

static moebit_cause guess(const char *id, moebit_judge_step step, const char *description)
{
    return (moebit_cause){id, moebit_step_name(step), description, .circumstantial = true};
}

static bool has_zero_input_scale(const moebit_stage_result *result)
{
    moebit_tensor scales = moebit_tensor_named(result->judge, result->inputs, "w2_input_scale");
    for (int64_t i = 0; scales.data && i < moebit_count_elements(&scales); i++)
        if (moebit_element_value(&scales, i) == 0)
            return true;
    return false;
}

int moebit_guess_at_zeros(const moebit_stage_result *result, moebit_cause *causes)
{
    const moebit_file *inputs = result->inputs;
    bool multiplies = result->first <= MOEBIT_STEP_GEMM2 && result->last > MOEBIT_STEP_ROUTE &&
                      !(result->first == MOEBIT_STEP_ACTIVATION && result->last == result->first);
    bool quantizes =
        result->first <= MOEBIT_STEP_QUANTIZE ||
        (result->first <= MOEBIT_STEP_REQUANTIZE && result->last >= MOEBIT_STEP_REQUANTIZE);
    bool scaled =
        moebit_file_find(inputs, "w2_input_scale") || moebit_file_find(inputs, "fc1_input_scale");
    moebit_judge_step step =
        result->first > MOEBIT_STEP_QUANTIZE ? result->first : MOEBIT_STEP_QUANTIZE;
    moebit_cause unloaded = guess("S6", step,
                                  "an input scale is so large that every block underflows, as when "
                                  "its maximum takes in slots that were never loaded");
    int count = 0;
    if (quantizes && has_zero_input_scale(result))
        causes[count++] = guess("S5", step, "an expert's input scale of 0 is inverted");
    if (multiplies && (moebit_choice_key(inputs, "scale_layout", "scale_layout", 0) ||
                       moebit_choice_key(inputs, "x_scale_layout", "scale_layout", 0)))
        causes[count++] = guess("P1", step, "the unwritten padding of swizzled scales is read");
    /* Only ranks leave slots unloaded. */
    if (quantizes && scaled && result->judge->split)
        causes[count++] = unloaded;
    if (multiplies && moebit_file_find(inputs, "w2_scale"))
        causes[count++] = guess("B2", step,
                                "the block scales of x, h or the weights are all 0, as if they "
                                "were never written");
    if (quantizes && scaled && !result->judge->split)
        causes[count++] = unloaded;
    causes[count++] = guess("P2", result->last, "no row is stored");
    return count;
}

static double product(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static double cosine(const float *a, const float *b, int64_t count)
{
    return product(a, b, count) / sqrt(product(a, a, count) * product(b, b, count));
}

/* Whether the row is unlike its own, the first and the neighbouring ones of `all`. */
static bool is_foreign(const moebit_stage_result *result, const float *values, const float *all,
                       int64_t row)
{
    int64_t cols = result->cols;
    double own = fmax(RELATED / sqrt((double)cols), RESEMBLES / 3);
    for (int64_t other = 0; all && other < result->rows; other++)
        if ((other < COMPARED || llabs(other - row) < COMPARED) &&
            fabs(cosine(values, all + other * cols, cols)) > (other == row ? own : RESEMBLES))
            return false;
    return true;
}

/* A computation that is scrambled still gives larger rows for larger tokens and weights. */
static bool sizes_follow(const moebit_stage_result *result, const float *expected)
{
    double sums[2] = {0}, squares[3] = {0}, count = (double)result->rows;
    for (int64_t at = 0; at < result->rows * result->cols; at += result->cols) {
        const float *actual = (const float *)result->actual.data + at;
        double a = log(product(actual, actual, result->cols));
        double b = log(product(expected + at, expected + at, result->cols));
        sums[0] += a, sums[1] += b;
        squares[0] += a * a, squares[1] += b * b, squares[2] += a * b;
    }
    double spreads[] = {squares[0] - sums[0] * sums[0] / count,
                        squares[1] - sums[1] * sums[1] / count};
    /* Rows of garbage have one size, or sizes that are far apart. */
    bool alike = spreads[0] > spreads[1] / 4 && spreads[0] < spreads[1] * 64;
    return alike ||
           !(squares[2] - sums[0] * sums[1] / count < SIZES_FOLLOW * sqrt(spreads[0] * spreads[1]));
}

/* Whether the wrong tokens are just those of one expert, whose own computation is then at fault. */
static bool follow_an_expert(const moebit_stage_result *result, const moebit_assessment *assessment,
                             moebit_pool *pool)
{
    moebit_tensor ids = moebit_routed_ids(result, &assessment->nearest.numerics, pool);
    int64_t top_k = moebit_tensor_cols(&ids), worst = moebit_worst_row(result, result->row_errors);
    const int32_t *id = ids.data;
    for (int64_t slot = 0; id && slot < top_k; slot++) {
        int64_t visits[2] = {0};
        for (int64_t route = 0; route < result->rows * top_k; route++)
            visits[assessment->wrong[route / top_k]] += id[route] == id[worst * top_k + slot];
        if (visits[true] >= assessment->wrong_rows && visits[false] == 0)
            return true;
    }
    return false;
}

/* Whether a good part of the tokens is far better than the wrong ones, and not just luckier. */
static bool spares_tokens(const moebit_stage_result *result, const moebit_assessment *assessment)
{
    double sums[2] = {0}, wrong = (double)assessment->wrong_rows;
    double right = (double)result->rows - wrong;
    for (int64_t row = 0; row < result->rows; row++)
        sums[assessment->wrong[row]] += result->row_errors[row].distance;
    return 3 * right >= wrong && 4 * sums[false] / right < sums[true] / wrong;
}

int moebit_guess_at_foreign_values(const moebit_stage_result *result,
                                   const moebit_assessment *assessment, moebit_cause *causes)
{
    moebit_judge_state *judge = result->judge;
    int64_t cols = result->cols, wrong = 0, replaced = 0, added = 0;
    if (!judge->layer || strcmp(result->name, "out.y") != 0 || cols < COMPARED)
        return 0;
    const float *expected = assessment->expected.data;
    moebit_pool pool = {0};
    moebit_tensor x = moebit_tensor_named(judge, result->inputs, "x");
    const float *tokens =
        moebit_is_float(x.dtype) && moebit_count_elements(&x) == result->rows * cols
            ? moebit_widened(judge, &pool, x).data
            : NULL;
    float *error = moebit_pool_take(judge, &pool, cols, sizeof *error);
    for (int64_t row = 0; error && row < result->rows && wrong < COMPARED; row++) {
        const float *actual = (const float *)result->actual.data + row * cols;
        moebit_row_error row_error = result->row_errors[row];
        wrong += assessment->wrong[row];
        if (!assessment->wrong[row] || row_error.nonfinite || row_error.distance < LARGE ||
            moebit_stored_zeros(result, row, row + 1))
            continue;
        for (int64_t col = 0; col < cols; col++)
            error[col] = actual[col] - expected[row * cols + col];
        replaced += row_error.octaves > SAME_SIZE && is_foreign(result, actual, expected, row) &&
                    is_foreign(result, actual, tokens, row);
        /* An error in a few columns is no row of anything. */
        added += row_error.peak < (float)sqrt((double)cols) / 2 * row_error.distance &&
                 is_foreign(result, error, expected, row) && is_foreign(result, error, tokens, row);
    }
    bool some = assessment->wrong_rows < result->rows;
    bool plausible = wrong > 0 && (some ? !follow_an_expert(result, assessment, &pool)
                                        : result->rows >= MOEBIT_ROWS_FOR_STATISTICS &&
                                              !sizes_follow(result, expected));
    moebit_pool_release(&pool);
    if (plausible && spares_tokens(result, assessment) && 4 * added >= 3 * wrong)
        *causes = guess("P3", MOEBIT_STEP_FINALIZE,
                        "stale rows are added: some tokens hold their right result and a term "
                        "from outside the batch");
    else if (plausible && 4 * replaced >= 3 * wrong)
        *causes = guess("P4", MOEBIT_STEP_FINALIZE,
                        "a buffer is read or returned that was not written: the values are "
                        "unrelated to the inputs");
    else
        return 0;
    return 1;
}
