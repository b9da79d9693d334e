/* Argument checks. Each returns whether it passed and, if not, records why. */
#ifndef MOEBIT_COMMON_RUNTIME_ARGUMENTS_H
#define MOEBIT_COMMON_RUNTIME_ARGUMENTS_H

#include "common/runtime/sized.h"
#include "common/runtime/view.h"

#define MOEBIT_ONLY(dtype) (1u << (dtype))
#define MOEBIT_F32 MOEBIT_ONLY(MOEBIT_DTYPE_F32)
#define MOEBIT_I32 MOEBIT_ONLY(MOEBIT_DTYPE_I32)
#define MOEBIT_FLOATS (MOEBIT_F32 | MOEBIT_ONLY(MOEBIT_DTYPE_BF16) | MOEBIT_ONLY(MOEBIT_DTYPE_F16))
#define MOEBIT_INDICES (MOEBIT_I32 | MOEBIT_ONLY(MOEBIT_DTYPE_I64))
#define MOEBIT_ANY_DTYPE (~MOEBIT_OPTIONAL)
#define MOEBIT_OPTIONAL MOEBIT_ONLY(MOEBIT_DTYPE_NONE) /* in a set of types: may be absent */

#define moebit_invalid(context, ...) (moebit_fail(context, MOEBIT_INVALID, __VA_ARGS__), false)
#define moebit_unsupported(context, ...) \
    (moebit_fail(context, MOEBIT_UNSUPPORTED, __VA_ARGS__), false)

/* Overwrites the defaults with the fields that the caller's struct has. */
bool moebit_adopt(moebit_context *context, void *defaulted, size_t size, const void *given);

bool moebit_expect_choice(moebit_context *context, const char *key, int value);
bool moebit_expect_range(moebit_context *context, const char *name, int64_t value, int64_t least,
                         int64_t most);
bool moebit_expect_multiple(moebit_context *context, const char *name, int64_t value, int64_t step,
                            const char *reason);

/* `dtypes` is a set made of the masks above. */
bool moebit_expect_tensor(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          unsigned dtypes);
bool moebit_expect_matrix(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          unsigned dtypes, int64_t rows, int64_t cols);
/* Any shape with `count` elements and no gaps. */
bool moebit_expect_flat(moebit_context *context, const char *name, const moebit_tensor *tensor,
                        unsigned dtypes, int64_t count);
bool moebit_expect_absent(moebit_context *context, const char *name, const moebit_tensor *tensor,
                          const char *reason);

#endif
