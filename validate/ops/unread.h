#ifndef MOEBIT_VALIDATE_OPS_UNREAD_H
#define MOEBIT_VALIDATE_OPS_UNREAD_H

#include "common/options/unread.h"
#include "validate/case/runner.h"

/* Finds a key or tensor that has no effect on a case, whose tensors are in its settings, and takes
 * it out of the settings. False if there is none. */
bool moebit_take_unread(const moebit_file *file, moebit_settings *settings, moebit_unread *found);

/* A user's case was refused for what it does not read. The judge's variants of it, such as one with
 * another router, may have such keys, and the core would refuse those. */
void moebit_drop_unread(moebit_runner *runner);

/* Tokens that are quantized already are the input of GEMM1. */
moebit_stage moebit_first_stage(const moebit_file *file, const moebit_moe_args *call);

/* Whether the recipe chooses between two scales for each block. */
bool moebit_is_four_over_six(int recipe);

#endif
