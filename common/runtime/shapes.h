/* Tensors that have the right number of elements, and would still be misread. Each check passes an
 * absent tensor, and comes after that of its extents. */
#ifndef MOEBIT_COMMON_RUNTIME_SHAPES_H
#define MOEBIT_COMMON_RUNTIME_SHAPES_H

#include "common/runtime/arguments.h"

/* At most one axis is longer than 1. */
bool moebit_expect_vector(moebit_context *context, const char *name, const moebit_tensor *tensor);

typedef struct moebit_named_tensor {
    const char *name;
    const moebit_tensor *tensor;
} moebit_named_tensor;

/* Those whose rows lie along several axes, as a batch of sequences does, agree on these axes. The
 * list ends with {0}. */
bool moebit_expect_same_rows(moebit_context *context, const moebit_named_tensor *tensors);

/* One with three axes or more has the experts along the first. */
bool moebit_expect_experts_first(moebit_context *context, const char *name,
                                 const moebit_tensor *tensor, int64_t experts);

/* Each entry is -1, or the index of one of `count` things, which `what` names. Device memory is not
 * read. */
bool moebit_expect_indices(moebit_context *context, const char *name, const moebit_tensor *tensor,
                           int64_t count, const char *what);

#endif
