/* Redrawing gate and up until the output that each h gives is the same for every kernel. */
#include "validate/generate/strict/bounds.h"

#include "common/numerics/formats.h"

#include <stdlib.h>

#define LEAST_LEADER 0x1p-7f /* keeps block scales clear of E4M3's subnormals */
#define ATTEMPTS 4
#define DRAWS_PER_ROUTE 200000 /* and per element of it, this many: */
#define DRAWS_PER_ELEMENT 20000

typedef struct search {
    moebit_strict *strict;
    const moebit_pattern *pattern;
    moebit_random *random;
    element *elements;
    int64_t expert;
    float gain;
    float peaks[2]; /* fp8_block: the largest magnitudes of gate and up in this block, or 0 */
    int64_t draws_left;
} search;

static int64_t row_of(const search *at, int half, int64_t index)
{
    return (at->expert * at->strict->halves + half) * at->strict->intermediate + index;
}

/* A kernel may round the products' sum to BF16 before it adds the bias. */
static bool is_allowed_sum(const search *at, int half, float sum, float bias, const float *wanted)
{
    float peak = at->peaks[half];
    if (at->strict->fine && bias != 0 && sum - bias != moebit_round_bf16(sum - bias))
        return false;
    if (wanted)
        return sum == *wanted;
    if (peak != 0) /* such sums survive a GEMM1 that writes block FP8 */
        return fabsf(sum) <= peak &&
               sum == peak / 448 * moebit_e4m3_decode(moebit_e4m3_encode(sum / (peak / 448)));
    return !at->strict->fine || sum == moebit_round_bf16(sum);
}

/* `wanted` is NULL, or the one sum that will do. */
static void draw_half(search *at, int64_t index, int half, const float *wanted)
{
    static const float values[16] = {0, 0.5f,  1,  1.5f,  2,  3,  4,  6,
                                     0, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const moebit_strict *strict = at->strict;
    element *made = &at->elements[index];
    int64_t row = row_of(at, half, index);
    double scales[2] = {0};
    for (int run = 0; run < strict->run_count; run++)
        scales[run] = (double)moebit_matrix_scale(&strict->w13, row, at->pattern->starts[run]) *
                      strict->element_gain * strict->globals[at->expert][half] * at->gain;
    float sum = 0, bias = moebit_present(&strict->bias) ? ((float *)strict->bias.data)[row] : 0;
    do {
        double total = bias;
        for (int run = 0; run < strict->run_count; run++) {
            uint64_t codes = made->codes[half][run] = moebit_random_bits(at->random);
            float part = 0;
            for (int i = 0; i < MOEBIT_RUN; i++)
                part += at->pattern->values[run][i] * values[codes >> 4 * i & 15];
            total += part * scales[run];
        }
        sum = (float)total;
    } while (--at->draws_left > 0 && !is_allowed_sum(at, half, sum, bias, wanted));
    made->sums[half] = sum;
    made->factors[half] = moebit_bound_factor(strict, half, sum, bias);
}

static void settle(search *at, int64_t index, int role, scaling *scale)
{
    const element *made = &at->elements[index];
    /* A leader should stay large, or all the others would have to be small. */
    float least = fminf(moebit_least_size(at->strict, made), scale->cap) / 2;
    for (int64_t round = 1; at->draws_left > 0; round++) {
        least *= 0.995f;
        if (moebit_element_fits(at->strict, made, role,
                                role == FOLLOWS ? 0 : fmaxf(least, LEAST_LEADER), scale))
            return;
        bool up_is_free = at->strict->halves == 2 && !made->pinned[UP];
        draw_half(at, index, up_is_free && (round % 3 != 0 || made->pinned[GATE]) ? UP : GATE,
                  NULL);
    }
}

static int64_t choose_leader(const search *at, int64_t first, int64_t end)
{
    int64_t leader = first;
    float largest = -1;
    for (int64_t i = first; i < end; i++) {
        const element *made = &at->elements[i];
        float size = moebit_least_size(at->strict, made);
        if (size > largest && !made->pinned[GATE] && !made->pinned[UP]) {
            largest = size;
            leader = i;
        }
    }
    return leader;
}

/* Gives a block of gate, and one of up, a largest magnitude of 448 times a power of two. */
static void pin_peaks(search *at, int64_t first, int64_t end)
{
    for (int half = GATE; half < at->strict->halves; half++) {
        float largest = 0;
        for (int64_t i = first; i < end; i++)
            largest = fmaxf(largest, fabsf(at->elements[i].sums[half]));
        at->peaks[half] = 7 * moebit_pow2(moebit_exponent_field(largest / 7) - 127);
        for (int64_t i = first; i < end; i++)
            draw_half(at, i, half, NULL);
        float wanted = at->strict->halves == 1 ? -at->peaks[half] : at->peaks[half];
        draw_half(at, first + half, half, &wanted);
        at->elements[first + half].pinned[half] = true;
    }
}

static void settle_row(search *at)
{
    const moebit_strict *strict = at->strict;
    int64_t count = strict->intermediate;
    int64_t block = moebit_scale_span(strict->act_format, count);
    bool fp8_block = strict->act_format == MOEBIT_FORMAT_FP8_BLOCK;
    int role = moebit_has_float_scales(strict->act_format) && !strict->pow2_scales ? SETS_DECODE
                                                                                   : SETS_BLOCK;
    scaling row = {{strict->h_decode, strict->h_decode}, .block = 1, .cap = INFINITY};
    int64_t row_leader = -1;
    if (strict->layer->weights.per_token_scale)
        settle(at, row_leader = choose_leader(at, 0, count), SETS_BLOCK | SETS_DECODE, &row);
    for (int64_t first = 0, end = 0; first < count; first = end) {
        end = block ? first + block : count;
        scaling scale = row;
        int64_t leader = row_leader;
        if (fp8_block)
            pin_peaks(at, first, end);
        if (block && (leader < first || leader >= end)) {
            scale.to_four = strict->four_over_six && moebit_random_one_in(at->random, 2);
            settle(at, leader = choose_leader(at, first, end), role, &scale);
        }
        for (int64_t i = first; i < end; i++)
            if (i != leader)
                settle(at, i, FOLLOWS, &scale);
    }
}

static void write_codes(const search *at, int64_t index, int half)
{
    const moebit_strict *strict = at->strict;
    for (int run = 0; run < strict->run_count; run++)
        for (int i = 0; i < strict->run_length; i++)
            moebit_matrix_put(
                &strict->w13, row_of(at, half, index), at->pattern->starts[run] + i,
                strict->element_gain *
                    moebit_e2m1_decode(at->elements[index].codes[half][run] >> 4 * i & 15));
}

void moebit_search_route(moebit_strict *strict, const moebit_pattern *pattern, int64_t expert,
                         float gain)
{
    moebit_generator *generator = strict->generator;
    int64_t count = strict->intermediate;
    search at = {.strict = strict,
                 .pattern = pattern,
                 .random = &generator->random,
                 .elements = calloc((size_t)count, sizeof(element)),
                 .expert = expert,
                 .gain = gain};
    if (!at.elements) {
        generator->status = moebit_error_memory(generator->error);
        return;
    }
    /* A leader may set a scale under which none of the few possible sums is safe. */
    for (int attempt = 0; attempt < ATTEMPTS && at.draws_left <= 0; attempt++) {
        at.draws_left = DRAWS_PER_ROUTE + DRAWS_PER_ELEMENT * count;
        at.peaks[GATE] = at.peaks[UP] = 0;
        for (int64_t i = 0; i < count; i++) {
            at.elements[i] = (element){.factors[UP] = {1, 1}};
            for (int half = GATE; half < strict->halves; half++)
                draw_half(&at, i, half, NULL);
        }
        settle_row(&at);
    }
    for (int64_t i = 0; i < count; i++)
        for (int half = GATE; half < strict->halves; half++)
            write_codes(&at, i, half);
    if (at.draws_left <= 0)
        moebit_generator_refuse(generator,
                                "no strict weights were found for this activation and shape; "
                                "try another seed, or constants nearer to 1");
    free(at.elements);
}
