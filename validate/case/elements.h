/* Sizes and single elements of tensors in host memory without a row stride. */
#ifndef MOEBIT_VALIDATE_CASE_ELEMENTS_H
#define MOEBIT_VALIDATE_CASE_ELEMENTS_H

#include "common/options/formats.h"
#include "moebit/layout.h"
#include "moebit/tensor.h"

static inline bool moebit_present(const moebit_tensor *tensor)
{
    return tensor->dtype != MOEBIT_DTYPE_NONE;
}

static inline bool moebit_is_index(moebit_dtype dtype)
{
    return dtype == MOEBIT_DTYPE_I32 || dtype == MOEBIT_DTYPE_I64;
}

static inline int64_t moebit_count_elements(const moebit_tensor *tensor)
{
    return moebit_tensor_rows(tensor) * moebit_tensor_cols(tensor);
}

static inline size_t moebit_count_bytes(const moebit_tensor *tensor)
{
    return (size_t)moebit_count_elements(tensor) * moebit_dtype_size(tensor->dtype);
}

/* The parts of `size` that it takes to hold `count`, and their total size. */
static inline int64_t moebit_parts(int64_t count, int64_t size)
{
    return (count + size - 1) / size;
}

static inline int64_t moebit_whole_parts(int64_t count, int64_t size)
{
    return moebit_parts(count, size) * size;
}

uint64_t moebit_element_bits(const moebit_tensor *tensor, int64_t index);
void moebit_element_put(const moebit_tensor *tensor, int64_t index, uint64_t bits);

/* U8 and the index types count as integers. */
double moebit_element_value(const moebit_tensor *tensor, int64_t index);

/* The expert in a word of topk_packed, whose lower half is the weight. */
#define MOEBIT_PACKED_ID_SHIFT 16
static inline int16_t moebit_packed_id(const moebit_tensor *packed, int64_t index)
{
    return (int16_t)(moebit_element_bits(packed, index) >> MOEBIT_PACKED_ID_SHIFT);
}

/* Shapes without data. `plain` is [R, K] or [E, R, K] in elements; the scales of a format that has
 * none are absent. */
moebit_tensor moebit_data_shape(moebit_format format, moebit_tensor plain);
moebit_tensor moebit_scale_shape(moebit_format format, moebit_tensor plain, int64_t block_rows);
moebit_tensor moebit_swizzled_shape(moebit_scale_layout layout, moebit_tensor linear);
/* The same for a format's own scales, which are bytes when packed. */
moebit_tensor moebit_stored_scale_shape(moebit_scale_layout layout, moebit_tensor linear);

#endif
