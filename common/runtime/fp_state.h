/* Results must not depend on the caller's rounding mode or flush-to-zero state, so every thread
 * that computes switches to the defaults and back. */
#ifndef MOEBIT_COMMON_RUNTIME_FP_STATE_H
#define MOEBIT_COMMON_RUNTIME_FP_STATE_H

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned moebit_fp_state;

static inline void moebit_fp_enter(moebit_fp_state *saved)
{
    *saved = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
}

static inline void moebit_fp_leave(const moebit_fp_state *saved)
{
    _mm_setcsr(*saved);
}
#else
#include <fenv.h>

typedef fenv_t moebit_fp_state;

static inline void moebit_fp_enter(moebit_fp_state *saved)
{
    (void)fegetenv(saved);
    (void)fesetenv(FE_DFL_ENV);
}

static inline void moebit_fp_leave(const moebit_fp_state *saved)
{
    (void)fesetenv(saved);
}
#endif

#endif
