/* The layouts of weights and scales, as steps of other operations. */
#ifndef MOEBIT_COMMON_ARRANGE_H
#define MOEBIT_COMMON_ARRANGE_H

#include "common/quantized.h"

/* How one GEMM's matrices, scales and biases are ordered in a layout. */
typedef struct moebit_weight_order {
    moebit_arrangement data; /* its tile_cols counts bytes */
    moebit_arrangement scale;
    moebit_arrangement bias;
} moebit_weight_order;

/* Reads the options of `args`, not its tensors. `matrix` is the shape of one expert. */
bool moebit_order_weights(moebit_context *context, const moebit_arrange_args *args,
                          const moebit_quantized *matrix, moebit_weight_order *order);

/* Elements of one [rows, cols] matrix once arranged. */
int64_t moebit_arranged_elements(const moebit_arrangement *order, int64_t rows, int64_t cols);

/* `plain` holds whole matrices of `matrix_rows` rows. */
moebit_arrange_job moebit_arrange_job_for(moebit_arrangement order, const moebit_tensor *plain,
                                          int64_t matrix_rows, void *arranged, bool inverse);

#endif
