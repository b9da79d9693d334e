/* Reaching into a cuda context that runs on the twins. */
#ifndef TESTS_CUDA_TWINS_H
#define TESTS_CUDA_TWINS_H

#include "moebit/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum twin_fault {
    TWINS_SOUND,
    TWINS_REVERSE_SCALES,
    TWINS_SUM_COARSELY,
    TWINS_LOSE_COMMITS,
    TWINS_OTHER_EX2,
    TWINS_MIND_SIGNS_OF_SCALES,
    TWINS_NEGATE_SUMS,
} twin_fault;

void plant_in_twins(moebit_context *twins, twin_fault fault);

/* Repeats the comparison that a new context makes. Gives the kernels' name, or NULL. */
const char *compare_approximations(moebit_context *twins);

/* Whether cuda/emulated has summed exactly since this was last asked. */
bool took_exact_emulation(moebit_context *twins);

/* As if the GPU were that small. */
void shrink_gpu(moebit_context *twins, int multiprocessors, int shared_bytes);

#ifdef __cplusplus
}
#endif

#endif
