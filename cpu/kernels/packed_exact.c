/* The exact sum as a GEMM in doubles. The first routes decode a span of the strip as they use it,
 * and leave it in the L1 cache for the others. */
#include "cpu/kernels/packed_weights.h"

#define LOWERED 0x1p896 /* the difference of the two exponent biases */
#define FP8_LOWERED 0x1p120
#define HALVES (2 * STRIP_VECTORS)
#define BLOCK_ROUTES 3 /* as many sums as the registers hold */

typedef union wide_span {
    vdouble vectors[SPAN_VECTORS][2];
    double values[SPAN];
} wide_span;

typedef struct wide_weights {
    vdouble values[SPAN][HALVES];
    vdouble factors[HALVES]; /* that they still lack */
} wide_weights;

/* The even or the odd lanes as doubles, over LOWERED. A weight's significand fits the upper word
 * of a double, so this takes shifts, which are twice as fast as a conversion. */
INLINE vdouble widen_weights(vfloat x, int odd)
{
    const vlong words = (vlong)((vint)x >> 3);
    return (vdouble)((odd ? words : vl_shift_left(words, (vlong){0} + 32)) &
                     (int64_t)0x8FFFFFFF00000000);
}

/* Element i likewise. E4M3 takes fewer instructions without a float between, and comes without its
 * scale and over FP8_LOWERED as well. */
INLINE vdouble decode_wide(decoder format, weight_chunk weights, int i, int vector, vfloat scale,
                           int odd)
{
    if (format.type != MOEBIT_ELEMENT_E4M3 || format.careful)
        return widen_weights(decode_weight(format, weights, i, vector, scale), odd);
    const vint word = weight_word(weights, i / 4, vector);
    const vlong tops =
        (vlong)((vint)((vshort)(i % 2 ? word : vi_shift_left(word, 8)) >> 7) & (int32_t)0x80FE80FE);
    const int place = 2 * odd + i / 2 % 2;
    return (vdouble)(vl_shift_left(tops, (vlong){0} + 16 * (3 - place)) &
                     (int64_t)0xFFFF000000000000);
}

static bool start(const packed_strip *strip, int32_t route)
{
    wide_span *tokens = strip->tokens;
    for (int64_t k = 0, at = route; k < strip->plan->depth; k += SPAN, at += strip->routes)
        for (int i = 0; i < 2 * SPAN_VECTORS; i++)
            tokens[at].vectors[i / 2][i % 2] =
                v_widen(strip->spans[at].vectors[i / 2], i % 2) * LOWERED;
    return true;
}

/* Decodes `count` elements from k for the routes that blocks leave over, and into `kept` if any. */
INLINE void decode_and_add(decoder format, const packed_strip *strip, int64_t k, int count,
                           const wide_span *tokens, int routes, wide_weights *kept)
{
    const int bits = moebit_element_width(format.type);
    weight_chunk weights = weights_at(strip, bits, k);
    const prefetcher ahead = prefetcher_at(strip, k);
    /* A lone route has its even and odd elements apart, or each addition would wait for the last.
     */
    vdouble parts[BLOCK_ROUTES - 1][HALVES] = {0};
    vfloat scales[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < STRIP_VECTORS; v++)
        scales[v] = weight_scale(strip->scales, weights, 0, v);
    const int group = bits == 4 ? 8 : 4; /* whole words */
    ROLLED
    for (int first = 0; first < count;
         first += group, weights.codes += group * bits / 8 * STRIP_ROWS) {
        UNROLLED
        for (int i = 0; i < group; i += 16 / bits)
            prefetch_element(
                (prefetcher){ahead.start + first * ahead.stride, ahead.stride * 16 / bits},
                i * bits / 16);
        UNROLLED
        for (int v = 0; v < STRIP_VECTORS; v++) {
            if (format.type == MOEBIT_ELEMENT_E2M1)
                scales[v] =
                    weight_scale(strip->scales, weights, first >> strip->layout.block_shift, v);
            UNROLLED
            for (int i = 0; i < 2 * group; i++) {
                const int at = first + i / 2, half = 2 * v + i % 2;
                const vdouble value = decode_wide(format, weights, i / 2, v, scales[v], i % 2);
                if (kept)
                    kept->values[at][half] = value;
                UNROLLED
                for (int route = 0; route < routes; route++) {
                    vdouble *part = &parts[routes == 1 ? i / 2 % 2 : route][half];
                    *part = vd_mul_add(value, vd_all(tokens[route].values[at]), *part);
                }
            }
        }
    }
    UNROLLED
    for (int half = 0; half < HALVES; half++) {
        const vdouble factor =
            format.type != MOEBIT_ELEMENT_E4M3 || format.careful
                ? vd_all(1)
                : widen_weights(scales[half / 2], half % 2) * (LOWERED * FP8_LOWERED);
        if (kept)
            kept->factors[half] = factor;
        UNROLLED
        for (int route = 0; route < routes; route++) {
            vdouble *sum = &strip->sums[route][half / 2].exact.halves[half % 2];
            *sum = vd_mul_add(routes == 1 ? parts[0][half] + parts[1][half] : parts[route][half],
                              factor, *sum);
        }
    }
}

INLINE void add_block(const wide_weights *weights, int count, const wide_span *tokens,
                      dot_sums (*sums)[STRIP_VECTORS])
{
    vdouble parts[BLOCK_ROUTES][HALVES] = {0};
    _Pragma("GCC unroll 4") for (int k = 0; k < count; k++)
    {
        UNROLLED
        for (int h = 0; h < HALVES; h++) {
            UNROLLED
            for (int route = 0; route < BLOCK_ROUTES; route++)
                parts[route][h] = vd_mul_add(weights->values[k][h], vd_all(tokens[route].values[k]),
                                             parts[route][h]);
        }
    }
    UNROLLED
    for (int i = 0; i < BLOCK_ROUTES * HALVES; i++) {
        vdouble *sum = &sums[i / HALVES][i % HALVES / 2].exact.halves[i % 2];
        *sum = vd_mul_add(parts[i / HALVES][i % HALVES], weights->factors[i % HALVES], *sum);
    }
}

NOT_INLINED void add_blocks(const packed_strip *strip, const wide_weights *weights, int count,
                            const wide_span *tokens, int32_t first_route)
{
    for (int32_t route = first_route; route < strip->routes; route += BLOCK_ROUTES)
        add_block(weights, count, tokens + route, strip->sums + route);
}

INLINE void add_span(decoder format, const packed_strip *strip, int64_t k, int count)
{
    const wide_span *tokens = (const wide_span *)strip->tokens + (uint64_t)k / SPAN * strip->routes;
    const int few = strip->routes % BLOCK_ROUTES;
    wide_weights kept;
    if (strip->routes == 1)
        decode_and_add(format, strip, k, count, tokens, 1, NULL);
    else if (few == 0)
        decode_and_add(format, strip, k, count, tokens, 0, &kept);
    else if (few == 1)
        decode_and_add(format, strip, k, count, tokens, 1, &kept);
    else
        decode_and_add(format, strip, k, count, tokens, 2, &kept);
    if (few < strip->routes)
        add_blocks(strip, &kept, count, tokens, few);
}

static void extend(const packed_strip *strip, int64_t first, int64_t end)
{
    for (int64_t k = first; k < end; k += SPAN) {
        const int count = (int)moebit_least(SPAN, moebit_round_up(end - k, MOEBIT_NVFP4_BLOCK));
        WITH_DECODER(strip, k, add_span, strip, k, count);
    }
}

const packed_method by_doubles = {start, extend, .parts_lanes = true};
