/* Choosing the instruction that a pair of formats runs on. */
#ifndef MOEBIT_COMMON_OPS_DOT_H
#define MOEBIT_COMMON_OPS_DOT_H

#include "common/runtime/context.h"

#ifdef __cplusplus
extern "C" {
#endif

moebit_dot_plan moebit_plan_dot(const moebit_numerics *numerics, moebit_format a, moebit_format b,
                                int64_t depth);

#ifdef __cplusplus
}
#endif

#endif
