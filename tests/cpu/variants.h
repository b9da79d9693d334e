/* The cpu backend in each instruction set that this machine has, on one thread and on three. The
 * harness's `context` is the reference. */
#ifndef TESTS_CPU_VARIANTS_H
#define TESTS_CPU_VARIANTS_H

#include "tests/support/tensors.h"

#define RUN_AGAINST_REF(tests) \
    cmocka_run_group_tests_name("cpu", tests, open_variants, close_variants)

extern moebit_context *variants[];
extern int variant_count;

int open_variants(void **state);
int close_variants(void **state);

/* Runs `call` on the reference and on each variant, and compares the tensors that `outputs` point
 * to, which are members of `arguments`. The list ends with NULL. */
typedef moebit_status operation(moebit_context *context, const void *arguments);
void assert_all_agree(operation *call, const void *arguments, moebit_tensor *const *outputs);

/* A copy that ends at a page which cannot be touched. It lasts as long as the program. */
moebit_tensor fenced(moebit_tensor tensor);

#endif
