/* Tensors, and the formats that quantized tensors come in. */
#ifndef MOEBIT_TENSOR_H
#define MOEBIT_TENSOR_H

#include "moebit/base.h"

#define MOEBIT_MAX_AXES 4
#define MOEBIT_MAX_EXTENT INT32_MAX /* of one axis, and of all leading axes together */

typedef enum moebit_dtype {
    MOEBIT_DTYPE_NONE, /* an absent tensor */
    MOEBIT_DTYPE_F32,
    MOEBIT_DTYPE_BF16,
    MOEBIT_DTYPE_F16,
    MOEBIT_DTYPE_E4M3,
    MOEBIT_DTYPE_E5M2,
    MOEBIT_DTYPE_U8, /* scale bytes, or two 4-bit codes with the even element in the low nibble */
    MOEBIT_DTYPE_I32,
    MOEBIT_DTYPE_I64,
} moebit_dtype;

/* A view of the caller's memory: device memory on CUDA, aligned to one element. The last axis is
 * contiguous and the others together count rows. A zeroed struct is an absent tensor.
 * "Float" in these headers means F32, BF16 or F16. */
typedef struct moebit_tensor {
    void *data; /* may be NULL if there are no elements */
    moebit_dtype dtype;
    int32_t rank; /* the number of axes */
    int64_t shape[MOEBIT_MAX_AXES];
    int64_t row_stride; /* elements from one row to the next; 0 means no gap */
} moebit_tensor;

/* How bytes decode. C is the number of blocks in a row of K elements. */
typedef enum moebit_format {
    MOEBIT_FORMAT_NONE,
    MOEBIT_FORMAT_NVFP4,      /* U8 [R, K/2]; E4M3 scale bytes [R, K/16]; a global scale */
    MOEBIT_FORMAT_MXFP4,      /* U8 [R, K/2]; E8M0 scale bytes [R, K/32] */
    MOEBIT_FORMAT_MXFP8,      /* E4M3 [R, K]; E8M0 scale bytes [R, K/32] */
    MOEBIT_FORMAT_FP8_TENSOR, /* E4M3 [R, K]; one F32 scale */
    MOEBIT_FORMAT_FP8_TOKEN,  /* E4M3 [R, K]; F32 scales [R, 1] */
    MOEBIT_FORMAT_FP8_BLOCK,  /* E4M3 [R, K]; an F32 scale per 1x128 or 128x128 */
    MOEBIT_FORMAT_BF16,
    MOEBIT_FORMAT_FP16,
    MOEBIT_FORMAT_E4M3, /* no scale */
    MOEBIT_FORMAT_E5M2, /* no scale */
    MOEBIT_FORMAT_FP32,
    MOEBIT_FORMAT_INT4,      /* U8 [R, K/2], each code the value plus 8; BF16 scales [R, K/32] */
    MOEBIT_FORMAT_INT4_G128, /* BF16 scales [R, K/128] */
    MOEBIT_FORMAT_INT4_FP16, /* F16 scales [R, K/32] */
    MOEBIT_FORMAT_INT4_G128_FP16, /* F16 scales [R, K/128] */
} moebit_format;

typedef struct moebit_format_traits {
    moebit_dtype dtype;       /* of the data tensor */
    moebit_dtype scale_dtype; /* U8, a float type or NONE */
    int32_t packing;          /* elements in one entry of the data tensor: 2 for 4 bits, else 1 */
    int32_t block;            /* elements of a row that share a scale; 0 without blocks */
} moebit_format_traits;

/* Static; all zero for MOEBIT_FORMAT_NONE and unknown values. */
MOEBIT_API const moebit_format_traits *moebit_format_describe(moebit_format format);

/* Bytes in one element; 0 for MOEBIT_DTYPE_NONE and unknown values. */
MOEBIT_API size_t moebit_dtype_size(moebit_dtype dtype);

MOEBIT_API moebit_tensor moebit_tensor_1d(const void *data, moebit_dtype dtype, int64_t count);
MOEBIT_API moebit_tensor moebit_tensor_2d(const void *data, moebit_dtype dtype, int64_t rows,
                                          int64_t cols);
MOEBIT_API moebit_tensor moebit_tensor_3d(const void *data, moebit_dtype dtype, int64_t matrices,
                                          int64_t rows, int64_t cols);

/* The product of all axes but the last, and the last axis. A scalar has 1 and 1. */
MOEBIT_API int64_t moebit_tensor_rows(const moebit_tensor *tensor);
MOEBIT_API int64_t moebit_tensor_cols(const moebit_tensor *tensor);

#endif
