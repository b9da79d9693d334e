/* NVFP4 in integers, and the layout of packed NVFP4 weights.
 *
 * An element is q / 2 and a scale S / 512, for integers q and S, so a product is a whole number of
 * 2^-20. The unit of some scales is the lowest bit that is set in any S.
 *
 * A strip is as many rows as the instruction set's kernel takes at a time, cut along K into chunks.
 * A chunk holds a header, a scale byte for each block and row, and for each block two words of each
 * row: first every row's elements 0 to 7, then its elements 8 to 15. A row is thus a lane of a
 * vector, and the kernel reads a matrix in the order of its addresses.
 *
 * A packed scale is the leading bits of the float S, which takes a shift and an addition to decode.
 * That leaves no zero, so a block with a scale of zero gets elements of zero instead. */
#ifndef MOEBIT_CPU_NVFP4_H
#define MOEBIT_CPU_NVFP4_H

#include "common/jobs/gemm.h"
#include "common/options/mma_models.h"

#include <stddef.h>

#define MOEBIT_CHUNK_BLOCKS 32
#define MOEBIT_BLOCK_BYTES (MOEBIT_NVFP4_BLOCK / 2)
#define MOEBIT_WORD_BYTES 4
#define MOEBIT_NVFP4_MAX_DEPTH (1 << 16) /* bounds the scratch; 64-bit sums would allow 2^20 */
#define MOEBIT_PACKED_SCALE_SHIFT 20
#define MOEBIT_NAN_SCALE 0x7F
#define MOEBIT_TOP_UNIT 17 /* of the largest scale, and so of zeros */

/* What the kernels need to know of one row's scales in a chunk; all are exponents of two. */
typedef struct moebit_scale_range {
    int32_t unit;
    int32_t spread; /* of the largest S, in that unit */
    int32_t reach;  /* of the largest q S, in the unit of the row up to the chunk's end */
} moebit_scale_range;

typedef struct moebit_chunk_header {
    uint64_t nan_rows;     /* a bit for each row with a NaN scale up to the chunk's end */
    uint8_t spread, reach; /* the most of any row */
    uint8_t units[];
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
    if (moebit_plan_uses(plan, MOEBIT_READ_GROUPED, &moebit_blackwell_4_bit))
        return MOEBIT_NVFP4_BLACKWELL;
    return moebit_plan_uses(plan, MOEBIT_READ_AS_BF16, &moebit_hopper_16_bit) ? MOEBIT_NVFP4_HOPPER
                                                                              : MOEBIT_NVFP4_OTHER;
}

/* S for a byte without bit 7. A NaN gives 480 * 512. */
static inline uint32_t moebit_scale_integer(uint32_t byte)
{
    return byte < 8 ? byte : (8 + (byte & 7)) << ((byte >> 3) - 1);
}

/* For an S above 0. */
static inline uint8_t moebit_pack_scale(uint32_t integer)
{
    return (uint8_t)((moebit_bits((float)integer) - moebit_bits(1)) >> MOEBIT_PACKED_SCALE_SHIFT);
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

static inline int32_t moebit_chunk_blocks(int64_t depth, int64_t chunk)
{
    return (int32_t)moebit_least(MOEBIT_CHUNK_BLOCKS,
                                 depth / MOEBIT_NVFP4_BLOCK - chunk * MOEBIT_CHUNK_BLOCKS);
}

/* Every part is aligned for a vector of words. */
static inline moebit_chunk_place moebit_chunk_at(int64_t strip_rows, int64_t depth, int64_t chunk)
{
    const int64_t alignment = moebit_least(64, strip_rows * MOEBIT_WORD_BYTES);
    const int64_t header_bytes =
        moebit_round_up((int64_t)offsetof(moebit_chunk_header, units) + strip_rows, alignment);
    moebit_chunk_place place;
    place.blocks = moebit_chunk_blocks(depth, chunk);
    place.header =
        chunk * (header_bytes + MOEBIT_CHUNK_BLOCKS * strip_rows * (1 + MOEBIT_BLOCK_BYTES));
    place.scales = place.header + header_bytes;
    place.codes = place.scales + moebit_round_up(place.blocks * strip_rows, alignment);
    return place;
}

/* For a depth above 0. */
static inline int64_t moebit_strip_bytes(int64_t strip_rows, int64_t depth)
{
    const moebit_chunk_place last =
        moebit_chunk_at(strip_rows, depth, moebit_chunk_count(depth) - 1);
    return last.codes + last.blocks * strip_rows * MOEBIT_BLOCK_BYTES;
}

/* Where the strip with that row starts in `packed`. */
static inline int64_t moebit_strip_offset(int64_t strip_rows, const moebit_matrices *matrices,
                                          int64_t expert, int64_t row)
{
    return (expert * moebit_ceil_div(matrices->rows, strip_rows) + row / strip_rows) *
           moebit_strip_bytes(strip_rows, matrices->cols);
}

#endif
