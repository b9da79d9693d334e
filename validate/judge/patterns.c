/* Errors that stay within each row's allowance, but have a shape. Roundings move a row in no
 * particular direction, so an error that lies along the row itself, along one expert's
 * contributions or in a few columns is no noise. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"

#include <inttypes.h>

#define LEAST_GAIN 0.02 /* logits that are rounded to BF16 move a weight nearly this far */
#define MOST_LEFT 0.5   /* of the squared error, once the shape is taken out */
#define COLUMNS 8
#define COLUMN_LIMIT 2.5f

typedef enum shape_kind {
    ALL_ROWS,
    OFFSET,
    ONE_ROW,
    ONE_EXPERT,
} shape_kind;

typedef struct shape {
    shape_kind kind;
    int64_t index; /* of the row or the expert */
} shape;

typedef struct fit {
    shape shape;
    double gain;    /* the error is about this times the shape */
    double left;    /* the share of the squared error that remains in the shape's rows */
    double removed; /* the sum of the squared distances that it accounts for */
    double chance;  /* the gain that the noise of a few large elements of h could have */
} fit;

typedef struct finder {
    const moebit_stage_result *result;
    moebit_assessment *assessment;
    const float *expected;
    const float *contributions; /* [slots, rows, cols], or NULL */
    moebit_tensor ids;
    const float *ones;
    fit *candidates;
    int64_t count;
} finder;

/* What the shape is in one row, or NULL. An offset is in units of the row's RMS. */
static const float *direction(const finder *in, shape form, int64_t row, double *unit)
{
    const moebit_stage_result *result = in->result;
    const moebit_row_error *row_error = &in->assessment->left[row];
    int64_t top_k = moebit_tensor_cols(&in->ids);
    *unit = form.kind == OFFSET ? row_error->rms : 1;
    if (row_error->nonfinite || row_error->rms == 0 || (form.kind == ONE_ROW && row != form.index))
        return NULL;
    if (form.kind != ONE_EXPERT)
        return form.kind == OFFSET ? in->ones : in->expected + row * result->cols;
    for (int64_t slot = 0; slot < top_k; slot++)
        if (((const int32_t *)in->ids.data)[row * top_k + slot] == form.index)
            return in->contributions + (slot * result->rows + row) * result->cols;
    return NULL;
}

/* Least squares, in which a row counts by the share of it that the shape makes up. */
static fit fitted(const finder *in, shape form)
{
    const float *values = in->result->actual.data;
    const moebit_stage_result *result = in->result;
    double weighted[3] = {0}, plain[3] = {0}; /* error x error, error x shape, shape x shape */
    double lumps = 0;
    int64_t first = form.kind == ONE_ROW ? form.index : 0;
    for (int64_t row = first; row < (form.kind == ONE_ROW ? first + 1 : result->rows); row++) {
        double unit = 1, sums[3] = {0}, rms = in->assessment->left[row].rms;
        const float *along = direction(in, form, row, &unit);
        for (int64_t col = 0, at = row * result->cols; along && col < result->cols; col++, at++) {
            double error = ((double)values[at] - in->expected[at]) / rms,
                   part = along[col] * unit / rms;
            sums[0] += error * error;
            sums[1] += error * part;
            sums[2] += part * part;
        }
        for (int i = 0; i < 3 && isfinite(sums[0] + sums[2]); i++) {
            weighted[i] += sums[2] * sums[i];
            plain[i] += sums[i] / (double)result->cols;
        }
        if (isfinite(sums[0] + sums[2]))
            lumps += pow(sums[2], 3) * (double)result->cols *
                     pow(in->assessment->allowances[row].lumps, 2);
    }
    if (!(weighted[0] > 0 && weighted[2] > 0))
        return (fit){form, .left = 1};
    double gain = weighted[1] / weighted[2];
    return (fit){form, gain, 1 - gain * weighted[1] / weighted[0],
                 gain * (2 * plain[1] - gain * plain[2]), sqrt(lumps) / weighted[2]};
}

static void consider(finder *in, shape_kind kind, int64_t index)
{
    fit found = fitted(in, (shape){kind, index});
    if (fabs(found.gain) >= (kind == OFFSET ? LEAST_GAIN / 2 : LEAST_GAIN) &&
        found.left <= MOST_LEFT)
        in->candidates[in->count++] = found;
}

static void say(const fit *best, const char *unit, char *text, size_t size)
{
    int64_t index = best->shape.index;
    if (best->shape.kind == OFFSET)
        moebit_append(text, size, "%.2g of a row's RMS is added to every element", best->gain);
    else if (best->shape.kind == ONE_EXPERT && fabs(1 + best->gain) < LEAST_GAIN)
        moebit_append(text, size, "the terms of expert %" PRId64 " are missing", index);
    else if (best->shape.kind == ONE_EXPERT)
        moebit_append(text, size, "the terms of expert %" PRId64 " are multiplied by %.3g", index,
                      1 + best->gain);
    else if (best->shape.kind == ONE_ROW && best->gain != -1)
        moebit_append(text, size, "%s %" PRId64 " is multiplied by %.3g", unit, index,
                      1 + best->gain);
}

/* Whether a shape was found and worded that every wrong row has. */
static bool mark_wrong(finder *in, float floor)
{
    const moebit_stage_result *result = in->result;
    moebit_assessment *assessment = in->assessment;
    bool decided = assessment->verdict == MOEBIT_VERDICT_WRONG;
    double total = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        decided |= assessment->wrong[row];
        total += pow(assessment->left[row].distance, 2);
    }
    const fit *best = NULL;
    for (int64_t i = 0; i < in->count; i++) {
        const fit *at = &in->candidates[i];
        /* The simpler shapes come first, and win a near-tie. */
        if (fabs(at->gain) > floor + at->chance && (!best || at->removed > 1.05 * best->removed))
            best = at;
    }
    if (!best || (decided && best->removed < total / 2))
        return false;
    bool covers = true;
    for (int64_t row = 0; row < result->rows; row++) {
        bool has_shape = direction(in, best->shape, row, &(double){0});
        covers &= has_shape || !assessment->wrong[row];
        assessment->wrong[row] |= has_shape && assessment->left[row].distance > floor;
    }
    say(best, moebit_row_unit(result), assessment->pattern, sizeof assessment->pattern);
    return covers && *assessment->pattern;
}

static void find_gains(const moebit_stage_result *result, moebit_assessment *assessment,
                       float floor)
{
    moebit_judge_state *judge = result->judge;
    finder in = {result, assessment, .expected = assessment->explained.data};
    moebit_recomputation run = {0};
    moebit_hypothesis split = {assessment->nearest.numerics, &moebit_split_sum};
    if (strcmp(result->name, "out.y") == 0 && moebit_recompute(result, &split, &run)) {
        in.contributions = run.contributions.data;
        in.ids = moebit_tensor_named(judge, run.results, "out.topk_ids");
    }
    int64_t experts = in.contributions ? moebit_expert_count(judge, result->inputs) : 0;
    float *ones = moebit_pool_take(judge, &run.pool, result->cols, sizeof *ones);
    in.candidates = moebit_pool_take(judge, &run.pool, result->rows + experts + 2, sizeof(fit));
    if (in.candidates) {
        for (int64_t col = 0; col < result->cols; col++)
            ones[col] = 1;
        in.ones = ones;
        consider(&in, ALL_ROWS, 0);
        consider(&in, OFFSET, 0);
        for (int64_t row = 0; row < result->rows; row++)
            consider(&in, ONE_ROW, row);
        for (int64_t expert = 0; expert < experts; expert++)
            consider(&in, ONE_EXPERT, expert);
        if (!mark_wrong(&in, floor) && in.contributions)
            moebit_find_factors(result, assessment, &run.contributions, in.ids.data);
    }
    moebit_recomputation_release(&run);
}

/* The median row's error in a group of columns, over the group's size or the row's. */
static float group_error(const moebit_stage_result *result, const moebit_assessment *assessment,
                         int64_t group, float *work)
{
    const float *expected = assessment->explained.data, *actual = result->actual.data;
    float *errors = work, *sizes = work + result->rows;
    int64_t count = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        double error = 0, size = 0, rms = assessment->left[row].rms;
        for (int64_t i = 0, at = row * result->cols + group * COLUMNS; i < COLUMNS; i++, at++) {
            error += pow((double)actual[at] - expected[at], 2) / COLUMNS;
            size += pow(expected[at], 2) / COLUMNS;
        }
        errors[count] = (float)(sqrt(error) / rms);
        sizes[count] = (float)(sqrt(size) / rms);
        count += isfinite(errors[count] + sizes[count]);
    }
    if (count < MOEBIT_ROWS_FOR_STATISTICS)
        return 0;
    return moebit_median(errors, count) / fmaxf(1, moebit_median(sizes, count));
}

static void find_columns(const moebit_stage_result *result, moebit_assessment *assessment,
                         float floor)
{
    int64_t groups = result->cols / COLUMNS;
    moebit_pool pool = {0};
    float *errors = moebit_pool_take(result->judge, &pool, groups, sizeof *errors);
    float *work = moebit_pool_take(result->judge, &pool, 2 * result->rows, sizeof *work);
    for (int64_t group = 0; work && group < groups; group++)
        errors[group] = group_error(result, assessment, group, work);
    float usual = work ? moebit_median(errors, groups) : 0;
    if (work && groups > 0 && errors[groups - 1] > floor + COLUMN_LIMIT * usual)
        for (int64_t row = 0; row < result->rows; row++)
            assessment->wrong[row] |= assessment->left[row].distance > 0;
    moebit_pool_release(&pool);
}

void moebit_find_patterns(const moebit_stage_result *result, moebit_assessment *assessment,
                          float floor)
{
    /* Elsewhere a row has no slack, or its columns do not share their noise. */
    if (!result->judge->layer || result->last < MOEBIT_STEP_GEMM2 || assessment->worst <= floor ||
        result->cols < 4 * COLUMNS)
        return;
    find_gains(result, assessment, floor);
    if (assessment->spread && !*assessment->pattern)
        find_columns(result, assessment, floor);
}
