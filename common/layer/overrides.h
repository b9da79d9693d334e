#ifndef MOEBIT_COMMON_LAYER_OVERRIDES_H
#define MOEBIT_COMMON_LAYER_OVERRIDES_H

#include "common/layer/plan.h"

/* Refuses numerics that would have no effect on the layer that a caller has asked for. */
bool moebit_moe_check_overrides(moebit_context *context, const moebit_moe_args *args);

#endif
