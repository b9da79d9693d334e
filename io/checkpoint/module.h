/* The tensors of one linear module, or of a stack with a matrix for each expert, under the names
 * that each writer gives them. */
#ifndef MOEBIT_IO_CHECKPOINT_MODULE_H
#define MOEBIT_IO_CHECKPOINT_MODULE_H

#include "io/checkpoint/folder.h"
#include "io/checkpoint/linear.h"

typedef struct moebit_module {
    char path[MOEBIT_NAME_SIZE];
    const moebit_entry *tensors[MOEBIT_ROLE_COUNT]; /* no weight if there is no such module */
    const moebit_entry *unpacked_shape;             /* compressed-tensors' weight_shape, or NULL */
    bool encodes, input_encodes;                    /* as in moebit_linear */
    bool in_blocks; /* the weight's last two axes are a row's blocks and a block's bytes */
} moebit_module;

moebit_status moebit_module_read(moebit_checkpoint *checkpoint, const char *path,
                                 moebit_module *module, moebit_error *error);

/* Whether `name` is that of a module's weight, and then the module's path. */
bool moebit_module_path(const char *name, char path[MOEBIT_NAME_SIZE]);

/* Whether the weight, which must be there, has two elements in each byte. */
bool moebit_module_has_nibbles(const moebit_module *module);

/* The weight's stored extents, which count bytes for 4-bit elements. */
typedef struct moebit_extents {
    int64_t experts; /* 0 unless it is a stack */
    int64_t rows, cols;
    int32_t packing;
} moebit_extents;

moebit_status moebit_module_extents(const moebit_module *module, moebit_extents *extents,
                                    moebit_error *error);

/* form.c. Tells the format from the tensors' types and shapes, and lays each over the matrix.
 * With `inputs_first` they are stored transposed. A scale that is missing is no failure. */
moebit_status moebit_module_linear(const moebit_checkpoint *checkpoint, const moebit_module *module,
                                   bool inputs_first, moebit_linear *linear, moebit_error *error);

/* The usual name of a weight scale that the format needs and the module lacks, or NULL. */
const char *moebit_linear_lacks(const moebit_linear *linear);

#endif
