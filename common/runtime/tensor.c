/* Describing tensors and formats. */
#include "moebit/tensor.h"

#include "common/numerics/recipe.h"
#include "common/options/formats.h"

#define ELEMENT_CONSTANTS(id, dtype, bits, least) \
    DTYPE_OF_##id = MOEBIT_DTYPE_##dtype, PACKING_OF_##id = (bits) == 4 ? 2 : (bits) != 0,
#define SCALE_CONSTANTS(id, dtype, least) SCALE_DTYPE_OF_##id = MOEBIT_DTYPE_##dtype,
enum {
    MOEBIT_ELEMENT_TYPES(ELEMENT_CONSTANTS) MOEBIT_SCALES_TYPES(SCALE_CONSTANTS)
};

#define TRAITS(id, name, element, scales, scaling, block, ...)                \
    {(moebit_dtype)DTYPE_OF_##element, (moebit_dtype)SCALE_DTYPE_OF_##scales, \
     PACKING_OF_##element, block},
static const moebit_format_traits format_traits[] = {MOEBIT_FORMATS(TRAITS)};

_Static_assert(MOEBIT_FORMAT_COUNT <= 32, "a set of formats is a 32-bit mask");

/* The code for each of these types of scale has its blocks and elements built in. */
#define IS(column, value, wanted) (MOEBIT_##column##_##value == MOEBIT_##column##_##wanted)
#define CHECK_ROW(id, name, element, scales, scaling, block, ...)                                  \
    _Static_assert((int)MOEBIT_PLACE_OF_##id == (int)MOEBIT_FORMAT_##id, name " is out of place"); \
    _Static_assert(IS(SCALES, scales, NONE)                                                        \
                       ? !IS(ELEMENT, element, E2M1) && IS(SCALING, scaling, NONE)                 \
                       : !IS(SCALING, scaling, NONE),                                              \
                   name ": its scales and its scaling disagree");                                  \
    _Static_assert(IS(SCALES, scales, NONE) ||                                                     \
                       IS(SCALES, scales, F32) != IS(SCALING, scaling, BLOCK),                     \
                   name ": F32 scales, and no others, multiply sums");                             \
    _Static_assert(!IS(SCALES, scales, E4M3) ||                                                    \
                       (IS(ELEMENT, element, E2M1) && (block) == MOEBIT_NVFP4_BLOCK),              \
                   name ": E4M3 scales are for 16 E2M1 elements");                                 \
    _Static_assert(!IS(SCALES, scales, E8M0) ||                                                    \
                       ((IS(ELEMENT, element, E2M1) || IS(ELEMENT, element, E4M3)) &&              \
                        (block) == MOEBIT_MX_BLOCK),                                               \
                   name ": E8M0 scales are for 32 E2M1 or E4M3 elements");                         \
    _Static_assert(IS(ELEMENT, element, INT4) ==                                                   \
                       ((IS(SCALES, scales, BF16) || IS(SCALES, scales, F16)) &&                   \
                        (block) % MOEBIT_MX_BLOCK == 0),                                           \
                   name ": 16-bit scales are for multiples of 32 INT4 elements");                  \
    _Static_assert(!IS(SCALES, scales, F32) ||                                                     \
                       (IS(ELEMENT, element, E4M3) &&                                              \
                        (block) == (IS(SCALING, scaling, TILE) ? MOEBIT_FP8_BLOCK : 0)),           \
                   name ": F32 scales are for a tensor, a row or a tile of E4M3 elements");
MOEBIT_FORMATS(CHECK_ROW) /* NOLINT(misc-redundant-expression) */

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
    case MOEBIT_DTYPE_NONE:
        break;
    }
    return 0;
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
