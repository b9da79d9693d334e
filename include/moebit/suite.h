/* A fixed set of small inputs that between them trigger the known faults of MoE kernels. Part of
 * the library moebit_tools. */
#ifndef MOEBIT_SUITE_H
#define MOEBIT_SUITE_H

#include "moebit/case.h"

MOEBIT_API int moebit_suite_count(void);

/* Both strings are static, and NULL for an index that is out of range. */
MOEBIT_API const char *moebit_suite_name(int index);    /* "strict-nvfp4" */
MOEBIT_API const char *moebit_suite_purpose(int index); /* the faults that it is there for */

/* One case, without results, or NULL on failure. The caller closes it. Run the cases in order and
 * on one workspace, since some expose what an earlier one left behind. */
MOEBIT_API moebit_status moebit_suite_case(int index, uint64_t seed, moebit_file **file,
                                           moebit_error *error);

/* The same for one kernel, whose `keys` are a case without tensors, or NULL for any. The case gets
 * those keys that it reads. `*file` is NULL if it has another operation or sets one of them
 * otherwise, and the status is MOEBIT_UNSUPPORTED if it cannot be made with them. With `one_scale`,
 * an expert's gate and up share their global scale, as most kernels need. */
MOEBIT_API moebit_status moebit_suite_case_for(const moebit_file *keys, int index, uint64_t seed,
                                               bool one_scale, moebit_file **file,
                                               moebit_error *error);

/* Keys that name a format stand for the plain layer or quantizer in all that they leave out: the
 * format's usual activations, SiLU, linear scales in a checkpoint's terms, one rank, and no shared
 * expert. Whether the case is such a one; always true without a format. */
MOEBIT_API bool moebit_suite_is_plain(const moebit_file *keys, const moebit_file *file);

#endif
