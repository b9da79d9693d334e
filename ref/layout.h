/* The stages that only move values: kernels' layouts, the sort by expert, and packed routes. */
#ifndef MOEBIT_REF_LAYOUT_H
#define MOEBIT_REF_LAYOUT_H

#include "common/jobs/layout.h"

MOEBIT_INLINE void moebit_move_element(uint8_t *to, const uint8_t *from, int32_t bytes)
{
    if (from)
        memcpy(to, from, (size_t)bytes);
    else
        memset(to, 0, (size_t)bytes);
}

MOEBIT_INLINE void moebit_move_exponent(uint8_t *arranged, float *plain, bool inverse)
{
    if (!inverse)
        *arranged = plain ? moebit_e8m0_encode_up(*plain) : 0;
    else if (plain)
        *plain = moebit_canonical(moebit_e8m0_decode(*arranged));
}

MOEBIT_INLINE void moebit_arrange_at(const moebit_arrange_job *job, int64_t index, int64_t col)
{
    const moebit_arrangement *order = &job->order;
    const int64_t matrix = (job->first_row + index) / job->padded_rows;
    const int64_t row = (job->first_row + index) % job->padded_rows;
    const int64_t tile = order->tile_cols;
    const int64_t offset = tile != 0 ? (col / tile * job->padded_rows + row) * tile + col % tile
                                     : moebit_scale_offset(order->swizzle, job->cols, row, col);
    uint8_t *arranged =
        job->arranged + (matrix * job->padded_rows * job->cols + offset) * job->element_bytes;
    uint8_t *plain = NULL;
    if (row < job->matrix_rows && col < job->matrix_cols) {
        const int64_t source = moebit_arranged_source(order, job->matrix_rows, row);
        plain = job->plain +
                (matrix * job->matrix_rows + source - job->first_row) * job->plain_stride +
                col * (job->exponents ? (int32_t)sizeof(float) : job->element_bytes);
    }
    if (job->exponents)
        moebit_move_exponent(arranged, (float *)plain, job->inverse);
    else if (!job->inverse)
        moebit_move_element(arranged, plain, job->element_bytes);
    else if (plain)
        moebit_move_element(plain, arranged, job->element_bytes);
}

/* -1 if the route is not local. */
MOEBIT_INLINE int32_t moebit_permute_expert(const moebit_permute_job *job, int64_t route)
{
    const int64_t id = job->ids.stride == job->slots
                           ? moebit_load_index(job->ids, 0, route)
                           : moebit_load_index(job->ids, route / job->slots, route % job->slots);
    return id >= job->first_id && id - job->first_id < job->experts ? (int32_t)(id - job->first_id)
                                                                    : -1;
}

MOEBIT_INLINE void moebit_permute_place(const moebit_permute_job *job, int64_t route, int32_t row)
{
    if (job->row_map)
        job->row_map[route] = row;
    if (job->sources && row >= 0)
        job->sources[row] = (int32_t)route / job->source_divisor;
}

MOEBIT_INLINE void moebit_permute_rows_at(const moebit_permute_rows_job *job, int64_t route,
                                          int64_t col)
{
    const int64_t row = job->row_map[route / job->slots * job->map_stride + route % job->slots];
    uint8_t *expanded = job->expanded + route * job->expanded_stride + col;
    const bool placed = row >= 0 && row < job->permuted_rows;
    if (job->inverse)
        *expanded = placed ? job->permuted[row * job->permuted_stride + col] : 0;
    else if (placed)
        job->permuted[row * job->permuted_stride + col] = *expanded;
}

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
