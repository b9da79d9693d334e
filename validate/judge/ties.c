/* Near-ties in routing. A choice of experts is legitimate if logits that are off by no more than a
 * rounding lead to it, which holds for every routing method alike. */
#include "validate/judge/assessment.h"

#include "validate/generate/random.h"

#include <math.h>
#include <string.h>

#define DRAWS 24           /* of random nudges, when the stored ids are not known */
#define WORTH_A_LOOK 0.05f /* another expert moves a token by more than this */
#define MUCH_NEARER 0.5f

/* Relative to a logit, or to 1 if it is smaller. The last is for a gate's own rounding. */
static const float nudges[] = {0x1p-18f, 0x1p-12f, 0x1p-9f, 0x1p-8f};

/* Scores in BF16 are equal for logits that lie this far on either side of one value. */
#define BF16_SCORES 0x1.1p-8f

typedef struct tie_break {
    moebit_stage_result result; /* with inputs of its own, whose logits are `nudged` */
    const moebit_hypothesis *nearest;
    const float *logits;
    float *nudged, *adopted;
    int64_t experts;
    float *distances; /* by token: the least so far */
    bool *broken;
    moebit_tensor usual_ids, stored_ids;
    moebit_random random;
} tie_break;

static bool holds(const moebit_tensor *ids, int64_t token, int64_t id)
{
    int64_t slots = moebit_tensor_cols(ids);
    for (int64_t slot = 0; slot < slots; slot++)
        if (moebit_element_value(ids, token * slots + slot) == (double)id)
            return true;
    return false;
}

/* Focuses on the tokens whose choice the nudge changes. Whether there is any. */
static bool nudge(tie_break *state, float size)
{
    moebit_stage_result *result = &state->result;
    for (int64_t i = 0; i < result->tokens * state->experts; i++) {
        bool up = moebit_present(&state->stored_ids)
                      ? holds(&state->stored_ids, i / state->experts, i % state->experts)
                      : moebit_random_one_in(&state->random, 2);
        float logit = state->logits[i];
        float step = fmaxf(size * fmaxf(1, fabsf(logit)), size >= 0x1p-9f ? BF16_SCORES : 0);
        state->nudged[i] = logit + (up ? step : -step);
    }
    moebit_pool pool = {0};
    moebit_tensor ids = moebit_routed_ids(result, &state->nearest->numerics, &pool);
    int64_t slots = moebit_tensor_cols(&ids);
    bool any = false;
    memset(result->focus, 0, (size_t)result->tokens * sizeof(bool));
    for (int64_t i = 0; ids.data && i < result->tokens * slots; i++)
        if (state->distances[i / slots] > WORTH_A_LOOK &&
            !holds(&state->usual_ids, i / slots, ((int32_t *)ids.data)[i]))
            any = result->focus[i / slots] = true;
    moebit_pool_release(&pool);
    return any;
}

static void adopt_better(tie_break *state)
{
    const moebit_stage_result *result = &state->result;
    int64_t rows = result->rows / result->tokens;
    moebit_recomputation run;
    bool done = moebit_recompute(result, state->nearest, &run);
    for (int64_t token = 0; done && token < result->tokens; token++) {
        float distance = 0;
        for (int64_t row = token * rows; result->focus[token] && row < (token + 1) * rows; row++)
            distance = fmaxf(
                distance,
                moebit_measure_row(result, run.values.data, result->actual.data, row).distance);
        if (!result->focus[token] || distance >= MUCH_NEARER * state->distances[token])
            continue;
        state->distances[token] = distance;
        state->broken[token] = true;
        memcpy(state->adopted + token * state->experts, state->nudged + token * state->experts,
               (size_t)state->experts * sizeof(float));
    }
    moebit_recomputation_release(&run);
}

static void give_logits(moebit_judge_state *judge, moebit_file *inputs, moebit_tensor logits)
{
    moebit_put_tensor(judge, inputs, "logits", logits);
    moebit_put_tensor(judge, inputs, "gate_weight", (moebit_tensor){0});
    moebit_put_tensor(judge, inputs, "gate_bias", (moebit_tensor){0});
    moebit_put_tensor(judge, inputs, "gate_norm_weight", (moebit_tensor){0});
    moebit_put_key(judge, inputs, "gate_norm_eps", NULL);
    moebit_put_key(judge, inputs, "logits_dtype", NULL);
    if (!judge->layer)
        moebit_put_tensor(judge, inputs, "x", (moebit_tensor){0});
}

int64_t moebit_break_ties(moebit_stage_result *result, const moebit_hypothesis *nearest,
                          const moebit_row_error *row_errors)
{
    moebit_judge_state *judge = result->judge;
    moebit_pool *pool = &judge->pool;
    bool needed = false;
    for (int64_t row = 0; row < result->rows; row++)
        needed |= row_errors[row].distance > WORTH_A_LOOK;
    if (!needed || result->first != MOEBIT_STEP_ROUTE)
        return 0;
    moebit_tensor logits = moebit_logits_of(judge, pool, result->inputs);
    moebit_tensor nudged = moebit_widened(judge, pool, logits);
    moebit_tensor adopted = moebit_widened(judge, pool, logits);
    tie_break state = {*result,     nearest,      logits.data,
                       nudged.data, adopted.data, .experts = moebit_tensor_cols(&logits)};
    state.distances = moebit_pool_take(judge, pool, result->tokens, sizeof(float));
    state.broken = moebit_pool_take(judge, pool, result->tokens, sizeof(bool));
    state.result.focus = moebit_pool_take(judge, pool, result->tokens, sizeof(bool));
    state.result.focused = true;
    state.stored_ids = moebit_tensor_named(judge, result->file, "out.topk_ids");
    if (adopted.data)
        state.usual_ids = moebit_routed_ids(result, &nearest->numerics, pool);
    if (!logits.data || !nudged.data || !adopted.data || !state.usual_ids.data ||
        !moebit_judge_ok(judge))
        return 0;
    for (int64_t row = 0; row < result->rows; row++) {
        float *distance = &state.distances[moebit_token_of(result, row)];
        *distance = fmaxf(*distance, row_errors[row].distance);
    }

    state.result.inputs = moebit_alias(judge, result->inputs);
    give_logits(judge, state.result.inputs, nudged);
    size_t sizes =
        sizeof nudges / sizeof *nudges - !moebit_file_find(result->inputs, "gate_weight");
    for (size_t i = 0; i < sizes; i++)
        for (int draw = 0; draw < (moebit_present(&state.stored_ids) ? 1 : DRAWS); draw++)
            if (nudge(&state, nudges[i]))
                adopt_better(&state);
    moebit_file_close(state.result.inputs);

    int64_t broken = 0;
    for (int64_t token = 0; token < result->tokens; token++)
        broken += state.broken[token];
    if (broken)
        give_logits(judge, result->inputs, adopted);
    return broken;
}
