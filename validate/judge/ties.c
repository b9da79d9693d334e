/* Near-ties in routing. A choice of experts is legitimate if logits that are off by no more than a
 * rounding lead to it, which holds for every routing method alike. */
#include "validate/judge/assessment.h"

#include "validate/random.h"

#include <math.h>
#include <string.h>

#define DRAWS 24           /* of random nudges, when the stored ids are not known */
#define WORTH_A_LOOK 0.05f /* another expert moves a token by more than this */
#define MUCH_NEARER 0.5f

/* Relative to a logit, or to 1 if it is smaller. The last is for a gate's own rounding. */
static const float nudges[] = {0x1p-18f, 0x1p-12f, 0x1p-9f, 0x1p-8f};

typedef struct tie_break {
    moebit_claim claim; /* with inputs of its own, whose logits are `nudged` */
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
    moebit_claim *claim = &state->claim;
    for (int64_t i = 0; i < claim->tokens * state->experts; i++) {
        bool up = moebit_present(&state->stored_ids)
                      ? holds(&state->stored_ids, i / state->experts, i % state->experts)
                      : moebit_random_one_in(&state->random, 2);
        float logit = state->logits[i];
        state->nudged[i] = logit + (up ? size : -size) * fmaxf(1, fabsf(logit));
    }
    moebit_pool pool = {0};
    moebit_tensor ids = moebit_routed_ids(claim, &state->nearest->numerics, &pool);
    int64_t slots = moebit_tensor_cols(&ids);
    bool any = false;
    memset(claim->focus, 0, (size_t)claim->tokens * sizeof(bool));
    for (int64_t i = 0; ids.data && i < claim->tokens * slots; i++)
        if (state->distances[i / slots] > WORTH_A_LOOK &&
            !holds(&state->usual_ids, i / slots, ((int32_t *)ids.data)[i]))
            any = claim->focus[i / slots] = true;
    moebit_pool_release(&pool);
    return any;
}

static void adopt_better(tie_break *state)
{
    const moebit_claim *claim = &state->claim;
    int64_t rows = claim->rows / claim->tokens;
    moebit_trial trial;
    bool done = moebit_try(claim, state->nearest, &trial);
    for (int64_t token = 0; done && token < claim->tokens; token++) {
        float distance = 0;
        for (int64_t row = token * rows; claim->focus[token] && row < (token + 1) * rows; row++)
            distance =
                fmaxf(distance,
                      moebit_row_gap(claim, trial.values.data, claim->theirs.data, row).distance);
        if (!claim->focus[token] || distance >= MUCH_NEARER * state->distances[token])
            continue;
        state->distances[token] = distance;
        state->broken[token] = true;
        memcpy(state->adopted + token * state->experts, state->nudged + token * state->experts,
               (size_t)state->experts * sizeof(float));
    }
    moebit_trial_release(&trial);
}

static void give_logits(moebit_inquiry *inquiry, moebit_file *inputs, moebit_tensor logits)
{
    moebit_put_tensor(inquiry, inputs, "logits", logits);
    moebit_put_tensor(inquiry, inputs, "gate_weight", (moebit_tensor){0});
    moebit_put_tensor(inquiry, inputs, "gate_bias", (moebit_tensor){0});
    moebit_put_key(inquiry, inputs, "logits_dtype", NULL);
    if (!inquiry->layer)
        moebit_put_tensor(inquiry, inputs, "x", (moebit_tensor){0});
}

int64_t moebit_break_ties(moebit_claim *claim, const moebit_hypothesis *nearest,
                          const moebit_gap *gaps)
{
    moebit_inquiry *inquiry = claim->inquiry;
    moebit_pool *pool = &inquiry->pool;
    bool needed = false;
    for (int64_t row = 0; row < claim->rows; row++)
        needed |= gaps[row].distance > WORTH_A_LOOK;
    if (!needed || claim->first != MOEBIT_STEP_ROUTE)
        return 0;
    moebit_tensor logits = moebit_logits_of(inquiry, pool, claim->inputs);
    moebit_tensor nudged = moebit_widened(inquiry, pool, logits);
    moebit_tensor adopted = moebit_widened(inquiry, pool, logits);
    tie_break state = {*claim,      nearest,      logits.data,
                       nudged.data, adopted.data, .experts = moebit_tensor_cols(&logits)};
    state.distances = moebit_pool_take(inquiry, pool, claim->tokens, sizeof(float));
    state.broken = moebit_pool_take(inquiry, pool, claim->tokens, sizeof(bool));
    state.claim.focus = moebit_pool_take(inquiry, pool, claim->tokens, sizeof(bool));
    state.claim.focused = true;
    state.stored_ids = moebit_tensor_named(inquiry, claim->stored, "out.topk_ids");
    if (adopted.data)
        state.usual_ids = moebit_routed_ids(claim, &nearest->numerics, pool);
    if (!logits.data || !nudged.data || !adopted.data || !state.usual_ids.data ||
        !moebit_inquiry_ok(inquiry))
        return 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        float *distance = &state.distances[moebit_token_of(claim, row)];
        *distance = fmaxf(*distance, gaps[row].distance);
    }

    state.claim.inputs = moebit_alias(inquiry, claim->inputs);
    give_logits(inquiry, state.claim.inputs, nudged);
    size_t sizes = sizeof nudges / sizeof *nudges - !moebit_file_find(claim->inputs, "gate_weight");
    for (size_t i = 0; i < sizes; i++)
        for (int draw = 0; draw < (moebit_present(&state.stored_ids) ? 1 : DRAWS); draw++)
            if (nudge(&state, nudges[i]))
                adopt_better(&state);
    moebit_file_close(state.claim.inputs);

    int64_t broken = 0;
    for (int64_t token = 0; token < claim->tokens; token++)
        broken += state.broken[token];
    if (broken)
        give_logits(inquiry, claim->inputs, adopted);
    return broken;
}
