/* A case's shared expert and latent projections, whose keys and tensors are those of the experts
 * behind a prefix. */
#include "common/options/scale_terms.h"
#include "validate/ops/moe/moe.h"

#include <string.h>

typedef moebit_weights_args arguments;

/* The generator chooses these itself, as they must fit the layer. */
#define KEY MOEBIT_UNDRAWN
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are strings and members. */
#define TENSOR(prefix, name) \
    MOEBIT_INPUT(prefix #name, name), .flags = MOEBIT_ON_HOST | MOEBIT_UNDRAWN
#define CONSTANT(name) MOEBIT_REAL("shared_" #name, name.value), .flags = KEY

/* clang-format off */
#define MATRICES(prefix)                                                                          \
    {MOEBIT_CHOICE(prefix "format", format, "format"), .flags = KEY,                              \
     .only = MOEBIT_WEIGHT_FORMATS},                                                              \
    {MOEBIT_CHOICE(prefix "act_format", act_format, "format"), .flags = KEY,                      \
     .only = MOEBIT_TOKEN_FORMATS},                                                               \
    {MOEBIT_CHOICE(prefix "scale_terms", scale_terms, "scale_terms"), .flags = KEY,               \
     .only = MOEBIT_BIT(MOEBIT_SCALE_TERMS_CHECKPOINT) |                                          \
             MOEBIT_BIT(MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS)},                                  \
    {MOEBIT_FLAG(prefix "per_token_scale", per_token_scale), .flags = KEY},                       \
    {MOEBIT_INPUT(prefix "w13", w13), .flags = MOEBIT_ON_HOST},                                   \
    {TENSOR(prefix, w13_scale) | MOEBIT_BYTES | MOEBIT_AS_F32},                                   \
    {TENSOR(prefix, w13_bias)},                                                                   \
    {TENSOR(prefix, w2)},                                                                         \
    {TENSOR(prefix, w2_scale) | MOEBIT_BYTES | MOEBIT_AS_F32},                                    \
    {TENSOR(prefix, w2_bias)},                                                                    \
    {TENSOR(prefix, w13_global_scale)},                                                           \
    {TENSOR(prefix, w2_global_scale)},                                                            \
    {TENSOR(prefix, w13_input_scale)},                                                            \
    {TENSOR(prefix, w2_input_scale)}
/* clang-format on */
/* NOLINTEND(bugprone-macro-parentheses) */

const moebit_field moebit_shared_fields[] = {
    MATRICES("shared_"),
    {MOEBIT_CHOICE("shared_activation", activation, "activation"), .flags = KEY},
    {CONSTANT(swiglu_alpha)},
    {CONSTANT(swiglu_beta)},
    {CONSTANT(swiglu_limit)},
    {CONSTANT(situ_beta)},
    {CONSTANT(situ_linear_beta)},
    {TENSOR("shared_", expert_norm_weight)},
    {0},
};

const moebit_field moebit_latent_fields[] = {MATRICES("latent_"), {0}};

static bool is_given(const moebit_file *file, const moebit_field *field)
{
    return moebit_is_key(field) ? moebit_file_get(file, field->name) != NULL
                                : moebit_file_find(file, field->name) != NULL;
}

static bool states(const moebit_file *file, const moebit_field *fields, size_t offset)
{
    for (const moebit_field *field = fields; field->name; field++)
        if (field->offset == offset)
            return is_given(file, field);
    return true; /* what has no key keeps its value */
}

#define INHERIT(member, value)                              \
    if (!states(file, fields, offsetof(arguments, member))) \
    part->member = (value)

void moebit_inherit_keys(const moebit_file *file, const moebit_field *fields,
                         const arguments *routed, arguments *part)
{
    INHERIT(format, routed->format);
    const bool alike = part->format == routed->format || routed->act_format == MOEBIT_FORMAT_BF16;
    INHERIT(act_format, alike ? routed->act_format : moebit_usual_act_format(part->format));
    INHERIT(per_token_scale, routed->per_token_scale && part->act_format == routed->act_format);
    INHERIT(scale_terms, moebit_scales_are_folded(routed->scale_terms) ? part->scale_terms
                                                                       : routed->scale_terms);
    INHERIT(activation, routed->activation);
    if (part->activation != routed->activation)
        return;
    INHERIT(swiglu_alpha.value, routed->swiglu_alpha.value);
    INHERIT(swiglu_beta.value, routed->swiglu_beta.value);
    INHERIT(swiglu_limit.value, routed->swiglu_limit.value);
    INHERIT(situ_beta.value, routed->situ_beta.value);
    INHERIT(situ_linear_beta.value, routed->situ_linear_beta.value);
}

static moebit_weights *prepare(moebit_runner *runner, const char *prefix,
                               const moebit_field *fields, const arguments *routed, arguments *part)
{
    if (!moebit_present(&part->w13)) {
        for (const moebit_field *field = fields; field->name; field++)
            if (is_given(runner->file, field))
                moebit_runner_refuse(runner, "%s needs the tensor %s_w13", field->name, prefix);
        return NULL;
    }
    if (!moebit_runner_ok(runner))
        return NULL;
    moebit_inherit_keys(runner->file, fields, routed, part);
    moebit_settle_input_scale(runner, part);
    moebit_weights *weights = NULL;
    moebit_error why;
    runner->status = moebit_context_status(
        runner->context, moebit_weights_create(runner->context, part, &weights), &why);
    if (!moebit_runner_ok(runner))
        moebit_error_format(runner->error, runner->status, "%s %s", prefix, why.message);
    return weights;
}

void moebit_prepare_parts(moebit_runner *runner, moebit_layer_arguments *layer,
                          moebit_weights *made[2])
{
    layer->latent.activation = MOEBIT_ACTIVATION_IDENTITY;
    made[0] = made[1] = NULL;
    moebit_weights **kept =
        runner->options->prepared_parts ? runner->options->prepared_parts : made;
    if (!kept[0])
        kept[0] = prepare(runner, "shared", moebit_shared_fields, &layer->weights, &layer->shared);
    if (!kept[1])
        kept[1] = prepare(runner, "latent", moebit_latent_fields, &layer->weights, &layer->latent);
    layer->call.shared = moebit_present(&layer->shared.w13) ? kept[0] : NULL;
    layer->call.latent = moebit_present(&layer->latent.w13) ? kept[1] : NULL;
}
