/* From a preset, its overrides and an operation's arguments to a choice in every field. */
#include "common/options/mma_models.h"
#include "common/options/presets.h"

#define DEPENDS (-1) /* a choice that needs the operation's arguments */

static bool within(uint32_t asked, uint32_t given)
{
    return asked == 0 || (asked & given) != 0;
}

/* `facts` has one bit in each set that the operation has. */
static bool holds(const moebit_condition *when, const moebit_condition *facts)
{
    return within(when->formats, facts->formats) && within(when->activations, facts->activations) &&
           within(when->methods, facts->methods) &&
           within(when->per_token_scale, facts->per_token_scale) &&
           within(when->f32_scales, facts->f32_scales) && within(when->grouped, facts->grouped) &&
           within(when->narrow_fp8, facts->narrow_fp8);
}

static void fill_unset(int32_t *restrict chosen, const moebit_numerics *rule, bool depends)
{
    int32_t values[MOEBIT_OPTION_COUNT];
    memcpy(values, (const char *)rule + MOEBIT_FIRST_OPTION, sizeof values);
    for (int i = 0; i < MOEBIT_OPTION_COUNT; i++)
        chosen[i] = chosen[i] != 0 ? chosen[i] : depends && values[i] != 0 ? DEPENDS : values[i];
}

/* Without `facts`, a field that a conditional rule would set first is left as DEPENDS. */
static void apply(const moebit_preset_block *block, const moebit_condition *facts, int32_t *chosen)
{
    static const moebit_condition no_facts;
    for (size_t i = 0; i < block->rule_count; i++) {
        const bool held = holds(&block->rules[i].when, facts ? facts : &no_facts);
        if (held || !facts)
            fill_unset(chosen, &block->rules[i].choices, !held);
    }
    for (int i = 0; i < MOEBIT_MAX_PRESET_BASES && block->bases[i]; i++)
        apply(block->bases[i], facts, chosen);
}

static moebit_numerics choices_given(moebit_preset preset, const moebit_condition *facts)
{
    int32_t chosen[MOEBIT_OPTION_COUNT] = {0};
    apply(moebit_preset_block_of(preset), facts, chosen);
    apply(moebit_preset_block_of(MOEBIT_PRESET_EXACT), facts, chosen);
    for (int i = 0; i < MOEBIT_OPTION_COUNT; i++)
        chosen[i] = chosen[i] == DEPENDS ? 0 : chosen[i];
    moebit_numerics choices = {.size = sizeof choices, .preset = preset};
    memcpy((char *)&choices + MOEBIT_FIRST_OPTION, chosen, sizeof chosen);
    return choices;
}

/* Sets the fields of `parts` that are still 0. */
static void choose(moebit_numerics *numerics, unsigned parts, const moebit_condition *facts)
{
    const moebit_numerics choices = choices_given(numerics->preset, facts);
    FOR_EACH_OPTION (option)
        if ((option->parts & parts) && moebit_option_get(numerics, option) == 0)
            moebit_option_set(numerics, option, moebit_option_get(&choices, option));
}

moebit_numerics moebit_preset_choices(moebit_preset preset)
{
    static _Thread_local moebit_numerics last; /* a call of the layer asks several times */
    if (last.size == 0 || last.preset != preset)
        last = choices_given(preset, NULL);
    return last;
}

moebit_recipe moebit_preset_recipe(moebit_preset preset, moebit_format format)
{
    return choices_given(preset, &(moebit_condition){.formats = MOEBIT_BIT(format)}).recipe;
}

moebit_promotion moebit_choose_promotion(const moebit_numerics *numerics)
{
    const moebit_condition facts = {.narrow_fp8 =
                                        moebit_architecture_of(numerics->accumulate)->narrow_fp8};
    return numerics->promotion ? numerics->promotion
                               : choices_given(numerics->preset, &facts).promotion;
}

moebit_scale_order moebit_choose_block_scale_order(const moebit_numerics *numerics)
{
    const moebit_condition facts = {.formats = MOEBIT_BIT(MOEBIT_FORMAT_FP8_BLOCK)};
    return numerics->scale_order ? numerics->scale_order
                                 : choices_given(numerics->preset, &facts).scale_order;
}

void moebit_choose_for_routing(moebit_numerics *numerics, const moebit_route_args *route)
{
    const moebit_condition facts = {.methods = MOEBIT_BIT(route->method),
                                    .grouped = route->n_group > 1};
    choose(numerics, MOEBIT_READS_ROUTING, &facts);
}

void moebit_choose_for_experts(moebit_numerics *numerics, moebit_format act_format,
                               moebit_activation activation, bool per_token_scale)
{
    const moebit_condition facts = {.formats = MOEBIT_BIT(act_format),
                                    .activations = MOEBIT_BIT(activation),
                                    .per_token_scale = per_token_scale,
                                    .f32_scales = numerics->scale_type == MOEBIT_SCALE_TYPE_F32};
    /* The requantizer follows the caller's recipe before the preset's own, and the preset's first
     * quantizer after that. */
    if (!numerics->requantize_recipe)
        numerics->requantize_recipe = numerics->recipe;
    choose(numerics,
           MOEBIT_READS_QUANTIZER | MOEBIT_READS_BLOCK_SCALES | MOEBIT_READS_EXPERTS |
               MOEBIT_READS_COMBINE,
           &facts);
    if (!numerics->requantize_recipe)
        numerics->requantize_recipe = numerics->recipe;
    if (per_token_scale)
        numerics->intermediate = MOEBIT_PRECISION_BF16;
}

bool moebit_models_a_kernel(moebit_preset preset)
{
    const moebit_preset_block *block = moebit_preset_block_of(preset);
    return (block->quantized | block->weight_only) != 0;
}

const char *moebit_preset_title(moebit_preset preset)
{
    const moebit_preset_block *block = moebit_preset_block_of(preset);
    return block ? block->title : NULL;
}

bool moebit_preset_has_kernel(moebit_preset preset, moebit_format format, moebit_format act_format)
{
    const moebit_preset_block *block = moebit_preset_block_of(preset);
    if (!block || moebit_choice_name("format", (int)format)[0] == '?')
        return false;
    if (!moebit_models_a_kernel(preset))
        return true;
    const uint32_t formats =
        act_format == MOEBIT_FORMAT_BF16 ? block->weight_only : block->quantized;
    return (formats & MOEBIT_BIT(format)) != 0;
}

moebit_norm_tree moebit_choose_tree(const moebit_numerics *numerics, moebit_norm_tree kernel_tree)
{
    if (numerics->norm_tree)
        return numerics->norm_tree;
    return moebit_models_a_kernel(numerics->preset) ? kernel_tree : MOEBIT_NORM_TREE_BLOCK256;
}
