#include "io/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The first type with a given dtype is the one that is written. */
static const moebit_stored_type types[] = {
    {"F32", 32, MOEBIT_DTYPE_F32},
    {"BF16", 16, MOEBIT_DTYPE_BF16},
    {"F16", 16, MOEBIT_DTYPE_F16},
    {"F8_E4M3", 8, MOEBIT_DTYPE_E4M3},
    {"F8_E5M2", 8, MOEBIT_DTYPE_E5M2},
    {"U8", 8, MOEBIT_DTYPE_U8},
    {"I32", 32, MOEBIT_DTYPE_I32},
    {"I64", 64, MOEBIT_DTYPE_I64},
    {"F4", 4, MOEBIT_DTYPE_U8},
    {"F8_E8M0", 8, MOEBIT_DTYPE_U8},
    {"F6_E2M3", 6, MOEBIT_DTYPE_NONE},
    {"F6_E3M2", 6, MOEBIT_DTYPE_NONE},
    {"BOOL", 8, MOEBIT_DTYPE_NONE},
    {"I8", 8, MOEBIT_DTYPE_NONE},
    {"F8_E4M3FNUZ", 8, MOEBIT_DTYPE_NONE},
    {"F8_E5M2FNUZ", 8, MOEBIT_DTYPE_NONE},
    {"I16", 16, MOEBIT_DTYPE_NONE},
    {"U16", 16, MOEBIT_DTYPE_NONE},
    {"U32", 32, MOEBIT_DTYPE_NONE},
    {"U64", 64, MOEBIT_DTYPE_NONE},
    {"F64", 64, MOEBIT_DTYPE_NONE},
    {"C64", 64, MOEBIT_DTYPE_NONE},
};
enum {
    TYPE_COUNT = sizeof types / sizeof *types
};

const moebit_stored_type *moebit_stored_type_named(const char *name)
{
    for (int i = 0; i < TYPE_COUNT; i++)
        if (strcmp(types[i].name, name) == 0)
            return &types[i];
    return NULL;
}

const moebit_stored_type *moebit_stored_type_of(moebit_dtype dtype)
{
    for (int i = 0; i < TYPE_COUNT && dtype != MOEBIT_DTYPE_NONE; i++)
        if (types[i].dtype == dtype)
            return &types[i];
    return NULL;
}

bool moebit_stored_bytes(const moebit_stored_type *type, int rank, const int64_t *shape,
                         size_t *bytes)
{
    /* Empty tensors are held to the limit too, so that no product of extents can overflow. */
    int64_t bits = type->bits;
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0 || shape[axis] > PTRDIFF_MAX / bits)
            return false;
        empty |= shape[axis] == 0;
        bits *= shape[axis] ? shape[axis] : 1;
    }
    *bytes = empty ? 0 : (size_t)bits / 8;
    return empty || bits % 8 == 0;
}

const char *moebit_shape_text(int rank, const int64_t *shape, char text[MOEBIT_SHAPE_TEXT_SIZE])
{
    size_t length = 0;
    text[length++] = '[';
    for (int axis = 0; axis < rank; axis++)
        length += (size_t)snprintf(text + length, MOEBIT_SHAPE_TEXT_SIZE - length, "%s%" PRId64,
                                   axis ? ", " : "", shape[axis]);
    snprintf(text + length, MOEBIT_SHAPE_TEXT_SIZE - length, "]");
    return text;
}
