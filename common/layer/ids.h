#ifndef MOEBIT_COMMON_LAYER_IDS_H
#define MOEBIT_COMMON_LAYER_IDS_H

#include "common/layer/plan.h"

/* Comes after moebit_moe_check. Ids in device memory are not read, since the call would wait. */
bool moebit_moe_check_ids(moebit_context *context, const moebit_moe_plan *plan, bool reads_tensors);

#endif
