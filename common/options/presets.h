/* What a preset is made of. presets.c has the presets, and resolve.c applies them. */
#ifndef MOEBIT_COMMON_OPTIONS_PRESETS_H
#define MOEBIT_COMMON_OPTIONS_PRESETS_H

#include "common/options/options.h"
#include "common/runtime/arguments.h"

/* The options follow each other as 32-bit integers, from here to the end of moebit_numerics. */
#define MOEBIT_FIRST_OPTION offsetof(moebit_numerics, accumulate)
_Static_assert(sizeof(moebit_accumulate) == sizeof(int32_t) &&
                   sizeof(moebit_numerics) -
                           (MOEBIT_FIRST_OPTION + MOEBIT_OPTION_COUNT * sizeof(int32_t)) <
                       _Alignof(moebit_numerics),
               "options.h lists every field of moebit_numerics");

/* When a rule holds. The sets have a bit for each value; a member that is 0 asks for nothing. */
typedef struct moebit_condition {
    uint32_t formats; /* of what is quantized: the tokens, in a layer */
    uint32_t activations;
    uint32_t methods;
    bool per_token_scale; /* in a layer */
    bool f32_scales;      /* in a layer: scale_type is f32 */
    bool grouped;         /* n_group is more than 1 */
    bool narrow_fp8;      /* as in moebit_architecture */
} moebit_condition;

/* Sets the fields of `choices` that are not 0. */
typedef struct moebit_preset_rule {
    moebit_condition when;
    moebit_numerics choices;
} moebit_preset_rule;

#define MOEBIT_MAX_PRESET_BASES 3

/* A field is set by the first rule that holds, then by the bases in order, then as in `exact`. */
typedef struct moebit_preset_block {
    const char *title;
    /* The layers that another project's kernel has: sets of weight formats, for activations that
     * are quantized and for BF16. Both are empty for exact and for moebit's own kernels. */
    uint32_t quantized, weight_only;
    const struct moebit_preset_block *bases[MOEBIT_MAX_PRESET_BASES];
    const moebit_preset_rule *rules;
    size_t rule_count;
} moebit_preset_block;

extern const char *const moebit_preset_names[];
const moebit_preset_block *moebit_preset_block_of(moebit_preset preset);

/* Checks `given`, which may be NULL, and makes the choices that need no more than the preset.
 * The functions below make the others. */
bool moebit_resolve(moebit_context *context, const moebit_numerics *given,
                    moebit_numerics *numerics);

/* The preset's choices, with 0 in the fields that depend on the operation. */
moebit_numerics moebit_preset_choices(moebit_preset preset);

moebit_recipe moebit_preset_recipe(moebit_preset preset, moebit_format format);
moebit_promotion moebit_choose_promotion(const moebit_numerics *numerics);
moebit_scale_order moebit_choose_block_scale_order(const moebit_numerics *numerics);
void moebit_choose_for_routing(moebit_numerics *numerics, const moebit_route_args *route);
void moebit_choose_for_experts(moebit_numerics *numerics, moebit_format act_format,
                               moebit_activation activation, bool per_token_scale);
bool moebit_models_a_kernel(moebit_preset preset);
/* `kernel_tree` is that of the real kernel that the operation is named for. */
moebit_norm_tree moebit_choose_tree(const moebit_numerics *numerics, moebit_norm_tree kernel_tree);

static inline int32_t moebit_option_get(const moebit_numerics *numerics,
                                        const moebit_option *option)
{
    int32_t value;
    memcpy(&value, (const char *)numerics + option->offset, sizeof value);
    return value;
}

static inline void moebit_option_set(moebit_numerics *numerics, const moebit_option *option,
                                     int32_t value)
{
    memcpy((char *)numerics + option->offset, &value, sizeof value);
}

#endif
