/* The forms of finalize that the tests of several ranks go through. */
#ifndef TESTS_COMM_FINALIZE_ARGS_H
#define TESTS_COMM_FINALIZE_ARGS_H

#include "tests/comm/model.h"

/* With a residual and the norms that the variant has, but for the plain sum of `plain`. */
moebit_finalize_args new_finalize_args(moebit_finalize_variant variant, bool plain, int64_t tokens,
                                       int64_t hidden);

/* New outputs where `args` has some, of `tokens` rows. */
moebit_finalize_args with_fresh_outputs(moebit_finalize_args args, int64_t tokens);

void stage_finalize(moebit_finalize_args *args);

/* Finishes `sum`, which is finalize's y before a post norm, into the outputs of `args`. */
void finish_by_norms(moebit_finalize_args args, moebit_tensor sum);

/* Holds `got` to some rows of `want`. */
void assert_same_outputs(moebit_finalize_args got, moebit_finalize_args want, moebit_range rows);

#endif
