/* The slower tiers of the FP4 GEMM, for chunks whose scales are too far apart for the narrow one.
 */
#include "cpu/kernels/nvfp4.h"

#define HOPPER_GRID 0x1p25f
#define BLACKWELL_GRID 0x1p35

/* One block of a vector of rows and of a token. */
typedef struct block_pair {
    vint words[2];
    vfloat scales; /* S */
    const uint8_t *token_codes;
    float token_scale;
    vfloat term; /* the block's exact sum */
} block_pair;

INLINE block_pair read_pair(const strip_chunk *chunk, int vector, token_chunk token, int32_t block)
{
    const weight_chunk weights = chunk->weights;
    const vint offsets = scale_offsets(chunk, chunk->mx, vector, vi_all(0));
    block_pair pair = {
        {weight_word(weights, 2 * block, vector), weight_word(weights, 2 * block + 1, vector)},
        block_scales(weights, chunk->mx, block, vector, offsets),
        token.codes + block * MOEBIT_BLOCK_BYTES,
        (float)moebit_scale_integer(token.scales[block] & 0x7F),
        v_all(0)};
    const weight_block unscaled = unpack_weights(pair.words[0], pair.words[1], v_all(1));
    pair.term = block_product(&unscaled, token.blocks + block * token.block_stride) *
                (pair.scales * pair.token_scale);
    return pair;
}

/* A term is below 2^47, so a double holds the sum of a chunk. */
static void add_exact(const strip_chunk *chunk, int vector, token_chunk token, vlong sums[2])
{
    _Static_assert(MOEBIT_CHUNK_BLOCKS <= 64, "a chunk's sum must stay below 2^53");
    vdouble halves[2] = {vd_all(0), vd_all(0)};
    for (int32_t block = 0; block < chunk->blocks; block++) {
        const vfloat term = read_pair(chunk, vector, token, block).term;
        halves[0] += v_widen(term, 0);
        halves[1] += v_widen(term, 1);
    }
    sums[0] += __builtin_convertvector(halves[0], vlong);
    sums[1] += __builtin_convertvector(halves[1], vlong);
}

/* The value of the lowest set bit of an integer below 2^24; 2^24 for 0. */
INLINE vfloat lowest_bit(vfloat integer)
{
    const vint bits = v_to_int(integer) | 1 << 24;
    return v_from_int(bits & -bits);
}

/* Whether the step may cut a bit from a product or from the accumulator. */
INLINE bool hopper_may_cut(const block_pair *pair, vfloat chain)
{
    const vfloat token_scale = v_all(pair->token_scale), magnitude = v_abs(chain);
    const vint cuts_products =
        magnitude >= (2 * HOPPER_GRID) * lowest_bit(pair->scales) * lowest_bit(token_scale);
    const vfloat top = v_max(v_power(12 * pair->scales) * v_power(12 * token_scale), v_all(1));
    const vfloat on_grid = v_min(magnitude * HOPPER_GRID * v_inverse_power(top), v_all(0x1p24f));
    return v_any(cuts_products | (v_from_int(v_to_int(on_grid)) != on_grid));
}

/* The model in full. On its grid the terms add up to less than 2^31. */
static vfloat hopper_step(const block_pair *pair, vfloat chain)
{
    vfloat products[MOEBIT_NVFP4_BLOCK];
    vfloat top = v_max(v_power(chain), v_all(1));
    UNROLLED
    for (int k = 0; k < MOEBIT_NVFP4_BLOCK; k++) {
        const vfloat a = v_all(token_element(pair->token_codes, k) * pair->token_scale);
        const vfloat w = weight_element(pair->words[0], pair->words[1], k) * pair->scales;
        products[k] = a * w;
        top = v_max(top, v_power(a) * v_power(w));
    }
    const vfloat to_grid = HOPPER_GRID * v_inverse_power(top);
    vint sum = v_to_int(chain * to_grid);
    UNROLLED
    for (int k = 0; k < MOEBIT_NVFP4_BLOCK; k++)
        sum += v_to_int(products[k] * to_grid);
    return v_from_int(sum) * v_inverse_power(to_grid);
}

static vfloat add_hopper(const strip_chunk *chunk, int vector, token_chunk token, vfloat chain)
{
    for (int32_t block = 0; block < chunk->blocks; block++) {
        const block_pair pair = read_pair(chunk, vector, token, block);
        chain = hopper_may_cut(&pair, chain) ? hopper_step(&pair, chain) : chain + pair.term;
    }
    return chain;
}

/* Bit 3 of each element that is not zero. */
INLINE vuint nonzero_elements(vint word)
{
    return (((vuint)word & 0x77777777) + 0x77777777) & 0x88888888;
}

/* What the block aligns on: its scales alone, or nothing if every product is zero. */
INLINE vfloat blackwell_power(const block_pair *pair)
{
    int32_t token_words[2];
    memcpy(token_words, pair->token_codes, sizeof token_words);
    const vuint products =
        (nonzero_elements(pair->words[0]) & nonzero_elements(vi_all(token_words[0]))) |
        (nonzero_elements(pair->words[1]) & nonzero_elements(vi_all(token_words[1])));
    const vint counts = (products != 0) & (v_all(pair->token_scale) != 0);
    /* A subnormal scale aligns as S = 8 does, and an element of 1 is q = 2. */
    const vfloat power = 4 * v_power(v_max(pair->scales, v_all(8))) *
                         v_power(v_max(v_all(pair->token_scale), v_all(8)));
    return (vfloat)(counts & (vint)power);
}

static vfloat add_blackwell(const strip_chunk *chunk, int vector, token_chunk token, vfloat chain)
{
    for (int32_t first = 0, count = 0; first < chunk->blocks; first += count) {
        count = __builtin_ctz(chunk->step_ends >> first) + 1;
        vfloat terms[MOEBIT_LONG_STEP / MOEBIT_NVFP4_BLOCK];
        vfloat top = v_max(v_power(chain), v_all(1));
        for (int i = 0; i < count; i++) {
            const block_pair pair = read_pair(chunk, vector, token, first + i);
            terms[i] = pair.term;
            top = v_max(top, blackwell_power(&pair));
        }
        vdouble sums[2];
        UNROLLED
        for (int half = 0; half < 2; half++) {
            const vdouble to_grid = BLACKWELL_GRID * vd_inverse_power(v_widen(top, half));
            vdouble sum = vd_trunc(v_widen(chain, half) * to_grid);
            for (int i = 0; i < count; i++)
                sum += vd_trunc(v_widen(terms[i], half) * to_grid);
            sums[half] = sum * vd_inverse_power(to_grid) + 0.0;
        }
        chain = v_narrow(sums[0], sums[1]);
    }
    return chain;
}

void nvfp4_add_wide(const strip_chunk *chunk, token_chunk token, strip_sums *sums)
{
    for (int v = 0; v < STRIP_VECTORS; v++) {
        if (chunk->kind == MOEBIT_NVFP4_EXACT)
            add_exact(chunk, v, token, sums->exact[v]);
        else if (chunk->kind == MOEBIT_NVFP4_HOPPER)
            sums->chain[v] = add_hopper(chunk, v, token, sums->chain[v]);
        else
            sums->chain[v] = add_blackwell(chunk, v, token, sums->chain[v]);
    }
}
