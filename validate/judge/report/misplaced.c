/* Values that are right, but in the wrong place: in another row or column, or added to a row. */
#include "validate/judge/assessment.h"

#include <inttypes.h>
#include <math.h>

#define LEAST_COLUMNS 16  /* with fewer, something would fit by chance */
#define UNRELATED 0.3f    /* a distance */
#define MOVED_LEFT 0.01   /* of the squared error */
#define ADDED_LEFT 0.1    /* likewise; a part that is added need not be large */
#define FURTHEST_MOVE 128 /* columns */

typedef struct misplaced_row {
    const moebit_stage_result *result;
    const float *all;               /* the computed rows */
    const float *expected, *actual; /* this one */
    int64_t row;
    double error; /* squared */
    char *text;
    size_t size;
} misplaced_row;

/* Whether each stored column c holds the computed element `first` + (c ^ `mask`). Elements
 * outside the tensor are not compared. */
static bool is_moved(const misplaced_row *at, int64_t first, int64_t mask)
{
    int64_t cols = at->result->cols, compared = 0;
    double left = 0, size = 0;
    for (int64_t col = 0; col < cols && left <= MOVED_LEFT * at->error; col++) {
        int64_t from = first + (col ^ mask);
        if (from < 0 || from >= at->result->rows * cols)
            continue;
        left += pow((double)at->actual[col] - at->all[from], 2);
        size += pow(at->all[from], 2);
        compared++;
    }
    return 2 * compared >= cols && left <= MOVED_LEFT * at->error && left < MOVED_LEFT * size;
}

static bool say_moved(const misplaced_row *at)
{
    const char *unit = moebit_row_unit(at->result);
    int64_t cols = at->result->cols, first = at->row * cols;
    for (int64_t other = 0; other < at->result->rows; other++)
        if (is_moved(at, other * cols, 0)) {
            moebit_append(at->text, at->size, "%s %" PRId64 " holds the result of %s %" PRId64 "; ",
                          unit, at->row, unit, other);
            return true;
        }
    for (int64_t step = 1; step <= moebit_least(FURTHEST_MOVE, cols / 2); step++) {
        bool right = is_moved(at, first - step, 0);
        if (right || is_moved(at, first + step, 0)) {
            moebit_append(at->text, at->size,
                          "the values of %s %" PRId64 " are moved by %+" PRId64 " column%s; ", unit,
                          at->row, right ? step : -step, step > 1 ? "s" : "");
            return true;
        }
        if (is_moved(at, first, step)) {
            moebit_append(at->text, at->size,
                          "column c of %s %" PRId64 " holds column c XOR %" PRId64 "; ", unit,
                          at->row, step);
            return true;
        }
    }
    return false;
}

/* The multiple of `part` that makes up the error, or 0. */
static double added_multiple(const misplaced_row *at, const float *part)
{
    double product = 0, size = 0;
    for (int64_t col = 0; col < at->result->cols; col++) {
        product += ((double)at->actual[col] - at->expected[col]) * part[col];
        size += (double)part[col] * part[col];
    }
    return product * product > (1 - ADDED_LEFT) * at->error * size ? product / size : 0;
}

static bool say_input_added(const misplaced_row *at)
{
    const moebit_stage_result *result = at->result;
    moebit_tensor x = moebit_tensor_named(result->judge, result->inputs, "x");
    if (!result->judge->layer || result->last != MOEBIT_STEP_FINALIZE ||
        !moebit_is_float(x.dtype) || moebit_count_elements(&x) != result->rows * result->cols)
        return false;
    moebit_tensor token = moebit_tensor_1d(x.data, x.dtype, result->cols);
    token.data = (char *)x.data + (size_t)at->row * moebit_count_bytes(&token);
    const float *values = moebit_widened(result->judge, &result->judge->pool, token).data;
    double multiple = values ? added_multiple(at, values) : 0;
    if (multiple != 0)
        moebit_append(at->text, at->size, "%.2g times its input is added to token %" PRId64 "; ",
                      multiple, at->row);
    return multiple != 0;
}

static void say_row_added(const misplaced_row *at)
{
    const char *unit = moebit_row_unit(at->result);
    for (int64_t other = 0; other < at->result->rows; other++) {
        double multiple = added_multiple(at, at->all + other * at->result->cols);
        if (multiple != 0) {
            moebit_append(at->text, at->size,
                          "%.2g times the result of %s %" PRId64 " is added to %s %" PRId64 "; ",
                          multiple, unit, other, unit, at->row);
            return;
        }
    }
}

void moebit_say_misplaced(const moebit_stage_result *result, const moebit_assessment *assessment,
                          int64_t row, char *text, size_t size)
{
    const float *all = assessment->expected.data;
    misplaced_row at = {result,
                        all,
                        all + row * result->cols,
                        (const float *)result->actual.data + row * result->cols,
                        row,
                        .text = text,
                        .size = size};
    for (int64_t col = 0; col < result->cols; col++)
        at.error += pow((double)at.actual[col] - at.expected[col], 2);
    if (result->cols < LEAST_COLUMNS || !isfinite(at.error) ||
        (assessment->row_errors[row].distance > UNRELATED && say_moved(&at)))
        return;
    /* An error along the row itself is a slope, and in a single column anything is parallel. */
    if (assessment->row_errors[row].peak <
            (float)sqrt((double)result->cols) / 2 * assessment->row_errors[row].distance &&
        added_multiple(&at, at.expected) == 0 && !say_input_added(&at))
        say_row_added(&at);
}
