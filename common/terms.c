/* From the scales and constants that a caller gives to what the stages multiply by. */
#include "common/weights.h"

#include <stdlib.h>

enum {
    GATE,
    UP
};

/* What is given for one expert, in the caller's terms. */
typedef struct given_terms {
    float w13[2], w2[2];         /* global scales, or alphas, or trtllm's scalars */
    float input13[2], input2[2]; /* input scales, or encode multipliers */
    float up_scalar[2];          /* trtllm's output1_scale_scalar */
    float alpha[2], beta[2], limit[2], situ_beta[2], situ_linear_beta[2];
} given_terms;

typedef enum domain {
    FINITE,
    POSITIVE,
    POSITIVE_OR_INFINITE,
    NOT_NEGATIVE
} domain;

typedef struct column {
    const char *name;
    const moebit_tensor *tensor;
    size_t offset; /* in given_terms */
    domain domain;
    bool paired; /* may differ between gate and up */
    float fallback;
} column;

#define SCALE(field, member, domain, paired)                                   \
    (column)                                                                   \
    {                                                                          \
#field, &args->field, offsetof(given_terms, member), domain, paired, 1 \
    }
#define PARAMETER(field, member, domain)                                               \
    (column)                                                                           \
    {                                                                                  \
#field, &args->field.per_expert, offsetof(given_terms, member), domain, false, \
            args->field.value                                                          \
    }

static bool expect_domain(moebit_context *context, const column *from, int32_t expert, float value)
{
    static const char *const rules[] = {"finite", "positive and finite", "positive",
                                        "finite and not negative"};
    const bool finite = isfinite(value);
    const bool holds[] = {finite, finite && value > 0, value > 0, finite && value >= 0};
    if (holds[from->domain])
        return true;
    if (!moebit_present(from->tensor))
        return moebit_invalid(context, "%s (%g) must be %s", from->name, value,
                              rules[from->domain]);
    return moebit_invalid(context, "%s of expert %d is %g; it must be %s", from->name, expert,
                          value, rules[from->domain]);
}

static bool read_column(moebit_context *context, const moebit_weights_source *source, column from,
                        given_terms *given)
{
    if (!moebit_expect_tensor(context, from.name, from.tensor, MOEBIT_FLOATS | MOEBIT_OPTIONAL))
        return false;
    const bool present = moebit_present(from.tensor);
    const int64_t count = present ? moebit_elements(from.tensor) : 1;
    const int64_t width = from.paired && count == 2 * (int64_t)source->experts ? 2 : 1;
    if (count != 1 && count != width * source->experts)
        return moebit_invalid(
            context, "%s has %lld elements; it must have 1, or one%s for each of %d experts",
            from.name, (long long)count, from.paired ? " or two" : "", source->experts);
    float *values = present ? moebit_fetch_floats(context, from.tensor) : NULL;
    for (int32_t i = 0; moebit_ok(context) && i < source->kept; i++) {
        const int32_t expert = moebit_kept_expert(source, i);
        float *pair = (float *)((char *)&given[i] + from.offset);
        for (int half = GATE; half <= UP; half++) {
            pair[half] =
                values ? values[count == 1 ? 0 : expert * width + half % width] : from.fallback;
            expect_domain(context, &from, expert, pair[half]);
        }
    }
    free(values);
    return moebit_ok(context);
}

static bool has_static_input_scales(const moebit_weights_args *args)
{
    return args->act_format == MOEBIT_FORMAT_FP8_TENSOR ||
           (args->act_format == MOEBIT_FORMAT_NVFP4 && !args->per_token_scale);
}

/* A scale in other terms than scale_terms names would be dropped without a trace. */
static bool expect_one_kind(moebit_context *context, const moebit_weights_args *args)
{
    const moebit_scale_terms terms = args->scale_terms;
    const bool stored = terms < MOEBIT_SCALE_TERMS_TRTLLM,
               trtllm = terms == MOEBIT_SCALE_TERMS_TRTLLM;
    const struct {
        column scale;
        bool applies;
    } scales[] = {
        {SCALE(w13_global_scale, w13, FINITE, true), stored},
        {SCALE(w2_global_scale, w2, FINITE, false), stored},
        {SCALE(w13_input_scale, input13, FINITE, true), stored},
        {SCALE(w2_input_scale, input2, FINITE, false), stored},
        {SCALE(output1_scale_gate_scalar, w13, FINITE, false), trtllm},
        {SCALE(output1_scale_scalar, up_scalar, FINITE, false), trtllm},
        {SCALE(output2_scale_scalar, w2, FINITE, false), trtllm},
        {SCALE(w1_alpha, w13, FINITE, true), !stored && !trtllm},
        {SCALE(w2_alpha, w2, FINITE, false), !stored && !trtllm},
        {SCALE(fc2_input_scale, input2, FINITE, false), !stored && !trtllm},
        {SCALE(fc1_input_scale, input13, FINITE, false), !stored},
    };
    for (size_t i = 0; i < sizeof scales / sizeof *scales; i++)
        if (!scales[i].applies && moebit_present(scales[i].scale.tensor))
            return moebit_invalid(context, "%s does not apply when scale_terms is %s",
                                  scales[i].scale.name,
                                  moebit_choice_name("scale_terms", (int)terms));
    if (stored && args->act_format == MOEBIT_FORMAT_FP8_TENSOR &&
        !(moebit_present(&args->w13_input_scale) && moebit_present(&args->w2_input_scale)))
        return moebit_invalid(context,
                              "fp8_tensor activations need w13_input_scale and w2_input_scale");
    return moebit_expect_flat(context, "fc1_input_scale", &args->fc1_input_scale,
                              MOEBIT_FLOATS | MOEBIT_OPTIONAL, 1);
}

static bool read_scales(moebit_context *context, const moebit_weights_source *source,
                        given_terms *given)
{
    const moebit_weights_args *args = source->args;
    const domain global =
        args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS ? POSITIVE : FINITE;
    column columns[5];
    int count = 0;
    if (args->scale_terms < MOEBIT_SCALE_TERMS_TRTLLM) {
        columns[count++] = SCALE(w13_global_scale, w13, global, true);
        columns[count++] = SCALE(w2_global_scale, w2, global, false);
        if (has_static_input_scales(args)) {
            /* An expert that calibration never reached has 0, which a maximum passes over. */
            const bool maximum = args->scale_terms == MOEBIT_SCALE_TERMS_CHECKPOINT &&
                                 args->input_scales == MOEBIT_INPUT_SCALES_MAX;
            columns[count++] =
                SCALE(w2_input_scale, input2, maximum ? NOT_NEGATIVE : POSITIVE, false);
            if (args->input_scales == MOEBIT_INPUT_SCALES_MAX)
                columns[count++] =
                    SCALE(w13_input_scale, input13, maximum ? NOT_NEGATIVE : POSITIVE, true);
        }
    } else {
        const bool trtllm = args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM;
        columns[count++] = trtllm ? SCALE(output1_scale_gate_scalar, w13, FINITE, false)
                                  : SCALE(w1_alpha, w13, FINITE, true);
        columns[count++] = trtllm ? SCALE(output2_scale_scalar, w2, FINITE, false)
                                  : SCALE(w2_alpha, w2, FINITE, false);
        columns[count++] = SCALE(output1_scale_scalar, up_scalar, FINITE, false);
        if (has_static_input_scales(args)) {
            columns[count++] = SCALE(fc1_input_scale, input13, POSITIVE, false);
            columns[count++] = SCALE(fc2_input_scale, input2, POSITIVE, false);
        }
    }
    for (int i = 0; i < count; i++)
        if (!read_column(context, source, columns[i], given))
            return false;
    return true;
}

static bool read_parameters(moebit_context *context, const moebit_weights_source *source,
                            given_terms *given)
{
    const moebit_weights_args *args = source->args;
    const moebit_activation kind = args->activation;
    const bool oai = kind == MOEBIT_ACTIVATION_SWIGLU_OAI, situ = kind == MOEBIT_ACTIVATION_SITU;
    const bool clamps =
        oai || situ || kind == MOEBIT_ACTIVATION_SILU || kind == MOEBIT_ACTIVATION_SWIGLU_STEP;
    return (!oai || (read_column(context, source, PARAMETER(swiglu_alpha, alpha, FINITE), given) &&
                     read_column(context, source, PARAMETER(swiglu_beta, beta, FINITE), given))) &&
           (!clamps || read_column(context, source,
                                   PARAMETER(swiglu_limit, limit, POSITIVE_OR_INFINITE), given)) &&
           (!situ ||
            (read_column(context, source, PARAMETER(situ_beta, situ_beta, POSITIVE), given) &&
             read_column(context, source,
                         PARAMETER(situ_linear_beta, situ_linear_beta, NOT_NEGATIVE), given)));
}

/* Gives every expert the input scales of widest range: the largest decode or least encode. */
static bool share_input_scales(moebit_context *context, const moebit_weights_source *source,
                               given_terms *given)
{
    const bool encodes = source->args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    float (*wider)(float, float) = encodes ? moebit_min : moebit_max;
    float input13 = given->input13[GATE], input2 = given->input2[0];
    for (int32_t i = 0; i < source->kept; i++) {
        input13 = wider(input13, wider(given[i].input13[GATE], given[i].input13[UP]));
        input2 = wider(input2, given[i].input2[0]);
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

static moebit_expert_terms fold_real(const moebit_weights_args *args, const given_terms *given)
{
    const bool decodes = args->scale_terms == MOEBIT_SCALE_TERMS_CHECKPOINT;
    const float input13 = given->input13[0], input2 = given->input2[0];
    moebit_expert_terms terms = {
        .gate = {given->w13[GATE], 1},
        .up = {given->w13[UP], 1},
        .down = {given->w2[0], 1},
        .down_scale = 1,
        .x_encode = decodes ? 1 / input13 : input13,
        .x_decode = decodes ? input13 : 1 / input13,
        .h_encode = decodes ? 1 / input2 : input2,
        .h_decode = decodes ? input2 : 1 / input2,
        .activation = {given->limit[0], given->limit[0], 1, 1, 1, given->alpha[0], given->beta[0],
                       given->situ_beta[0], given->situ_linear_beta[0]},
    };
    if (args->scale_terms < MOEBIT_SCALE_TERMS_TRTLLM) {
        terms.gate.scale = terms.x_decode * (decodes ? terms.gate.scale : 1 / terms.gate.scale);
        terms.up.scale = terms.x_decode * (decodes ? terms.up.scale : 1 / terms.up.scale);
        terms.down.scale = terms.h_decode * (decodes ? terms.down.scale : 1 / terms.down.scale);
    }
    return terms;
}

/* Moves the scales behind the biases and clamps. `divided` tells that those are in units of the
 * sums already, and then `up_scalar` is the multiplier of up or of the result. */
static moebit_expert_terms fold_raw(moebit_activation kind, moebit_expert_terms terms, bool divided,
                                    float up_scalar)
{
    const float gate = terms.gate.scale, up = terms.up.scale, down = terms.down.scale;
    const bool up_is_linear = kind != MOEBIT_ACTIVATION_SITU && kind != MOEBIT_ACTIVATION_RELU2;
    moebit_activation_terms *activation = &terms.activation;
    if (!divided) {
        up_scalar = (up_is_linear ? up : 1) / terms.h_decode;
        activation->up_limit /= fabsf(up);
        activation->beta = activation->beta == 0 ? activation->beta : activation->beta / up;
    }
    if (kind != MOEBIT_ACTIVATION_SWIGLU_STEP && !divided)
        activation->gate_limit /= fabsf(gate);
    if (kind == MOEBIT_ACTIVATION_SWIGLU_STEP && divided) /* it clamps in real units */
        activation->gate_limit *= gate;
    activation->gate_scale = gate;
    activation->up_scale = up_is_linear ? up_scalar : up;
    activation->out_scale = up_is_linear ? 1 : up_scalar;
    terms.gate = (moebit_sum_terms){1, divided ? 1 : gate};
    terms.up = (moebit_sum_terms){1, divided ? 1 : up};
    terms.down = (moebit_sum_terms){1, divided ? 1 : down};
    terms.down_scale = down;
    terms.h_encode = terms.h_decode = 1;
    return terms;
}

bool moebit_fold_terms(moebit_context *context, const moebit_weights_source *source,
                       moebit_expert_terms *real, moebit_expert_terms *raw)
{
    const moebit_weights_args *args = source->args;
    const bool stored = args->scale_terms < MOEBIT_SCALE_TERMS_TRTLLM;
    given_terms *given = malloc((size_t)source->kept * sizeof *given);
    if (!given)
        return moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for the experts' scales");
    for (int32_t i = 0; i < source->kept; i++)
        given[i] =
            (given_terms){.input13 = {1, 1}, .input2 = {1, 1}, .alpha = {1}, .limit = {INFINITY}};
    const bool read = expect_one_kind(context, args) && read_scales(context, source, given) &&
                      read_parameters(context, source, given) &&
                      (!stored || args->input_scales != MOEBIT_INPUT_SCALES_MAX ||
                       share_input_scales(context, source, given));
    for (int32_t i = 0; read && i < source->kept; i++) {
        real[i] = fold_real(args, &given[i]);
        if (args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM)
            real[i] = fold_raw(args->activation, real[i], true, given[i].up_scalar[0]);
        raw[i] = stored ? fold_raw(args->activation, real[i], false, 0) : real[i];
    }
    free(given);
    return read;
}
