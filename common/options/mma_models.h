/* The tensor cores of each architecture, described once. */
#ifndef MOEBIT_COMMON_OPTIONS_MMA_MODELS_H
#define MOEBIT_COMMON_OPTIONS_MMA_MODELS_H

#include "common/numerics/dot.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const moebit_mma_model moebit_ampere_16_bit, moebit_hopper_16_bit, moebit_ada_8_bit,
    moebit_hopper_8_bit, moebit_blackwell_8_bit, moebit_blackwell_4_bit;

/* A pair of formats without an instruction of its own is widened to 16 bits. */
typedef struct moebit_architecture {
    const moebit_mma_model *sixteen_bit; /* NULL for the exact sum */
    const moebit_mma_model *eight_bit;   /* or NULL */
    const moebit_mma_model *four_bit;    /* or NULL; with it, the 8-bit one takes block scales */
    bool lowers_mma_sync;                /* nvcc turns an FP8 mma.sync into two FP16 steps */
    bool narrow_fp8;                     /* so narrow an FP8 accumulator that kernels promote */
} moebit_architecture;

/* X(value, name, the members above), in the order of moebit_accumulate. */
#define MOEBIT_ARCHITECTURES(X)                                                                \
    X(EXACT, "exact", NULL, NULL, NULL, false, false)                                          \
    X(SM80, "sm80", &moebit_ampere_16_bit, NULL, NULL, false, false)                           \
    X(SM89, "sm89", &moebit_ampere_16_bit, &moebit_ada_8_bit, NULL, false, true)               \
    X(SM90, "sm90", &moebit_hopper_16_bit, &moebit_hopper_8_bit, NULL, true, true)             \
    X(SM100, "sm100", &moebit_hopper_16_bit, &moebit_blackwell_8_bit, &moebit_blackwell_4_bit, \
      true, false)                                                                             \
    X(SM120, "sm120", &moebit_hopper_16_bit, &moebit_blackwell_8_bit, &moebit_blackwell_4_bit, \
      false, false)

const moebit_architecture *moebit_architecture_of(moebit_accumulate accumulate);

/* Chooses the instruction that a pair of formats runs on. */
moebit_dot_plan moebit_plan_dot(const moebit_numerics *numerics, moebit_format a, moebit_format b,
                                int64_t depth);

/* Tuned kernels ask this, so that they serve every architecture with the same arithmetic. */
bool moebit_plan_uses(const moebit_dot_plan *plan, moebit_reading reading,
                      const moebit_mma_model *model);

#ifdef __cplusplus
}
#endif

#endif
