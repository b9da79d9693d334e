/* FP4 x FP4 in integers.
 *
 * An element of NVFP4 is q / 2 and a scale S / 512, for integers q and S, so a product is a whole
 * number of 2^-20. The unit of some scales is the lowest bit that is set in any S.
 *
 * A packed scale is the leading bits of the float S, which takes a shift and an addition to decode.
 * That leaves no zero, so a block with a scale of zero gets elements of zero instead.
 *
 * A row of MXFP4 is a row of NVFP4 times a power of two, if its scales are near enough to each
 * other. The least of their bytes is then the row's base, and stands for the least normal S. */
#ifndef MOEBIT_CPU_NVFP4_H
#define MOEBIT_CPU_NVFP4_H

#include "common/options/mma_models.h"
#include "cpu/strips.h"

#define MOEBIT_CHUNK_BLOCKS (MOEBIT_CHUNK / MOEBIT_NVFP4_BLOCK)
#define MOEBIT_BLOCK_BYTES (MOEBIT_NVFP4_BLOCK / 2)
#define MOEBIT_NVFP4_MAX_DEPTH (1 << 16) /* bounds the scratch; 64-bit sums would allow 2^20 */
#define MOEBIT_PACKED_SCALE_SHIFT 20
#define MOEBIT_NAN_SCALE 0x7F
#define MOEBIT_TOP_UNIT 17 /* of the largest scale, and so of zeros */
#define MOEBIT_BASE_UNIT 3 /* of the least normal scale */

/* Between these, no sum leaves the normal floats. */
#define MOEBIT_LEAST_BASE (127 - 48)
#define MOEBIT_MOST_BASE (127 + 24)

/* What the kernels need to know of one row's scales in a chunk; all are exponents of two. */
typedef struct moebit_scale_range {
    int32_t unit;
    int32_t spread; /* of the largest S, in that unit */
    int32_t reach;  /* of the largest q S, in the unit of the row up to the chunk's end */
} moebit_scale_range;

typedef enum moebit_nvfp4_sum {
    MOEBIT_NVFP4_OTHER,
    MOEBIT_NVFP4_EXACT,
    MOEBIT_NVFP4_HOPPER,    /* the 16-bit instruction from sm90 on */
    MOEBIT_NVFP4_BLACKWELL, /* the FP4 instruction */
} moebit_nvfp4_sum;

static inline moebit_nvfp4_sum moebit_nvfp4_sum_of(const moebit_gemm_job *job)
{
    const moebit_dot_plan *plan = &job->plan;
    if (!moebit_is_fp4(job->a.format) || job->b.plain.format != job->a.format || job->c ||
        job->paired || job->split.warps > 0 || plan->depth == 0 ||
        plan->depth > MOEBIT_NVFP4_MAX_DEPTH)
        return MOEBIT_NVFP4_OTHER;
    if (plan->accumulate == MOEBIT_ACCUMULATE_EXACT)
        return MOEBIT_NVFP4_EXACT;
    moebit_mma_model four_bit = moebit_blackwell_4_bit;
    if (plan->tile > 0 && MOEBIT_CHUNK % plan->tile == 0) /* no long step leaves its chunk */
        four_bit.products = MOEBIT_LONG_STEP;
    if (moebit_plan_uses(plan, MOEBIT_READ_GROUPED, &four_bit))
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

static inline int32_t moebit_chunk_blocks(int64_t depth, int64_t chunk)
{
    return (int32_t)moebit_least(MOEBIT_CHUNK_BLOCKS,
                                 depth / MOEBIT_NVFP4_BLOCK - chunk * MOEBIT_CHUNK_BLOCKS);
}

/* Whether an MXFP4 block's scale has nothing to multiply. */
static inline bool moebit_mxfp4_block_is_zero(const uint8_t *codes)
{
    uint64_t words[2];
    memcpy(words, codes, sizeof words);
    return ((words[0] | words[1]) & 0x7777777777777777) == 0;
}

/* 0 if the row has none. */
static inline int32_t moebit_mxfp4_base(const uint8_t *codes, const uint8_t *scales, int64_t depth)
{
    int32_t least = MOEBIT_MOST_BASE, most = 0;
    for (int64_t block = 0; block < depth / MOEBIT_MX_BLOCK; block++) {
        if (scales[block] == 0xFF)
            return 0;
        if (moebit_mxfp4_block_is_zero(codes + block * (MOEBIT_MX_BLOCK / 2)))
            continue;
        least = scales[block] < least ? scales[block] : least;
        most = scales[block] > most ? scales[block] : most;
    }
    return least >= MOEBIT_LEAST_BASE && most - least <= MOEBIT_TOP_UNIT - MOEBIT_BASE_UNIT ? least
                                                                                            : 0;
}

#endif
