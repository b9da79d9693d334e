/* Takes the flipped codes out of each row's error, and says how much of an error a correct kernel
 * may have left then. */
#include "validate/judge/assessment.h"
#include "validate/judge/flips/flips.h"
#include "validate/judge/flips/parts.h"

#include <stdlib.h>
#include <string.h>

#define ADDITION 0.002         /* in BF16, which gives 0.0017 */
#define WEIGHT_ROUNDINGS 0.006 /* of a BF16 softmax; they move a whole row one way */
#define H_ROUNDINGS 0.002
#define CHANCE 3.0 /* standard errors */
#define PEAK 6.0f  /* the largest of many errors, against their RMS */
#define VISIBLE \
    0.01 /* of a row's RMS: the norm of the least flip that stands out of the roundings */
#define USUAL_COSTS 2.5  /* the flips of a row may cost this many times their average, */
#define COST_CHANCE 6.0  /* and this many times its root, */
#define RARE_COST 12.0   /* and as much again as one flip from the furthest tie */
#define MOST_WEIGHTS 4e8 /* that are read, which takes about a second */
#define LEAST_TOKENS 4
#define MOST_OF_TIES \
    0.25f             /* that ties in x leave when they are settled amiss; such a row is in doubt */
#define TELLING 0.75f /* of a distance is left, at most, by flips that are no chance */
#define MOST_SLOPE 0.016 /* from scales and weights in BF16 */
#define UNSEEN 1.4 /* spreads, by which activations may move for their flips to cost as usual */
#define LEAST_COLS 64
#define MOST_COST 0.4      /* of the flips, on average and for each column */
#define HOPELESS 0.9f      /* a distance that no flips account for */
#define PLAINLY_WRONG 1.5f /* times what is allowed */
#define ENOUGH_WRONG 2

typedef struct explainer {
    const moebit_stage_result *result;
    moebit_assessment *assessment;
    const float *expected;
    moebit_trace trace;
    moebit_down down;
    bool linear;   /* the rows come after GEMM2; otherwise they are h */
    bool partial;  /* the error may hold the flips of another part */
    int64_t slots; /* routes in a row */
    moebit_doubt *doubts;
    float *error; /* of one row, in units of its RMS */
    float *sizes; /* by channel */
    float *reach; /* by column: the root sum of squares of what is added up in it */
} explainer;

/* A further quantizer has flips of its own. */
bool moebit_has_plain_flips(const moebit_stage_result *result, const moebit_numerics *numerics)
{
    const moebit_judge_state *judge = result->judge;
    bool quantizes_sums =
        result->first <= MOEBIT_STEP_GEMM1 &&
        moebit_numerics_in_force(numerics, "gemm1_out") == MOEBIT_GEMM1_OUT_FP8_BLOCK;
    bool quantizes_rows =
        result->last == MOEBIT_STEP_FINALIZE &&
        (moebit_numerics_in_force(numerics, "combine_dtype") != MOEBIT_COMBINE_DTYPE_BF16 ||
         (judge->split && moebit_flag_key(judge->split, "fp8_combine", false)));
    return judge->layer && result->first <= MOEBIT_STEP_REQUANTIZE &&
           result->last >= MOEBIT_STEP_REQUANTIZE && !quantizes_sums && !quantizes_rows;
}

static void copy_directions(explainer *with, moebit_doubt *doubts, int64_t count, float gain,
                            moebit_pool *pool)
{
    enum {
        TILE = 16
    };
    int64_t cols = with->result->cols, channels = with->trace.channels;
    float *directions = moebit_pool_take(with->result->judge, pool, count * cols, sizeof(float));
    for (int64_t first = 0; directions && first < cols; first += TILE)
        for (int64_t i = 0; i < count; i++) {
            const float *from = with->down.matrix + doubts[i].channel;
            for (int64_t col = first, end = moebit_least(first + TILE, cols); col < end; col++)
                directions[i * cols + col] = gain * from[col * channels];
        }
    for (int64_t i = 0; directions && i < count; i++) {
        doubts[i].direction = directions + i * cols;
        doubts[i].size = with->sizes[doubts[i].channel];
    }
}

/* Lists the doubts of all the row's routes, and sums the squares of their terms in `reach`. */
static int64_t list_row(explainer *with, int64_t row, float rms, moebit_noise *noise,
                        moebit_pool *pool)
{
    const moebit_down *down = &with->down;
    int64_t cols = with->result->cols, count = 0;
    memset(with->reach, 0, (size_t)cols * sizeof(float));
    for (int64_t route = row * with->slots; route < (row + 1) * with->slots; route++) {
        float gain = moebit_down_read(&with->down, route) / rms;
        for (int64_t col = 0; col < cols; col++) {
            float term = down->factors[route] * down->rows[route * cols + col];
            float size = fmaxf(fabsf(term), gain != 0 ? down->products[col] : 0) / rms;
            with->reach[col] += isfinite(size) ? size * size : 0;
        }
        if (gain == 0)
            continue;
        for (int64_t i = 0; i < with->trace.channels; i++)
            with->sizes[i] = down->sizes[i] * gain * gain;
        int64_t listed = moebit_list_doubts(&with->trace, route, with->sizes, VISIBLE * VISIBLE,
                                            with->doubts + count, noise);
        copy_directions(with, with->doubts + count, listed, gain, pool);
        count += listed;
    }
    return moebit_judge_ok(with->result->judge) ? count : 0;
}

static void load_error(explainer *with, int64_t row, const float *expected, float unit)
{
    const float *actual = with->result->actual.data;
    for (int64_t col = 0, at = row * with->result->cols; col < with->result->cols; col++, at++)
        with->error[col] =
            isfinite(actual[at] - expected[at]) ? (actual[at] - expected[at]) / unit : 0;
}

static double smooth_variance(const moebit_noise *noise)
{
    return noise->smooth + CHANCE * sqrt(noise->smooth_squares);
}

/* Flips that a correct kernel makes now and then are a fault if there are too many of them. */
static double most_cost(const moebit_noise *noise)
{
    return USUAL_COSTS * noise->cost + COST_CHANCE * sqrt(noise->cost) + RARE_COST;
}

static moebit_allowance count_flips(const explainer *with, int64_t count, const moebit_noise *noise)
{
    moebit_allowance found = {.examined = true};
    const moebit_doubt *doubts = with->doubts;
    bool moving = moebit_has_moving_scale(&with->trace);
    double cost = 0;
    for (int64_t i = 0; i < count; i++) {
        found.flips += doubts[i].change != 0 && (!moving || doubts[i].cost > 0);
        found.changed |= doubts[i].change != 0;
        cost += doubts[i].cost + doubts[i].scale_costs[doubts[i].scale];
    }
    found.excess = found.cost = (float)(cost / most_cost(noise));
    return found;
}

/* Flips go either way, but a factor on the row may have been taken for many that all go one way.
 * Gives the slope of the whole error over what roundings and flips of those sizes may give it. */
static float slope_excess(const explainer *with, int64_t count, const moebit_noise *noise,
                          const float *expected, float rms)
{
    const int64_t cols = with->result->cols;
    const double whole = (double)rms * (double)cols;
    double slope = moebit_dot_floats(with->error, expected, cols) / whole;
    double variance = sqrt(noise->smooth_squares) / (double)cols;
    for (const moebit_doubt *at = with->doubts; at < with->doubts + count; at++) {
        double part = at->change != 0
                          ? at->change * moebit_dot_floats(at->direction, expected, cols) / whole
                          : 0;
        slope += part;
        variance += part * part;
    }
    return (float)(fabs(slope) / hypot(MOST_SLOPE, CHANCE * sqrt(variance)));
}

/* The flips of a shift cost as its square, and may by luck cost less where they are few. */
static float unseen_shift(const moebit_noise *noise, int64_t cols)
{
    const double usual = fmax(noise->cost, RARE_COST), luck = 1 + CHANCE / sqrt(usual);
    return (float)(UNSEEN * luck * sqrt(noise->spread / (double)cols * most_cost(noise) / usual));
}

static moebit_allowance explain_sum(explainer *with, int64_t row, float rms)
{
    const float *expected = with->expected;
    int64_t cols = with->result->cols;
    moebit_pool pool = {0};
    moebit_noise noise = {0};
    int64_t count = list_row(with, row, rms, &noise, &pool);
    load_error(with, row, expected, rms);
    moebit_fit_doubts(with->doubts, count, with->error, cols);
    moebit_allowance found = count_flips(with, count, &noise);
    found.excess = found.cost =
        fmaxf(found.cost, slope_excess(with, count, &noise, expected + row * cols, rms));
    found.unseen = unseen_shift(&noise, cols);
    moebit_pool_release(&pool);

    double basis = 0, largest = 0;
    for (int64_t col = 0; col < cols; col++) {
        float size = fmaxf(with->reach[col], powf(expected[row * cols + col] / rms, 2));
        basis += (double)with->reach[col] / (double)cols;
        largest = fmax(largest, fabsf(with->error[col]) / sqrtf(fmaxf(size, 1)));
    }
    double roundings = pow(MOEBIT_ROUNDINGS, 2) + pow(ADDITION, 2) * (double)with->slots;
    roundings *= fmax(basis, 1) * (1 + CHANCE * sqrt(2 / (double)cols));
    const double lean =
        moebit_dot_floats(with->error, expected + row * cols, cols) / rms / (double)cols;
    roundings += pow(fmin(fabs(lean), WEIGHT_ROUNDINGS), 2);
    /* Too few columns do not tell the flips apart. */
    double unfitted = cols < LEAST_COLS || noise.cost > MOST_COST * (double)cols ? noise.flips : 0;
    found.distance = (float)sqrt(roundings + (smooth_variance(&noise) + unfitted) / (double)cols);
    found.peaked = largest > PEAK * found.distance;
    found.lumps = (float)sqrt(CHANCE * sqrt(noise.smooth_squares) / (double)cols);
    found.flipped = (float)sqrt(noise.flips / (double)cols);
    return found;
}

static moebit_allowance explain_h(explainer *with, int64_t route, float rms)
{
    int64_t cols = with->result->cols;
    moebit_noise noise = {0};
    for (int64_t i = 0; i < cols; i++)
        with->sizes[i] = 1;
    int64_t count = moebit_list_doubts(&with->trace, route, with->sizes, 0, with->doubts, &noise);
    load_error(with, route, with->expected, 1);
    moebit_match_doubts(with->doubts, count, with->error);
    moebit_allowance found = count_flips(with, count, &noise);
    for (int64_t col = 0; col < cols; col++)
        with->error[col] /= rms;
    found.distance = (float)hypot(H_ROUNDINGS, sqrt(smooth_variance(&noise) / (double)cols) / rms);
    found.flipped = (float)(sqrt(noise.flips / (double)cols) / rms);
    return found;
}

static bool is_within(const moebit_assessment *assessment, int64_t row)
{
    return moebit_is_within(&assessment->allowances[row]);
}

/* A second look at a row stands only if it leaves less. */
static void explain_row(explainer *with, int64_t row)
{
    const moebit_stage_result *result = with->result;
    moebit_assessment *assessment = with->assessment;
    const float *actual = result->actual.data, *expected = with->expected;
    const int64_t cols = result->cols;
    moebit_row_error raw = moebit_measure_row(result, expected, actual, row);
    if (raw.nonfinite || raw.rms == 0)
        return;
    moebit_allowance found =
        with->linear ? explain_sum(with, row, raw.rms) : explain_h(with, row, raw.rms);
    moebit_count_computation(result->judge);
    float left = sqrtf(moebit_dot_floats(with->error, with->error, cols) / (float)cols);
    found.excess = fmaxf(found.excess, left / found.distance);
    if (assessment->allowances[row].examined && found.excess >= assessment->allowances[row].excess)
        return;
    assessment->allowances[row] = found;
    /* Beside a fault, flips that account for little are chance, and would blur its shape. */
    bool flipped =
        found.changed && (with->partial || found.excess <= 1 || left < TELLING * raw.distance);
    float *explained = assessment->explained.data;
    for (int64_t col = 0, at = row * cols; col < cols; col++, at++)
        explained[at] = flipped && isfinite(actual[at] - expected[at])
                            ? actual[at] - with->error[col] * raw.rms
                            : expected[at];
    assessment->left[row] = moebit_measure_row(result, explained, actual, row);
}

static bool needs_explaining(const moebit_assessment *assessment, int64_t row)
{
    const moebit_row_error *raw = &assessment->row_errors[row];
    float floor = assessment->allowances[row].distance;
    return (raw->distance > floor || raw->peak > PEAK * floor) && !raw->nonfinite && raw->rms > 0;
}

static int by_falling_distance(const void *a, const void *b)
{
    const moebit_ranked_row *left = a, *right = b;
    return left->distance != right->distance ? (left->distance < right->distance ? 1 : -1)
                                             : (left->row < right->row ? -1 : 1);
}

/* The rows that are worth the work, the furthest first, and their tokens. */
static int64_t choose_rows(const explainer *with, moebit_ranked_row *rows, bool *focus)
{
    const moebit_stage_result *result = with->result;
    int64_t count = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        float distance = with->assessment->row_errors[row].distance;
        if (needs_explaining(with->assessment, row) && (distance < HOPELESS || !with->linear))
            rows[count++] = (moebit_ranked_row){distance, row};
    }
    qsort(rows, (size_t)count, sizeof *rows, by_falling_distance);
    double tokens = fmax(LEAST_TOKENS, MOST_WEIGHTS / moebit_weights_of_a_token(result));
    if (with->linear)
        count =
            (int64_t)fmin((double)count, tokens * (double)result->rows / (double)result->tokens);
    for (int64_t i = 0; i < count; i++)
        focus[moebit_token_of(result, rows[i].row)] = true;
    return count;
}

/* Ranks may quantize otherwise than the one rank that is traced. */
static bool traces_expected(const explainer *with, const moebit_ranked_row *rows, int64_t count)
{
    for (int64_t i = 0; with->result->judge->split && i < count; i++)
        if (moebit_measure_row(with->result, with->trace.run.values.data,
                               with->assessment->expected.data, rows[i].row)
                .distance > MOEBIT_ROUNDINGS)
            return false;
    return true;
}

static bool open_explainer(explainer *with, const moebit_numerics *numerics, bool *focus)
{
    const moebit_stage_result *result = with->result;
    moebit_judge_state *judge = result->judge;
    moebit_pool *pool = &with->trace.run.pool;
    if (!moebit_trace_layer(&with->trace, result, numerics, focus) ||
        (with->linear && !moebit_down_open(&with->down, &with->trace)))
        return false;
    with->expected = with->expected ? with->expected : with->trace.run.values.data;
    with->slots = with->trace.routes / result->rows;
    with->doubts =
        moebit_pool_take(judge, pool, with->slots * with->trace.channels, sizeof(moebit_doubt));
    with->sizes = moebit_pool_take(judge, pool, with->trace.channels, sizeof(float));
    with->error = moebit_pool_take(judge, pool, result->cols, sizeof(float));
    with->reach = moebit_pool_take(judge, pool, result->cols, sizeof(float));
    return with->reach != NULL;
}

static void close_explainer(explainer *with)
{
    moebit_down_release(&with->down);
    moebit_trace_release(&with->trace);
}

/* Marks the tokens of the rows that do not pass. NULL if all do. */
static bool *failing_tokens(const explainer *with, const moebit_ranked_row *rows, int64_t count,
                            moebit_pool *pool)
{
    bool *tokens = moebit_pool_take(with->result->judge, pool, with->result->tokens, sizeof(bool));
    bool any = false;
    for (int64_t i = 0; tokens && i < count; i++)
        if (!is_within(with->assessment, rows[i].row))
            any = tokens[moebit_token_of(with->result, rows[i].row)] = true;
    return any ? tokens : NULL;
}

/* Another look at the rows of `tokens` that do not pass, where it starts from other values. */
static void look_again(explainer *again, const explainer *first, const moebit_ranked_row *rows,
                       int64_t count, const bool *tokens)
{
    for (int64_t i = 0; i < count && moebit_judge_ok(again->result->judge); i++) {
        int64_t row = rows[i].row;
        if (tokens[moebit_token_of(again->result, row)] && !is_within(again->assessment, row) &&
            moebit_measure_row(again->result, again->expected, first->expected, row).distance > 0)
            explain_row(again, row);
    }
}

/* Rows that do not pass get a second look if their token has ties, with those settled. */
static void explain_tied_rows(explainer *with, const moebit_ranked_row *rows, int64_t count)
{
    moebit_judge_state *judge = with->result->judge;
    moebit_assessment *assessment = with->assessment;
    moebit_pool pool = {0};
    bool *tokens = failing_tokens(with, rows, count, &pool);
    bool *crowded = moebit_pool_take(judge, &pool, with->result->tokens, sizeof *crowded);
    moebit_stage_result settled[MOEBIT_SETTLEMENTS] = {0};
    bool tied = tokens && crowded &&
                moebit_settle_token_ties(&with->trace, with->linear ? &with->down : NULL, tokens,
                                         crowded, settled, &pool);
    for (int i = 0; i < MOEBIT_SETTLEMENTS; i++) {
        explainer again = {&settled[i], assessment, .linear = with->linear,
                           .partial = with->partial};
        bool *failing = tied && settled[i].inputs ? failing_tokens(with, rows, count, &pool) : NULL;
        for (int64_t token = 0; failing && token < with->result->tokens; token++)
            failing[token] &= tokens[token];
        if (failing && memchr(failing, true, (size_t)with->result->tokens) &&
            open_explainer(&again, &with->trace.run.hypothesis.numerics, failing))
            look_again(&again, with, rows, count, failing);
        close_explainer(&again);
        moebit_file_close(settled[i].inputs);
    }
    for (const moebit_ranked_row *at = rows; tied && at < rows + count; at++)
        assessment->allowances[at->row].crowded |= crowded[moebit_token_of(with->result, at->row)];
    moebit_pool_release(&pool);
}

/* The search may have ended on a recipe that is nearer by chance, so the rows that do not pass get
 * another look under the numerics that it started from. */
static void explain_as_stated(const explainer *with, const moebit_ranked_row *rows, int64_t count)
{
    moebit_assessment *assessment = with->assessment;
    if (memcmp(&assessment->stated, &assessment->nearest.numerics, sizeof assessment->stated) ==
            0 ||
        !moebit_has_plain_flips(with->result, &assessment->stated))
        return;
    moebit_pool pool = {0};
    bool *tokens = failing_tokens(with, rows, count, &pool);
    explainer again = {with->result, assessment, .linear = with->linear, .partial = with->partial};
    if (tokens && open_explainer(&again, &assessment->stated, tokens)) {
        look_again(&again, with, rows, count, tokens);
        explain_tied_rows(&again, rows, count);
    }
    close_explainer(&again);
    moebit_pool_release(&pool);
}

static void explain_batch(explainer *with, const moebit_ranked_row *rows, int64_t count,
                          bool thorough)
{
    for (int64_t i = 0; i < count && moebit_judge_ok(with->result->judge); i++)
        explain_row(with, rows[i].row);
    if (!thorough)
        return;
    explain_tied_rows(with, rows, count);
    explain_as_stated(with, rows, count);
}

static void doubt_if_crowded(moebit_assessment *assessment, int64_t row)
{
    if (assessment->allowances[row].crowded && !is_within(assessment, row) &&
        assessment->left[row].distance < MOST_OF_TIES)
        assessment->allowances[row] =
            (moebit_allowance){.excess = nextafterf(1, 2), .lumps = MOST_OF_TIES, .examined = true};
}

/* Gives the number of rows that it came to, or -1 if the parts of `whole` cannot be explained. In a
 * large layer a few wrong ones settle the matter. */
static int64_t explain_in_batches(explainer *with, moebit_assembly *whole,
                                  const moebit_ranked_row *rows, int64_t count)
{
    bool large = with->linear && moebit_is_large(with->result);
    int64_t done = 0, wrong = 0;
    while (done < count && wrong < ENOUGH_WRONG && moebit_judge_ok(with->result->judge)) {
        int64_t batch = moebit_least(count - done, large ? moebit_most(done, ENOUGH_WRONG) : count);
        if (!whole)
            explain_batch(with, rows + done, batch, true);
        else if (!moebit_assembly_explain(whole, rows + done, batch))
            return -1;
        for (; batch > 0; batch--, done++) {
            doubt_if_crowded(with->assessment, rows[done].row);
            wrong += with->assessment->allowances[rows[done].row].excess > PLAINLY_WRONG;
        }
    }
    with->assessment->cut_short = done < count;
    return done;
}

static void locate_worst(explainer *with, const moebit_ranked_row *rows, int64_t count)
{
    moebit_assessment *assessment = with->assessment;
    int64_t worst = -1;
    for (const moebit_ranked_row *at = rows; at < rows + count; at++) {
        const moebit_row_error *left = &assessment->left[at->row];
        /* A factor on the row lies wherever its largest channels are. */
        bool factor = fabsf(left->slope - 1) > TELLING * left->distance;
        if (!is_within(assessment, at->row) && !factor &&
            (worst < 0 || left->distance > assessment->left[worst].distance))
            worst = at->row;
    }
    if (worst < 0 || !with->linear)
        return;
    load_error(with, worst, assessment->explained.data, assessment->left[worst].rms);
    moebit_locate(&with->down, worst, with->error, assessment->origin, sizeof assessment->origin);
}

bool moebit_explain_part(const moebit_stage_result *result, moebit_assessment *assessment,
                         const moebit_ranked_row *rows, int64_t count, bool thorough)
{
    moebit_judge_state *judge = result->judge;
    explainer with = {result, assessment, assessment->expected.data, .linear = true,
                      .partial = true};
    bool *focus = moebit_pool_take(judge, &judge->pool, result->tokens, sizeof *focus);
    for (int64_t i = 0; focus && i < count; i++) {
        focus[rows[i].row] = true;
        assessment->allowances[rows[i].row] = (moebit_allowance){0};
    }
    bool done = focus && open_explainer(&with, &assessment->nearest.numerics, focus);
    if (done)
        explain_batch(&with, rows, count, thorough);
    if (done && thorough && !*assessment->origin)
        locate_worst(&with, rows, count);
    close_explainer(&with);
    return done && moebit_judge_ok(judge);
}

static bool explain_plain(explainer *with, const moebit_ranked_row *rows, int64_t count,
                          bool *focus)
{
    bool done = open_explainer(with, &with->assessment->nearest.numerics, focus) &&
                traces_expected(with, rows, count);
    if (done)
        locate_worst(with, rows, explain_in_batches(with, NULL, rows, count));
    close_explainer(with);
    return done;
}

static bool explain_in_parts(explainer *with, const moebit_ranked_row *rows, int64_t count)
{
    moebit_assessment *assessment = with->assessment;
    moebit_assembly *whole = moebit_assembly_open(with->result, assessment);
    bool done = whole && explain_in_batches(with, whole, rows, count) >= 0;
    moebit_assembly_close(whole);
    if (!done)
        memcpy(assessment->explained.data, assessment->expected.data,
               moebit_count_bytes(&assessment->expected));
    return done;
}

bool moebit_explain(const moebit_stage_result *result, moebit_assessment *assessment, float floor)
{
    const bool in_parts = moebit_has_parts(result);
    if (!in_parts && !moebit_has_plain_flips(result, &assessment->nearest.numerics))
        return false;
    moebit_judge_state *judge = result->judge;
    explainer with = {result, assessment, assessment->expected.data,
                      .linear = result->last > MOEBIT_STEP_REQUANTIZE};
    moebit_ranked_row *rows = moebit_pool_take(judge, &judge->pool, result->rows, sizeof *rows);
    bool *focus = moebit_pool_take(judge, &judge->pool, result->tokens, sizeof *focus);
    if (!focus)
        return false;
    for (int64_t row = 0; row < result->rows; row++)
        assessment->allowances[row] = (moebit_allowance){.distance = floor};
    int64_t count = choose_rows(&with, rows, focus);
    bool done = count == 0 || (in_parts ? explain_in_parts(&with, rows, count)
                                        : explain_plain(&with, rows, count, focus));
    return done && moebit_judge_ok(judge);
}
