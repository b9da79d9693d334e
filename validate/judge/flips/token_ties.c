/* An element of x that lies on a tie gets either code, by the order of a quantizer's arithmetic.
 * That moves every sum of its token, and so is settled before the flips of h are looked for. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"
#include "validate/judge/flips/flips.h"

#include <string.h>

#define MOST_TIES 128
#define FEW_TIES 16 /* in a large layer */
#define FEW_SETTLEMENTS 3
#define ROUNDED_COST                                                            \
    1.5f /* the log odds against a near-tie of a computed x going the other way \
          */
#define MOST_STEPS 24
#define CROWDED 24      /* one element in so many */
#define SATURATED 1.35f /* an activation this many times its h has been clamped */

typedef struct settler {
    moebit_stage_result *settled;
    const moebit_numerics *numerics;
    moebit_blocks best, trial, ours;
    moebit_blocks sides[2][2]; /* the ties of scales, then those of elements: up, or down */
    moebit_blocks rescaled[2]; /* the ties of scales alone */
    float *values[2][2];       /* decoded */
    int64_t rows;              /* of x, for each token */
    float *distances;          /* by token: the least so far */
    int64_t most;              /* ties of a token that are tried */
    int64_t *places, *counts;  /* of those, by token */
    bool *toggled;             /* by place: in the fit so far */
} settler;

static moebit_blocks copy_of(moebit_judge_state *judge, moebit_pool *pool, moebit_blocks blocks)
{
    moebit_tensor *parts[] = {&blocks.data, &blocks.scale};
    for (int i = 0; i < 2; i++) {
        moebit_tensor copy = moebit_new_tensor(judge, pool, *parts[i]);
        if (copy.data)
            memcpy(copy.data, parts[i]->data, moebit_count_bytes(&copy));
        *parts[i] = copy;
    }
    return blocks;
}

static void copy_elements(const moebit_blocks *to, const moebit_blocks *from, int64_t first,
                          int64_t end)
{
    for (int64_t at = first; at < end; at++) {
        int64_t row = at / to->cols, col = at % to->cols;
        moebit_put_code(to, row, col, moebit_code_at(from, row, col));
        if (col % to->block == 0 && moebit_present(&to->scale))
            moebit_element_put(&to->scale, moebit_block_of(to, row, col),
                               moebit_element_bits(&from->scale, moebit_block_of(to, row, col)));
    }
}

/* Keeps the trial's codes for each token in focus that they bring nearer. */
static void keep_better(settler *state)
{
    const moebit_stage_result *result = state->settled;
    int64_t rows = result->rows / result->tokens, each = state->rows * state->best.cols;
    moebit_recomputation run;
    bool done = moebit_recompute(result, &(moebit_hypothesis){.numerics = *state->numerics}, &run);
    for (int64_t token = 0; done && token < result->tokens; token++) {
        if (!result->focus[token])
            continue;
        float distance = 0;
        for (int64_t row = token * rows; row < (token + 1) * rows; row++)
            distance +=
                moebit_measure_row(result, run.values.data, result->actual.data, row).distance;
        bool better = distance < state->distances[token];
        copy_elements(better ? &state->best : &state->trial, better ? &state->trial : &state->best,
                      token * each, (token + 1) * each);
        state->distances[token] = fminf(distance, state->distances[token]);
    }
    moebit_recomputation_release(&run);
}

static bool has_scale_tie(const settler *state, int64_t row, int64_t col)
{
    return moebit_block_scale(&state->sides[0][0], row, col) >
           moebit_block_scale(&state->sides[1][0], row, col);
}

/* Ties are numbered by their element. Those of scales are the largest, and are numbered -1 less the
 * first element of their block. */
static float tie_size(const settler *state, int64_t tie)
{
    if (tie < 0)
        return INFINITY;
    return fmaxf(fabsf(state->values[0][0][tie] - state->values[0][1][tie]),
                 fabsf(state->values[1][0][tie] - state->values[1][1][tie]));
}

/* Keeps a token's largest ties, in order. */
static void add_tie(settler *state, int64_t token, int64_t tie)
{
    int64_t *places = state->places + token * state->most, *count = &state->counts[token];
    float size = tie_size(state, tie);
    if (!(size > 0) || (*count == state->most && size <= tie_size(state, places[*count - 1])))
        return;
    *count += *count < state->most;
    int64_t place = *count - 1;
    for (; place > 0 && tie_size(state, places[place - 1]) < size; place--)
        places[place] = places[place - 1];
    places[place] = tie;
}

static void list_ties(settler *state, int64_t token)
{
    int64_t cols = state->ours.cols, each = state->rows * cols;
    for (int64_t at = token * each; at < (token + 1) * each; at++) {
        if (at % cols % state->ours.block == 0 && has_scale_tie(state, at / cols, at % cols))
            add_tie(state, token, -1 - at);
        add_tie(state, token, at);
    }
}

static int scale_side(const settler *state, const moebit_blocks *of, int64_t at)
{
    int64_t row = at / of->cols, col = at % of->cols;
    return moebit_block_scale(of, row, col) != moebit_block_scale(&state->sides[0][0], row, col);
}

static int64_t block_end(const moebit_blocks *of, int64_t first)
{
    return moebit_least(first + of->block, (first / of->cols + 1) * of->cols);
}

/* Gives the trial the other side of a token's tie. */
static void toggle(settler *state, int64_t token, int64_t tie)
{
    const moebit_blocks *trial = &state->trial;
    int64_t place = state->places[token * state->most + tie], at = place < 0 ? -1 - place : place;
    int scale = scale_side(state, trial, at);
    if (place < 0) {
        bool back = scale != scale_side(state, &state->ours, at);
        copy_elements(trial, back ? &state->ours : &state->rescaled[!scale], at,
                      block_end(trial, at));
        return;
    }
    int64_t row = at / trial->cols, col = at % trial->cols;
    bool is_up =
        moebit_code_at(trial, row, col) == moebit_code_at(&state->sides[scale][0], row, col);
    copy_elements(trial, &state->sides[scale][is_up], at, at + 1);
}

/* Settles all ties of elements one way, and those of scales one way or, for -1, as they are. */
static void lean_all(settler *state, int scales, int elements)
{
    const moebit_blocks *trial = &state->trial;
    for (int64_t at = 0; at < trial->rows * trial->cols; at = block_end(trial, at))
        if (state->counts[at / trial->cols / state->rows] > 0)
            copy_elements(
                trial, &state->sides[scales < 0 ? scale_side(state, trial, at) : scales][elements],
                at, block_end(trial, at));
}

/* The tokens' codes with every tie settled one way. */
static moebit_blocks leaning(const moebit_trace *trace, const moebit_blocks *ours, int side,
                             moebit_pool *pool)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_stage_result codes = trace->result;
    codes.name = "out.x";
    codes.last = MOEBIT_STEP_QUANTIZE;
    codes.actual = (moebit_tensor){0};
    moebit_recomputation run;
    bool done = moebit_recompute(
        &codes, &(moebit_hypothesis){trace->run.hypothesis.numerics, &moebit_tie_probes[side]},
        &run);
    moebit_blocks found =
        copy_of(judge, pool,
                done ? moebit_blocks_named(judge, run.results, "out.x", ours->format, ours->layout)
                     : *ours);
    found.token_scale = ours->token_scale;
    moebit_recomputation_release(&run);
    return found;
}

/* Toggles that tie in every token that has so many, and focuses on them. */
static bool toggle_all(settler *state, int64_t tie)
{
    bool any = false;
    for (int64_t token = 0; token < state->settled->tokens; token++) {
        any |= state->settled->focus[token] = tie < state->counts[token];
        if (tie < state->counts[token])
            toggle(state, token, tie);
    }
    return any && moebit_judge_ok(state->settled->judge);
}

static const float *trial_activations(const settler *state, moebit_pool *pool)
{
    moebit_stage_result activation = *state->settled;
    activation.name = "out.activation";
    activation.last = MOEBIT_STEP_ACTIVATION;
    activation.actual = (moebit_tensor){0};
    moebit_recomputation run;
    const float *values =
        moebit_recompute(&activation, &(moebit_hypothesis){.numerics = *state->numerics}, &run)
            ? moebit_widened(activation.judge, pool, run.values).data
            : NULL;
    moebit_recomputation_release(&run);
    return values;
}

/* `moved[tie]` are the activations with that tie alone toggled. Gives those with none. */
static const float *measure_ties(settler *state, const float **moved, moebit_pool *pool)
{
    const int64_t each = state->trial.rows * state->trial.cols;
    const moebit_blocks start = copy_of(state->settled->judge, pool, state->trial);
    for (int64_t token = 0; token < state->settled->tokens; token++)
        state->settled->focus[token] = state->counts[token] > 0;
    const float *base = trial_activations(state, pool);
    for (int64_t tie = 0; tie < state->most && toggle_all(state, tie); tie++) {
        moved[tie] = trial_activations(state, pool);
        copy_elements(&state->trial, &start, 0, each);
    }
    return base;
}

/* Adds `factor` times what a route makes of activations `to` less `from`, or else less h. */
static void carry(const moebit_trace *trace, const moebit_down *down, int64_t route,
                  const float *to, const float *from, float factor, float *work, float *sum)
{
    const int64_t channels = trace->channels, first = route * channels;
    for (int64_t i = 0; i < channels; i++) {
        float unit = trace->units[route], ours = unit * trace->activation[first + i];
        float h = trace->decoded[first + i],
              change = unit * to[first + i] - (from ? unit * from[first + i] : h);
        work[i] = isfinite(change) && (h == 0 || fabsf(ours) < SATURATED * fabsf(h)) ? change : 0;
    }
    for (int64_t col = 0; col < trace->result.cols; col++)
        sum[col] +=
            factor *
            (down ? moebit_dot_floats(down->matrix + col * channels, work, channels) : work[col]);
}

/* With h left unquantized the result is smooth, and nearly linear in the ties. Comparing whole
 * computations would not do: the flips of h that a tie brings are larger than the tie itself. */
static void fit_token(settler *state, const moebit_trace *trace, moebit_down *down,
                      const float *base, const float *const *moved, int64_t token)
{
    const moebit_stage_result *result = state->settled;
    int64_t count = state->counts[token], slots = trace->routes / result->tokens;
    int64_t rows = result->rows / result->tokens, width = rows * result->cols;
    bool *toggled = state->toggled + token * state->most;
    moebit_pool pool = {0};
    moebit_doubt *doubts = moebit_pool_take(result->judge, &pool, count, sizeof *doubts);
    float *directions = moebit_pool_take(result->judge, &pool, count * width, sizeof(float));
    float *work = moebit_pool_take(result->judge, &pool, trace->channels, sizeof(float));
    float *error = moebit_pool_take(result->judge, &pool, width, sizeof(float));
    const float *expected = trace->run.values.data, *actual = result->actual.data;
    float rms = 0;
    for (int64_t row = token * rows; row < (token + 1) * rows; row++)
        rms = fmaxf(rms, moebit_measure_row(result, expected, actual, row).rms);
    for (int64_t i = 0, at = token * width; error && i < width; i++, at++)
        error[i] = isfinite(actual[at] - expected[at]) ? (actual[at] - expected[at]) / rms : 0;
    for (int64_t slot = 0; error && slot < slots; slot++) {
        int64_t route = token * slots + slot, offset = slot % rows * result->cols;
        float factor = (down ? moebit_down_read(down, route) : 1) / rms;
        if (factor != 0)
            carry(trace, down, route, base, NULL, -factor, work, error + offset);
        for (int64_t tie = 0; factor != 0 && tie < count && moved[tie]; tie++)
            carry(trace, down, route, moved[tie], base, factor, work,
                  directions + tie * width + offset);
    }
    for (int64_t tie = 0; error && tie < count; tie++) {
        const float *direction = directions + tie * width;
        const float cost = result->rounded_tokens ? ROUNDED_COST : 0;
        doubts[tie] = (moebit_doubt){.changes = {{0, 1}},
                                     .costs = {{0, toggled[tie] ? -cost : cost, INFINITY}},
                                     .scale_costs = {0, INFINITY},
                                     .group = 1,
                                     .size = moebit_dot_floats(direction, direction, width),
                                     .direction = direction};
    }
    if (error)
        moebit_fit_doubts(doubts, count, error, width);
    for (int64_t tie = 0; error && tie < count; tie++)
        if (doubts[tie].change != 0) {
            toggle(state, token, tie);
            toggled[tie] = !toggled[tie];
        }
    moebit_pool_release(&pool);
}

/* Leaves the fitted codes in the trial. A scale that moves changes what its elements' ties do,
 * which a second fit makes up for where that is common. */
static void fit_ties(settler *state, const moebit_trace *trace, moebit_down *down)
{
    moebit_stage_result *result = state->settled;
    keep_better(state);
    const bool twice = result->rounded_tokens && state->ours.format == MOEBIT_FORMAT_NVFP4;
    for (int fit = 0; fit <= twice; fit++) {
        moebit_pool pool = {0};
        const float *moved[MOST_TIES] = {0}, *base = measure_ties(state, moved, &pool);
        for (int64_t token = 0; base && token < result->tokens; token++)
            if ((result->focus[token] = state->counts[token] > 0))
                fit_token(state, trace, down, base, moved, token);
        moebit_pool_release(&pool);
    }
}

/* Goes on from there by whole computations, which tell more where few ties are left to settle. */
static void search_ties(settler *state)
{
    for (int64_t token = 0; token < state->settled->tokens; token++)
        state->settled->focus[token] = state->counts[token] > 0;
    keep_better(state);
    for (int way = 0; way < 6; way++) {
        lean_all(state, way / 2 - 1, way % 2);
        keep_better(state);
    }
    for (int64_t tie = 0; tie < state->most && toggle_all(state, tie); tie++)
        keep_better(state);
}

static double total_distance(const settler *state)
{
    double sum = 0;
    for (int64_t token = 0; token < state->settled->tokens; token++)
        sum += state->counts[token] > 0 ? state->distances[token] : 0;
    return sum;
}

/* Few of the near-ties of a computed x go the other way. So this starts from our codes, and toggles
 * the tie that gains most, for as long as one gains. It leaves its choice in `best`. */
static void descend(settler *state)
{
    const int64_t each = state->ours.rows * state->ours.cols;
    copy_elements(&state->trial, &state->ours, 0, each);
    for (int64_t token = 0; token < state->settled->tokens; token++) {
        state->settled->focus[token] = state->counts[token] > 0;
        state->distances[token] = INFINITY;
    }
    keep_better(state);
    double before = INFINITY;
    for (int step = 0; step < MOST_STEPS && total_distance(state) < before; step++) {
        before = total_distance(state);
        moebit_pool pool = {0};
        const moebit_blocks start = copy_of(state->settled->judge, &pool, state->best);
        for (int64_t tie = 0; start.data.data && tie < state->most; tie++) {
            copy_elements(&state->trial, &start, 0, each);
            if (toggle_all(state, tie))
                keep_better(state);
        }
        moebit_pool_release(&pool);
    }
}

static moebit_file *starting_from(moebit_judge_state *judge, const moebit_file *fed,
                                  const moebit_blocks *x)
{
    moebit_file *inputs = moebit_alias(judge, fed);
    moebit_put_tensor(judge, inputs, "x", x->data);
    moebit_put_tensor(judge, inputs, "x_scale", x->scale);
    return inputs;
}

bool moebit_settle_token_ties(const moebit_trace *trace, moebit_down *down, bool *tokens,
                              bool *crowded, moebit_stage_result settled[MOEBIT_SETTLEMENTS],
                              moebit_pool *pool)
{
    moebit_judge_state *judge = trace->result.judge;
    *settled = trace->result;
    settled->inputs = NULL;
    if (!trace->inputs[MOEBIT_STEP_QUANTIZE] || !moebit_is_quantized(trace->h.format))
        return false;
    const moebit_file *fed = trace->inputs[MOEBIT_STEP_GEMM1];
    moebit_blocks ours = moebit_blocks_named(judge, fed, "x", trace->h.format, trace->h.layout);
    const bool large = moebit_is_large(&trace->result);
    const bool rounded = trace->result.rounded_tokens;
    settler state = {settled,
                     &trace->run.hypothesis.numerics,
                     copy_of(judge, pool, ours),
                     copy_of(judge, pool, ours),
                     ours,
                     .rows = ours.rows / settled->tokens,
                     .most = large && !rounded ? FEW_TIES : MOST_TIES};
    for (int probe = 0; probe < 4; probe++) {
        int elements = probe % 2, scales = probe < 2 ? elements : !elements;
        state.sides[scales][elements] = leaning(trace, &ours, probe, pool);
        state.values[scales][elements] =
            moebit_decoded(judge, pool, &state.sides[scales][elements]).data;
    }
    for (int side = 0; side < 2; side++)
        state.rescaled[side] = leaning(trace, &ours, 4 + side, pool);
    state.distances = moebit_pool_take(judge, pool, settled->tokens, sizeof(float));
    state.counts = moebit_pool_take(judge, pool, settled->tokens, sizeof(int64_t));
    state.places = moebit_pool_take(judge, pool, settled->tokens * state.most, sizeof(int64_t));
    state.toggled = moebit_pool_take(judge, pool, settled->tokens * state.most, sizeof(bool));
    settled->focus = moebit_pool_take(judge, pool, settled->tokens, sizeof(bool));
    bool any = false;
    for (int64_t token = 0; settled->focus && token < settled->tokens; token++) {
        if (tokens[token])
            list_ties(&state, token);
        any |= settled->focus[token] = tokens[token] = state.counts[token] > 0;
        crowded[token] =
            rounded ? tokens[token]
                    : moebit_is_fp4(ours.format) &&
                          state.counts[token] >= moebit_least(state.most, ours.cols / CROWDED);
        state.distances[token] = INFINITY;
    }
    if (!any)
        return false;
    settled->first = MOEBIT_STEP_GEMM1;
    settled->inputs = starting_from(judge, fed, &state.trial);
    fit_ties(&state, trace, down);
    moebit_blocks choices[MOEBIT_SETTLEMENTS] = {copy_of(judge, pool, state.trial)};
    /* A small tie is in doubt after the fit, so each of the first is also offered the other way. */
    int count = 2;
    for (; count < (large ? FEW_SETTLEMENTS : MOEBIT_SETTLEMENTS) && toggle_all(&state, count - 2);
         count++) {
        choices[count] = copy_of(judge, pool, state.trial);
        toggle_all(&state, count - 2);
    }
    search_ties(&state);
    choices[1] = copy_of(judge, pool, state.trial);
    if (rounded && moebit_is_fp4(ours.format)) {
        descend(&state);
        choices[count - 1] = state.best;
    }
    moebit_file_close(settled->inputs);
    for (int i = 0; i < count; i++) {
        settled[i] = settled[0];
        settled[i].inputs = starting_from(judge, fed, &choices[i]);
    }
    return moebit_judge_ok(judge);
}
