/* What the tiers of the NVFP4 x NVFP4 GEMM share. Values count 2^-20, as cpu/nvfp4.h explains.
 * A panel is PANEL_VECTORS vectors of weight rows, and so of output columns. */
#ifndef MOEBIT_CPU_KERNELS_NVFP4_H
#define MOEBIT_CPU_KERNELS_NVFP4_H

#include "cpu/kernels/formats.h"
#include "cpu/nvfp4.h"

#define BLOCK_BYTES (MOEBIT_NVFP4_BLOCK / 2)
#define STEP_BLOCKS 4 /* of the FP4 instruction */

/* The integer q of element k. */
INLINE float token_element(const uint8_t *codes, int k)
{
    static const float integers[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return integers[codes[k / 2] >> k % 2 * 4 & 0xF];
}

INLINE vfloat weight_element(vint first, vint second, int k)
{
    return 2 * v_e2m1_decode((k < 8 ? first : second) >> k % 8 * 4);
}

/* Each defines token_block and weight_block, which unpack_token() and unpack_weights() fill, and
 * block_product(): the sum of the 16 products q q, times the weights' scale but not the token's.
 * That scale is an integer of at most four significant bits and below 2^(MAX_SPREAD + 1). */
#if defined(MOEBIT_KERNELS_AVX512)
#include "cpu/kernels/nvfp4_avx512.h"
#elif defined(MOEBIT_KERNELS_AVX2)
#include "cpu/kernels/nvfp4_avx2.h"
#else
#include "cpu/kernels/nvfp4_c.h"
#endif

#define PANEL_COLS (PANEL_VECTORS * LANES)

/* One vector's rows of a chunk. */
typedef struct weight_chunk {
    const uint8_t *scales, *codes;
} weight_chunk;

/* One route's part of a chunk. */
typedef struct token_chunk {
    const uint8_t *scales, *codes; /* as they were given */
    const token_block *blocks;
    int64_t block_stride;
} token_chunk;

/* A route's sums for a panel: integers if they are exact, else a tensor core's accumulators. */
typedef union panel_sums {
    vlong exact[PANEL_VECTORS][2];
    vfloat chain[PANEL_VECTORS];
} panel_sums;

/* The scale bytes as real numbers, which are S / 512. A NaN gives 480. */
INLINE vfloat weight_scales(weight_chunk weights, int64_t block)
{
    return v_decode_magnitude(v_load_u8(weights.scales + block * MOEBIT_STRIP_ROWS), 3, 7);
}

INLINE vint weight_word(weight_chunk weights, int64_t block, int word)
{
    return vi_load(weights.codes + (2 * block + word) * (MOEBIT_STRIP_BLOCK_BYTES / 2));
}

/* Adds a chunk to one route's sums, whatever its scales. The models round toward zero. */
void KERNEL(nvfp4_add_wide)(moebit_nvfp4_sum kind, const weight_chunk *panel, token_chunk token,
                            int32_t blocks, panel_sums *sums);

#endif
