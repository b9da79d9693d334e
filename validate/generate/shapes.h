/* The layer shapes that commands know by name. */
#ifndef MOEBIT_VALIDATE_GENERATE_SHAPES_H
#define MOEBIT_VALIDATE_GENERATE_SHAPES_H

#include "common/options/formats.h"
#include "io/error.h"

typedef struct moebit_shape {
    const char *name;
    int32_t hidden;
    int32_t intermediate;
    int32_t experts;
    int32_t top_k;
    moebit_format format; /* of the model's weights */
} moebit_shape;

/* `name` is a known one, such as "tiny", or "hidden,intermediate,experts,top_k". */
moebit_status moebit_shape_parse(const char *name, moebit_shape *shape, moebit_error *error);

#endif
