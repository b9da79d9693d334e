/* Trying the catalogue's faults, and ranking those that bring the result nearer. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"
#include "validate/judge/faults/guesses.h"
#include "validate/judge/screen.h"

#include <stdarg.h>
#include <stdio.h>

#define REFINED 3     /* the best, for which the numerics are searched again */
#define PROMISING 0.9 /* of the error is left, at most, before that */
#define EXPLAINS 0.7  /* and after it */
#define PART 0.5 /* and by a cause that is named as a part; zeros would leave a distance of 1 */
#define NEAR 0.1 /* a distance that other numerics may account for */
#define REPRODUCES 0.15
#define ROUNDINGS 0.005 /* the distance that is left of the right cause */
#define FAR_BEHIND 10
#define UNRELATED 0.08f /* a cosine */
#define GROSS 0.4f      /* the least distance of a row that is spoilt altogether */
#define ATOMIC_NOISE 0.01f
#define UNAMBIGUOUS 128    /* elements; in fewer, several faults may give the same values */
#define SAME_DISTANCE 0.98 /* an earlier row of the catalogue wins a tie */

/* Models that say what the result is come before those that fit it. */
static const moebit_fault_model *const catalogue[] = {
    moebit_scale_faults,         moebit_quantizer_faults,
    moebit_layout_faults,        moebit_routing_faults,
    moebit_router_faults,        moebit_function_faults,
    moebit_rank_faults,          moebit_block_scale_faults,
    moebit_kernel_layout_faults, moebit_unloaded_faults,
    moebit_marlin_faults,        moebit_stream_k_faults,
    moebit_gemm_faults,          moebit_shared_faults,
    moebit_buffer_faults,        NULL,
};

typedef struct candidate {
    moebit_hypothesis hypothesis;
    double distance;
    bool circumstantial;
    moebit_fault_note note;
    const moebit_fault_model *twin; /* another form of the fault, which gives the same result */
} candidate;

typedef struct ranking {
    candidate best[MOEBIT_MAX_CAUSES + 1]; /* one for each id */
    int count;
} ranking;

void moebit_note(const moebit_recomputation *run, const char *format, ...)
{
    moebit_fault_note *note = run->result->note;
    va_list values;
    va_start(values, format);
    if (note)
        vsnprintf(note->description, sizeof note->description, format, values);
    va_end(values);
}

/* A scale that is left out and one that is inverted may both saturate all of h. */
static bool are_twins(const candidate *a, const candidate *b)
{
    const moebit_fault_model *first = a->hypothesis.model, *second = b->hypothesis.model;
    return a->distance == b->distance && !a->circumstantial && first->steps == second->steps &&
           first->before && first->before == second->before && !*a->note.description &&
           strcmp(first->description, second->description) != 0;
}

static void rank(ranking *list, candidate fresh)
{
    int at = 0;
    while (at < list->count &&
           strcmp(list->best[at].hypothesis.model->id, fresh.hypothesis.model->id) != 0)
        at++;
    if (at < list->count && !list->best[at].twin && are_twins(&list->best[at], &fresh))
        list->best[at].twin = fresh.hypothesis.model;
    if (at < list->count && !(fresh.distance < SAME_DISTANCE * list->best[at].distance))
        return;
    if (at == list->count && list->count < MOEBIT_MAX_CAUSES)
        list->count++;
    for (; at > 0 && fresh.distance < SAME_DISTANCE * list->best[at - 1].distance; at--)
        list->best[at] = list->best[at - 1];
    list->best[at] = fresh;
}

/* The first of the model's steps that the stage result has, or MOEBIT_STEP_OTHER. */
static moebit_judge_step first_step(const moebit_stage_result *result,
                                    const moebit_fault_model *model)
{
    for (moebit_judge_step step = result->first; step <= result->last; step++)
        if (model->steps & MOEBIT_BIT(step))
            return step;
    return MOEBIT_STEP_OTHER;
}

static bool is_costly(const moebit_fault_model *model)
{
    return model->traits & MOEBIT_FAULT_COSTLY;
}

/* In a large layer, a model must first bring the worst token nearer, which is cheaper to try. */
typedef struct worst_token {
    moebit_stage_result result; /* not focused if nothing is tried on it */
    double baseline;
    moebit_screen screen;
} worst_token;

static void open_worst(worst_token *worst, const moebit_stage_result *result,
                       const moebit_assessment *assessment, const moebit_hypothesis *start)
{
    moebit_judge_state *judge = result->judge;
    *worst = (worst_token){.result = *result};
    bool *focus = moebit_pool_take(judge, &judge->pool, result->tokens, sizeof(bool));
    worst->result.focus = focus;
    worst->result.focused =
        focus && (moebit_is_large(result) || (result->focused && assessment->wrong_rows > 0));
    if (!worst->result.focused)
        return;
    focus[moebit_token_of(result, moebit_worst_row(result, result->row_errors))] = true;
    worst->baseline = moebit_score_of(&worst->result, &assessment->nearest).distance;
    moebit_screen_open(&worst->screen, &worst->result, start);
}

/* Zeros would leave a distance of 1, and so say nothing. */
static bool is_nearer(double distance, double limit, double baseline)
{
    return distance < limit * fmin(baseline, 1);
}

static bool helps(const worst_token *worst, const moebit_hypothesis *hypothesis, double limit)
{
    if (!worst->result.focused)
        return true;
    const moebit_fault_model *model = hypothesis->model;
    /* The trial is for models that change every route alike, as those of weights and sums do. */
    bool of_sums = is_costly(model) && !(model->steps & ~MOEBIT_GEMMS);
    if (!(model->steps & MOEBIT_AT(ROUTE))) {
        moebit_trial trial = moebit_screen_try(&worst->screen, hypothesis, limit);
        if ((trial.costly || (of_sums && trial.applies)) && !trial.promising &&
            (trial.changes || !trial.applies))
            return false;
    }
    return is_nearer(moebit_score_of(&worst->result, hypothesis).distance, limit, worst->baseline);
}

/* The traits of the models that the result's looks rule out. In a large layer, each one that edits
 * weights costs as much as packing them. */
static uint32_t excluded_traits(const moebit_stage_result *result)
{
    bool gross = false, related = !result->focused && !moebit_is_large(result);
    for (int64_t row = 0; row < result->rows; row++) {
        moebit_row_error error = result->row_errors[row];
        gross |= error.distance >= GROSS;
        related |= error.nonfinite || error.slope == 0 || error.octaves > 1 ||
                   (error.distance > 0 && error.slope > UNRELATED * exp2f(error.octaves));
    }
    return (gross ? 0 : MOEBIT_FAULT_GROSS) | (related ? 0 : MOEBIT_FAULT_RESCALES);
}

static void try_models(const moebit_stage_result *result, const worst_token *worst,
                       moebit_hypothesis hypothesis, bool costly, double baseline, ranking *list)
{
    /* Two sources of noise hide each other, so a small error may not shrink at once, unless the
     * rows are long enough to show a slight gain. */
    double limit = costly && baseline < NEAR && !worst->screen.terms ? 1 / PROMISING : PROMISING;
    bool one_will_do = result->rows * result->cols >= UNAMBIGUOUS;
    uint32_t excluded = excluded_traits(result);
    for (size_t i = 0; catalogue[i] && !(one_will_do && list->count && list->best[0].distance == 0);
         i++)
        for (hypothesis.model = catalogue[i]; hypothesis.model->id; hypothesis.model++) {
            if (is_costly(hypothesis.model) != costly || hypothesis.model->traits & excluded ||
                first_step(result, hypothesis.model) == MOEBIT_STEP_OTHER ||
                !helps(worst, &hypothesis, limit))
                continue;
            moebit_fault_note note = {0};
            moebit_stage_result noted = *result;
            noted.note = &note;
            moebit_hypothesis_score score = moebit_score_of(&noted, &hypothesis);
            if (is_nearer(score.distance, limit, baseline))
                rank(list,
                     (candidate){hypothesis, score.distance, score.circumstantial, note, NULL});
        }
}

/* In a large layer, a model that reproduces the result is near enough, and one that leaves most of
 * the error must gain from the right roundings. */
static bool is_worth_refining(const worst_token *worst, candidate *at, double baseline)
{
    if (!worst->screen.terms)
        return true;
    if (at->distance < PART * baseline)
        return at->distance > REPRODUCES * baseline;
    /* Another quantizer takes some of any fault's flips away. */
    return !(at->hypothesis.model->traits & MOEBIT_FAULT_FLIPS_CODES) &&
           moebit_find_roundings(&worst->result, &at->hypothesis);
}

static void refine(const moebit_stage_result *result, const worst_token *worst, bool costly,
                   double baseline, ranking *list)
{
    ranking refined = {0};
    for (int i = 0; i < list->count; i++) {
        candidate at = list->best[i];
        bool near = i == 0 || at.distance < fmin(NEAR, 2 * list->best[0].distance);
        /* A fit is as near as it gets already. */
        bool fitted = at.hypothesis.model->traits & MOEBIT_FAULT_FITTED;
        if (i < REFINED && near && !fitted && is_costly(at.hypothesis.model) == costly &&
            is_worth_refining(worst, &at, baseline)) {
            moebit_hypothesis_score score = moebit_find_nearest(result, &at.hypothesis, true);
            at.distance = score.distance;
            at.circumstantial = score.circumstantial;
        }
        rank(&refined, at.distance < list->best[i].distance ? at : list->best[i]);
    }
    *list = refined;
}

static bool reproduces(double distance, double baseline, const moebit_assessment *assessment)
{
    return distance <= REPRODUCES * baseline ||
           (distance <= assessment->noise && distance <= EXPLAINS * baseline);
}

/* Between ranks, the partial sums have the last bits of atomics already. What is left to see is
 * that the terms were rounded one by one, but not added in fp32. */
static bool rounds_each_term(const moebit_assessment *assessment)
{
    int nearest = moebit_numerics_in_force(&assessment->nearest.numerics, "combine");
    return moebit_numerics_in_force(&assessment->stated, "combine") == MOEBIT_COMBINE_ORDERED &&
           (nearest == MOEBIT_COMBINE_ATOMIC ||
            (nearest == MOEBIT_COMBINE_ROUNDED && assessment->worst > 0 &&
             assessment->worst < ATOMIC_NOISE));
}

/* Puts a cause first that the last bits give away, although noise may hide it from its model. */
static int lead_with(moebit_cause lead, moebit_cause causes[MOEBIT_MAX_CAUSES], int count)
{
    int at = 0;
    while (at < count && strcmp(causes[at].id, lead.id) != 0)
        at++;
    lead.distance = at < count ? causes[at].distance : lead.distance;
    count += at == count && count < MOEBIT_MAX_CAUSES;
    for (at = (int)moebit_least(at, count - 1); at > 0; at--)
        causes[at] = causes[at - 1];
    causes[0] = lead;
    return count;
}

/* The models change one step at a time, so each scale has to be applied in the step that it belongs
 * to. That moves only last bits, unless the result starts or ends between those steps. */
static moebit_numerics unfolded(const moebit_stage_result *result, moebit_numerics numerics)
{
    if (!result->judge->layer || result->first > MOEBIT_STEP_GEMM1 ||
        result->last < MOEBIT_STEP_GEMM2)
        return numerics;
    if (moebit_numerics_in_force(&numerics, "scale_folding") != MOEBIT_SCALE_FOLDING_REAL)
        numerics.scale_folding = MOEBIT_SCALE_FOLDING_REAL;
    return numerics;
}

static ranking rank_models(const moebit_stage_result *result, const moebit_assessment *assessment,
                           double baseline)
{
    /* Beside a fault, the nearest variant is a matter of chance unless it explains much. */
    moebit_hypothesis start = {.numerics = assessment->stated};
    if (baseline < EXPLAINS * moebit_score_of(result, &start).distance)
        start = assessment->nearest;
    start.numerics = unfolded(result, start.numerics);

    worst_token worst;
    open_worst(&worst, result, assessment, &start);
    ranking list = {0};
    for (int costly = 0; costly < 2 && baseline > 0; costly++) {
        if (list.count && !list.best[0].circumstantial &&
            reproduces(list.best[0].distance, baseline, assessment))
            break;
        try_models(result, &worst, start, costly, baseline, &list);
        refine(result, &worst, costly, baseline, &list);
    }
    moebit_screen_close(&worst.screen);
    return list;
}

static const char *describe(moebit_judge_state *judge, const candidate *found)
{
    const char *own = found->hypothesis.model->description;
    if (*found->note.description)
        return moebit_report_text(judge, "%s", found->note.description);
    return found->twin ? moebit_report_text(judge, "%s, or %s", own, found->twin->description)
                       : own;
}

/* Leaves out what would mislead: a part of the error that a fit or one of many forms accounts for
 * by chance, and anything far behind a cause that reproduces the result. */
static int name_causes(const moebit_stage_result *result, const moebit_assessment *assessment,
                       const ranking *list, double baseline, moebit_cause *causes,
                       uint32_t *first_traits)
{
    /* Many faults make every row NaN, so then no guess is better than another. */
    bool some_right = assessment->wrong_rows < result->rows;
    int count = 0;
    for (const candidate *at = list->best; at < list->best + list->count; at++) {
        const moebit_fault_model *model = at->hypothesis.model;
        bool whole = reproduces(at->distance, baseline, assessment);
        /* A fit of lost or foreign terms says what happened, and a guess may still say why. */
        bool outdone = at->circumstantial && !(*first_traits & MOEBIT_FAULT_COSTLY) && count > 0 &&
                       at->distance > 1.5 * causes[0].distance &&
                       (some_right || causes[0].reproduces);
        outdone |= count > 0 && causes[0].reproduces && !at->circumstantial &&
                   at->distance > FAR_BEHIND * fmax(causes[0].distance, ROUNDINGS);
        bool behind = count > 0 && reproduces(causes[0].distance, baseline, assessment) &&
                      (!whole || outdone);
        bool part = at->distance < PART * fmin(baseline, 1) &&
                    !(model->traits & (MOEBIT_FAULT_WHOLE | MOEBIT_FAULT_FITTED));
        /* Other routes account for a part of any error in a lone token. */
        bool unfounded = result->tokens == 1 && model->steps & MOEBIT_AT(ROUTE) &&
                         (at->circumstantial || !whole);
        if (behind || unfounded || !(whole || part))
            continue;
        *first_traits = count ? *first_traits : model->traits;
        /* Many faults leave nothing but zeros. */
        bool circumstantial = at->circumstantial || moebit_stored_zeros(result, 0, result->rows);
        causes[count++] = (moebit_cause){
            at->note.id ? at->note.id : model->id,
            at->note.stage ? at->note.stage : moebit_step_name(first_step(result, model)),
            describe(result->judge, at),
            at->distance,
            whole && !circumstantial,
            circumstantial};
    }
    return count;
}

int moebit_find_causes(moebit_stage_result *result, const moebit_assessment *assessment, bool exact,
                       moebit_cause causes[MOEBIT_MAX_CAUSES], uint32_t *first_traits)
{
    result->judge->task = "trying the catalogue's faults";
    result->row_errors = assessment->row_errors;
    *first_traits = 0;
    if (result->judge->layer && assessment->wrong_rows > 0 && result->last > MOEBIT_STEP_ROUTE &&
        moebit_stored_zeros(result, 0, result->rows))
        return moebit_guess_at_zeros(result, causes);
    moebit_focus_on(result, assessment->row_errors);
    double baseline = moebit_score_of(result, &assessment->nearest).distance;
    ranking list = rank_models(result, assessment, baseline);
    int count = name_causes(result, assessment, &list, baseline, causes, first_traits);
    result->focused = false;
    if (count == 0 && !*assessment->pattern)
        count = moebit_guess_at_foreign_values(result, assessment, causes);
    if ((count == 0 || !causes[0].reproduces) && assessment->strict && !*assessment->pattern) {
        moebit_cause guess;
        if (moebit_guess_at_stream_k(result, assessment, &guess))
            count = lead_with(guess, causes, count);
    }
    uint32_t last_bits_traits = 0;
    moebit_cause last_bits = {.stage = moebit_step_name(MOEBIT_STEP_FINALIZE),
                              .distance = baseline,
                              .reproduces = assessment->wrong_rows == 0};
    if (assessment->truncated) {
        last_bits.id = "G4";
        last_bits.description = "the output is truncated to BF16";
    } else if (exact && last_bits.reproduces && result->last == MOEBIT_STEP_FINALIZE &&
               (rounds_each_term(assessment) || moebit_is_summed_in_bf16(result, assessment))) {
        last_bits.id = "D4";
        last_bits_traits = MOEBIT_FAULT_CONCLUSIVE;
        last_bits.description = "terms are added in BF16, as atomics do in the order of arrival";
    }
    if (last_bits.id && !(count > 0 && causes[0].reproduces && !last_bits.reproduces)) {
        count = lead_with(last_bits, causes, count);
        *first_traits = last_bits_traits;
    }
    return count;
}
