/* The sum of a token's outputs, in the order of FlashInfer's combine kernel. */
#ifndef MOEBIT_COMM_TREE_SUM_H
#define MOEBIT_COMM_TREE_SUM_H

#include "common/runtime/context.h"

#define MOEBIT_TREE_LEVELS 9 /* enough for MOEBIT_MAX_SLOTS */
#ifdef __CUDACC__
#define MOEBIT_TREE_RUN 1 /* columns that are added together */
#else
#define MOEBIT_TREE_RUN 256
#endif

typedef struct moebit_tree_sum_job {
    int64_t rows, cols;
    int32_t slots;
    const int32_t *row_map; /* [rows, slots]: a row of `outputs`, or -1 for +0 */
    moebit_view outputs;    /* float or E4M3 */
    moebit_view y;
} moebit_tree_sum_job;

MOEBIT_INLINE float moebit_tree_term(moebit_view outputs, int64_t row, int64_t col)
{
    if (row < 0)
        return 0;
    if (outputs.dtype != MOEBIT_DTYPE_E4M3)
        return moebit_load(outputs, row, col);
    return moebit_e4m3_decode(((const uint8_t *)outputs.data)[row * outputs.stride + col]);
}

/* One run of a token's columns. */
MOEBIT_INLINE void moebit_tree_sum_run(const moebit_tree_sum_job *job, int64_t token, int64_t first)
{
    const int32_t slots = job->slots;
    const int width = (int)moebit_least(job->cols - first, MOEBIT_TREE_RUN);
    const bool in_sequence = slots == 12 || slots == 14 || slots == 18;
    /* Finished subtrees, the largest first. Two of a size merge like the carries of a counter. */
    float subtrees[MOEBIT_TREE_LEVELS][MOEBIT_TREE_RUN];
    int top = -1;
    for (int32_t slot = 0; slot < slots; slot++) {
        const int64_t row = job->row_map[token * slots + slot];
        const bool merges_all = in_sequence || slot == slots - 1;
        top++;
        for (int i = 0; i < width; i++)
            subtrees[top][i] = moebit_tree_term(job->outputs, row, first + i);
        for (int32_t carry = slot; top > 0 && (merges_all || carry % 2 == 1); carry /= 2, top--)
            for (int i = 0; i < width; i++)
                subtrees[top - 1][i] += subtrees[top][i];
    }
    for (int i = 0; i < width && top == 0; i++)
        moebit_store(job->y, token, first + i, subtrees[0][i]);
}

MOEBIT_LINKAGE void moebit_cuda_tree_sum(moebit_context *context, const moebit_tree_sum_job *job);

#endif
