/* The error of the whole is carried back to each part in turn, and the flips that are found there
 * are carried forward again. Each part then sees less of the other's. */
#include "validate/judge/flips/parts.h"

#include "common/jobs/finalize.h"
#include "validate/judge/flips/flips.h"

#include <string.h>

#define LOOKS 3 /* at each part; the last is thorough */
#define NORM_ROUNDINGS 0.0035
#define PROJECTION_ROUNDINGS 0.0045
#define MOST_OF_FP8_TIES 2.0f /* times what is allowed */
#define PEAK 9.0f             /* the largest of many errors of unequal sizes, against their RMS */

typedef struct part {
    moebit_stage_result result; /* its stored values are what the whole's error suggests */
    moebit_assessment assessment;
    moebit_weights *prepared;
    moebit_row_map map; /* to the sum of the parts */
    bool has_flips;
} part;

struct moebit_assembly {
    const moebit_stage_result *result;
    moebit_assessment *assessment;
    part parts[2];
    int count;
    moebit_row_map norm; /* from the sum to the result, which may be the same */
    float *sum, *error;  /* of one row */
    float *change;       /* of one row of a part */
};

bool moebit_has_parts(const moebit_stage_result *result)
{
    return result->judge->layer && result->last == MOEBIT_STEP_FINALIZE &&
           (strcmp(result->name, "out.norm") == 0 ||
            moebit_file_find(result->inputs, "latent_w2") ||
            moebit_file_find(result->inputs, "shared_w13"));
}

/* The shared expert has weights of its own. A second call gives the judge its own back. */
static void exchange_weights(moebit_assembly *whole, part *of)
{
    moebit_judge_state *judge = whole->result->judge;
    if (of == whole->parts)
        return;
    moebit_weights *other = judge->prepared;
    judge->prepared = of->prepared;
    of->prepared = other;
}

static moebit_tensor computed(const moebit_stage_result *like, moebit_file *inputs,
                              const char *name, const moebit_numerics *numerics)
{
    moebit_judge_state *judge = like->judge;
    moebit_stage_result result = *like;
    result.inputs = inputs;
    result.name = name;
    result.actual = (moebit_tensor){0};
    moebit_recomputation run;
    moebit_tensor values = {0};
    if (moebit_recompute(&result, &(moebit_hypothesis){.numerics = *numerics}, &run))
        values = moebit_widened(judge, &judge->pool, run.values);
    moebit_recomputation_release(&run);
    return values;
}

static bool open_part(moebit_assembly *whole, moebit_file *inputs, moebit_judge_step first,
                      const moebit_numerics *numerics)
{
    moebit_judge_state *judge = whole->result->judge;
    moebit_pool *pool = &judge->pool;
    part *of = &whole->parts[whole->count++];
    moebit_stage_result *result = &of->result;
    *result = *whole->result;
    result->inputs = inputs;
    result->name = "out.y";
    result->first = first;
    exchange_weights(whole, of);
    moebit_tensor ours = computed(result, inputs, result->name, numerics);
    exchange_weights(whole, of);
    result->actual = moebit_widened(judge, pool, ours);
    result->cols = moebit_tensor_cols(&ours);
    of->has_flips = first <= MOEBIT_STEP_REQUANTIZE;
    of->map = (moebit_row_map){result->cols, whole->result->cols, .source = ours.data};
    of->assessment = (moebit_assessment){
        .stated = of == whole->parts ? whole->assessment->stated : *numerics,
        .nearest = {.numerics = *numerics},
        .expected = ours,
        .explained = moebit_widened(judge, pool, ours),
        .left = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_row_error)),
        .allowances = moebit_pool_take(judge, pool, result->rows, sizeof(moebit_allowance))};
    return ours.data && moebit_judge_ok(judge) &&
           (!of->has_flips || moebit_has_plain_flips(result, numerics));
}

static float *gains_of(const moebit_stage_result *result, const char *name, float center)
{
    moebit_judge_state *judge = result->judge;
    moebit_tensor gains =
        moebit_widened(judge, &judge->pool, moebit_tensor_named(judge, result->inputs, name));
    for (int64_t i = 0; gains.data && i < moebit_count_elements(&gains); i++)
        ((float *)gains.data)[i] += center;
    return gains.data;
}

/* A quantizer before the projection would bury the experts' flips under its own. */
static bool open_projection(const moebit_stage_result *result, part *routed)
{
    moebit_judge_state *judge = result->judge;
    moebit_row_map *map = &routed->map;
    moebit_file *latent = moebit_case_of_part(judge, result->inputs, "latent");
    if (moebit_judge_ok(judge) &&
        !moebit_is_quantized(moebit_choice_key(latent, "act_format", "format", 0)))
        map->matrix = moebit_read_w2(judge, latent, map->to, map->from);
    moebit_file_close(latent);
    map->gains = gains_of(result, "latent_out_norm_weight", 0);
    map->normalizes = map->gains != NULL;
    routed->result.rounded_tokens = result->first <= MOEBIT_STEP_QUANTIZE;
    return map->matrix != NULL;
}

/* Every factor is fitted to the library's own results, so that no scale is restated here. */
static bool open_parts(moebit_assembly *whole)
{
    const moebit_stage_result *result = whole->result;
    moebit_judge_state *judge = result->judge;
    moebit_numerics numerics = whole->assessment->nearest.numerics;
    part *routed = whole->parts;
    if (!open_part(whole, moebit_case_of_routed_sum(result, &numerics), result->first, &numerics))
        return false;
    const float *term = routed->map.source;
    if (moebit_file_find(result->inputs, "latent_w2")) {
        if (!open_projection(result, routed))
            return false;
        moebit_file *alone = moebit_case_without_additions(result);
        term = computed(result, alone, "out.y", &numerics).data;
        moebit_file_close(alone);
    }
    if (!moebit_map_fit(judge, &routed->map, term, result->rows))
        return false;
    if (!moebit_file_find(result->inputs, "shared_w13"))
        return routed->has_flips;
    float *rest = computed(result, result->inputs, "out.y", &numerics).data;
    for (int64_t at = 0; rest && term && at < result->rows * result->cols; at++)
        rest[at] -= term[at];
    moebit_file *shared = moebit_case_of_shared(result, &numerics);
    return open_part(whole, shared, MOEBIT_STEP_QUANTIZE, &numerics) &&
           moebit_map_fit(judge, &whole->parts[1].map, rest, result->rows);
}

static bool open_norm(moebit_assembly *whole)
{
    const moebit_stage_result *result = whole->result;
    const float *expected = whole->assessment->expected.data;
    moebit_row_map *map = &whole->norm;
    *map = (moebit_row_map){result->cols, result->cols, .source = expected};
    if (strcmp(result->name, "out.norm") == 0) {
        const char *name = moebit_file_find(result->inputs, "residual") ? "out.residual" : "out.y";
        map->source =
            computed(result, result->inputs, name, &whole->assessment->nearest.numerics).data;
        map->gains =
            gains_of(result, "norm_weight", moebit_number_key(result->inputs, "gain_center", 0));
        map->normalizes = true;
    }
    return moebit_map_fit(result->judge, map, expected, result->rows);
}

/* Ranks may quantize otherwise than the one rank that is traced. */
static bool one_rank_will_do(const moebit_assembly *whole)
{
    const moebit_stage_result *result = whole->result;
    const float *ours =
        computed(result, result->inputs, result->name, &whole->assessment->nearest.numerics).data;
    for (int64_t row = 0; ours && row < result->rows; row++)
        if (moebit_measure_row(result, ours, whole->assessment->expected.data, row).distance >
            MOEBIT_ROUNDINGS)
            return false;
    return ours != NULL;
}

moebit_assembly *moebit_assembly_open(const moebit_stage_result *result,
                                      moebit_assessment *assessment)
{
    moebit_judge_state *judge = result->judge;
    moebit_assembly *whole = moebit_pool_take(judge, &judge->pool, 1, sizeof *whole);
    if (!whole || !moebit_finalize_gives_sum(
                      moebit_choice_key(result->inputs, "finalize_variant", "finalize_variant", 0)))
        return NULL;
    *whole = (moebit_assembly){result, assessment, .count = 0};
    const moebit_file *split = judge->split;
    bool done = !split || !moebit_flag_key(split, "fp8_combine", false);
    judge->split = NULL;
    done = done && (!split || one_rank_will_do(whole)) && open_parts(whole) && open_norm(whole);
    judge->split = split;
    const int64_t widest = moebit_most(result->cols, whole->parts->result.cols);
    whole->sum = moebit_pool_take(judge, &judge->pool, result->cols, sizeof(float));
    whole->error = moebit_pool_take(judge, &judge->pool, result->cols, sizeof(float));
    whole->change = moebit_pool_take(judge, &judge->pool, widest, sizeof(float));
    if (done && whole->change)
        return whole;
    moebit_assembly_close(whole);
    return NULL;
}

void moebit_assembly_close(moebit_assembly *whole)
{
    for (int i = 0; whole && i < whole->count; i++) {
        moebit_file_close(whole->parts[i].result.inputs);
        moebit_weights_destroy(whole->result->judge->context, whole->parts[i].prepared);
    }
}

/* Gives the part the stored row that would account for all that is left of the whole's error. */
static void carry_back(moebit_assembly *whole, part *of, int64_t row)
{
    const int64_t cols = whole->result->cols, own = of->result.cols;
    const float *actual = whole->result->actual.data;
    const float *explained = whole->assessment->explained.data;
    for (int64_t col = 0, at = row * cols; col < cols; col++, at++)
        whole->error[col] = isfinite(actual[at] - explained[at]) ? actual[at] - explained[at] : 0;
    moebit_map_pull(&whole->norm, row, whole->error, whole->sum);
    moebit_map_pull(&of->map, row, whole->sum, whole->change);
    for (int64_t col = 0, at = row * own; col < own; col++, at++)
        ((float *)of->result.actual.data)[at] =
            ((const float *)of->assessment.explained.data)[at] + whole->change[col];
}

static void carry_forward(moebit_assembly *whole, int64_t row)
{
    const int64_t cols = whole->result->cols;
    memset(whole->sum, 0, (size_t)cols * sizeof(float));
    for (const part *of = whole->parts; of < whole->parts + whole->count; of++) {
        for (int64_t col = 0, at = row * of->result.cols; col < of->result.cols; col++, at++) {
            float change = ((const float *)of->assessment.explained.data)[at] - of->map.source[at];
            whole->change[col] = isfinite(change) ? change : 0;
        }
        moebit_map_push(&of->map, row, whole->change, whole->sum);
    }
    float *explained = (float *)whole->assessment->explained.data + row * cols;
    memcpy(explained, (const float *)whole->assessment->expected.data + row * cols,
           (size_t)cols * sizeof(float));
    moebit_map_push(&whole->norm, row, whole->sum, explained);
}

/* Each part may leave what it could on its own, by its share of the row. */
static void allow(moebit_assembly *whole, int64_t row)
{
    const moebit_stage_result *result = whole->result;
    moebit_assessment *assessment = whole->assessment;
    const float *sum = whole->norm.source + row * result->cols;
    const double size = sqrtf(moebit_dot_floats(sum, sum, result->cols));
    moebit_allowance all = {.examined = true};
    double variance = whole->norm.normalizes ? pow(NORM_ROUNDINGS, 2) : 0, shares = 0;
    for (const part *of = whole->parts; of < whole->parts + whole->count; of++) {
        const moebit_allowance *own = &of->assessment.allowances[row];
        const double share = size > 0 ? moebit_map_size(&of->map, row) / size : 1;
        const double distance = own->examined ? own->distance : MOEBIT_ROUNDINGS;
        variance += pow(share * hypot(distance, of->map.matrix ? PROJECTION_ROUNDINGS : 0), 2);
        shares += share * share;
        all.lumps = hypotf(all.lumps, (float)share * own->lumps);
        all.flipped = hypotf(all.flipped, (float)share * own->flipped);
        all.unseen = hypotf(all.unseen, (float)share * own->unseen);
        all.cost = fmaxf(all.cost, own->cost);
        all.flips += own->flips;
        all.crowded |= own->crowded;
    }
    all.distance = (float)sqrt(variance + fmax(1 - shares, 0) * pow(MOEBIT_ROUNDINGS, 2));
    const moebit_row_error left = assessment->left[row] =
        moebit_measure_row(result, assessment->explained.data, result->actual.data, row);
    all.excess = fmaxf(all.cost, left.distance / all.distance);
    all.peaked = left.peak > PEAK * all.distance;
    assessment->allowances[row] = all;
}

static bool look_at(moebit_assembly *whole, part *of, const moebit_ranked_row *rows, int64_t count,
                    bool thorough)
{
    for (int64_t i = 0; i < count; i++)
        carry_back(whole, of, rows[i].row);
    exchange_weights(whole, of);
    bool done = moebit_explain_part(&of->result, &of->assessment, rows, count, thorough);
    exchange_weights(whole, of);
    for (int64_t i = 0; done && i < count; i++)
        carry_forward(whole, rows[i].row);
    return done;
}

/* The near-ties of latent tokens are settled amiss in about one token of thirty, which in FP8
 * leaves little. They are no excuse for more than that. */
static void limit_doubts(moebit_assembly *whole, const moebit_ranked_row *failing, int64_t count,
                         int64_t examined)
{
    const bool fp4 =
        moebit_is_fp4(moebit_choice_key(whole->result->inputs, "act_format", "format", 0));
    for (const moebit_ranked_row *at = failing; at < failing + count; at++) {
        moebit_allowance *allowed = &whole->assessment->allowances[at->row];
        if (count > 2 + examined / 5 || (!fp4 && allowed->excess > MOST_OF_FP8_TIES))
            allowed->crowded = false;
    }
}

bool moebit_assembly_explain(moebit_assembly *whole, const moebit_ranked_row *rows, int64_t count)
{
    moebit_judge_state *judge = whole->result->judge;
    moebit_assessment *assessment = whole->assessment;
    moebit_ranked_row *failing = moebit_pool_take(judge, &judge->pool, count, sizeof *failing);
    if (!failing)
        return false;
    memcpy(failing, rows, (size_t)count * sizeof *rows);
    const moebit_file *split = judge->split;
    judge->split = NULL;
    const int64_t given = count;
    bool done = true;
    for (int look = whole->count == 1; done && count > 0 && look < LOOKS; look++) {
        for (part *of = whole->parts; done && of < whole->parts + whole->count; of++)
            done = !of->has_flips || look_at(whole, of, failing, count, look + 1 == LOOKS);
        int64_t kept = 0;
        for (int64_t i = 0; done && i < count; i++) {
            allow(whole, failing[i].row);
            if (!moebit_is_within(&assessment->allowances[failing[i].row]))
                failing[kept++] = failing[i];
        }
        count = kept;
    }
    judge->split = split;
    if (whole->parts->result.rounded_tokens)
        limit_doubts(whole, failing, count, given);
    if (done && count > 0 && !*assessment->origin)
        memcpy(assessment->origin, whole->parts->assessment.origin, sizeof assessment->origin);
    return done;
}
