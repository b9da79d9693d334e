/* Rounding toward zero, in which a tensor core's step is often one IEEE addition. Compilers move
 * arithmetic across these switches, so it must sit behind a call that they cannot inline. */
#ifndef MOEBIT_CPU_ROUNDING_H
#define MOEBIT_CPU_ROUNDING_H

#include "common/runtime/fp_state.h"

#include <stdbool.h>

static inline void moebit_round_toward_zero(bool on)
{
#if defined(__x86_64__)
    _MM_SET_ROUNDING_MODE(on ? _MM_ROUND_TOWARD_ZERO : _MM_ROUND_NEAREST);
#else
    (void)fesetround(on ? FE_TOWARDZERO : FE_TONEAREST);
#endif
}

#endif
