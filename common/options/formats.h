/* What each format is made of. Code asks these properties, and names a format only where it has a
 * path for that format alone. All fold for a constant, on the host and on the device. */
#ifndef MOEBIT_COMMON_OPTIONS_FORMATS_H
#define MOEBIT_COMMON_OPTIONS_FORMATS_H

#include "moebit/tensor.h"

#include <stdio.h>

/* A row for each moebit_format. The columns:
 *   element  the type of an element
 *   scales   the type of a scale
 *   scaling  what shares a scale
 *   block    elements of a row that share one; 0 without blocks
 *   global   whether each matrix has an fp32 scale of its own
 *   layer    what it can be in a layer
 *   tokens   the format of the activations that weights in this one usually meet */
/* clang-format off */
#define MOEBIT_FORMATS(X)                                                                  \
    /*            name          element scales scaling block global layer   tokens */      \
    X(NONE,       "none",       NONE,   NONE,  NONE,   0,    false, NEITHER, NONE)         \
    X(NVFP4,      "nvfp4",      E2M1,   E4M3,  BLOCK,  16,   true,  BOTH,    NVFP4)        \
    X(MXFP4,      "mxfp4",      E2M1,   E8M0,  BLOCK,  32,   false, BOTH,    MXFP8)        \
    X(MXFP8,      "mxfp8",      E4M3,   E8M0,  BLOCK,  32,   false, BOTH,    MXFP8)        \
    X(FP8_TENSOR, "fp8_tensor", E4M3,   F32,   TENSOR, 0,    true,  BOTH,    FP8_TENSOR)   \
    X(FP8_TOKEN,  "fp8_token",  E4M3,   F32,   ROW,    0,    false, BOTH,    FP8_TOKEN)    \
    X(FP8_BLOCK,  "fp8_block",  E4M3,   F32,   TILE,   128,  false, BOTH,    FP8_BLOCK)    \
    X(BF16,       "bf16",       BF16,   NONE,  NONE,   0,    false, BOTH,    BF16)         \
    X(FP16,       "fp16",       F16,    NONE,  NONE,   0,    false, NEITHER, FP16)         \
    X(E4M3,       "e4m3",       E4M3,   NONE,  NONE,   0,    false, NEITHER, E4M3)         \
    X(E5M2,       "e5m2",       E5M2,   NONE,  NONE,   0,    false, NEITHER, E5M2)         \
    X(FP32,       "fp32",       F32,    NONE,  NONE,   0,    false, NEITHER, FP32)         \
    X(INT4,       "int4",       INT4,   BF16,  BLOCK,  32,   false, WEIGHTS, BF16)         \
    X(INT4_G128,  "int4_g128",  INT4,   BF16,  BLOCK,  128,  false, WEIGHTS, BF16)         \
    X(INT4_FP16,  "int4_fp16",  INT4,   F16,   BLOCK,  32,   false, WEIGHTS, BF16)         \
    X(INT4_G128_FP16, "int4_g128_fp16", INT4, F16, BLOCK, 128, false, WEIGHTS, BF16)

/* The least exponent is that of the least normal number, at which tensor cores align subnormals. */
#define MOEBIT_ELEMENT_TYPES(X)       \
    /*      dtype bits least exponent */ \
    X(NONE, NONE, 0,   0)             \
    X(E2M1, U8,   4,   0)             \
    X(E4M3, E4M3, 8,   -6)            \
    X(E5M2, E5M2, 8,   -14)           \
    X(BF16, BF16, 16,  -126)          \
    X(F16,  F16,  16,  -14)           \
    X(F32,  F32,  32,  -126)          \
    X(INT4, U8,   4,   0)

#define MOEBIT_SCALES_TYPES(X)        \
    /*      dtype least exponent */   \
    X(NONE, NONE, -127)               \
    X(E4M3, U8,   -6)                 \
    X(E8M0, U8,   -127)               \
    X(F32,  F32,  -127)               \
    X(BF16, BF16, -126)               \
    X(F16,  F16,  -14)
/* clang-format on */

#define MOEBIT_ELEMENT_VALUE(id, ...) MOEBIT_ELEMENT_##id,
#define MOEBIT_SCALES_VALUE(id, ...) MOEBIT_SCALES_##id,
typedef enum moebit_element_type {
    MOEBIT_ELEMENT_TYPES(MOEBIT_ELEMENT_VALUE)
} moebit_element_type;
typedef enum moebit_scales_type {
    MOEBIT_SCALES_TYPES(MOEBIT_SCALES_VALUE)
} moebit_scales_type;

typedef enum moebit_scaling {
    MOEBIT_SCALING_NONE,
    MOEBIT_SCALING_TENSOR,
    MOEBIT_SCALING_ROW,
    MOEBIT_SCALING_BLOCK, /* a block of one row; the scale multiplies each element */
    MOEBIT_SCALING_TILE,  /* a block of one row or of as many rows; it multiplies the block's sum */
} moebit_scaling;

typedef enum moebit_layer_use {
    MOEBIT_USE_NEITHER = 0,
    MOEBIT_USE_WEIGHTS = 1,
    MOEBIT_USE_TOKENS = 2,
    MOEBIT_USE_BOTH = MOEBIT_USE_WEIGHTS | MOEBIT_USE_TOKENS,
} moebit_layer_use;

/* The names with a comma after each, and how many there are. */
#define MOEBIT_FORMAT_NAME(id, name, ...) name,
#define MOEBIT_FORMAT_NAMES MOEBIT_FORMATS(MOEBIT_FORMAT_NAME)
#define MOEBIT_FORMAT_PLACE(id, ...) MOEBIT_PLACE_OF_##id,
enum {
    MOEBIT_FORMATS(MOEBIT_FORMAT_PLACE) MOEBIT_FORMAT_COUNT
};

#ifdef __CUDACC__
#define MOEBIT_PROPERTY static __host__ __device__ constexpr
#else
#define MOEBIT_PROPERTY static inline
#endif

/* A function that reads one column. It is a switch, so a value without a row does not compile, and
 * a kernel loads no table. A number that is no value of the enumeration gets 0. */
#define MOEBIT_COLUMN(type, function, key_type, ROWS, CASE) \
    MOEBIT_PROPERTY type function(key_type key)             \
    {                                                       \
        switch (key) {                                      \
            ROWS(CASE)                                      \
        }                                                   \
        return (type)0;                                     \
    }

/* clang-format off */
#define MOEBIT_CASE_ELEMENT(id, name, element, ...) \
    case MOEBIT_FORMAT_##id: return MOEBIT_ELEMENT_##element;
#define MOEBIT_CASE_SCALES(id, name, element, scales, ...) \
    case MOEBIT_FORMAT_##id: return MOEBIT_SCALES_##scales;
#define MOEBIT_CASE_SCALING(id, name, element, scales, scaling, ...) \
    case MOEBIT_FORMAT_##id: return MOEBIT_SCALING_##scaling;
#define MOEBIT_CASE_BLOCK(id, name, element, scales, scaling, block, ...) \
    case MOEBIT_FORMAT_##id: return block;
#define MOEBIT_CASE_GLOBAL(id, name, element, scales, scaling, block, global, ...) \
    case MOEBIT_FORMAT_##id: return global;
#define MOEBIT_CASE_LAYER(id, name, element, scales, scaling, block, global, layer, tokens) \
    case MOEBIT_FORMAT_##id: return MOEBIT_USE_##layer;
#define MOEBIT_CASE_TOKENS(id, name, element, scales, scaling, block, global, layer, tokens) \
    case MOEBIT_FORMAT_##id: return MOEBIT_FORMAT_##tokens;
#define MOEBIT_CASE_BITS(id, dtype, bits, least) case MOEBIT_ELEMENT_##id: return bits;
#define MOEBIT_CASE_LEAST(id, dtype, bits, least) case MOEBIT_ELEMENT_##id: return least;
#define MOEBIT_CASE_LEAST_SCALE(id, dtype, least) case MOEBIT_SCALES_##id: return least;

/* NOLINTBEGIN(bugprone-branch-clone): rows may be alike in a column. */
MOEBIT_COLUMN(moebit_element_type, moebit_element_of, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_ELEMENT)
MOEBIT_COLUMN(moebit_scales_type, moebit_scales_type_of, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_SCALES)
MOEBIT_COLUMN(moebit_scaling, moebit_scaling_of, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_SCALING)
MOEBIT_COLUMN(int32_t, moebit_format_block, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_BLOCK)
MOEBIT_COLUMN(bool, moebit_has_global_scale, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_GLOBAL)
MOEBIT_COLUMN(moebit_layer_use, moebit_layer_use_of, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_LAYER)
MOEBIT_COLUMN(moebit_format, moebit_usual_act_format, moebit_format, MOEBIT_FORMATS, MOEBIT_CASE_TOKENS)
MOEBIT_COLUMN(int32_t, moebit_element_width, moebit_element_type, MOEBIT_ELEMENT_TYPES, MOEBIT_CASE_BITS)
MOEBIT_COLUMN(int32_t, moebit_least_exponent, moebit_element_type, MOEBIT_ELEMENT_TYPES, MOEBIT_CASE_LEAST)
MOEBIT_COLUMN(int32_t, moebit_least_scale_exponent, moebit_scales_type, MOEBIT_SCALES_TYPES, MOEBIT_CASE_LEAST_SCALE)
/* NOLINTEND(bugprone-branch-clone) */
/* clang-format on */

/* The format of a tensor that the public headers call "float"; none for any other. */
MOEBIT_PROPERTY moebit_format moebit_float_format(moebit_dtype dtype)
{
    return dtype == MOEBIT_DTYPE_F32    ? MOEBIT_FORMAT_FP32
           : dtype == MOEBIT_DTYPE_BF16 ? MOEBIT_FORMAT_BF16
           : dtype == MOEBIT_DTYPE_F16  ? MOEBIT_FORMAT_FP16
                                        : MOEBIT_FORMAT_NONE;
}

MOEBIT_PROPERTY bool moebit_is_float(moebit_dtype dtype)
{
    return moebit_float_format(dtype) != MOEBIT_FORMAT_NONE;
}

MOEBIT_PROPERTY bool moebit_is_quantized(moebit_format format)
{
    return moebit_scaling_of(format) != MOEBIT_SCALING_NONE;
}

MOEBIT_PROPERTY bool moebit_is_fp4(moebit_format format)
{
    return moebit_element_of(format) == MOEBIT_ELEMENT_E2M1;
}

MOEBIT_PROPERTY bool moebit_is_int4(moebit_format format)
{
    return moebit_element_of(format) == MOEBIT_ELEMENT_INT4;
}

MOEBIT_PROPERTY bool moebit_is_mx(moebit_format format)
{
    return moebit_scales_type_of(format) == MOEBIT_SCALES_E8M0;
}

/* FP8 elements that reach a tensor core as they are; any scale is applied to the sums. */
MOEBIT_PROPERTY bool moebit_is_plain_fp8(moebit_format format)
{
    return (moebit_element_of(format) == MOEBIT_ELEMENT_E4M3 ||
            moebit_element_of(format) == MOEBIT_ELEMENT_E5M2) &&
           moebit_scaling_of(format) != MOEBIT_SCALING_BLOCK;
}

MOEBIT_PROPERTY bool moebit_has_row_scales(moebit_format format)
{
    return moebit_scaling_of(format) == MOEBIT_SCALING_ROW;
}

/* One scale for the tensor or for each row, and none for blocks. */
MOEBIT_PROPERTY bool moebit_has_outer_scale(moebit_format format)
{
    return moebit_scaling_of(format) == MOEBIT_SCALING_TENSOR || moebit_has_row_scales(format);
}

/* Whether weights come with a tensor of scales beside any global one. */
MOEBIT_PROPERTY bool moebit_has_weight_scales(moebit_format format)
{
    return moebit_format_block(format) != 0 || moebit_has_row_scales(format);
}

/* The rows of a weight matrix that share their scales. */
MOEBIT_PROPERTY int32_t moebit_weight_block_rows(moebit_format format)
{
    return moebit_scaling_of(format) == MOEBIT_SCALING_TILE ? moebit_format_block(format) : 1;
}

/* Whether activations are quantized under a global scale that calibration has fixed. */
MOEBIT_PROPERTY bool moebit_has_input_scales(moebit_format act_format, bool per_token_scale)
{
    return moebit_has_global_scale(act_format) &&
           !(per_token_scale && moebit_format_block(act_format) != 0);
}

/* A bit for each format that a layer takes as weights, or as activations. */
#define MOEBIT_BIT_IF_WEIGHTS(id, name, element, scales, scaling, block, global, layer, tokens) \
    | (MOEBIT_USE_##layer & MOEBIT_USE_WEIGHTS ? 1u : 0u) << MOEBIT_FORMAT_##id
#define MOEBIT_BIT_IF_TOKENS(id, name, element, scales, scaling, block, global, layer, tokens) \
    | (MOEBIT_USE_##layer & MOEBIT_USE_TOKENS ? 1u : 0u) << MOEBIT_FORMAT_##id
#define MOEBIT_WEIGHT_FORMATS (0u MOEBIT_FORMATS(MOEBIT_BIT_IF_WEIGHTS))
#define MOEBIT_TOKEN_FORMATS (0u MOEBIT_FORMATS(MOEBIT_BIT_IF_TOKENS))

/* For messages: the formats that have a use, as "nvfp4, mxfp4 or bf16". */
typedef struct moebit_format_list {
    char text[16 * MOEBIT_FORMAT_COUNT];
} moebit_format_list;

static inline moebit_format_list moebit_list_formats(moebit_layer_use wanted)
{
    static const char *const names[] = {MOEBIT_FORMAT_NAMES};
    moebit_format_list list = {""};
    int left = 0, length = 0;
    for (int format = 0; format < MOEBIT_FORMAT_COUNT; format++)
        left += (moebit_layer_use_of((moebit_format)format) & wanted) != 0;
    for (int format = 0; format < MOEBIT_FORMAT_COUNT && length < (int)sizeof list.text; format++)
        if (moebit_layer_use_of((moebit_format)format) & wanted) {
            const char *next = --left > 1 ? ", " : left ? " or " : "";
            length += snprintf(list.text + length, sizeof list.text - (size_t)length, "%s%s",
                               names[format], next);
        }
    return list;
}

#endif
