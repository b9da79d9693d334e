#include "tests/support/device.h"

static size_t dense_bytes(moebit_tensor tensor)
{
    return (size_t)(rows_of(tensor) * cols_of(tensor)) * moebit_dtype_size(tensor.dtype);
}

moebit_tensor uploaded(moebit_context *device, moebit_tensor host)
{
    moebit_tensor tensor = host;
    if (host.dtype == MOEBIT_DTYPE_NONE)
        return tensor;
    assert_int_equal(moebit_alloc(device, dense_bytes(host), &tensor.data), MOEBIT_OK);
    assert_int_equal(moebit_copy(device, tensor.data, host.data, dense_bytes(host)), MOEBIT_OK);
    return tensor;
}

moebit_tensor taken_back(moebit_context *device, moebit_tensor tensor)
{
    const moebit_tensor host = new_like(tensor);
    if (tensor.dtype == MOEBIT_DTYPE_NONE)
        return host;
    assert_int_equal(moebit_copy(device, host.data, tensor.data, dense_bytes(host)), MOEBIT_OK);
    moebit_free(device, tensor.data);
    return host;
}
