/* Describing tensors and formats. */
#include "moebit/tensor.h"

#include "common/numerics/recipe.h"

static const moebit_format_traits format_traits[] = {
    [MOEBIT_FORMAT_NVFP4] = {MOEBIT_DTYPE_U8, MOEBIT_DTYPE_U8, 2, MOEBIT_NVFP4_BLOCK},
    [MOEBIT_FORMAT_MXFP4] = {MOEBIT_DTYPE_U8, MOEBIT_DTYPE_U8, 2, MOEBIT_MX_BLOCK},
    [MOEBIT_FORMAT_MXFP8] = {MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_U8, 1, MOEBIT_MX_BLOCK},
    [MOEBIT_FORMAT_FP8_TENSOR] = {MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_F32, 1, 0},
    [MOEBIT_FORMAT_FP8_TOKEN] = {MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_F32, 1, 0},
    [MOEBIT_FORMAT_FP8_BLOCK] = {MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_F32, 1, MOEBIT_FP8_BLOCK},
    [MOEBIT_FORMAT_BF16] = {MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_NONE, 1, 0},
    [MOEBIT_FORMAT_FP16] = {MOEBIT_DTYPE_F16, MOEBIT_DTYPE_NONE, 1, 0},
    [MOEBIT_FORMAT_E4M3] = {MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_NONE, 1, 0},
    [MOEBIT_FORMAT_E5M2] = {MOEBIT_DTYPE_E5M2, MOEBIT_DTYPE_NONE, 1, 0},
    [MOEBIT_FORMAT_FP32] = {MOEBIT_DTYPE_F32, MOEBIT_DTYPE_NONE, 1, 0},
};

const moebit_format_traits *moebit_format_describe(moebit_format format)
{
    const size_t index = (size_t)format;
    return &format_traits[index < sizeof format_traits / sizeof *format_traits ? index : 0];
}

size_t moebit_dtype_size(moebit_dtype dtype)
{
    switch (dtype) {
    case MOEBIT_DTYPE_E4M3:
    case MOEBIT_DTYPE_E5M2:
    case MOEBIT_DTYPE_U8:
        return 1;
    case MOEBIT_DTYPE_BF16:
    case MOEBIT_DTYPE_F16:
        return 2;
    case MOEBIT_DTYPE_F32:
    case MOEBIT_DTYPE_I32:
        return 4;
    case MOEBIT_DTYPE_I64:
        return 8;
    default:
        return 0;
    }
}

moebit_tensor moebit_tensor_1d(const void *data, moebit_dtype dtype, int64_t count)
{
    return (moebit_tensor){(void *)data, dtype, 1, {count}, 0};
}

moebit_tensor moebit_tensor_2d(const void *data, moebit_dtype dtype, int64_t rows, int64_t cols)
{
    return (moebit_tensor){(void *)data, dtype, 2, {rows, cols}, 0};
}

moebit_tensor moebit_tensor_3d(const void *data, moebit_dtype dtype, int64_t matrices, int64_t rows,
                               int64_t cols)
{
    return (moebit_tensor){(void *)data, dtype, 3, {matrices, rows, cols}, 0};
}

int64_t moebit_tensor_rows(const moebit_tensor *tensor)
{
    uint64_t rows = 1; /* unsigned, so that an unchecked shape cannot overflow */
    for (int axis = 0; axis + 1 < tensor->rank && axis < MOEBIT_MAX_AXES; axis++)
        rows *= (uint64_t)tensor->shape[axis];
    return (int64_t)rows;
}

int64_t moebit_tensor_cols(const moebit_tensor *tensor)
{
    return tensor->rank > 0 && tensor->rank <= MOEBIT_MAX_AXES ? tensor->shape[tensor->rank - 1]
                                                               : 1;
}
