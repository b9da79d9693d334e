/* A generated layer's shared expert, shared gate and latent projections. */
#include "common/options/activations.h"
#include "validate/ops/moe/moe.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A key that is present gets its argument's value, and so does not follow the routed experts. */
static void state(moebit_generator *generator, const char *prefix, const char *key)
{
    char name[64];
    snprintf(name, sizeof name, "%s_%s", prefix, key);
    if (moebit_generator_ok(generator))
        generator->status = moebit_file_set(generator->file, name, "", generator->error);
}

static bool is_asked_for(const moebit_generator *generator, const moebit_field *fields)
{
    for (const moebit_field *field = fields; field->name; field++)
        if (moebit_is_key(field) && moebit_file_get(generator->file, field->name))
            return true;
    return false;
}

static int64_t step_of(moebit_format format)
{
    return moebit_most(moebit_format_block(format),
                       moebit_format_block(moebit_usual_act_format(format)));
}

/* A format of weights whose blocks divide `width`. */
static moebit_format draw_format(moebit_generator *generator, int64_t width)
{
    moebit_format format = (moebit_format)moebit_draw(generator, 0, MOEBIT_FORMAT_COUNT - 1, 0);
    bool fits = (moebit_layer_use_of(format) & MOEBIT_USE_WEIGHTS) &&
                width % moebit_most(step_of(format), 1) == 0;
    return fits ? format : MOEBIT_FORMAT_BF16;
}

/* Makes one ordinary expert in a case of its own, and moves its tensors over behind the prefix. */
static void make_part(moebit_generator *generator, const char *prefix, moebit_weights_args *weights,
                      int64_t intermediate)
{
    moebit_generator own = *generator;
    moebit_layer_arguments layer = {.weights = *weights};
    if (!moebit_generator_ok(generator) ||
        (generator->status = moebit_file_create(&own.file, generator->error)) != MOEBIT_OK)
        return;
    own.randomized = false;
    own.seed += (uint64_t)prefix[0];
    own.shape.intermediate = (int32_t)intermediate;
    moebit_make_experts(&own, &layer, 1);
    generator->status = own.status;
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(own.file, entry));) {
        char name[64];
        snprintf(name, sizeof name, "%s_%s", prefix, entry->name);
        moebit_tensor copy =
            moebit_make_zeros(generator, name, moebit_made_tensor(&own, entry->name));
        if (moebit_generator_ok(generator))
            memcpy(copy.data, entry->data, entry->bytes);
    }
    moebit_file_close(own.file);
    state(generator, prefix, "format");
    state(generator, prefix, "act_format");
    state(generator, prefix, "scale_terms");
    state(generator, prefix, "per_token_scale");
}

static void choose_formats(moebit_generator *generator, const char *act_key,
                           moebit_weights_args *part, int64_t width)
{
    if (generator->randomized)
        part->format = draw_format(generator, width);
    if (!moebit_file_get(generator->file, act_key))
        part->act_format = moebit_usual_act_format(part->format);
}

static void make_gain(moebit_generator *generator, const char *name, int64_t width)
{
    moebit_make_around(
        generator, name,
        moebit_tensor_1d(NULL, moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16), width), 1,
        0.5f);
}

static void make_latent(moebit_generator *generator, moebit_layer_arguments *layer)
{
    const int32_t width = generator->shape.hidden;
    choose_formats(generator, "latent_act_format", &layer->latent, width);
    /* The generator gives expert_norm's weight and the residual one width. */
    if (layer->finalize.variant != MOEBIT_FINALIZE_EXPERT_NORM)
        generator->shape.hidden *= 2;
    layer->latent.activation = MOEBIT_ACTIVATION_IDENTITY;
    make_part(generator, "latent", &layer->latent, width);
    if (moebit_draw_one_in(generator, 2, moebit_file_get(generator->file, "latent_norm_eps")))
        make_gain(generator, "latent_in_norm_weight", width);
    if (moebit_draw_one_in(generator, 2, false))
        make_gain(generator, "latent_out_norm_weight", width);
}

static void make_shared(moebit_generator *generator, moebit_layer_arguments *layer)
{
    moebit_weights_args *shared = &layer->shared;
    choose_formats(generator, "shared_act_format", shared, generator->shape.hidden);
    if (!moebit_file_get(generator->file, "shared_activation"))
        shared->activation = moebit_draw_one_in(generator, 2, true) ? layer->weights.activation
                                                                    : MOEBIT_ACTIVATION_GELU_NO_MUL;
    state(generator, "shared", "activation");
    if (shared->activation == MOEBIT_ACTIVATION_SWIGLU_OAI &&
        layer->weights.activation != MOEBIT_ACTIVATION_SWIGLU_OAI &&
        !moebit_file_get(generator->file, "shared_swiglu_beta"))
        shared->swiglu_beta.value = 1;
    if (moebit_activation_has(shared->activation, MOEBIT_READS_CAPS) &&
        shared->situ_beta.value == 0)
        shared->situ_beta.value = 4;
    if (moebit_activation_has(shared->activation, MOEBIT_NEEDS_LIMIT) &&
        isinf(shared->swiglu_limit.value))
        shared->swiglu_limit.value = 3;
    const int64_t step = moebit_most(step_of(shared->format), 8);
    make_part(generator, "shared", shared,
              moebit_draw_width(generator, step, 64, 2 * (int64_t)generator->shape.intermediate));
}

/* Whether it reads the tokens. */
static bool make_gate(moebit_generator *generator)
{
    const int64_t hidden = generator->shape.hidden;
    const bool computed = moebit_draw_one_in(generator, 2, false);
    const moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    if (computed)
        moebit_make_values(generator, "shared_gate_weight",
                           moebit_tensor_2d(NULL, dtype, 1, hidden), -1 / sqrtf((float)hidden));
    else
        moebit_make_around(generator, "shared_weights",
                           moebit_tensor_2d(NULL, dtype, generator->tokens, 1), 0.5f, 0.45f);
    return computed;
}

void moebit_make_parts(moebit_generator *generator, moebit_layer_arguments *layer)
{
    const moebit_moe_args *call = &layer->call;
    const bool whole = call->first_stage == MOEBIT_STAGE_QUANTIZE;
    const bool may_draw = call->last_stage == MOEBIT_STAGE_FINALIZE && !layer->ranks.ranks &&
                          !moebit_file_get(generator->file, "parallel");
    if (!may_draw && generator->randomized)
        return;
    if (whole && moebit_draw_one_in(generator, 12,
                                    is_asked_for(generator, moebit_latent_fields) ||
                                        moebit_file_get(generator->file, "latent_norm_eps")))
        make_latent(generator, layer);
    bool reads_tokens =
        moebit_draw_one_in(generator, 10, is_asked_for(generator, moebit_shared_fields));
    if (reads_tokens)
        make_shared(generator, layer);
    if ((reads_tokens || layer->route.num_shared_experts) &&
        moebit_draw_one_in(generator, 3, false))
        reads_tokens |= make_gate(generator);
    if (reads_tokens && !whole)
        moebit_make_values(
            generator, "shared_input",
            moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, generator->tokens, generator->shape.hidden),
            1);
}
