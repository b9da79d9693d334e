/* Reading and checking the scales and constants that a caller gives. */
#include "common/weights/given_scales.h"

#include "common/options/activations.h"
#include "common/options/scale_terms.h"
#include "common/runtime/shapes.h"

#include <stdlib.h>

typedef enum domain {
    FINITE,
    POSITIVE,
    POSITIVE_OR_INFINITE,
    NOT_NEGATIVE
} domain;

typedef struct column {
    const char *name;
    const moebit_tensor *tensor;
    size_t offset; /* in given_scales */
    domain domain;
    bool paired; /* may differ between gate and up */
    float fallback;
} column;

#define SCALE(field, member, domain, paired)                                    \
    (column)                                                                    \
    {                                                                           \
#field, &args->field, offsetof(given_scales, member), domain, paired, 1 \
    }
#define PARAMETER(field, member, domain)                                                \
    (column)                                                                            \
    {                                                                                   \
#field, &args->field.per_expert, offsetof(given_scales, member), domain, false, \
            args->field.value                                                           \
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
                        given_scales *given)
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
    const bool in_pairs = present && moebit_tensor_cols(from.tensor) == 2;
    if (width == 2 && !in_pairs)
        return moebit_invalid(context,
                              "%s must have the shape [%d, 2]: gate and up for each expert",
                              from.name, source->experts);
    if (width == 1 && !moebit_expect_vector(context, from.name, from.tensor))
        return false;
    float *values = present ? moebit_fetch_floats(context, from.tensor) : NULL;
    for (int32_t i = 0; moebit_ok(context) && i < source->kept; i++) {
        const int32_t expert = moebit_kept_expert(source, i);
        float *pair = (float *)((char *)&given[i] + from.offset);
        for (int half = GATE; half <= UP; half++) {
            pair[half] =
                values ? values[count == 1 ? 0 : expert * width + half % width] : from.fallback;
            expect_domain(context, &from, expert, pair[half]);
        }
        /* Of the input scales the largest counts, so there the second has an effect. */
        if (moebit_ok(context) && pair[GATE] != pair[UP] &&
            from.offset == offsetof(given_scales, w13) &&
            !moebit_is_gated(source->args->activation))
            moebit_fail(context, MOEBIT_INVALID,
                        "%s gives expert %d two scales, but %s has no gate; give it the shape [%d]",
                        from.name, expert,
                        moebit_choice_name("activation", (int)source->args->activation),
                        source->experts);
    }
    free(values);
    return moebit_ok(context);
}

/* A scale in other convention than scale_terms names would be dropped without a trace. */
static bool expect_one_kind(moebit_context *context, const moebit_weights_args *args)
{
    const moebit_scale_terms convention = args->scale_terms;
    const bool stored = !moebit_scales_are_folded(convention),
               trtllm = convention == MOEBIT_SCALE_TERMS_TRTLLM;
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
                                  moebit_choice_name("scale_terms", (int)convention));
    if (stored && args->act_format == MOEBIT_FORMAT_FP8_TENSOR &&
        !(moebit_present(&args->w13_input_scale) && moebit_present(&args->w2_input_scale)))
        return moebit_invalid(context,
                              "fp8_tensor activations need w13_input_scale and w2_input_scale");
    return moebit_expect_flat(context, "fc1_input_scale", &args->fc1_input_scale,
                              MOEBIT_FLOATS | MOEBIT_OPTIONAL, 1);
}

static bool read_scales(moebit_context *context, const moebit_weights_source *source,
                        given_scales *given)
{
    const moebit_weights_args *args = source->args;
    const domain global =
        args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS ? POSITIVE : FINITE;
    column columns[5];
    int count = 0;
    if (!moebit_scales_are_folded(args->scale_terms)) {
        columns[count++] = SCALE(w13_global_scale, w13, global, true);
        columns[count++] = SCALE(w2_global_scale, w2, global, false);
        if (moebit_has_input_scales(args->act_format, args->per_token_scale)) {
            /* An expert that calibration never reached has 0, which a maximum passes over. */
            const domain input =
                args->scale_terms == MOEBIT_SCALE_TERMS_CHECKPOINT ? NOT_NEGATIVE : POSITIVE;
            columns[count++] = SCALE(w2_input_scale, input2, input, false);
            columns[count++] = SCALE(w13_input_scale, input13, input, true);
        }
    } else {
        const bool trtllm = args->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM;
        columns[count++] = trtllm ? SCALE(output1_scale_gate_scalar, w13, FINITE, false)
                                  : SCALE(w1_alpha, w13, FINITE, true);
        columns[count++] = trtllm ? SCALE(output2_scale_scalar, w2, FINITE, false)
                                  : SCALE(w2_alpha, w2, FINITE, false);
        columns[count++] = SCALE(output1_scale_scalar, up_scalar, FINITE, false);
        if (moebit_has_input_scales(args->act_format, args->per_token_scale)) {
            columns[count++] = SCALE(fc1_input_scale, input13, POSITIVE, false);
            columns[count++] = SCALE(fc2_input_scale, input2, POSITIVE, false);
        } else if (args->per_token_scale && moebit_present(&args->fc2_input_scale)) {
            columns[count++] = SCALE(fc2_input_scale, token_base, POSITIVE, false);
        }
    }
    for (int i = 0; i < count; i++)
        if (!read_column(context, source, columns[i], given))
            return false;
    return true;
}

static bool read_parameters(moebit_context *context, const moebit_weights_source *source,
                            given_scales *given)
{
    const moebit_weights_args *args = source->args;
    const moebit_activation kind = args->activation;
    const bool oai = moebit_activation_has(kind, MOEBIT_READS_ALPHA_BETA);
    const bool situ = moebit_activation_has(kind, MOEBIT_READS_CAPS);
    const bool clamps = moebit_activation_has(kind, MOEBIT_READS_LIMIT);
    const bool needs_limit = moebit_activation_has(kind, MOEBIT_NEEDS_LIMIT);
    return (!oai || (read_column(context, source, PARAMETER(swiglu_alpha, alpha, FINITE), given) &&
                     read_column(context, source, PARAMETER(swiglu_beta, beta, FINITE), given))) &&
           (!clamps || read_column(context, source,
                                   PARAMETER(swiglu_limit, limit,
                                             needs_limit ? POSITIVE : POSITIVE_OR_INFINITE),
                                   given)) &&
           (!situ ||
            (read_column(context, source, PARAMETER(situ_beta, situ_beta, POSITIVE), given) &&
             read_column(context, source,
                         PARAMETER(situ_linear_beta, situ_linear_beta, NOT_NEGATIVE), given)));
}

/* The default w2_input_scale of 1 flushes a block of h whose maximum is below 6 * 2^-9. This
 * foresees that for tokens of unit size, as a norm leaves them, from the weights' global scales. */
static bool expect_room_for_h(moebit_context *context, const moebit_weights_source *source,
                              const given_scales *given)
{
    const moebit_weights_args *args = source->args;
    if (args->format != MOEBIT_FORMAT_NVFP4 || args->act_format != MOEBIT_FORMAT_NVFP4 ||
        args->per_token_scale || !moebit_present(&args->w13_global_scale) ||
        moebit_present(&args->w2_input_scale) || moebit_present(&args->w13_bias) ||
        !moebit_is_gated(args->activation))
        return true;
    const double peak_over_rms = 4.5, block_peak_of_h = 1.5; /* of Gaussian weights and tokens */
    const double hidden = 2 * (double)args->w13.shape[2];
    double largest = 0;
    for (int32_t i = 0; i < source->kept; i++) {
        double scales = fabs((double)given[i].w13[GATE] * given[i].w13[UP]);
        scales = args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS ? 1 / scales : scales;
        largest = fmax(largest, block_peak_of_h * hidden * scales *
                                    pow(MOEBIT_NVFP4_RANGE / peak_over_rms, 2));
    }
    return largest == 0 || largest >= MOEBIT_E2M1_MAX * MOEBIT_LEAST_BLOCK_SCALE ||
           moebit_invalid(context,
                          "these weights are so small that the default w2_input_scale of 1 would "
                          "flush the intermediate (about %.1g) to zero; give that scale or "
                          "per_token_scale",
                          largest);
}

given_scales *moebit_read_scales(moebit_context *context, const moebit_weights_source *source)
{
    given_scales *given = malloc((size_t)source->kept * sizeof *given);
    if (!given) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for the experts' scales");
        return NULL;
    }
    for (int32_t i = 0; i < source->kept; i++)
        given[i] =
            (given_scales){.input13 = {1, 1}, .input2 = {1, 1}, .alpha = {1}, .limit = {INFINITY}};
    if (expect_one_kind(context, source->args) && read_scales(context, source, given) &&
        read_parameters(context, source, given) && expect_room_for_h(context, source, given))
        return given;
    free(given);
    return NULL;
}
