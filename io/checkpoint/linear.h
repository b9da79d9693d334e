/* A stored linear module as [outputs, inputs], whatever its orientation and quantization. */
#ifndef MOEBIT_IO_CHECKPOINT_LINEAR_H
#define MOEBIT_IO_CHECKPOINT_LINEAR_H

#include "common/options/formats.h"
#include "moebit/file.h"
#include "moebit/numerics.h"

#define MOEBIT_WHOLE INT64_MAX /* as the extent of a block */
#define MOEBIT_FP8_BLOCK_EXTENT 128

/* A tensor laid over the matrix: each of its entries serves one block of elements. Offsets and
 * steps count entries. */
typedef struct moebit_grid {
    const moebit_entry *entry; /* NULL if the module has no such tensor */
    moebit_dtype dtype;        /* of scale bytes: E4M3, or U8 for E8M0; U8 for 4-bit weights */
    int64_t offset;
    int64_t block_rows, row_step;
    int64_t block_cols, col_step;
    int64_t expert_step; /* in a stack */
    int64_t up_step;     /* from gate to up, if it has one entry for each */
} moebit_grid;

typedef enum moebit_role {
    MOEBIT_ROLE_WEIGHT,
    MOEBIT_ROLE_SCALE,        /* of blocks or rows */
    MOEBIT_ROLE_GLOBAL_SCALE, /* of the matrix */
    MOEBIT_ROLE_INPUT_SCALE,
    MOEBIT_ROLE_BIAS,
    MOEBIT_ROLE_COUNT,
} moebit_role;

/* What the configuration says of the quantization of a module's input; each is 0 if nothing. */
typedef struct moebit_input_scheme {
    moebit_format format; /* bf16 if only weights are quantized */
    moebit_recipe recipe;
    moebit_scale_type scale_type;
} moebit_input_scheme;

/* A window on the stored matrix. */
typedef struct moebit_linear {
    int64_t first_row, row_every, rows; /* no rows if there is no such module */
    int64_t first_col, cols;
    moebit_format format;
    moebit_input_scheme input;
    bool encodes;       /* the global scale divides */
    bool input_encodes; /* likewise */
    moebit_grid grids[MOEBIT_ROLE_COUNT];
} moebit_linear;

static inline bool moebit_linear_has(const moebit_linear *linear, moebit_role role)
{
    return linear->grids[role].entry != NULL;
}

moebit_linear moebit_linear_of_expert(moebit_linear stack, int64_t expert);
moebit_linear moebit_linear_rows(moebit_linear linear, int64_t first, int64_t count);
moebit_linear moebit_linear_cols(moebit_linear linear, int64_t first, int64_t count);

/* The gate (0) or up (1) of a matrix that holds both. */
moebit_linear moebit_linear_half(moebit_linear both, int half, bool interleaved);

/* The entry that serves an element of the window, which need not be aligned; and its value. */
const uint8_t *moebit_linear_entry(const moebit_linear *linear, moebit_role role, int64_t row,
                                   int64_t col);
float moebit_linear_value(const moebit_linear *linear, moebit_role role, int64_t row, int64_t col);

/* Whether each block of this size in the window is served by one entry. */
bool moebit_linear_tiles(const moebit_linear *linear, moebit_role role, int64_t block_rows,
                         int64_t block_cols);

/* Writes an entry for each such block to the top left corner of `to`, a matrix without a row stride
 * that has the stored type or F32. */
void moebit_linear_copy(const moebit_linear *linear, moebit_role role, int64_t block_rows,
                        int64_t block_cols, const moebit_tensor *to);

#endif
