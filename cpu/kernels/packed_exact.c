/* The exact sum as a GEMM in doubles. The first routes decode a span of the strip as they use it,
 * and leave it in the L1 cache for the others. */
#include "cpu/kernels/packed.h"

#define HALVES (2 * STRIP_VECTORS)
#define BLOCK_ROUTES 3                /* as many sums as the registers hold */
#define FEW_ROUTES (BLOCK_ROUTES - 1) /* that blocks leave over */

typedef union wide_span {
    vdouble vectors[SPAN_VECTORS][2];
    double values[SPAN];
} wide_span;

typedef vdouble wide_weights[SPAN][HALVES];

static bool start(const packed_strip *strip, int32_t route)
{
    wide_span *tokens = strip->tokens;
    for (int64_t k = 0, at = route; k < strip->plan->depth; k += SPAN, at += strip->routes)
        for (int i = 0; i < 2 * SPAN_VECTORS; i++)
            tokens[at].vectors[i / 2][i % 2] = v_widen(strip->spans[at].vectors[i / 2], i % 2);
    return true;
}

/* Decodes `count` elements from the chunk's kth for `routes` routes, and into `kept` unless NULL.
 */
INLINE void decode_and_add(moebit_element_type type, const packed_strip *strip,
                           weight_chunk weights, int64_t k, int count, const wide_span *tokens,
                           int routes, vdouble (*kept)[HALVES])
{
    const moebit_scales_type scales = moebit_scales_type_of(strip->format);
    for (int v = 0; v < STRIP_VECTORS; v++) {
        /* Even and odd elements apart, or each addition would wait for the last. */
        vdouble parts[FEW_ROUTES][2][2] = {0};
        vfloat scale = v_all(1);
        UNROLLED
        for (int first = 0; first < SPAN; first += GROUP) {
            if (type == MOEBIT_ELEMENT_E2M1 && first == count)
                break;
            if (first == 0 || (type == MOEBIT_ELEMENT_E2M1 && first == MOEBIT_NVFP4_BLOCK))
                scale = weight_scale(scales, weights, k + first, v);
            vfloat values[GROUP];
            decode_group(type, weights, k + first, v, scale, values);
            UNROLLED
            for (int i = 0; i < 2 * GROUP; i++) {
                const vdouble value = v_widen(values[i / 2], i % 2);
                if (kept)
                    kept[first + i / 2][2 * v + i % 2] = value;
                UNROLLED
                for (int route = 0; route < routes; route++) {
                    vdouble *part = &parts[route][i % 2][i / 2 % 2];
                    *part = vd_mul_add(value, vd_all(tokens[route].values[first + i / 2]), *part);
                }
            }
        }
        UNROLLED
        for (int i = 0; i < 2 * routes; i++)
            strip->sums[i / 2][v].exact.halves[i % 2] +=
                parts[i / 2][i % 2][0] + parts[i / 2][i % 2][1];
    }
}

INLINE void add_block(const vdouble *weights, int count, const wide_span *tokens,
                      dot_sums (*sums)[STRIP_VECTORS])
{
    vdouble parts[BLOCK_ROUTES][HALVES] = {0};
    _Pragma("GCC unroll 4") for (int k = 0; k < count; k++)
    {
        UNROLLED
        for (int h = 0; h < HALVES; h++) {
            UNROLLED
            for (int route = 0; route < BLOCK_ROUTES; route++)
                parts[route][h] = vd_mul_add(weights[k * HALVES + h],
                                             vd_all(tokens[route].values[k]), parts[route][h]);
        }
    }
    UNROLLED
    for (int i = 0; i < BLOCK_ROUTES * HALVES; i++)
        sums[i / HALVES][i % HALVES / 2].exact.halves[i % 2] += parts[i / HALVES][i % HALVES];
}

NOT_INLINED void add_blocks(const packed_strip *strip, const vdouble *weights, int count,
                            const wide_span *tokens, int32_t first_route)
{
    for (int32_t route = first_route; route < strip->routes; route += BLOCK_ROUTES)
        add_block(weights, count, tokens + route, strip->sums + route);
}

INLINE void add_spans(moebit_element_type type, const packed_strip *shared, int64_t first,
                      int64_t end)
{
    const packed_strip strip = *shared;
    const int few = strip.routes % BLOCK_ROUTES;
    for (int64_t k = first; k < end; k += SPAN) {
        const weight_chunk weights = chunk_with(&strip, k);
        const wide_span *tokens = (const wide_span *)strip.tokens + k / SPAN * strip.routes;
        const int count = type == MOEBIT_ELEMENT_E2M1 ? (int)moebit_least(SPAN, end - k) : SPAN;
        const int64_t at = k % MOEBIT_CHUNK;
        prefetch_weights(&strip, moebit_element_width(type), k, SPAN);
        wide_weights kept;
        if (strip.routes == 1)
            decode_and_add(type, &strip, weights, at, count, tokens, 1, NULL);
        else if (few == 0)
            decode_and_add(type, &strip, weights, at, count, tokens, 0, kept);
        else if (few == 1)
            decode_and_add(type, &strip, weights, at, count, tokens, 1, kept);
        else
            decode_and_add(type, &strip, weights, at, count, tokens, 2, kept);
        if (few < strip.routes)
            add_blocks(&strip, kept[0], count, tokens, few);
    }
}

static void extend(const packed_strip *strip, int64_t first, int64_t end)
{
    WITH_ELEMENT_TYPE(strip->format, add_spans, strip, first, end);
}

const packed_method by_doubles = {start, extend};
