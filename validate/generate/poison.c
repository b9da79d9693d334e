/* NaN in the padding, so that a kernel which reads it shows. */
#include "validate/generate/data_kinds.h"
#include "validate/generate/matrix.h"

#include "common/jobs/operand.h"

#include <stdlib.h>

void moebit_poison_scales(const moebit_generator *generator, moebit_format format,
                          moebit_scale_layout layout, const moebit_tensor *linear,
                          const moebit_tensor *swizzled)
{
    int64_t rows = linear->shape[linear->rank - 2], cols = linear->shape[linear->rank - 1];
    int64_t padded_rows = moebit_scale_rows(layout, rows);
    int64_t padded_cols = moebit_scale_cols(layout, cols);
    for (int64_t row = 0; generator->poisoned && row < moebit_tensor_rows(swizzled); row++)
        for (int64_t col = row % padded_rows < rows ? cols : 0; col < padded_cols; col++)
            moebit_element_put(swizzled, moebit_scale_offset(layout, padded_cols, row, col),
                               format == MOEBIT_FORMAT_NVFP4 ? 0x7f : 0xff);
}

void moebit_poison_rows(moebit_generator *generator, int64_t hidden)
{
    moebit_tensor rows = moebit_made_tensor(generator, "gemm2_permuted");
    moebit_tensor map = moebit_made_tensor(generator, "expanded_idx_to_permuted_idx");
    if (!generator->poisoned || !moebit_generator_ok(generator))
        return;
    bool *used = calloc((size_t)moebit_tensor_rows(&rows) + 1, sizeof *used);
    if (!used) {
        generator->status = moebit_error_memory(generator->error);
        return;
    }
    for (int64_t i = 0; i < moebit_count_elements(&map); i++) {
        int32_t place = ((const int32_t *)map.data)[i];
        if (place >= 0)
            used[i / (map.shape[1] * map.shape[2]) * rows.shape[1] + place] = true;
    }
    for (int64_t row = 0; row < moebit_tensor_rows(&rows); row++)
        for (int64_t col = used[row] ? hidden : 0; col < rows.shape[2]; col++)
            moebit_float_put(&rows, row * rows.shape[2] + col, NAN);
    free(used);
}
