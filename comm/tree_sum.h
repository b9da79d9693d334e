/* The sum of a token's answers, in the order of FlashInfer's combine kernel. */
#ifndef MOEBIT_COMM_TREE_SUM_H
#define MOEBIT_COMM_TREE_SUM_H

#include "common/context.h"

#define MOEBIT_TREE_LEVELS 9 /* enough for MOEBIT_MAX_SLOTS */

typedef struct moebit_tree_sum_job {
    int64_t rows, cols;
    int32_t slots;
    const int32_t *row_map; /* [rows, slots]: a row of `answers`, or -1 for +0 */
    moebit_view answers;    /* float or E4M3 */
    moebit_view y;
} moebit_tree_sum_job;

MOEBIT_INLINE float moebit_tree_term(const moebit_tree_sum_job *job, int64_t token, int32_t slot,
                                     int64_t col)
{
    const int64_t row = job->row_map[token * job->slots + slot];
    if (row < 0)
        return 0;
    if (job->answers.dtype != MOEBIT_DTYPE_E4M3)
        return moebit_load(job->answers, row, col);
    return moebit_e4m3_decode(
        ((const uint8_t *)job->answers.data)[row * job->answers.stride + col]);
}

MOEBIT_INLINE void moebit_tree_sum_at(const moebit_tree_sum_job *job, int64_t token, int64_t col)
{
    const int32_t slots = job->slots;
    const bool in_sequence = slots == 12 || slots == 14 || slots == 18;
    /* Finished subtrees, the largest first. Two of a size merge like the carries of a counter. */
    float subtrees[MOEBIT_TREE_LEVELS];
    int count = 0;
    float sum = 0;
    for (int32_t slot = 0; slot < slots; slot++) {
        const bool merges_all = in_sequence || slot == slots - 1;
        sum = moebit_tree_term(job, token, slot, col);
        for (int32_t carry = slot; count > 0 && (merges_all || carry % 2 == 1); carry /= 2)
            sum = subtrees[--count] + sum;
        subtrees[count++] = sum;
    }
    moebit_store(job->y, token, col, sum);
}

MOEBIT_LINKAGE void moebit_cuda_tree_sum(moebit_context *context, const moebit_tree_sum_job *job);

#endif
