/* From the scales and constants that a caller gives to what the stages multiply by. */
#include "common/weights/given_scales.h"

#include "common/options/activations.h"
#include "common/options/scale_terms.h"

#include <stdlib.h>

/* Gives every expert the input scales of widest range: the largest decode or least encode. */
static bool share_input_scales(moebit_context *context, const moebit_weights_source *source,
                               const given_scales *candidates, int32_t count, given_scales *given)
{
    const bool encodes = source->args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    float (*wider)(float, float) = encodes ? moebit_min : moebit_max;
    float input13 = candidates->input13[GATE], input2 = candidates->input2[0];
    for (int32_t i = 0; i < count; i++) {
        input13 = wider(input13, wider(candidates[i].input13[GATE], candidates[i].input13[UP]));
        input2 = wider(input2, candidates[i].input2[0]);
    }
    if (input13 == 0 || input2 == 0)
        return moebit_invalid(context, "%s is 0; it must be positive",
                              input13 == 0 ? "w13_input_scale" : "w2_input_scale");
    for (int32_t i = 0; i < source->kept; i++) {
        given[i].input13[0] = input13;
        given[i].input2[0] = input2;
    }
    return true;
}

static moebit_sum_scales whole_scale(float scale, float bias_divisor)
{
    return (moebit_sum_scales){scale, bias_divisor, 1, scale};
}

static moebit_sum_scales two_scales(float input, float stored, bool decodes)
{
    const float weight = decodes ? stored : 1 / stored;
    return (moebit_sum_scales){input * weight, 1, input, weight};
}

static moebit_expert_scales fold_real(const moebit_weights_args *args, const given_scales *given)
{
    const bool decodes = args->scale_terms == MOEBIT_SCALE_TERMS_CHECKPOINT;
    const float input13 = given->input13[0], input2 = given->input2[0];
    moebit_expert_scales scales = {
        .gate = whole_scale(given->w13[GATE], 1),
        .up = whole_scale(given->w13[UP], 1),
        .down = whole_scale(given->w2[0], 1),
        .down_scale = 1,
        .x_encode = decodes ? 1 / input13 : input13,
        .x_decode = decodes ? input13 : 1 / input13,
        .h_encode = decodes ? 1 / input2 : input2,
        .h_decode = decodes ? input2 : 1 / input2,
        .activation = {given->limit[0], given->limit[0], 1, 1, 1, given->alpha[0], given->beta[0],
                       given->situ_beta[0], given->situ_linear_beta[0]},
    };
    if (!moebit_scales_are_folded(args->scale_terms)) {
        scales.gate = two_scales(scales.x_decode, given->w13[GATE], decodes);
        scales.up = two_scales(scales.x_decode, given->w13[UP], decodes);
        scales.down = two_scales(scales.h_decode, given->w2[0], decodes);
    }
    return scales;
}

/* Moves the scales behind the biases and clamps. `divided` tells that those are in units of the
 * sums already, and then `up_scalar` is the multiplier of up or of the result. */
static moebit_expert_scales fold_raw(moebit_activation kind, moebit_expert_scales scales,
                                     bool divided, float up_scalar)
{
    const float gate = scales.gate.scale, up = scales.up.scale, down = scales.down.scale;
    const bool up_is_linear = moebit_activation_has(kind, MOEBIT_UP_IS_LINEAR);
    const bool clamps_after = moebit_activation_has(kind, MOEBIT_CLAMPS_AFTER);
    moebit_activation_constants *activation = &scales.activation;
    if (!divided) {
        up_scalar = (up_is_linear ? up : 1) / scales.h_decode;
        activation->up_limit /= fabsf(up);
        activation->beta = activation->beta == 0 ? activation->beta : activation->beta / up;
    }
    if (!clamps_after && !divided)
        activation->gate_limit /= fabsf(gate);
    if (clamps_after && divided) /* it clamps in real units */
        activation->gate_limit *= gate;
    activation->gate_scale = gate;
    activation->up_scale = up_is_linear ? up_scalar : up;
    activation->out_scale = up_is_linear ? 1 : up_scalar;
    scales.gate = whole_scale(1, divided ? 1 : gate);
    scales.up = whole_scale(1, divided ? 1 : up);
    scales.down = whole_scale(1, divided ? 1 : down);
    scales.down_scale = down;
    scales.h_encode = scales.h_decode = 1;
    return scales;
}

/* Takes the last scale of h from the activation, and gives it to the requantizer. */
static moebit_expert_scales defer(moebit_activation kind, moebit_expert_scales raw)
{
    float *last = moebit_activation_has(kind, MOEBIT_UP_IS_LINEAR) ? &raw.activation.up_scale
                                                                   : &raw.activation.out_scale;
    raw.h_encode = *last;
    raw.h_decode = 1 / *last;
    *last = 1;
    return raw;
}

static void fold(const moebit_weights_source *source, const given_scales *given,
                 moebit_input_scales input_scales, moebit_expert_scales *scales)
{
    const moebit_weights_args *args = source->args;
    const bool stored = !moebit_scales_are_folded(args->scale_terms);
    moebit_expert_scales *real =
        scales + moebit_scales_offset(source->kept, input_scales, MOEBIT_SCALE_FOLDING_REAL);
    moebit_expert_scales *raw =
        scales + moebit_scales_offset(source->kept, input_scales, MOEBIT_SCALE_FOLDING_RAW);
    moebit_expert_scales *deferred =
        scales + moebit_scales_offset(source->kept, input_scales, MOEBIT_SCALE_FOLDING_DEFERRED);
    const bool defers = args->act_format == MOEBIT_FORMAT_NVFP4 && !args->per_token_scale &&
                        (stored || args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM);
    for (int32_t i = 0; i < source->kept; i++) {
        given_scales own = given[i];
        if (stored && input_scales == MOEBIT_INPUT_SCALES_PER_EXPERT)
            own.input13[0] = 1;
        real[i] = fold_real(args, &own);
        if (args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM)
            real[i] = fold_raw(args->activation, real[i], true, own.up_scalar[0]);
        raw[i] = stored ? fold_raw(args->activation, real[i], false, 0) : real[i];
        deferred[i] = defers ? defer(args->activation, raw[i]) : raw[i];
    }
}

static bool share_widest(moebit_context *context, const moebit_weights_source *source,
                         given_scales *given)
{
    if (!source->args->input_scales_of_all)
        return share_input_scales(context, source, given, source->kept, given);
    /* Of the experts that are not kept, nothing else is read or checked. */
    const moebit_weights_args *args = source->args;
    moebit_weights_args all;
    moebit_weights_defaults(&all, sizeof all);
    all.scale_terms = args->scale_terms;
    all.act_format = args->act_format;
    all.per_token_scale = args->per_token_scale;
    all.w13_input_scale = args->w13_input_scale;
    all.w2_input_scale = args->w2_input_scale;
    given_scales *candidates = moebit_read_scales(
        context, &(moebit_weights_source){&all, source->experts, source->experts});
    const bool shared =
        candidates && share_input_scales(context, source, candidates, source->experts, given);
    free(candidates);
    return shared;
}

static bool note_on_host(moebit_context *context, const moebit_weights_source *source,
                         const given_scales *given, moebit_weights *weights)
{
    weights->uncalibrated = -1;
    weights->h_token_base = given->token_base[0];
    for (int32_t i = source->kept - 1; i >= 0; i--) {
        if (given[i].input2[0] == 0)
            weights->uncalibrated = moebit_kept_expert(source, i);
        if (given[i].token_base[0] != weights->h_token_base)
            return moebit_invalid(
                context, "with per_token_scale, fc2_input_scale must be the same for all experts");
    }
    return true;
}

bool moebit_fold_scales(moebit_context *context, const moebit_weights_source *source,
                        moebit_expert_scales *scales, moebit_weights *weights)
{
    given_scales *given = moebit_read_scales(context, source);
    if (given && note_on_host(context, source, given, weights)) {
        fold(source, given, MOEBIT_INPUT_SCALES_PER_EXPERT, scales);
        if (moebit_scales_are_folded(source->args->scale_terms) ||
            share_widest(context, source, given))
            fold(source, given, MOEBIT_INPUT_SCALES_MAX, scales);
    }
    free(given);
    return moebit_ok(context);
}
