/* One run of a kernel under test, and what came of it. */
#ifndef MOEBIT_VALIDATE_SEARCH_ATTEMPT_H
#define MOEBIT_VALIDATE_SEARCH_ATTEMPT_H

#include "io/error.h"
#include "moebit/fuzz.h"

typedef enum moebit_attempt_end {
    MOEBIT_ATTEMPT_INVALID, /* the kernel was not run */
    MOEBIT_ATTEMPT_DECLINED,
    MOEBIT_ATTEMPT_PASSED,
    MOEBIT_ATTEMPT_WRONG,
    MOEBIT_ATTEMPT_CRASHED, /* or gave results that do not fit the case */
} moebit_attempt_end;

typedef struct moebit_attempt {
    moebit_attempt_end end;
    bool undecided; /* it ended as PASSED, and the search goes on, but it counts as no pass */
    bool repeated;  /* likewise; it failed, but in a way that is known */
    moebit_error cause;
    const char *fault; /* static: the id of a catalogued one that reproduces the results, or NULL */
    moebit_file *results; /* the kernel's, or NULL; close them before the inputs */
} moebit_attempt;

/* Looks for the fault only if `diagnose`. Fails only if the search cannot go on. */
moebit_status moebit_try_kernel(moebit_context *context, const moebit_file *inputs,
                                const moebit_fuzz_options *options, bool diagnose,
                                moebit_attempt *attempt, moebit_error *error);

/* The `kind` of moebit_fuzz_result. */
void moebit_name_failure(const moebit_attempt *attempt, char *kind, size_t size);

/* A case with the keys and inputs of `inputs` and the out.* tensors of `results`, which may be
 * NULL. It borrows from both. Close it even after a failure. */
moebit_status moebit_join_case(const moebit_file *inputs, const moebit_file *results,
                               moebit_file **joined, moebit_error *error);

/* Reads the caller's options, and empties its result. */
moebit_status moebit_begin_search(const moebit_fuzz_options *given, moebit_fuzz_options *options,
                                  moebit_fuzz_result *result, moebit_error *error);

/* shrink.c. `inputs` have failed in `attempt`, whose results this closes. */
moebit_status moebit_shrink_failure(moebit_context *context, const moebit_file *inputs,
                                    const moebit_fuzz_options *options, moebit_attempt *attempt,
                                    moebit_fuzz_result *result, moebit_error *error);

#endif
