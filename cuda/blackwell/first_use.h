/* Small calls on a context whose kernels are unproven, held against the reference. */
#ifndef MOEBIT_CUDA_BLACKWELL_FIRST_USE_H
#define MOEBIT_CUDA_BLACKWELL_FIRST_USE_H

#include "moebit/context.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOEBIT_FIRST_USE_CAUSE_BYTES 176

/* On a failure, `cause` says which call failed or differed, and how. */
typedef moebit_status moebit_first_use_check(moebit_context *subject, moebit_format weights,
                                             moebit_format tokens,
                                             char cause[MOEBIT_FIRST_USE_CAUSE_BYTES]);

/* Quantizing every BF16 value to the tokens' format, which is FP4. */
moebit_first_use_check moebit_check_conversion;

/* Dot products and a layer in these formats, under the blackwell preset. */
moebit_first_use_check moebit_check_experts;

#ifdef __cplusplus
}
#endif

#endif
