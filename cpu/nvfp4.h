/* NVFP4 in integers, and the layout of packed NVFP4 weights.
 *
 * An element is q / 2 and a scale S / 512, for integers q and S, so a product is a whole number of
 * 2^-20. The unit of some scales is the lowest bit that is set in any S.
 *
 * A strip is 16 rows, cut along K into chunks. A chunk holds a header, a byte for each block and
 * row with its scale, and for each block two words of each row: first every row's elements 0 to 7,
 * then its elements 8 to 15. A row is thus a lane of a vector. */
#ifndef MOEBIT_CPU_NVFP4_H
#define MOEBIT_CPU_NVFP4_H

#include "common/stages/gemm.h"

#define MOEBIT_STRIP_ROWS 16
#define MOEBIT_CHUNK_BLOCKS 32
#define MOEBIT_STRIP_BLOCK_BYTES (MOEBIT_STRIP_ROWS * MOEBIT_NVFP4_BLOCK / 2)
#define MOEBIT_STRIP_ALIGNMENT 64
#define MOEBIT_NVFP4_MAX_DEPTH (1 << 16) /* bounds the scratch; 64-bit sums would allow 2^20 */
#define MOEBIT_NAN_SCALE 0x7F
#define MOEBIT_TOP_UNIT 17 /* of the largest scale, and so of zeros */

/* What the kernels need to know of one row's scales in a chunk; all are exponents of two. */
typedef struct moebit_scale_range {
    int32_t unit;
    int32_t spread; /* of the largest S, in that unit */
    int32_t reach;  /* of the largest q S, in the unit of the row up to the chunk's end */
} moebit_scale_range;

typedef struct moebit_chunk_header {
    _Alignas(MOEBIT_STRIP_ALIGNMENT) uint8_t units[MOEBIT_STRIP_ROWS];
    uint16_t nan_rows;     /* a bit for each row with a NaN scale up to the chunk's end */
    uint8_t spread, reach; /* the most of any row */
} moebit_chunk_header;

/* Byte offsets in a strip. */
typedef struct moebit_chunk_place {
    int64_t header, scales, codes;
    int32_t blocks;
} moebit_chunk_place;

typedef enum moebit_nvfp4_sum {
    MOEBIT_NVFP4_OTHER,
    MOEBIT_NVFP4_EXACT,
    MOEBIT_NVFP4_HOPPER,    /* the 16-bit instruction from sm90 on */
    MOEBIT_NVFP4_BLACKWELL, /* the FP4 instruction */
} moebit_nvfp4_sum;

static inline moebit_nvfp4_sum moebit_nvfp4_sum_of(const moebit_gemm_job *job)
{
    const moebit_dot_plan *plan = &job->plan;
    if (job->a.format != MOEBIT_FORMAT_NVFP4 || job->b.plain.format != MOEBIT_FORMAT_NVFP4 ||
        job->c || job->paired || plan->slice < plan->depth || plan->depth == 0 ||
        plan->depth > MOEBIT_NVFP4_MAX_DEPTH)
        return MOEBIT_NVFP4_OTHER;
    if (plan->accumulate == MOEBIT_ACCUMULATE_EXACT)
        return MOEBIT_NVFP4_EXACT;
    if (plan->reading == MOEBIT_READ_GROUPED)
        return MOEBIT_NVFP4_BLACKWELL;
    return plan->accumulate == MOEBIT_ACCUMULATE_SM90 ? MOEBIT_NVFP4_HOPPER : MOEBIT_NVFP4_OTHER;
}

/* S for a byte without bit 7. A NaN gives 480 * 512. */
static inline uint32_t moebit_scale_integer(uint32_t byte)
{
    return byte < 8 ? byte : (8 + (byte & 7)) << ((byte >> 3) - 1);
}

/* `all` is the OR of the chunk's S. `row_unit` starts as MOEBIT_TOP_UNIT. */
static inline moebit_scale_range moebit_measure_scales(uint32_t all, uint32_t largest,
                                                       int32_t *row_unit)
{
    if (all == 0)
        return (moebit_scale_range){MOEBIT_TOP_UNIT, 0, 0};
    const int32_t unit = __builtin_ctz(all);
    *row_unit = unit < *row_unit ? unit : *row_unit;
    return (moebit_scale_range){unit, 31 - __builtin_clz(largest) - unit,
                                31 - __builtin_clz(12 * largest) - *row_unit};
}

static inline int64_t moebit_chunk_count(int64_t depth)
{
    return moebit_ceil_div(depth, MOEBIT_CHUNK_BLOCKS * MOEBIT_NVFP4_BLOCK);
}

static inline moebit_chunk_place moebit_chunk_at(int64_t depth, int64_t chunk)
{
    const int64_t whole = (int64_t)sizeof(moebit_chunk_header) +
                          MOEBIT_CHUNK_BLOCKS * (MOEBIT_STRIP_ROWS + MOEBIT_STRIP_BLOCK_BYTES);
    moebit_chunk_place place = {.header = chunk * whole};
    place.blocks = (int32_t)moebit_least(MOEBIT_CHUNK_BLOCKS,
                                         depth / MOEBIT_NVFP4_BLOCK - chunk * MOEBIT_CHUNK_BLOCKS);
    place.scales = place.header + (int64_t)sizeof(moebit_chunk_header);
    place.codes =
        place.scales + moebit_round_up(place.blocks * MOEBIT_STRIP_ROWS, MOEBIT_STRIP_ALIGNMENT);
    return place;
}

/* For a depth above 0. */
static inline int64_t moebit_strip_bytes(int64_t depth)
{
    const moebit_chunk_place last = moebit_chunk_at(depth, moebit_chunk_count(depth) - 1);
    return last.codes + last.blocks * MOEBIT_STRIP_BLOCK_BYTES;
}

static inline int64_t moebit_strip_count(const moebit_matrices *matrices)
{
    return moebit_ceil_div(matrices->rows, MOEBIT_STRIP_ROWS);
}

static inline int64_t moebit_all_strip_bytes(const moebit_matrices *matrices)
{
    return matrices->experts * moebit_strip_count(matrices) * moebit_strip_bytes(matrices->cols);
}

static inline uint8_t *moebit_strip_of(const moebit_matrices *matrices, int64_t expert, int64_t row)
{
    return (uint8_t *)matrices->packed +
           (expert * moebit_strip_count(matrices) + row / MOEBIT_STRIP_ROWS) *
               moebit_strip_bytes(matrices->cols);
}

#endif
