/* Working with tensors that have been checked. */
#ifndef MOEBIT_COMMON_RUNTIME_VIEW_H
#define MOEBIT_COMMON_RUNTIME_VIEW_H

#include "common/runtime/context.h"

static inline bool moebit_present(const moebit_tensor *tensor)
{
    return tensor->dtype != MOEBIT_DTYPE_NONE;
}

static inline int64_t moebit_stride(const moebit_tensor *tensor)
{
    return tensor->row_stride != 0 ? tensor->row_stride : moebit_tensor_cols(tensor);
}

static inline int64_t moebit_stride_bytes(const moebit_tensor *tensor)
{
    return moebit_stride(tensor) * (int64_t)moebit_dtype_size(tensor->dtype);
}

static inline int64_t moebit_elements(const moebit_tensor *tensor)
{
    return moebit_tensor_rows(tensor) * moebit_tensor_cols(tensor);
}

static inline moebit_view moebit_view_of(const moebit_tensor *tensor)
{
    return (moebit_view){tensor->data, moebit_stride(tensor), tensor->dtype};
}

/* The address of an optional tensor. */
static inline void *moebit_address_of(const moebit_tensor *tensor)
{
    return moebit_present(tensor) ? tensor->data : NULL;
}

/* Rows [first, first + count) as a matrix. An absent tensor stays absent. */
moebit_tensor moebit_slice(const moebit_tensor *tensor, int64_t first, int64_t count);
/* The same for a flat tensor, taken as rows of `cols`. */
moebit_tensor moebit_slice_flat(const moebit_tensor *tensor, int64_t first, int64_t count,
                                int64_t cols);

/* `tensor` if it is present, else a matrix in the workspace. */
moebit_tensor moebit_or_scratch(moebit_context *context, moebit_tensor tensor, moebit_dtype dtype,
                                int64_t rows, int64_t cols);

void moebit_fill(moebit_context *context, const moebit_tensor *tensor, int byte);

/* A copy on the host, wherever the tensor lies; free() its data. It has none if the tensor is
 * absent or empty, or if memory runs out. */
moebit_view moebit_fetch(moebit_context *context, const moebit_tensor *tensor);

#endif
