#include "common/runtime/view.h"

#include <stdlib.h>

moebit_tensor moebit_slice(const moebit_tensor *tensor, int64_t first, int64_t count)
{
    if (!moebit_present(tensor))
        return (moebit_tensor){0};
    moebit_tensor rows =
        moebit_tensor_2d(tensor->data, tensor->dtype, count, moebit_tensor_cols(tensor));
    rows.row_stride = moebit_stride(tensor);
    if (tensor->data)
        rows.data = (uint8_t *)tensor->data + first * moebit_stride_bytes(tensor);
    return rows;
}

moebit_tensor moebit_slice_flat(const moebit_tensor *tensor, int64_t first, int64_t count,
                                int64_t cols)
{
    const moebit_tensor matrix = moebit_tensor_2d(tensor->data, tensor->dtype, first + count, cols);
    return moebit_slice(&matrix, first, count);
}

moebit_tensor moebit_or_scratch(moebit_context *context, moebit_tensor tensor, moebit_dtype dtype,
                                int64_t rows, int64_t cols)
{
    if (moebit_present(&tensor))
        return tensor;
    return moebit_tensor_2d(moebit_take(context, rows * cols, moebit_dtype_size(dtype)), dtype,
                            rows, cols);
}

void moebit_fill(moebit_context *context, const moebit_tensor *tensor, int byte)
{
    if (moebit_running(context) && moebit_present(tensor) && moebit_elements(tensor) > 0)
        context->backend.fill(context, tensor->data, byte,
                              (size_t)moebit_tensor_cols(tensor) * moebit_dtype_size(tensor->dtype),
                              (size_t)moebit_tensor_rows(tensor),
                              (size_t)moebit_stride_bytes(tensor));
}

moebit_view moebit_fetch(moebit_context *context, const moebit_tensor *tensor)
{
    moebit_view copy = {NULL, moebit_stride(tensor), tensor->dtype};
    if (!moebit_present(tensor) || moebit_elements(tensor) == 0)
        return copy;
    const size_t bytes =
        (size_t)((moebit_tensor_rows(tensor) - 1) * copy.stride + moebit_tensor_cols(tensor)) *
        moebit_dtype_size(tensor->dtype);
    copy.data = malloc(bytes);
    if (copy.data)
        context->backend.copy(context, copy.data, tensor->data, bytes);
    else
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
    moebit_wait(context);
    return copy;
}
