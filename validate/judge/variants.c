/* The search for the legitimate variant nearest to a stored result. */
#include "validate/judge/assessment.h"

#include <string.h>

#define PASSES 3
#define REMEMBERED 256
#define PROGRESS 0.98 /* a smaller gain is chance */
#define UNRELATED 0.7 /* a mean root distance at which nearer means nothing */
#define HOPELESS 0.35 /* one that no rounding accounts for */
#define NEARLY 0.15   /* and one that the order of a sum may */

#define QUANTIZERS (MOEBIT_AT(QUANTIZE) | MOEBIT_AT(REQUANTIZE) | MOEBIT_AT(NORM))
#define GEMMS (MOEBIT_AT(GEMM1) | MOEBIT_AT(GEMM2))
#define NORMS (MOEBIT_AT(FINALIZE) | MOEBIT_AT(NORM))

/* The choices of the numerics, those with the largest effect first. */
static const struct choice {
    const char *key;
    uint32_t steps;
    bool major;
} choices[] = {
    {"recipe", QUANTIZERS, true},
    {"requantize_recipe", MOEBIT_AT(REQUANTIZE), true},
    {"scale_type", QUANTIZERS, true},
    {"scale_folding", GEMMS | MOEBIT_AT(ACTIVATION) | MOEBIT_AT(REQUANTIZE), true},
    {"gemm1_out", MOEBIT_AT(GEMM1), true},
    {"combine", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), true},
    {"weights_type", MOEBIT_AT(ROUTE), true},
    {"router_weight_at", MOEBIT_AT(ACTIVATION), true},
    {"scale_max", QUANTIZERS, false},
    {"error_metric", QUANTIZERS, false},
    {"error_domain", QUANTIZERS, false},
    {"error_sum", QUANTIZERS, false},
    {"intermediate", MOEBIT_AT(ACTIVATION), false},
    {"sigmoid", MOEBIT_AT(ACTIVATION), false},
    {"tanh", MOEBIT_AT(ACTIVATION), false},
    {"activation_form", MOEBIT_AT(ACTIVATION), false},
    {"accumulate", GEMMS, false},
    {"instruction", GEMMS, false},
    {"promotion", GEMMS, false},
    {"bias2", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), false},
    {"atomic_order", MOEBIT_AT(FINALIZE), false},
    {"shared_sum", MOEBIT_AT(FINALIZE), false},
    {"rank_sum", MOEBIT_AT(FINALIZE), false},
    {"score_type", MOEBIT_AT(ROUTE), false},
    {"bias_type", MOEBIT_AT(ROUTE), false},
    {"router_sigmoid", MOEBIT_AT(ROUTE), false},
    {"router_exp", MOEBIT_AT(ROUTE), false},
    {"softmax", MOEBIT_AT(ROUTE), false},
    {"naive_softmax", MOEBIT_AT(ROUTE), false},
    {"normalize", MOEBIT_AT(ROUTE), false},
    {"sum_order", MOEBIT_AT(ROUTE), false},
    {"division", MOEBIT_AT(ROUTE) | NORMS, false},
    {"norm_tree", NORMS, false},
    {"norm_mean", NORMS, false},
    {"rsqrt", NORMS, false},
    {"subnormals", NORMS, false},
};

typedef struct search {
    const moebit_stage_result *result;
    moebit_hypothesis *best;
    moebit_hypothesis_score score;
    moebit_numerics *tried; /* spelt out; room for REMEMBERED, or NULL */
    int tried_count;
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

static bool consider(search *state, moebit_numerics numerics)
{
    if (state->score.root == 0 || !is_new(state, numerics))
        return false;
    moebit_hypothesis candidate = {numerics, state->best->model};
    moebit_hypothesis_score score = moebit_score_of(state->result, &candidate);
    if (!(score.root < PROGRESS * state->score.root && score.root < UNRELATED))
        return false;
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

static bool has_format(const moebit_stage_result *result, const char *key, moebit_format format)
{
    return moebit_choice_key(result->inputs, key, "format", MOEBIT_FORMAT_NONE) == (int)format;
}

static bool layer_reads(const moebit_stage_result *result, const char *key)
{
    const moebit_file *inputs = result->inputs;
    int activation = moebit_choice_key(inputs, "activation", "activation", 0);
    if (strncmp(key, "norm_", strlen("norm_")) == 0 || strcmp(key, "rsqrt") == 0)
        return strcmp(result->name, "out.norm") == 0;
    if (strcmp(key, "instruction") == 0 || strcmp(key, "promotion") == 0)
        return !has_format(result, "format", MOEBIT_FORMAT_NVFP4);
    if (strcmp(key, "scale_type") == 0)
        return has_format(result, "act_format", MOEBIT_FORMAT_FP8_BLOCK);
    if (strcmp(key, "tanh") == 0)
        return activation == MOEBIT_ACTIVATION_GELU_TANH || activation == MOEBIT_ACTIVATION_SITU;
    if (strcmp(key, "bias2") == 0)
        return moebit_file_find(inputs, "w2_bias") != NULL;
    if (strcmp(key, "rank_sum") == 0)
        return result->judge->split || moebit_file_get(inputs, "finalize_variant");
    return true;
}

/* Saves the computations whose outcome is known. */
static bool matters(const search *state, const char *key)
{
    const moebit_stage_result *result = state->result;
    const moebit_numerics *numerics = &state->best->numerics;
    if (strncmp(key, "error_", strlen("error_")) == 0 || strcmp(key, "scale_max") == 0)
        return strstr(moebit_choice_name("recipe", (int)numerics->recipe), "4over6") ||
               strstr(moebit_choice_name("recipe", (int)numerics->requantize_recipe), "4over6");
    return moebit_reads_numerics(result->judge->operation, key) &&
           (!result->judge->layer || layer_reads(result, key));
}

/* The models of sm80 and sm89 take a layer a hundred times as long as the others. On NVFP4, sm89
 * is sm80 and sm120 is sm100. */
static bool is_needless_model(const search *state, const char *name)
{
    if (strcmp(name, "sm89") == 0 || strcmp(name, "sm120") == 0)
        if (has_format(state->result, "format", MOEBIT_FORMAT_NVFP4))
            return true;
    return strncmp(name, "sm8", strlen("sm8")) == 0 && state->score.root > NEARLY;
}

static bool vary(search *state, const struct choice *choice)
{
    if (!spans(state->result, choice->steps) || !matters(state, choice->key))
        return false;
    bool better = false;
    const char *const *names = moebit_choices(choice->key);
    for (int value = 1; names[value]; value++) {
        if (state->result->judge->layer && is_needless_model(state, names[value]))
            continue;
        moebit_numerics numerics = state->best->numerics;
        moebit_numerics_set(&numerics, choice->key, value);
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
    for (int bits = 0; bits < 12; bits++) {
        if (spans(state->result, MOEBIT_AT(GEMM1)))
            numerics.gemm1_out = bits & 1 ? MOEBIT_GEMM1_OUT_BF16 : MOEBIT_GEMM1_OUT_FP32;
        numerics.intermediate = bits & 2 ? MOEBIT_PRECISION_BF16 : MOEBIT_PRECISION_F32;
        numerics.sigmoid = bits & 4 ? MOEBIT_SIGMOID_TANH_APPROX : MOEBIT_SIGMOID_EXACT;
        numerics.scale_folding = bits & 8 ? MOEBIT_SCALE_FOLDING_RAW : MOEBIT_SCALE_FOLDING_REAL;
        better |= consider(state, numerics);
    }
    return better;
}

/* Drops the overrides that make no difference. */
static void simplify(search *state)
{
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        moebit_hypothesis plainer = *state->best;
        if (moebit_numerics_get(&plainer.numerics, choices[i].key) == 0 ||
            !spans(state->result, choices[i].steps))
            continue;
        moebit_numerics_set(&plainer.numerics, choices[i].key, 0);
        moebit_hypothesis_score score = moebit_score_of(state->result, &plainer);
        if (score.root <= state->score.root) {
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
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        const char *key = choices[i].key;
        int value = moebit_numerics_in_force(&state->best->numerics, key);
        if (spans(state->result, choices[i].steps) &&
            value != moebit_numerics_in_force(stated, key))
            moebit_numerics_set(&plainer.numerics, key, value);
    }
    if (overrides == 0 || state->best->numerics.preset == stated->preset)
        return;
    search other = {state->result, &plainer, .score = moebit_score_of(state->result, &plainer)};
    if (!(other.score.root <= state->score.root))
        return;
    simplify(&other);
    if (count_overrides(&plainer.numerics) <= overrides + 1) {
        *state->best = plainer;
        state->score = other.score;
    }
}

/* Two fields say what is to be computed, and not how it is rounded. They are never searched. */
static moebit_numerics under_preset(const moebit_numerics *stated, moebit_preset preset)
{
    static const char *const fixed[] = {"input_scales", "combine_dtype"};
    moebit_numerics numerics = {.size = sizeof numerics, .preset = preset};
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++) {
        int value = moebit_numerics_in_force(stated, fixed[i]);
        if (moebit_numerics_in_force(&numerics, fixed[i]) != value)
            moebit_numerics_set(&numerics, fixed[i], value);
    }
    return numerics;
}

moebit_hypothesis_score moebit_find_nearest(const moebit_stage_result *result,
                                            moebit_hypothesis *hypothesis, bool brief)
{
    moebit_pool pool = {0};
    search state = {
        result, hypothesis, moebit_score_of(result, hypothesis),
        .tried = moebit_pool_take(result->judge, &pool, REMEMBERED, sizeof(moebit_numerics))};
    moebit_numerics start = hypothesis->numerics;
    is_new(&state, start);
    vary_roundings(&state);
    /* Another preset would undo the choices that the stages before have settled. */
    bool unsettled = !brief && (!result->judge->layer || result->first <= MOEBIT_STEP_QUANTIZE);
    for (moebit_preset preset = MOEBIT_PRESET_EXACT; unsettled && moebit_choices("preset")[preset];
         preset++)
        consider(&state, under_preset(&start, preset));
    bool better = true;
    for (int pass = 0; better && pass < (brief ? 1 : PASSES); pass++) {
        better =
            (pass > 0 || hypothesis->numerics.preset != start.preset) && vary_roundings(&state);
        for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
            if (choices[i].major || (!brief && state.score.root < HOPELESS))
                better |= vary(&state, &choices[i]);
    }
    if (!brief && memcmp(&start, &hypothesis->numerics, sizeof start) != 0) {
        simplify(&state);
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
