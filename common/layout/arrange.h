/* The layouts of weights and scales, as steps of other operations. */
#ifndef MOEBIT_COMMON_LAYOUT_ARRANGE_H
#define MOEBIT_COMMON_LAYOUT_ARRANGE_H

#include "common/ops/quantized_tensor.h"

/* How one GEMM's matrices, scales and biases are ordered in a layout. */
typedef struct moebit_weight_order {
    moebit_arrangement data; /* its tile_cols counts bytes */
    moebit_arrangement scale;
    moebit_arrangement bias;
    bool mixed_blocks; /* each block of fp8_block has 64 gate rows and 64 up rows */
} moebit_weight_order;

/* Reads the options of `args`, not its tensors. `matrix` is the shape of one expert. */
bool moebit_order_weights(moebit_context *context, const moebit_arrange_args *args,
                          const moebit_quantized *matrix, moebit_weight_order *order);

/* Elements of one [rows, cols] matrix once arranged. */
int64_t moebit_arranged_elements(const moebit_arrangement *order, int64_t rows, int64_t cols);

/* `plain` holds whole matrices of `matrix_rows` rows. */
moebit_arrange_job moebit_arrange_job_for(moebit_arrangement order, const moebit_tensor *plain,
                                          int64_t matrix_rows, void *arranged, bool inverse);

/* The same for a matrix's scales, which for packed fp8_block also change their type. */
moebit_arrange_job moebit_scale_job_for(moebit_scale_layout layout, const moebit_tensor *linear,
                                        int64_t matrix_rows, void *arranged, bool inverse);

/* The stages address scales by rows or in tiles; the other layouts pass through the workspace.
 * The first gives a matrix for a stage to read, and the second one to write before the third. */
moebit_quantized moebit_readable_scales(moebit_context *context, const moebit_quantized *matrix);
moebit_quantized moebit_open_scales(moebit_context *context, const moebit_quantized *matrix);
void moebit_close_scales(moebit_context *context, const moebit_quantized *matrix,
                         const moebit_quantized *opened);

#endif
