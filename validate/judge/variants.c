/* The search for the legitimate variant nearest to a stored result. */
#include "common/numerics/recipe_nvfp4.h"
#include "validate/judge/assessment.h"
#include "validate/judge/screen.h"

#include "common/options/activations.h"

#include <math.h>
#include <string.h>

#define PASSES 3
#define REMEMBERED 256
#define PROGRESS 0.98     /* a smaller gain is chance */
#define TELLING 0.7       /* and a choice that gains less is not worth naming */
#define UNRELATED 0.7     /* a mean root distance at which nearer means nothing */
#define HOPELESS 0.35     /* one that no rounding accounts for */
#define LAST_BITS 0.05    /* one that leaves no flipped codes */
#define NEARLY 0.15       /* and one that the order of a sum may */
#define OTHER_EXPERT 0.25 /* and the least that another choice of experts gives */

typedef struct search {
    const moebit_stage_result *result;
    moebit_hypothesis *best;
    moebit_hypothesis_score score;
    moebit_numerics *tried; /* spelt out; room for REMEMBERED, or NULL */
    int tried_count;
    bool large;
    moebit_screen screen;
    bool screening; /* the screen is open, and on the best */
} search;

/* The best only gets better, so numerics that were tried once need no second try. */
static bool is_new(search *state, moebit_numerics numerics)
{
    const moebit_numerics given = numerics;
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++)
        moebit_numerics_set(&numerics, key, moebit_numerics_in_force(&given, key));
    for (int i = 0; i < state->tried_count; i++)
        if (memcmp(&numerics, &state->tried[i], sizeof numerics) == 0)
            return false;
    if (state->tried && state->tried_count < REMEMBERED)
        state->tried[state->tried_count++] = numerics;
    return true;
}

bool moebit_is_4over6(const moebit_numerics *numerics, bool of_intermediate)
{
    int own = of_intermediate ? moebit_numerics_get(numerics, "requantize_recipe") : 0;
    return moebit_nvfp4_is_4over6(
        (moebit_recipe)(own ? own : moebit_numerics_in_force(numerics, "recipe")));
}

/* Whether an option makes another format, or says what is computed and not how it is rounded. */
static bool defines_the_layer(const moebit_option *option)
{
    return option->search == MOEBIT_SEARCH_HELD || strcmp(option->key, "scale_type") == 0 ||
           strcmp(option->key, "scale_max") == 0;
}

/* The value that the case holds an option to, or 0. */
static int held_value(const moebit_judge_state *judge, const moebit_option *option)
{
    return defines_the_layer(option) ? moebit_numerics_in_force(&judge->stated, option->key)
                                     : moebit_numerics_get(&judge->stated, option->key);
}

static bool keeps_what_is_stated(const moebit_judge_state *judge, const moebit_numerics *numerics)
{
    FOR_EACH_OPTION (option) {
        int value = held_value(judge, option);
        if (value && moebit_numerics_in_force(numerics, option->key) != value)
            return false;
    }
    return moebit_is_4over6(numerics, false) == moebit_is_4over6(&judge->stated, false) &&
           moebit_is_4over6(numerics, true) == moebit_is_4over6(&judge->stated, true);
}

/* Puts back what the case holds. */
static moebit_numerics as_stated(const moebit_judge_state *judge, moebit_numerics numerics)
{
    FOR_EACH_OPTION (option) {
        int value = held_value(judge, option);
        if (value && (moebit_numerics_get(&judge->stated, option->key) ||
                      moebit_numerics_in_force(&numerics, option->key) != value))
            moebit_numerics_set(&numerics, option->key, value);
    }
    return numerics;
}

bool moebit_preset_as_stated(const moebit_judge_state *judge, moebit_preset preset,
                             moebit_numerics *numerics)
{
    *numerics = as_stated(judge, (moebit_numerics){.size = sizeof *numerics, .preset = preset});
    return keeps_what_is_stated(judge, numerics);
}

static bool has_format(const moebit_stage_result *result, const char *key, moebit_format format)
{
    return moebit_choice_key(result->inputs, key, "format", MOEBIT_FORMAT_NONE) == (int)format;
}

static bool quantizes_sums(const moebit_numerics *numerics)
{
    return moebit_numerics_in_force(numerics, "gemm1_out") == MOEBIT_GEMM1_OUT_FP8_BLOCK;
}

/* Only a kernel for block FP8 has a reason to lose so much. */
static bool loses_precision(const moebit_stage_result *result, const moebit_numerics *numerics)
{
    return quantizes_sums(numerics) && !quantizes_sums(&result->judge->stated) &&
           !has_format(result, "act_format", MOEBIT_FORMAT_FP8_BLOCK);
}

/* Chance must bring in neither a kernel that has no such layer, nor one more quantizer, which
 * widens what passes, nor a tensor core's model, which makes the rest of a large search slow. */
static double least_progress(const search *state, const moebit_numerics *numerics)
{
    const moebit_numerics *best = &state->best->numerics;
    bool foreign =
        numerics->preset != best->preset && !moebit_preset_suits(state->result, numerics->preset);
    if (foreign || (quantizes_sums(numerics) && !quantizes_sums(best)))
        return TELLING;
    int model = moebit_numerics_in_force(numerics, "accumulate");
    return state->large && model != MOEBIT_ACCUMULATE_EXACT &&
                   model != moebit_numerics_in_force(best, "accumulate")
               ? TELLING
               : PROGRESS;
}

static bool route_alike(const moebit_numerics *a, const moebit_numerics *b)
{
    FOR_EACH_OPTION (option)
        if (option->steps & MOEBIT_AT(ROUTE) &&
            moebit_numerics_in_force(a, option->key) != moebit_numerics_in_force(b, option->key))
            return false;
    return true;
}

/* While many codes differ, a choice that matters shows in every route. */
static bool is_worth_computing(search *state, const moebit_hypothesis *candidate)
{
    bool reroutes = state->result->first == MOEBIT_STEP_ROUTE && state->score.root > OTHER_EXPERT &&
                    !route_alike(&candidate->numerics, &state->best->numerics);
    if (!state->large || state->score.root <= 2 * LAST_BITS || reroutes)
        return true;
    if (!state->screening)
        moebit_screen_open(&state->screen, state->result, state->best);
    state->screening = true;
    /* Under a model, only a choice that takes the noise away is of use. */
    return moebit_screen_try(&state->screen, candidate, candidate->model ? TELLING : PROGRESS).pays;
}

static void drop_screen(search *state)
{
    moebit_screen_close(&state->screen);
    state->screening = false;
}

static bool consider(search *state, moebit_numerics numerics)
{
    const moebit_judge_state *judge = state->result->judge;
    numerics = as_stated(judge, numerics);
    if (state->score.root == 0 || !keeps_what_is_stated(judge, &numerics) ||
        loses_precision(state->result, &numerics) || !is_new(state, numerics))
        return false;
    moebit_hypothesis candidate = {numerics, state->best->model};
    if (!is_worth_computing(state, &candidate))
        return false;
    moebit_hypothesis_score score = moebit_score_of(state->result, &candidate);
    if (!(score.root < least_progress(state, &numerics) * state->score.root &&
          score.root < UNRELATED))
        return false;
    drop_screen(state);
    *state->best = candidate;
    state->score = score;
    return true;
}

static bool spans(const moebit_stage_result *result, uint32_t steps)
{
    if (result->judge->layer && moebit_file_find(result->inputs, "topk_ids"))
        steps &= ~MOEBIT_AT(ROUTE);
    return (steps & (MOEBIT_BIT(result->last + 1) - MOEBIT_BIT(result->first))) != 0;
}

/* Saves the computations whose outcome is known. */
static bool matters(const search *state, const moebit_option *option)
{
    const moebit_stage_result *result = state->result;
    const moebit_file *inputs = result->inputs;
    const moebit_numerics *numerics = &state->best->numerics;
    if (!(result->judge->operation->numerics & option->parts))
        return false;
    const bool layer = result->judge->layer;
    const int activation = moebit_choice_key(inputs, "activation", "activation", 0);
    switch (option->need) {
    case MOEBIT_NEEDS_4OVER6:
        return moebit_is_4over6(numerics, false) || moebit_is_4over6(numerics, true);
    case MOEBIT_NEEDS_FP8_BLOCK:
        return !layer || has_format(result, "act_format", MOEBIT_FORMAT_FP8_BLOCK);
    case MOEBIT_NEEDS_8_BIT_INSTRUCTION:
        return !layer || !has_format(result, "format", MOEBIT_FORMAT_NVFP4);
    case MOEBIT_NEEDS_TANH:
        return moebit_activation_has(activation, MOEBIT_READS_TANH);
    case MOEBIT_NEEDS_W2_BIAS:
        return moebit_file_find(inputs, "w2_bias") != NULL;
    case MOEBIT_NEEDS_RANKS:
        return !layer || result->judge->split || moebit_file_get(inputs, "finalize_variant");
    case MOEBIT_NEEDS_NORM:
        return !layer || strcmp(result->name, "out.norm") == 0;
    case MOEBIT_NEEDS_NOTHING:
        break;
    }
    return true;
}

static bool is_searched(const moebit_option *option)
{
    return option->search == MOEBIT_SEARCH_MAJOR || option->search == MOEBIT_SEARCH_MINOR;
}

/* The models of sm80 and sm89 take a layer a hundred times as long as the others. On NVFP4, sm89
 * is sm80 and sm120 is sm100. */
static bool is_needless_model(const search *state, const char *name)
{
    if (strcmp(name, "sm89") == 0 || strcmp(name, "sm120") == 0)
        if (has_format(state->result, "format", MOEBIT_FORMAT_NVFP4))
            return true;
    return strncmp(name, "sm8", strlen("sm8")) == 0 &&
           state->score.root > (state->large ? LAST_BITS : NEARLY);
}

static bool vary(search *state, const moebit_option *option)
{
    if (!spans(state->result, option->steps) || !matters(state, option))
        return false;
    bool better = false;
    const char *const *names = moebit_choices(option->key);
    for (int value = 1; names[value]; value++) {
        if (state->result->judge->layer && is_needless_model(state, names[value]))
            continue;
        moebit_numerics numerics = state->best->numerics;
        moebit_numerics_set(&numerics, option->key, value);
        better |= consider(state, numerics);
    }
    return better;
}

/* The requantizer turns any one of these roundings into as much noise as all of them, so they are
 * tried together. */
static bool vary_roundings(search *state)
{
    if (!state->result->judge->layer || !spans(state->result, MOEBIT_AT(ACTIVATION)))
        return false;
    bool better = false;
    moebit_numerics numerics = state->best->numerics;
    for (int mixture = 0; mixture < 16; mixture++) {
        int other = mixture / 4;
        if (spans(state->result, MOEBIT_AT(GEMM1)))
            numerics.gemm1_out = mixture & 1 ? MOEBIT_GEMM1_OUT_BF16 : MOEBIT_GEMM1_OUT_FP32;
        numerics.intermediate = mixture & 2 ? MOEBIT_PRECISION_BF16 : MOEBIT_PRECISION_F32;
        numerics.gate_type = other == 1 ? MOEBIT_PRECISION_BF16 : MOEBIT_PRECISION_F32;
        numerics.sigmoid = other == 2 ? MOEBIT_SIGMOID_TANH_APPROX : MOEBIT_SIGMOID_EXACT;
        numerics.scale_folding = other == 3 ? MOEBIT_SCALE_FOLDING_RAW : MOEBIT_SCALE_FOLDING_REAL;
        better |= consider(state, numerics);
    }
    return better;
}

/* Drops the overrides without which the score is `most` or less. */
static void simplify(search *state, double most)
{
    FOR_EACH_OPTION (option) {
        moebit_hypothesis plainer = *state->best;
        if (!is_searched(option) || moebit_numerics_get(&plainer.numerics, option->key) == 0 ||
            !spans(state->result, option->steps))
            continue;
        moebit_numerics_set(&plainer.numerics, option->key, 0);
        if (moebit_numerics_get(&state->result->judge->stated, option->key) ||
            !keeps_what_is_stated(state->result->judge, &plainer.numerics))
            continue;
        moebit_hypothesis_score score = moebit_score_of(state->result, &plainer);
        if (score.root <= most) {
            *state->best = plainer;
            state->score = score;
        }
    }
}

static int count_overrides(const moebit_numerics *numerics)
{
    int count = 0;
    for (int i = 0; moebit_numerics_key(i); i++)
        count += moebit_numerics_get(numerics, moebit_numerics_key(i)) != 0;
    return count;
}

/* A preset may have won for one of its choices, and then needs the others undone. Those choices
 * say more as overrides of the stated numerics. */
static void restate(search *state, const moebit_numerics *stated)
{
    moebit_hypothesis plainer = {*stated, state->best->model};
    int overrides = count_overrides(&state->best->numerics);
    FOR_EACH_OPTION (option) {
        const char *key = option->key;
        int value = moebit_numerics_in_force(&state->best->numerics, key);
        if (is_searched(option) && spans(state->result, option->steps) &&
            value != moebit_numerics_in_force(stated, key))
            moebit_numerics_set(&plainer.numerics, key, value);
    }
    if (overrides == 0 || state->best->numerics.preset == stated->preset)
        return;
    search other = {state->result, &plainer, .score = moebit_score_of(state->result, &plainer)};
    if (!(other.score.root <= state->score.root))
        return;
    simplify(&other, other.score.root);
    if (count_overrides(&plainer.numerics) <= overrides + 1) {
        *state->best = plainer;
        state->score = other.score;
    }
}

moebit_numerics moebit_without_noise(const moebit_stage_result *result,
                                     const moebit_numerics *start, const moebit_numerics *nearest)
{
    if (memcmp(start, nearest, sizeof *start) == 0)
        return *start;
    moebit_hypothesis plainer = {.numerics = *nearest};
    search state = {result, &plainer, .score = moebit_score_of(result, &plainer)};
    double most = state.score.root / TELLING;
    if (moebit_score_of(result, &(moebit_hypothesis){.numerics = *start}).root <= most)
        return *start;
    simplify(&state, most);
    return plainer.numerics;
}

bool moebit_preset_suits(const moebit_stage_result *result, moebit_preset preset)
{
    moebit_format format = moebit_choice_key(result->inputs, "format", "format", 0);
    moebit_format act_format = moebit_choice_key(result->inputs, "act_format", "format", 0);
    return !result->judge->layer || preset == MOEBIT_PRESET_EXACT ||
           preset == MOEBIT_PRESET_HOPPER || preset == MOEBIT_PRESET_BLACKWELL ||
           moebit_preset_has_kernel(preset, format, act_format);
}

/* Kernels that have such a layer come first, and so win a tie. The others are only mixtures of
 * roundings that may fit, which in a large layer are tried with exact sums. */
static void vary_presets(search *state)
{
    for (int suits = 1; suits >= 0; suits--)
        for (int preset = 0; moebit_choices("preset")[preset]; preset++) {
            moebit_numerics numerics = {.size = sizeof numerics, .preset = preset};
            if (moebit_preset_suits(state->result, preset) != suits)
                continue;
            if (!suits && state->large) {
                numerics.accumulate = MOEBIT_ACCUMULATE_EXACT;
                numerics.stream_k1 = numerics.stream_k2 = MOEBIT_STREAM_K_NONE;
            }
            consider(state, numerics);
        }
}

/* Whether a minor option could account for the distance that is left. The order of a sum could for
 * any, since its terms may cancel, and so could a router's type, which picks other experts. */
static bool may_help(const search *state, const moebit_option *option)
{
    if (option->parts == MOEBIT_READS_DOT || strstr(option->key, "_type"))
        return true;
    bool moves_choices = option->need == MOEBIT_NEEDS_4OVER6 ||
                         strcmp(option->key, "sigmoid") == 0 || strcmp(option->key, "tanh") == 0;
    return state->score.root < (state->large && !moves_choices ? 2 * LAST_BITS : HOPELESS);
}

bool moebit_find_roundings(const moebit_stage_result *result, moebit_hypothesis *hypothesis)
{
    search state = {result, hypothesis, {INFINITY, INFINITY, false}, .large = true};
    bool found = vary_roundings(&state);
    drop_screen(&state);
    return found;
}

moebit_hypothesis_score moebit_find_nearest(const moebit_stage_result *result,
                                            moebit_hypothesis *hypothesis, bool brief)
{
    moebit_pool pool = {0};
    search state = {result, hypothesis, moebit_score_of(result, hypothesis),
                    .tried =
                        moebit_pool_take(result->judge, &pool, REMEMBERED, sizeof(moebit_numerics)),
                    .large = moebit_is_large(result)};
    moebit_numerics start = hypothesis->numerics;
    is_new(&state, start);
    vary_roundings(&state);
    /* Another preset would undo the choices that the stages before have settled. */
    bool unsettled = !brief && (!result->judge->layer || result->first <= MOEBIT_STEP_QUANTIZE);
    if (unsettled)
        vary_presets(&state);
    bool better = true;
    for (int pass = 0; better && pass < (brief ? 1 : PASSES); pass++) {
        better =
            (pass > 0 || hypothesis->numerics.preset != start.preset) && vary_roundings(&state);
        FOR_EACH_OPTION (option)
            if (option->search == MOEBIT_SEARCH_MAJOR ||
                (is_searched(option) && !brief && may_help(&state, option)))
                better |= vary(&state, option);
    }
    drop_screen(&state);
    if (!brief && memcmp(&start, &hypothesis->numerics, sizeof start) != 0) {
        simplify(&state, state.score.root);
        restate(&state, &start);
    }
    moebit_pool_release(&pool);
    return state.score;
}

const char *moebit_numerics_text(moebit_judge_state *judge, const moebit_numerics *numerics)
{
    char text[1024] = "";
    moebit_append(text, sizeof text, "%s", moebit_choice_name("preset", (int)numerics->preset));
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        int value = moebit_numerics_get(numerics, key);
        if (value && moebit_choices(key))
            moebit_append(text, sizeof text, " %s=%s", key, moebit_choice_name(key, value));
        else if (value)
            moebit_append(text, sizeof text, " %s=%d", key, value);
    }
    return moebit_report_text(judge, "%s", text);
}
