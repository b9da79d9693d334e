/* What the tiers of the FP4 x FP4 GEMM share. Values count 2^-20, as cpu/nvfp4.h explains. */
#ifndef MOEBIT_CPU_KERNELS_NVFP4_H
#define MOEBIT_CPU_KERNELS_NVFP4_H

#include "cpu/kernels/formats.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/strip.h"

#define TILE_ROUTES 96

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

/* One route's part of a chunk. */
typedef struct token_chunk {
    const uint8_t *scales, *codes; /* those of NVFP4 */
    const token_block *blocks;
    int64_t block_stride;
} token_chunk;

/* A route's sums for a strip: integers if they are exact, else a tensor core's accumulators. */
typedef union strip_sums {
    vlong exact[STRIP_VECTORS][2];
    vfloat chain[STRIP_VECTORS];
} strip_sums;

typedef struct route_state {
    vfloat sums[STRIP_VECTORS];
    vint seen; /* the OR of all partial sums */
} route_state;

/* The scratch. It goes on with a scale range for each chunk and route, a token_block and a scale
 * byte for each block and route, and the scratch of the general GEMM. */
typedef struct tile_state {
    route_state routes[TILE_ROUTES];
    strip_sums totals[TILE_ROUTES];
    vfloat chains[TILE_ROUTES][STRIP_VECTORS]; /* Blackwell's accumulators, as `sums` count */
    bool odd[TILE_ROUTES];                     /* as in moebit_chunk_header */
    int32_t bases[TILE_ROUTES];
    uint32_t step_ends; /* a bit for each block of a chunk that ends a step of Blackwell */
} tile_state;

typedef struct strip_chunk {
    const moebit_chunk_header *header;
    weight_chunk weights;
    moebit_nvfp4_sum kind;
    bool mx;
    int32_t routes, blocks;
    uint32_t step_ends;
    const moebit_scale_range *ranges;
    const token_block *tokens;
    tile_state *state;
} strip_chunk;

INLINE vint bases_of(const moebit_chunk_header *header, int vector)
{
    return v_load_u8(header->units + STRIP_ROWS + vector * LANES);
}

/* What block_scales() needs to give S times 2^exponents. */
INLINE vint scale_offsets(const strip_chunk *chunk, bool mx, int vector, vint exponents)
{
    if (mx)
        exponents += MOEBIT_BASE_UNIT - bases_of(chunk->header, vector);
    return vi_shift_left(exponents + 127, 23);
}

/* A NaN gives 480 * 512. */
INLINE vfloat block_scales(weight_chunk weights, bool mx, int64_t block, int vector, vint offsets)
{
    const vint bytes = weight_scale_bytes(weights, mx ? block >> 1 : block, vector);
    return (vfloat)((vuint)vi_shift_left(bytes, mx ? 23 : MOEBIT_PACKED_SCALE_SHIFT) +
                    (vuint)offsets);
}

/* The narrow tier's sums stay below 2^(1 + this) units. Tokens' scales are divided by 2^this. */
INLINE int32_t limit_shift(moebit_nvfp4_sum kind)
{
    return kind == MOEBIT_NVFP4_HOPPER ? 25 : 23;
}

/* Both add a chunk to the totals, and want rounding toward zero unless the sum is exact. The first
 * tries every route, lists those that it could not do in `left`, and returns their number. */
#define nvfp4_add_narrow KERNEL(nvfp4_add_narrow)
#define nvfp4_add_wide KERNEL(nvfp4_add_wide)
int32_t nvfp4_add_narrow(const strip_chunk *chunk, int32_t *left);
void nvfp4_add_wide(const strip_chunk *chunk, token_chunk token, strip_sums *sums);

#endif
