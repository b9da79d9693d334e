/* How far a correct kernel's activations may lie from ours. The library's own steps carry each
 * disturbance forward, so every activation function and every recipe is covered. */
#include "validate/judge/flips/flips.h"

#include "validate/generate/random.h"
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"
#include "validate/judge/flips/matrix.h"

/* Operands that are decoded to BF16 move a sum by 0.0024 of its terms' root sum of squares, and one
 * rounding moves a value by 0.0017 of it. */
#define SUM_SPREAD 0.0033f
#define ACTIVATION_SPREAD 0.003f
#define ROUNDED_SUM_SPREAD 0.006f /* with tokens that were computed, whose smallest flips stay */
#define SIGN_DRAWS 9 /* two outliers that cancel escape all of them once in 500 times */
#define STRIDE 3.0f  /* spreads, over which the activation's slope is taken */
#define SCALE_LEVELS 9
#define SCALE_LEVEL 0.5f /* spreads */
#define SCATTERED_DRAWS 8

/* Where an expert lies among the prepared ones, if a list has chosen those. */
static int64_t prepared_place(const moebit_recomputation *run, int64_t expert)
{
    moebit_tensor keep = moebit_input(run, "keep");
    moebit_tensor list = moebit_present(&keep) ? keep : moebit_input(run, "physical_to_logical");
    for (int64_t place = 0; moebit_present(&list) && place < moebit_count_elements(&list); place++)
        if (moebit_element_value(&list, place) == (double)expert)
            return place;
    return expert;
}

static bool record(moebit_recomputation *run)
{
    moebit_trace *trace = (moebit_trace *)run->hypothesis.model;
    trace->inputs[run->step] = moebit_alias(run->judge, run->inputs);
    if (run->step != MOEBIT_STEP_REQUANTIZE)
        return true;
    moebit_tensor activation =
        moebit_widened(run->judge, &run->pool, moebit_input(run, "activation"));
    trace->activation = activation.data;
    trace->routes = moebit_tensor_rows(&activation);
    trace->channels = moebit_tensor_cols(&activation);
    trace->experts = moebit_pool_take(run->judge, &run->pool, trace->routes, sizeof(int64_t));
    trace->units = moebit_pool_take(run->judge, &run->pool, trace->routes, sizeof(float));
    for (int64_t route = 0; trace->units && route < trace->routes; route++) {
        bool wanted = trace->result.focus[route / (trace->routes / trace->result.tokens)];
        int64_t expert = wanted ? moebit_expert_of(run->judge, run->inputs, route) : -1;
        trace->experts[route] = expert;
        trace->units[route] = expert < 0
                                  ? 1
                                  : moebit_h_encode(run->judge->prepared, &run->hypothesis.numerics,
                                                    prepared_place(run, expert));
    }
    return true;
}

static moebit_file *rerun(moebit_trace *trace, moebit_judge_step step, const char *input,
                          moebit_tensor value)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_file *inputs = moebit_alias(judge, trace->inputs[step]), *results = NULL;
    moebit_put_tensor(judge, inputs, input, value);
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    if (!moebit_recompute_step(&trace->run, inputs, results)) {
        moebit_file_close(results);
        results = NULL;
    }
    moebit_file_close(inputs);
    return results;
}

float *moebit_trace_with(moebit_trace *trace, moebit_judge_step step, const char *input,
                         moebit_tensor value, const char *output, moebit_pool *pool)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_file *results = rerun(trace, step, input, value);
    float *values =
        results ? moebit_widened(judge, pool, moebit_tensor_named(judge, results, output)).data
                : NULL;
    moebit_file_close(results);
    return values;
}

static moebit_tensor traced_sums(const moebit_trace *trace)
{
    return moebit_tensor_named(trace->result.judge, trace->inputs[MOEBIT_STEP_ACTIVATION], "gemm1");
}

static moebit_tensor with_random_signs(moebit_judge_state *judge, moebit_pool *pool,
                                       moebit_tensor x, moebit_random *random)
{
    moebit_tensor copy = moebit_new_tensor(judge, pool, x);
    size_t width = moebit_dtype_size(x.dtype), bytes = copy.data ? moebit_count_bytes(&x) : 0;
    uint8_t signs = x.dtype == MOEBIT_DTYPE_U8 ? 0x88 : 0x80;
    for (size_t i = 0; i < bytes; i++)
        ((uint8_t *)copy.data)[i] =
            ((const uint8_t *)x.data)[i] ^
            (i % width == width - 1 ? (uint8_t)moebit_random_bits(random) & signs : 0);
    return copy;
}

/* Each value becomes at least the mean of its half of the row, since few draws say little. */
static void raise_to_mean(float *variances, int64_t count, int64_t channels)
{
    for (float *half = variances; half < variances + count; half += channels) {
        double mean = 0;
        for (int64_t i = 0; i < channels; i++)
            mean += (double)half[i] / (double)channels;
        for (int64_t i = 0; i < channels; i++)
            half[i] = fmaxf(half[i], (float)mean);
    }
}

/* The error of a sum follows the sizes of its terms, however much they cancel. Tokens with random
 * signs show those sizes. */
static bool measure_terms(moebit_trace *trace)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_tensor sums = traced_sums(trace);
    moebit_tensor x = moebit_tensor_named(judge, trace->inputs[MOEBIT_STEP_GEMM1], "x");
    int64_t count = moebit_count_elements(&sums);
    float *variances = moebit_pool_take(judge, &trace->run.pool, count, sizeof(float));
    moebit_pool pool = {0};
    moebit_random random = {0};
    const float spread = trace->result.rounded_tokens ? ROUNDED_SUM_SPREAD : SUM_SPREAD;
    const float *last = NULL;
    for (int draw = 0; variances && draw < SIGN_DRAWS && (last || !draw); draw++) {
        const float *drawn =
            moebit_trace_with(trace, MOEBIT_STEP_GEMM1, "x",
                              with_random_signs(judge, &pool, x, &random), "out.gemm1", &pool);
        /* A difference has no bias in it, and twice the variance. */
        for (int64_t i = 0; drawn && last && i < count; i++) {
            float error = spread * (drawn[i] - last[i]);
            variances[i] += error * error / (2 * (SIGN_DRAWS - 1));
        }
        last = drawn;
    }
    moebit_pool_release(&pool);
    if (last)
        raise_to_mean(trace->sum_errors = variances, count, trace->channels);
    return last != NULL;
}

/* Adds the variance that the activation gets from gate (0) or from up (1). */
static bool carry_half(moebit_trace *trace, int64_t half)
{
    moebit_judge_state *judge = trace->result.judge;
    moebit_pool pool = {0};
    moebit_tensor sums = moebit_widened(judge, &pool, traced_sums(trace));
    moebit_tensor moved = moebit_widened(judge, &pool, sums);
    int64_t cols = moebit_tensor_cols(&sums), channels = trace->channels;
    const float *sides[2] = {0};
    for (int side = 0; moved.data && side < 2; side++) {
        for (int64_t i = 0; i < trace->routes * channels; i++) {
            int64_t at = i / channels * cols + half * channels + i % channels;
            float sum = ((const float *)sums.data)[at];
            float spread =
                hypotf(SUM_SPREAD * sum, trace->sum_errors ? sqrtf(trace->sum_errors[at]) : 0);
            ((float *)moved.data)[at] = sum + (side ? STRIDE : -STRIDE) * spread;
        }
        sides[side] = moebit_trace_with(trace, MOEBIT_STEP_ACTIVATION, "gemm1", moved,
                                        "out.activation", &pool);
    }
    bool done = sides[0] && sides[1];
    for (int64_t i = 0; done && i < trace->routes * channels; i++) {
        float ours = trace->activation[i];
        float furthest = fmaxf(fabsf(sides[0][i] - ours), fabsf(sides[1][i] - ours));
        trace->spread[i] = hypotf(trace->spread[i], furthest / STRIDE);
    }
    moebit_pool_release(&pool);
    return done;
}

static int64_t largest_of(const float *values, int64_t first, int64_t end)
{
    int64_t largest = first;
    for (int64_t i = first; i < end; i++)
        largest = fabsf(values[i]) > fabsf(values[largest]) ? i : largest;
    return largest;
}

static bool has_moving_block_scales(const moebit_trace *trace)
{
    return moebit_present(&trace->h.scale) && moebit_is_float(trace->h.scale.dtype) &&
           moebit_numerics_in_force(&trace->run.hypothesis.numerics, "scale_type") !=
               MOEBIT_SCALE_TYPE_UE8M0;
}

bool moebit_has_moving_scale(const moebit_trace *trace)
{
    return moebit_present(&trace->h.token_scale) || has_moving_block_scales(trace);
}

float moebit_scale_spread(const moebit_trace *trace, int64_t route, int64_t channel)
{
    if (!moebit_has_moving_scale(trace))
        return 0;
    int64_t block = has_moving_block_scales(trace) ? trace->h.block : trace->channels;
    int64_t row = route * trace->channels, first = channel - channel % block;
    int64_t at = largest_of(trace->activation, row + first,
                            row + moebit_least(first + block, trace->channels));
    return trace->activation[at] != 0 ? trace->spread[at] / fabsf(trace->activation[at]) : 0;
}

/* Moves a route's magnitudes by `level` spreads: all one way, or each its own. Under a per-token
 * scale the row's maximum stays, and the others move by its spread too. */
static void move_route(const moebit_trace *trace, int64_t route, float level, moebit_random *random,
                       float *moved)
{
    int64_t first = route * trace->channels, end = first + trace->channels;
    bool pinned = moebit_present(&trace->h.token_scale);
    int64_t top = largest_of(trace->activation, first, end);
    float shared = moebit_scale_spread(trace, route, 0);
    for (int64_t i = first; i < end; i++) {
        float ours = fabsf(trace->activation[i]), most = fabsf(trace->activation[top]);
        float size = ours + level * (random ? moebit_random_normal(random) : 1) *
                                hypotf(trace->spread[i], shared * ours);
        size = !pinned ? size : i == top ? most : fminf(size, most);
        moved[i] = copysignf(fmaxf(size, 0), trace->activation[i]);
    }
}

static void note_scales(moebit_trace *trace, const moebit_blocks *other, float distance)
{
    int64_t blocks = moebit_parts(trace->channels, trace->h.block);
    for (int64_t at = 0; at < trace->routes * blocks; at++) {
        int64_t route = at / blocks, channel = at % blocks * trace->h.block;
        float scale = moebit_block_scale(other, route, channel);
        if (trace->experts[route] < 0 || !(scale > 0) ||
            scale == moebit_block_scale(&trace->h, route, channel))
            continue;
        moebit_other_scale *known = trace->other_scales[at];
        known += known->scale != 0 && known->scale != scale;
        if (known->scale == 0)
            *known = (moebit_other_scale){scale, distance};
    }
}

/* Scattered draws are for recipes that choose a scale by all of a block's elements. */
static bool find_other_scales(moebit_trace *trace)
{
    moebit_judge_state *judge = trace->result.judge;
    if (!moebit_present(&trace->h.scale) || has_moving_block_scales(trace))
        return true;
    trace->other_scales = moebit_pool_take(
        judge, &trace->run.pool, trace->routes * moebit_parts(trace->channels, trace->h.block),
        sizeof *trace->other_scales);
    moebit_pool pool = {0};
    moebit_tensor moved = moebit_new_tensor(
        judge, &pool, moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, trace->routes, trace->channels));
    int draws = 2 * SCALE_LEVELS +
                (moebit_is_4over6(&trace->run.hypothesis.numerics, true) ? SCATTERED_DRAWS : 0);
    moebit_random random = {0};
    bool done = moved.data != NULL;
    for (int draw = 0; done && draw < draws; draw++) {
        bool scattered = draw >= 2 * SCALE_LEVELS;
        int steps = scattered ? 4 : draw / 2 + 1;
        float level = SCALE_LEVEL * (float)steps;
        for (int64_t route = 0; route < trace->routes; route++)
            if (trace->experts[route] >= 0)
                move_route(trace, route, draw % 2 ? level : -level, scattered ? &random : NULL,
                           moved.data);
        moebit_file *results = rerun(trace, MOEBIT_STEP_REQUANTIZE, "activation", moved);
        done = results != NULL;
        if (done) {
            moebit_blocks other =
                moebit_blocks_named(judge, results, "out.h", trace->h.format, trace->h.layout);
            note_scales(trace, &other, scattered ? SCALE_LEVEL : level - SCALE_LEVEL / 2);
        }
        moebit_file_close(results);
    }
    moebit_pool_release(&pool);
    return done;
}

static bool measure_spread(moebit_trace *trace)
{
    for (int64_t i = 0; i < trace->routes * trace->channels; i++)
        trace->spread[i] = ACTIVATION_SPREAD * fabsf(trace->activation[i]);
    if (trace->inputs[MOEBIT_STEP_ACTIVATION]) {
        moebit_tensor sums = traced_sums(trace);
        for (int64_t half = 0; half * trace->channels < moebit_tensor_cols(&sums); half++)
            if (!carry_half(trace, half))
                return false;
    }
    return find_other_scales(trace);
}

bool moebit_trace_layer(moebit_trace *trace, const moebit_stage_result *result,
                        const moebit_numerics *numerics, bool *focus)
{
    moebit_judge_state *judge = result->judge;
    *trace = (moebit_trace){{.steps = MOEBIT_EXPERTS, .before = record}, .result = *result};
    trace->result.focus = focus;
    trace->result.focused = true;
    if (!moebit_recompute(&trace->result, &(moebit_hypothesis){*numerics, &trace->recorder},
                          &trace->run) ||
        !trace->units)
        return false;
    moebit_format format =
        moebit_choice_key(result->inputs, "act_format", "format", MOEBIT_FORMAT_NONE);
    trace->h =
        moebit_blocks_named(judge, trace->run.results, "out.h", format, MOEBIT_SCALE_LAYOUT_LINEAR);
    trace->decoded = moebit_decoded(judge, &trace->run.pool, &trace->h).data;
    trace->spread =
        moebit_pool_take(judge, &trace->run.pool, trace->routes * trace->channels, sizeof(float));
    return trace->spread && (!trace->inputs[MOEBIT_STEP_GEMM1] || measure_terms(trace)) &&
           measure_spread(trace);
}

void moebit_trace_release(moebit_trace *trace)
{
    for (moebit_judge_step step = MOEBIT_STEP_ROUTE; step < MOEBIT_STEP_NORM; step++)
        moebit_file_close(trace->inputs[step]);
    moebit_recomputation_release(&trace->run);
}
