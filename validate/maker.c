#include "validate/maker.h"

#include "validate/inputs/inputs.h"
#include "validate/ops/ops.h"
#include "validate/staging.h"
#include "validate/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define DEFAULT_BINADES 8

int64_t moebit_draw(moebit_maker *maker, int64_t low, int64_t high, int64_t usual)
{
    return maker->exploring ? moebit_random_between(&maker->random, low, high) : usual;
}

bool moebit_draw_one_in(moebit_maker *maker, int64_t count, bool usual)
{
    return maker->exploring ? moebit_random_one_in(&maker->random, count) : usual;
}

moebit_dtype moebit_draw_float_type(moebit_maker *maker, moebit_dtype usual)
{
    if (!moebit_draw_one_in(maker, 2, false))
        return usual;
    return (moebit_dtype)moebit_draw(maker, MOEBIT_DTYPE_F32, MOEBIT_DTYPE_F16, usual);
}

moebit_dtype moebit_draw_index_type(moebit_maker *maker)
{
    return moebit_draw_one_in(maker, 4, false) ? MOEBIT_DTYPE_I64 : MOEBIT_DTYPE_I32;
}

int64_t moebit_draw_width(moebit_maker *maker, int64_t step, int64_t most, int64_t usual)
{
    step = step > 0 ? step : 1;
    int64_t width =
        maker->exploring ? step * moebit_draw(maker, 1, moebit_parts(most, step), 0) : usual;
    maker->has_width = true;
    maker->has_odd_size |= width % 64 != 0;
    if (width % step != 0 && moebit_maker_ok(maker))
        maker->status = moebit_error_set(maker->error, MOEBIT_INVALID,
                                         "the shape %s has a size of %" PRId64
                                         ", but this format and layout need a multiple of %" PRId64,
                                         maker->shape.name, width, step);
    return width;
}

bool moebit_key_given(const moebit_maker *maker, const char *key)
{
    return maker->exploring || moebit_file_get(maker->file, key);
}

/* One of the bits that are set. */
static int draw_value(moebit_maker *maker, uint32_t values)
{
    int value = 0;
    while (values && !(values & MOEBIT_BIT(value = (int)moebit_draw(maker, 0, 31, 0))))
        continue;
    return value;
}

void moebit_fit_recipe(moebit_maker *maker, moebit_recipe *recipe, moebit_format format)
{
    if (!maker->exploring || !*recipe || moebit_recipe_applies(*recipe, format))
        return;
    *recipe = (moebit_recipe)draw_value(maker, moebit_recipes_of(format));
}

static void draw_sample(moebit_maker *maker, const moebit_field *key)
{
    const char *chosen = key->samples;
    int64_t seen = 1;
    for (const char *at = chosen; (at = strchr(at, ' ')); at++)
        if (moebit_draw_one_in(maker, ++seen, false))
            chosen = at + 1;
    char text[MOEBIT_FLOAT_TEXT_SIZE];
    snprintf(text, sizeof text, "%.*s", (int)strcspn(chosen, " "), chosen);
    if (moebit_maker_ok(maker))
        maker->status = moebit_key_parse(key, text, maker->settings.arguments, maker->error);
}

static void draw_keys(moebit_maker *maker)
{
    const moebit_fields *fields = &maker->settings.fields;
    for (const moebit_field *key = fields->at; key < fields->at + fields->count; key++) {
        bool always = key->flags & (MOEBIT_REQUIRED | MOEBIT_STATED);
        int odds = key->flags & MOEBIT_RARE ? 6 : 2;
        if (!moebit_is_key(key) || key->flags & MOEBIT_UNDRAWN ||
            !(always || moebit_draw_one_in(maker, odds, false)))
            continue;
        if (key->samples)
            draw_sample(maker, key);
        else if (key->type == MOEBIT_FIELD_CHOICE || key->type == MOEBIT_FIELD_FLAG)
            moebit_key_put(key, maker->settings.arguments,
                           draw_value(maker, moebit_field_values(key)));
    }
}

/* A third of the cases have a plain preset, a third a few overrides and a third many. */
static void draw_numerics(moebit_maker *maker)
{
    moebit_numerics *numerics = &maker->settings.numerics;
    if (!maker->settings.operation->numerics)
        return;
    moebit_field choice = {.enumeration = "preset"};
    numerics->preset = (moebit_preset)draw_value(maker, moebit_field_values(&choice));
    int64_t density = moebit_draw(maker, 0, 2, 0);
    for (int i = 0; density && (choice.enumeration = moebit_numerics_key(i)); i++) {
        if (!moebit_reads_numerics(maker->settings.operation, choice.enumeration) ||
            moebit_draw(maker, 1, 5, 0) > (density == 1 ? 1 : 4))
            continue;
        uint32_t values = moebit_field_values(&choice) & ~MOEBIT_BIT(0);
        int value = values ? draw_value(maker, values) : (int)moebit_draw(maker, 1, 5, 0);
        moebit_numerics_set(numerics, choice.enumeration, value);
    }
}

static void draw_sizes(moebit_maker *maker)
{
    moebit_shape *shape = &maker->shape;
    shape->name = "drawn";
    shape->experts = (int32_t)moebit_draw(maker, 1, 12, 0);
    shape->top_k = (int32_t)moebit_draw(maker, 1, shape->experts < 4 ? shape->experts : 4, 0);
    maker->tokens = moebit_draw_one_in(maker, 25, false) ? 0 : moebit_draw(maker, 1, 9, 0);
}

void moebit_choose_data(moebit_maker *maker, moebit_data data)
{
    maker->data = data < MOEBIT_DATA_COUNT ? data : MOEBIT_DATA_GAUSSIAN;
    maker->realistic = data == MOEBIT_DATA_REALISTIC;
    maker->edges = data == MOEBIT_DATA_EDGES;
    maker->strict = data == MOEBIT_DATA_STRICT;
}

static void make_inputs(moebit_maker *maker)
{
    const moebit_operation *operation = maker->settings.operation;
    if (!maker->strict)
        operation->make(maker, maker->settings.arguments);
    else if (operation == &moebit_moe_operation)
        moebit_make_strict_layer(maker, maker->settings.arguments);
    else if (operation == &moebit_dot_operation)
        moebit_make_strict_dot(maker, maker->settings.arguments);
    else
        moebit_maker_refuse(maker, "only moe and dot have strict inputs");
    if (moebit_maker_ok(maker) && maker->edges)
        moebit_make_edges(maker);
    if (moebit_maker_ok(maker) && maker->strict)
        maker->status = moebit_file_set(maker->file, MOEBIT_INPUTS_KEY, "strict", maker->error);
}

moebit_status moebit_make_case(moebit_maker *maker, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_open_reference(&maker->converter, error));
    maker->error = error;
    maker->random = moebit_random_seeded(maker->seed, 0);
    maker->binades = maker->binades ? maker->binades : DEFAULT_BINADES;
    maker->status = moebit_settings_read(maker->file, &maker->settings, error);
    if (moebit_maker_ok(maker) && maker->exploring) {
        draw_keys(maker);
        draw_numerics(maker);
        draw_sizes(maker);
    }
    if (moebit_maker_ok(maker))
        make_inputs(maker);
    if (moebit_maker_ok(maker))
        maker->status = moebit_settings_write(&maker->settings, maker->file, error);
    moebit_settings_release(&maker->settings);
    moebit_context_destroy(maker->converter);
    return maker->status;
}
