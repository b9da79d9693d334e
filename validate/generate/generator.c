#include "validate/generate/generator.h"

#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/inputs.h"
#include "validate/case/staging.h"
#include "validate/generate/data_kinds.h"
#include "validate/ops/moe/moe.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define DEFAULT_BINADES 8

int64_t moebit_draw(moebit_generator *generator, int64_t low, int64_t high, int64_t usual)
{
    return generator->randomized ? moebit_random_between(&generator->random, low, high) : usual;
}

bool moebit_draw_one_in(moebit_generator *generator, int64_t count, bool usual)
{
    return generator->randomized ? moebit_random_one_in(&generator->random, count) : usual;
}

moebit_dtype moebit_draw_float_type(moebit_generator *generator, moebit_dtype usual)
{
    if (!moebit_draw_one_in(generator, 2, false))
        return usual;
    return (moebit_dtype)moebit_draw(generator, MOEBIT_DTYPE_F32, MOEBIT_DTYPE_F16, usual);
}

moebit_dtype moebit_draw_index_type(moebit_generator *generator)
{
    return moebit_draw_one_in(generator, 4, false) ? MOEBIT_DTYPE_I64 : MOEBIT_DTYPE_I32;
}

int64_t moebit_draw_width(moebit_generator *generator, int64_t step, int64_t most, int64_t usual)
{
    step = step > 0 ? step : 1;
    int64_t width = generator->randomized
                        ? step * moebit_draw(generator, 1, moebit_parts(most, step), 0)
                        : usual;
    generator->has_width = true;
    generator->has_odd_size |= width % 64 != 0;
    if (width % step != 0 && moebit_generator_ok(generator))
        generator->status =
            moebit_error_set(generator->error, MOEBIT_INVALID,
                             "the shape %s has a size of %" PRId64
                             ", but this format and layout need a multiple of %" PRId64,
                             generator->shape.name, width, step);
    return width;
}

bool moebit_key_given(const moebit_generator *generator, const char *key)
{
    return generator->randomized || moebit_file_get(generator->file, key);
}

/* One of the bits that are set. */
static int draw_value(moebit_generator *generator, uint32_t values)
{
    int value = 0;
    while (values && !(values & MOEBIT_BIT(value = (int)moebit_draw(generator, 0, 31, 0))))
        continue;
    return value;
}

void moebit_fit_recipe(moebit_generator *generator, moebit_recipe *recipe, moebit_format format)
{
    if (!generator->randomized || !*recipe || moebit_recipe_applies(*recipe, format))
        return;
    *recipe = (moebit_recipe)draw_value(generator, moebit_recipes_of(format));
}

static void draw_sample(moebit_generator *generator, const moebit_field *key)
{
    const char *chosen = key->samples;
    int64_t seen = 1;
    for (const char *at = chosen; (at = strchr(at, ' ')); at++)
        if (moebit_draw_one_in(generator, ++seen, false))
            chosen = at + 1;
    char text[MOEBIT_FLOAT_TEXT_SIZE];
    snprintf(text, sizeof text, "%.*s", (int)strcspn(chosen, " "), chosen);
    if (moebit_generator_ok(generator))
        generator->status =
            moebit_key_parse(key, text, generator->settings.arguments, generator->error);
}

static void draw_keys(moebit_generator *generator)
{
    const moebit_fields *fields = &generator->settings.fields;
    for (const moebit_field *key = fields->at; key < fields->at + fields->count; key++) {
        bool always = key->flags & (MOEBIT_REQUIRED | MOEBIT_STATED);
        int odds = key->flags & MOEBIT_RARE ? 6 : 2;
        if (!moebit_is_key(key) || key->flags & MOEBIT_UNDRAWN ||
            !(always || moebit_draw_one_in(generator, odds, false)))
            continue;
        if (key->samples)
            draw_sample(generator, key);
        else if (key->type == MOEBIT_FIELD_CHOICE || key->type == MOEBIT_FIELD_FLAG)
            moebit_key_put(key, generator->settings.arguments,
                           draw_value(generator, moebit_field_values(key)));
    }
}

/* A third of the cases have a plain preset, a third a few overrides and a third many. */
static void draw_numerics(moebit_generator *generator)
{
    moebit_numerics *numerics = &generator->settings.numerics;
    if (!generator->settings.operation->numerics)
        return;
    moebit_field choice = {.enumeration = "preset"};
    numerics->preset = (moebit_preset)draw_value(generator, moebit_field_values(&choice));
    int64_t density = moebit_draw(generator, 0, 2, 0);
    for (int i = 0; density && (choice.enumeration = moebit_numerics_key(i)); i++) {
        if (!moebit_reads_numerics(generator->settings.operation, choice.enumeration) ||
            moebit_draw(generator, 1, 5, 0) > (density == 1 ? 1 : 4))
            continue;
        uint32_t values = moebit_field_values(&choice) & ~MOEBIT_BIT(0);
        int value = values ? draw_value(generator, values) : (int)moebit_draw(generator, 1, 5, 0);
        moebit_numerics_set(numerics, choice.enumeration, value);
    }
}

static void draw_sizes(moebit_generator *generator)
{
    moebit_shape *shape = &generator->shape;
    shape->name = "drawn";
    shape->experts = (int32_t)moebit_draw(generator, 1, 12, 0);
    shape->top_k = (int32_t)moebit_draw(generator, 1, shape->experts < 4 ? shape->experts : 4, 0);
    generator->tokens =
        moebit_draw_one_in(generator, 25, false) ? 0 : moebit_draw(generator, 1, 9, 0);
}

void moebit_choose_data(moebit_generator *generator, moebit_data data)
{
    generator->data = moebit_describe_data(data).is_distribution ? data : MOEBIT_DATA_GAUSSIAN;
    generator->realistic = data == MOEBIT_DATA_REALISTIC;
    generator->edges = data == MOEBIT_DATA_EDGES;
    generator->strict = data == MOEBIT_DATA_STRICT;
}

/* Without constants, swiglu_oai would be silu. These are gpt-oss's. */
static void settle_activation(const moebit_generator *generator, moebit_weights_args *weights)
{
    if (weights->activation != MOEBIT_ACTIVATION_SWIGLU_OAI ||
        moebit_key_given(generator, "swiglu_alpha") || moebit_key_given(generator, "swiglu_beta"))
        return;
    weights->swiglu_alpha.value = 1.702f;
    weights->swiglu_beta.value = 1;
}

static void make_inputs(moebit_generator *generator)
{
    const moebit_operation *operation = generator->settings.operation;
    if (operation == &moebit_moe_operation)
        settle_activation(generator,
                          &((moebit_layer_arguments *)generator->settings.arguments)->weights);
    if (!generator->strict)
        operation->make(generator, generator->settings.arguments);
    else if (operation == &moebit_moe_operation)
        moebit_make_strict_layer(generator, generator->settings.arguments);
    else if (operation == &moebit_dot_operation)
        moebit_make_strict_dot(generator, generator->settings.arguments);
    else
        moebit_generator_refuse(generator, "only moe and dot have strict inputs");
    if (moebit_generator_ok(generator) && generator->edges)
        moebit_make_edges(generator);
    if (moebit_generator_ok(generator) && generator->strict)
        generator->status =
            moebit_file_set(generator->file, MOEBIT_INPUTS_KEY, "strict", generator->error);
}

moebit_status moebit_make_case(moebit_generator *generator, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_open_reference(&generator->converter, error));
    generator->error = error;
    generator->random = moebit_random_seeded(generator->seed, 0);
    generator->binades = generator->binades ? generator->binades : DEFAULT_BINADES;
    generator->status = moebit_settings_read(generator->file, &generator->settings, error);
    moebit_file *stated = NULL;
    if (moebit_generator_ok(generator))
        generator->status = moebit_file_alias(generator->file, &stated, error);
    if (moebit_generator_ok(generator) && generator->randomized) {
        draw_keys(generator);
        draw_numerics(generator);
        draw_sizes(generator);
    }
    if (moebit_generator_ok(generator))
        make_inputs(generator);
    if (moebit_generator_ok(generator))
        generator->status = moebit_settings_write(&generator->settings, generator->file, error);
    if (moebit_generator_ok(generator))
        generator->status = moebit_remove_unread(generator->file, stated, error);
    if (moebit_generator_ok(generator))
        generator->status = moebit_state_default_scale(generator->file, error);
    moebit_file_close(stated);
    moebit_settings_release(&generator->settings);
    moebit_context_destroy(generator->converter);
    return generator->status;
}
