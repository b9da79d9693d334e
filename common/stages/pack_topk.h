/* An expert's id and its BF16 weight in one word. */
#ifndef MOEBIT_STAGES_PACK_TOPK_H
#define MOEBIT_STAGES_PACK_TOPK_H

#include "common/numerics/typed.h"

typedef struct moebit_pack_topk_job {
    int64_t rows, cols;
    bool inverse;
    moebit_view ids, weights, packed;
} moebit_pack_topk_job;

MOEBIT_INLINE int32_t moebit_packed_id(int32_t word)
{
    return (int32_t)(((uint32_t)word >> 16) ^ 0x8000) - 0x8000;
}

MOEBIT_INLINE float moebit_packed_weight(int32_t word)
{
    return moebit_bf16_decode((uint16_t)word);
}

MOEBIT_INLINE void moebit_pack_topk_at(const moebit_pack_topk_job *job, int64_t token, int64_t slot)
{
    const int64_t at = token * job->weights.stride + slot;
    const bool copies = job->weights.dtype == MOEBIT_DTYPE_BF16; /* which keeps a NaN's bits */
    if (!job->inverse) {
        const uint32_t id = (uint32_t)moebit_load_index(job->ids, token, slot);
        const uint32_t weight = copies ? ((const uint16_t *)job->weights.data)[at]
                                       : moebit_bf16_encode(moebit_load(job->weights, token, slot));
        ((uint32_t *)job->packed.data)[token * job->packed.stride + slot] = id << 16 | weight;
        return;
    }
    const int32_t word = (int32_t)moebit_load_index(job->packed, token, slot);
    moebit_store_index(job->ids, token, slot, moebit_packed_id(word));
    if (copies)
        ((uint16_t *)job->weights.data)[at] = (uint16_t)word;
    else if (job->weights.dtype == MOEBIT_DTYPE_F32)
        ((float *)job->weights.data)[at] = moebit_packed_weight(word);
    else
        moebit_store(job->weights, token, slot, moebit_packed_weight(word));
}

#endif
