/* The layer's two GEMMs, over the shards of their weights and the splits of K. */
#ifndef MOEBIT_COMMON_LAYER_MULTIPLY_H
#define MOEBIT_COMMON_LAYER_MULTIPLY_H

#include "common/layer/jobs.h"

bool moebit_multiplies_in_parts(const moebit_moe_plan *plan);

/* Each also tells the stage after it whether the sums have their global scale already. */
void moebit_multiply_gate_up(moebit_context *context, moebit_chunk *part);
void moebit_multiply_down(moebit_context *context, moebit_chunk *part);

#endif
