/* What can be said of an assessed result: how far off it is, and where. */
#include "validate/judge/assessment.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define GRID_ROWS 96
#define GRID_COLS 128
#define LISTED 6
#define STANDS_OUT 0.15f /* of the worst column's errors */
#define ABOVE_USUAL 2.5f /* and times the median column's */
#define BEYOND_CHANCE 5.0f
#define SLIGHT 0.02f
#define TEXT_BYTES 900

typedef struct description {
    const moebit_stage_result *result;
    const moebit_assessment *assessment;
    const float *expected, *actual;
    char text[TEXT_BYTES];
} description;

#define SAY(about, ...) moebit_append((about)->text, TEXT_BYTES, __VA_ARGS__)

static float error_at(const description *about, int64_t at)
{
    float a = about->expected[at], b = about->actual[at];
    if (!isfinite(a) || !isfinite(b))
        return !isfinite(a) == !isfinite(b) ? 0 : INFINITY;
    return fabsf(a - b);
}

static int64_t worst_column(const description *about, int64_t row)
{
    int64_t cols = about->result->cols, worst = 0;
    for (int64_t col = 1; col < cols; col++)
        if (error_at(about, row * cols + col) > error_at(about, row * cols + worst))
            worst = col;
    return worst;
}

/* "1, 4-7, 9" */
static void say_runs(description *about, const bool *marked, int64_t count)
{
    int runs = 0;
    for (int64_t first = 0, last = 0; first < count; first = last + 1) {
        for (last = first; marked[first] && last + 1 < count && marked[last + 1];)
            last++;
        if (!marked[first])
            continue;
        if (runs++ == LISTED) {
            SAY(about, ", ...");
            return;
        }
        SAY(about, "%s%" PRId64, runs > 1 ? ", " : "", first);
        if (last > first)
            SAY(about, "-%" PRId64, last);
    }
}

static void say_rows(description *about)
{
    const moebit_stage_result *result = about->result;
    int64_t wrong = about->assessment->wrong_rows;
    if (about->assessment->cut_short && wrong < result->rows)
        SAY(about, "at least ");
    SAY(about, "%" PRId64 " of %" PRId64 " %ss %s wrong", wrong, result->rows,
        moebit_row_unit(result), wrong == 1 ? "is" : "are");
    if (wrong < result->rows) {
        SAY(about, " (");
        say_runs(about, about->assessment->wrong, result->rows);
        SAY(about, ")");
    }
    bool zeros = !moebit_is_index(result->dtype);
    for (int64_t row = 0; row < result->rows; row++)
        zeros =
            zeros && (!about->assessment->wrong[row] || moebit_stored_zeros(result, row, row + 1));
    if (zeros)
        SAY(about, " and all zeros");
    SAY(about, "; ");
}

/* The columns, if a minority of them holds every large error. */
static void say_columns(description *about)
{
    const moebit_stage_result *result = about->result;
    bool *marked = moebit_pool_take(result->judge, &result->judge->pool, result->cols, 1);
    float *sums = moebit_pool_take(result->judge, &result->judge->pool, result->cols, sizeof *sums);
    float largest = 0;
    for (int64_t at = 0; sums && at < result->rows * result->cols; at++) {
        float error = error_at(about, at);
        if (about->assessment->wrong[at / result->cols] && error > 0)
            largest = fmaxf(largest, sums[at % result->cols] +=
                                     error / about->assessment->row_errors[at / result->cols].rms);
    }
    float *sorted =
        moebit_pool_take(result->judge, &result->judge->pool, result->cols, sizeof *sums);
    if (!marked || !sums || !sorted)
        return;
    float usual =
        moebit_median(memcpy(sorted, sums, (size_t)result->cols * sizeof *sums), result->cols);
    float least = fmaxf(STANDS_OUT * largest, ABOVE_USUAL * usual);
    int64_t count = 0, runs = 0;
    for (int64_t col = 0; largest > 0 && col < result->cols; col++) {
        count += marked[col] = sums[col] >= least;
        runs += marked[col] && (col == 0 || !marked[col - 1]);
    }
    /* Scattered columns are chance, unless they are very few and stand far above the rest. */
    bool lone = runs <= LISTED && largest >= BEYOND_CHANCE * usual;
    if (count > 0 && 2 * count <= result->cols && (lone || count >= 4 * runs)) {
        SAY(about, "the errors are in column%s ", count > 1 ? "s" : "");
        say_runs(about, marked, result->cols);
        SAY(about, "; ");
    }
}

static bool row_visits(const moebit_stage_result *result, const moebit_tensor *ids, int64_t row,
                       int32_t id)
{
    int64_t top_k = moebit_tensor_cols(ids), slots = result->rows / result->tokens;
    for (int64_t slot = 0; slot < top_k; slot++)
        if (((const int32_t *)ids->data)[row / slots * top_k + slot] == id &&
            (slots == 1 || slot == row % slots))
            return true;
    return false;
}

/* An expert that every wrong row visits, and few of the others. */
static void say_expert(description *about, const moebit_tensor *ids, int64_t worst)
{
    const moebit_stage_result *result = about->result;
    int64_t top_k = moebit_tensor_cols(ids), wrong = about->assessment->wrong_rows;
    for (int64_t slot = 0; wrong > 1 && wrong < result->rows && slot < top_k; slot++) {
        int32_t id = ((const int32_t *)ids->data)[moebit_token_of(result, worst) * top_k + slot];
        int64_t visits[2] = {0};
        for (int64_t row = 0; row < result->rows; row++)
            visits[about->assessment->wrong[row]] += row_visits(result, ids, row, id);
        if (visits[true] == wrong && visits[false] <= wrong / 2) {
            SAY(about, "all of them visit expert %" PRId32 "; ", id);
            return;
        }
    }
}

static void say_element(description *about, const moebit_tensor *ids, int64_t row)
{
    const moebit_stage_result *result = about->result;
    int64_t col = worst_column(about, row), slots = result->rows / result->tokens;
    int64_t token = moebit_token_of(result, row), top_k = moebit_tensor_cols(ids);
    SAY(about, "worst at %s %" PRId64, result->judge->layer ? "token" : "row", token);
    if (slots > 1)
        SAY(about, ", slot %" PRId64, row % slots);
    bool one_expert =
        ids->data && result->last > MOEBIT_STEP_QUANTIZE && result->last < MOEBIT_STEP_FINALIZE;
    if (one_expert && row % slots < top_k)
        SAY(about, ", expert %" PRId32 ", row %" PRId64,
            ((const int32_t *)ids->data)[token * top_k + row % slots],
            result->row_map.data ? (int64_t)moebit_element_value(&result->row_map, row) : row);
    if (result->last != MOEBIT_STEP_ROUTE)
        SAY(about, ", column %" PRId64, col);
    int32_t block = moebit_format_describe(moebit_result_format(result))->block;
    if (block)
        SAY(about, ", block %" PRId64, col / block);
    SAY(about, ": %.7g, not %.7g; ", (double)about->actual[row * result->cols + col],
        (double)about->expected[row * result->cols + col]);
}

static void say_where(description *about)
{
    const moebit_stage_result *result = about->result;
    const moebit_assessment *assessment = about->assessment;
    int64_t worst = 0;
    for (int64_t row = 1; row < result->rows; row++)
        if (assessment->wrong[row] != assessment->wrong[worst]
                ? assessment->wrong[row]
                : assessment->row_errors[row].distance > assessment->row_errors[worst].distance)
            worst = row;
    moebit_tensor ids = {0};
    if (result->judge->layer && result->last > MOEBIT_STEP_QUANTIZE)
        ids = moebit_routed_ids(result, &assessment->nearest.numerics, &result->judge->pool);
    if (assessment->wrong_rows)
        say_rows(about);
    if (assessment->strict && assessment->worst < SLIGHT)
        SAY(about, "on strict inputs no value may differ; ");
    if (assessment->truncated)
        SAY(about, "the values are truncated, not rounded; ");
    if (*assessment->pattern)
        SAY(about, "%s; ", assessment->pattern);
    else
        moebit_say_misplaced(result, assessment, worst, about->text, TEXT_BYTES);
    if (*assessment->origin && !*assessment->pattern)
        SAY(about, "%s; ", assessment->origin);
    if (ids.data && !*assessment->pattern && !assessment->cut_short)
        say_expert(about, &ids, worst);
    if (result->last != MOEBIT_STEP_ROUTE)
        say_columns(about);
    say_element(about, &ids, worst);
}

static void draw_grid(const description *about, moebit_finding *finding)
{
    const moebit_stage_result *result = about->result;
    int64_t rows = result->rows < GRID_ROWS ? result->rows : GRID_ROWS;
    int64_t cols = result->cols < GRID_COLS ? result->cols : GRID_COLS;
    float *grid = moebit_pool_take(result->judge, result->judge->report, rows * cols, sizeof *grid);
    double product = 0, size = 0;
    for (int64_t at = 0; grid && at < result->rows * result->cols; at++) {
        int64_t row = at / result->cols, col = at % result->cols;
        float *cell = &grid[row * rows / result->rows * cols + col * cols / result->cols];
        float error = error_at(about, at);
        if (error > 0)
            *cell = fmaxf(*cell, error / about->assessment->row_errors[row].rms);
        if (isfinite(about->expected[at]) && isfinite(about->actual[at])) {
            product += (double)about->expected[at] * about->actual[at];
            size += (double)about->expected[at] * about->expected[at];
        }
    }
    finding->slope = size > 0 ? product / size : 1;
    finding->errors = grid;
    finding->grid_rows = (int32_t)rows;
    finding->grid_cols = (int32_t)cols;
}

moebit_finding *moebit_describe(const moebit_stage_result *result,
                                const moebit_assessment *assessment)
{
    moebit_judge_state *judge = result->judge;
    moebit_finding *finding = moebit_pool_take(judge, judge->report, 1, sizeof *finding);
    if (!finding)
        return NULL;
    *finding = (moebit_finding){.result = moebit_bare_name(result->name),
                                .source = result->source,
                                .verdict = assessment->verdict,
                                .numerics = moebit_numerics_text(judge, &assessment->named),
                                .rows = result->rows,
                                .cols = result->cols,
                                .wrong_rows = assessment->wrong_rows,
                                .median = assessment->median,
                                .worst = assessment->worst};
    description about = {result, assessment, assessment->expected.data, result->actual.data, ""};
    draw_grid(&about, finding);
    if (assessment->verdict >= MOEBIT_VERDICT_UNDECIDED)
        say_where(&about);
    if (assessment->ties)
        SAY(&about, "a near-tie decides the experts of %" PRId64 " token%s; ", assessment->ties,
            assessment->ties > 1 ? "s" : "");
    if (assessment->worst == 0)
        SAY(&about, "%s", assessment->same_bits ? "the same bits" : "the same values");
    else if (moebit_is_index(result->dtype))
        SAY(&about, "other experts");
    else
        SAY(&about, "median distance %.2g, worst %.2g, slope %.4g", finding->median, finding->worst,
            finding->slope);
    if (assessment->flips && assessment->worst_left < assessment->worst / 2)
        SAY(&about, "; %" PRId64 " flipped code%s leave%s %.2g", assessment->flips,
            assessment->flips > 1 ? "s" : "", assessment->flips > 1 ? "" : "s",
            (double)assessment->worst_left);
    if (assessment->verdict == MOEBIT_VERDICT_CONSISTENT && assessment->hidden > 0)
        SAY(&about, "; a fault of up to %.2g%% could hide", 100 * (double)assessment->hidden);
    finding->detail = moebit_report_text(judge, "%s", about.text);
    return finding;
}
