/* Reading, writing and rounding values whose type is known only at run time. */
#ifndef MOEBIT_NUMERICS_TYPED_H
#define MOEBIT_NUMERICS_TYPED_H

#include "common/numerics/formats.h"
#include "moebit/tensor.h"

/* A matrix of floats or integers. Its dtype is MOEBIT_DTYPE_NONE if it is absent. */
typedef struct moebit_view {
    void *data;
    int64_t stride; /* elements between rows */
    moebit_dtype dtype;
} moebit_view;

MOEBIT_HOST_INLINE bool moebit_has(moebit_view view)
{
    return view.dtype != MOEBIT_DTYPE_NONE;
}

MOEBIT_INLINE float moebit_round_to(moebit_dtype dtype, float x)
{
    if (dtype == MOEBIT_DTYPE_BF16)
        return moebit_round_bf16(x);
    return dtype == MOEBIT_DTYPE_F16 ? moebit_f16_decode(moebit_f16_encode(x)) : x;
}

/* Widening is exact and keeps the sign and payload of a NaN. */
MOEBIT_INLINE float moebit_load(moebit_view view, int64_t row, int64_t col)
{
    const int64_t at = row * view.stride + col;
    if (view.dtype == MOEBIT_DTYPE_F32)
        return ((const float *)view.data)[at];
    const uint16_t code = ((const uint16_t *)view.data)[at];
    return view.dtype == MOEBIT_DTYPE_BF16 ? moebit_bf16_decode(code) : moebit_f16_decode(code);
}

/* Rounds to the view's type and makes a NaN canonical. */
MOEBIT_INLINE void moebit_store(moebit_view view, int64_t row, int64_t col, float x)
{
    const int64_t at = row * view.stride + col;
    if (view.dtype == MOEBIT_DTYPE_F32)
        ((float *)view.data)[at] = moebit_canonical(x);
    else
        ((uint16_t *)view.data)[at] =
            view.dtype == MOEBIT_DTYPE_BF16 ? moebit_bf16_encode(x) : moebit_f16_encode(x);
}

MOEBIT_INLINE int64_t moebit_load_index(moebit_view view, int64_t row, int64_t col)
{
    const int64_t at = row * view.stride + col;
    return view.dtype == MOEBIT_DTYPE_I64 ? ((const int64_t *)view.data)[at]
                                          : ((const int32_t *)view.data)[at];
}

MOEBIT_INLINE void moebit_store_index(moebit_view view, int64_t row, int64_t col, int32_t index)
{
    const int64_t at = row * view.stride + col;
    if (view.dtype == MOEBIT_DTYPE_I64)
        ((int64_t *)view.data)[at] = index;
    else
        ((int32_t *)view.data)[at] = index;
}

#endif
