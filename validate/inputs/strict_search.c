/* Redrawing gate and up until the output that each h gives is the same for every kernel. */
#include "validate/inputs/strict.h"

#include "common/numerics/activation.h"
#include "common/numerics/recipe_nvfp4.h"

#include <stdlib.h>

#define SUM_SLACK 0x1p-10f     /* above any accumulator's error on these sums, ballast included */
#define BF16_SLACK 0x1p-8f     /* one rounding to BF16 */
#define FP32_SLACK 0x1p-19f    /* a few to fp32 */
#define TANH_SLACK 0x1.1p-11f  /* tanh.approx */
#define LEAST_LEADER 0x1p-7f   /* keeps block scales clear of E4M3's subnormals */
#define DRAWS_PER_ROUTE 200000 /* and per element of it, this many: */
#define DRAWS_PER_ELEMENT 20000

enum {
    GATE,
    UP
};

typedef struct interval {
    float low, high;
} interval;

/* One element of h, which is the product of a function of gate and a function of up. */
typedef struct element {
    uint64_t codes[2][2]; /* by half and run, 16 E2M1 codes */
    float sums[2];
    interval factors[2];
    bool pinned[2];
} element;

/* What the elements of a block are quantized by, and may not exceed. */
typedef struct scaling {
    interval decode;
    float block;
    float cap;
} scaling;

/* The largest element of a block or row leads: it sets a scale. */
enum {
    FOLLOWS = 0,
    SETS_BLOCK = 1,
    SETS_DECODE = 2
};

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

static interval including(interval range, float value)
{
    return (interval){fminf(range.low, value), fmaxf(range.high, value)};
}

static interval widened(interval range, float relative, float absolute)
{
    return (interval){range.low - fabsf(range.low) * relative - absolute,
                      range.high + fabsf(range.high) * relative + absolute};
}

static interval perhaps_rounded(interval range)
{
    return including(including(range, moebit_round_bf16(range.low)), moebit_round_bf16(range.high));
}

static float factor_at(const moebit_weights_args *weights, int half, float sum)
{
    static const moebit_activation_form form = MOEBIT_ACTIVATION_FORM_PLAIN;
    moebit_activation kind = weights->activation;
    moebit_activation_rule rule = {kind, form, MOEBIT_SIGMOID_EXACT, MOEBIT_TANH_EXACT};
    bool oai = kind == MOEBIT_ACTIVATION_SWIGLU_OAI, situ = kind == MOEBIT_ACTIVATION_SITU;
    float limit =
        situ || kind <= MOEBIT_ACTIVATION_SWIGLU_STEP ? weights->swiglu_limit.value : INFINITY;
    if (half == UP) {
        float cap = situ ? weights->situ_linear_beta.value : 0;
        sum = moebit_clamp(&rule, sum, limit) + (oai ? weights->swiglu_beta.value : 0);
        return cap != 0 ? cap * moebit_capped_tanh(&rule, sum, cap) : sum;
    }
    moebit_activation_terms terms = {.gate_limit = limit,
                                     .up_limit = INFINITY,
                                     .gate_scale = 1,
                                     .up_scale = 1,
                                     .out_scale = 1,
                                     .alpha = oai ? weights->swiglu_alpha.value : 1,
                                     .situ_beta = weights->situ_beta.value};
    return moebit_activate(&rule, &terms, sum, 1);
}

static interval bound_factor(const moebit_strict *strict, int half, float sum)
{
    const moebit_weights_args *weights = &strict->layer->weights;
    float value = factor_at(weights, half, sum);
    interval range = {value, value};
    if (!strict->fine) {
        float slack = fabsf(sum) * BF16_SLACK + SUM_SLACK;
        range = including(range, factor_at(weights, half, sum - slack));
        range = including(range, factor_at(weights, half, sum + slack));
    }
    bool sigmoid = half == GATE && weights->activation != MOEBIT_ACTIVATION_RELU2;
    bool tanh = weights->activation == MOEBIT_ACTIVATION_SITU &&
                (half == GATE || weights->situ_linear_beta.value != 0);
    float absolute = fabsf(sum) * (sigmoid ? TANH_SLACK / 2 : FP32_SLACK);
    return perhaps_rounded(widened(range, tanh ? 2 * TANH_SLACK : FP32_SLACK, absolute));
}

static interval bound_h(const moebit_strict *strict, const element *at)
{
    interval gate = at->factors[GATE], up = at->factors[UP];
    interval range = {gate.low * up.low, gate.low * up.low};
    range = including(including(range, gate.low * up.high), gate.high * up.low);
    range = widened(including(range, gate.high * up.high), FP32_SLACK, 0);
    /* A kernel may round h in other units, where the grid lies elsewhere. */
    return strict->fine ? perhaps_rounded(range) : widened(range, BF16_SLACK, 0);
}

static interval magnitude(interval range)
{
    return (interval){fmaxf(fmaxf(range.low, -range.high), 0), fmaxf(-range.low, range.high)};
}

static int64_t row_of(const search *at, int half, int64_t index)
{
    return (at->expert * at->strict->halves + half) * at->strict->intermediate + index;
}

static bool is_allowed_sum(const search *at, int half, float sum)
{
    float peak = at->peaks[half];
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
    float sum = 0;
    do {
        double total = moebit_present(&strict->bias) ? ((float *)strict->bias.data)[row] : 0;
        for (int run = 0; run < strict->run_count; run++) {
            uint64_t codes = made->codes[half][run] = moebit_random_bits(at->random);
            float part = 0;
            for (int i = 0; i < MOEBIT_RUN; i++)
                part += at->pattern->values[run][i] * values[codes >> 4 * i & 15];
            total += part * scales[run];
        }
        sum = (float)total;
    } while (--at->draws_left > 0 && !(wanted ? sum == *wanted : is_allowed_sum(at, half, sum)));
    made->sums[half] = sum;
    made->factors[half] = bound_factor(strict, half, sum);
}

static bool find_block_scale(moebit_format format, interval amax, scaling *scale)
{
    if (format == MOEBIT_FORMAT_NVFP4) {
        amax = widened(amax, BF16_SLACK, 0); /* one recipe divides in BF16 */
        uint8_t byte = moebit_e4m3_encode(amax.low / MOEBIT_E2M1_MAX / scale->decode.high);
        scale->block = moebit_e4m3_decode(byte);
        return scale->block >= 0x1p-6f &&
               byte == moebit_e4m3_encode(amax.high / MOEBIT_E2M1_MAX / scale->decode.low);
    }
    /* The MX recipes round the exponent differently, except just above a power of two. */
    bool fp4 = format == MOEBIT_FORMAT_MXFP4;
    float binade = moebit_pow2(moebit_exponent_field(amax.low) - 127);
    scale->block = binade / (fp4 ? 4 : 256);
    return amax.high < scale->block * (fp4 ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX);
}

static float round_element(moebit_format format, float value)
{
    if (format == MOEBIT_FORMAT_BF16)
        return moebit_round_bf16(value);
    return moebit_format_describe(format)->packing == 2
               ? moebit_e2m1_decode(moebit_e2m1_encode(value))
               : moebit_e4m3_decode(moebit_e4m3_encode(value));
}

/* Whether every h in the range gives one output, with the factor on either side of a rounding. */
static bool has_one_output(const moebit_strict *strict, interval h, const scaling *scale)
{
    const float ends[2] = {h.low, h.high}, decodes[2] = {scale->decode.low, scale->decode.high};
    float first = 0;
    for (int i = 0; i < 4; i++) {
        float step = scale->block * decodes[i / 2];
        float value = round_element(strict->act_format, ends[i % 2] / step) * step;
        float output = moebit_round_bf16(value) * strict->factor;
        first = i == 0 ? output : first;
        if (output != first || output != moebit_round_bf16(value * strict->factor))
            return false;
    }
    return true;
}

/* A leader that fits also updates `scale`. */
static bool fits(const moebit_strict *strict, const element *at, int role, float least,
                 scaling *scale)
{
    interval h = bound_h(strict, at), size = magnitude(h);
    scaling trial = *scale;
    if (!(size.high <= scale->cap && size.low >= least))
        return false;
    if (role & SETS_DECODE) {
        float range = role & SETS_BLOCK ? MOEBIT_NVFP4_RANGE : MOEBIT_E4M3_MAX;
        trial.decode = widened((interval){size.low / range, size.high / range}, FP32_SLACK, 0);
    }
    if ((role & SETS_BLOCK && !find_block_scale(strict->act_format, size, &trial)) ||
        !has_one_output(strict, h, &trial))
        return false;
    trial.cap = role == FOLLOWS ? trial.cap : size.low;
    *scale = trial;
    return true;
}

static void settle(search *at, int64_t index, int role, scaling *scale)
{
    const element *made = &at->elements[index];
    /* A leader should stay large, or all the others would have to be small. */
    float least = fminf(magnitude(bound_h(at->strict, made)).low, scale->cap) / 2;
    for (int64_t round = 1; at->draws_left > 0; round++) {
        least *= 0.995f;
        if (fits(at->strict, made, role, role == FOLLOWS ? 0 : fmaxf(least, LEAST_LEADER), scale))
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
        float size = magnitude(bound_h(at->strict, made)).low;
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
    int64_t block = moebit_format_describe(strict->act_format)->block;
    int role = strict->act_format == MOEBIT_FORMAT_FP8_BLOCK ? SETS_DECODE : SETS_BLOCK;
    scaling row = {{strict->h_decode, strict->h_decode}, 1, INFINITY};
    int64_t row_leader = -1;
    if (strict->layer->weights.per_token_scale)
        settle(at, row_leader = choose_leader(at, 0, count), SETS_BLOCK | SETS_DECODE, &row);
    for (int64_t first = 0, end = 0; first < count; first = end) {
        end = block ? first + block : count;
        scaling scale = row;
        int64_t leader = row_leader;
        if (role == SETS_DECODE)
            pin_peaks(at, first, end);
        if (block && (leader < first || leader >= end))
            settle(at, leader = choose_leader(at, first, end), role, &scale);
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
    moebit_maker *maker = strict->maker;
    int64_t count = strict->intermediate;
    search at = {.strict = strict,
                 .pattern = pattern,
                 .random = &maker->random,
                 .elements = calloc((size_t)count, sizeof(element)),
                 .expert = expert,
                 .gain = gain,
                 .draws_left = DRAWS_PER_ROUTE + DRAWS_PER_ELEMENT * count};
    if (!at.elements) {
        maker->status = moebit_error_memory(maker->error);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        at.elements[i].factors[UP] = (interval){1, 1};
        for (int half = GATE; half < strict->halves; half++)
            draw_half(&at, i, half, NULL);
    }
    settle_row(&at);
    for (int64_t i = 0; i < count; i++)
        for (int half = GATE; half < strict->halves; half++)
            write_codes(&at, i, half);
    if (at.draws_left <= 0)
        moebit_maker_refuse(maker, "no strict weights were found for this activation and shape; "
                                   "try another seed, or constants nearer to 1");
    free(at.elements);
}
