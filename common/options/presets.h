/* From a preset and its overrides to a choice in every field. */
#ifndef MOEBIT_COMMON_OPTIONS_PRESETS_H
#define MOEBIT_COMMON_OPTIONS_PRESETS_H

#include "common/runtime/arguments.h"

/* Checks `given`, which may be NULL, and makes the choices that need no more than the preset.
 * The functions below make the others. */
bool moebit_resolve(moebit_context *context, const moebit_numerics *given,
                    moebit_numerics *numerics);

/* The preset's choices, with 0 in the fields that depend on the operation. */
moebit_numerics moebit_preset_choices(moebit_preset preset);

moebit_recipe moebit_preset_recipe(moebit_preset preset, moebit_format format);
moebit_promotion moebit_choose_promotion(const moebit_numerics *numerics);
void moebit_choose_for_routing(moebit_numerics *numerics, const moebit_route_args *route);
void moebit_choose_for_experts(moebit_numerics *numerics, moebit_format act_format,
                               moebit_activation activation, bool per_token_scale);
/* Another project's, as against exact and moebit's own. */
bool moebit_models_a_kernel(moebit_preset preset);
/* `kernel_tree` is that of the real kernel that the operation is named for. */
moebit_norm_tree moebit_choose_tree(const moebit_numerics *numerics, moebit_norm_tree kernel_tree);

#endif
