/* Searching for an input on which a kernel is wrong, and making such an input small. Part of the
 * library moebit_tools. The context computes what the kernel is held against. */
#ifndef MOEBIT_FUZZ_H
#define MOEBIT_FUZZ_H

#include "moebit/case.h"

/* Runs the kernel under test on a valid case, and gives a file with its out.* tensors. The library
 * closes that before `inputs`, so it may borrow from them. The status is
 *   MOEBIT_UNSUPPORTED    if the kernel does not take such a case, which is then passed over;
 *   MOEBIT_DEVICE_ERROR   if it crashed, which is a finding; equal messages mean the same crash;
 *   any other failure     to end the search with that error. */
typedef moebit_status (*moebit_kernel_function)(void *user, const moebit_file *inputs,
                                                moebit_file **results, moebit_error *error);

typedef struct moebit_fuzz_options {
    size_t size;
    moebit_kernel_function kernel; /* required */
    void *user;
    bool exact;    /* demand the bits of the case's numerics; else any legitimate variant passes */
    bool any_keys; /* the kernel obeys every key, so they may be drawn and removed */
    int64_t max_trials; /* kernel runs spent on shrinking; default 300 */

    /* moebit_fuzz only. A case is a function of the seed, its round and the fields after them. */
    uint64_t seed;
    int64_t first_round;
    int64_t rounds;    /* default 200 */
    const char *shape; /* as for moebit_case_generate; default NULL, which draws small ones */
    int32_t data;      /* a moebit_data; default -1, which draws one */
    int32_t reserved;
    bool one_scale; /* as for moebit_case_generate */

    /* For both functions: kinds of failure that were found before, each ended by a newline. They
     * are counted and passed over, so that a search can go on to others. Default NULL. */
    const char *known;
} moebit_fuzz_options;

MOEBIT_API void moebit_fuzz_defaults(moebit_fuzz_options *options, size_t size);

/* Set `size` before a call. */
typedef struct moebit_fuzz_result {
    size_t size;
    /* The smallest failing case, with the kernel's results unless it crashed. NULL if nothing
     * failed, and after an error. The caller closes it. */
    moebit_file *failing;
    char detail[512]; /* how it fails */
    bool crashed;
    int64_t trials;    /* kernel runs spent on shrinking */
    int64_t passed;    /* cases on which the kernel was identical or consistent */
    int64_t skipped;   /* drawn cases that were invalid, or that the kernel does not take */
    int64_t round;     /* the one that failed, or -1 */
    int64_t undecided; /* cases that neither passed nor were wrong */
    int64_t repeated;  /* failures of a known kind */
    /* Of `failing`: the id of a cause that reproduces it, else "no known cause"; or the message of
     * its crash. */
    char kind[128];
} moebit_fuzz_result;

/* Removes tokens, slots, experts and blocks of columns while the kernel still fails in the same
 * way: with a wrong result, or with the same crash. Results that `file` holds are ignored. */
MOEBIT_API moebit_status moebit_shrink(moebit_context *context, const moebit_file *file,
                                       const moebit_fuzz_options *options,
                                       moebit_fuzz_result *result, moebit_error *error);

/* Draws inputs for the keys of `model`, a case without tensors, until the kernel fails on one,
 * and shrinks that. With `any_keys`, it draws the other keys and the numerics too. It is an error
 * if no case could be tried. To go on after a failure, add its kind to `known` and start from the
 * next round. */
MOEBIT_API moebit_status moebit_fuzz(moebit_context *context, const moebit_file *model,
                                     const moebit_fuzz_options *options, moebit_fuzz_result *result,
                                     moebit_error *error);

#endif
