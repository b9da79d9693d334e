#include "validate/generate/strict/bounds.h"

#include "common/numerics/activation.h"
#include "common/numerics/recipe_nvfp4.h"

#define SUM_SLACK 0x1p-10f    /* above any accumulator's error on these sums, ballast included */
#define BF16_SLACK 0x1p-8f    /* one rounding to BF16 */
#define FP32_SLACK 0x1p-19f   /* a few to fp32 */
#define RIVAL_SLACK 0x1p-6f   /* of a block's scale */
#define LEAST_WEIGHT 0x1p-3f  /* of a route, which a kernel may apply before it quantizes h */
#define LEAST_STEP 0x1p-19f   /* of h, below which Marlin's sums are subnormal and lose bits */
#define TANH_SLACK 0x1.1p-11f /* tanh.approx */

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

static float factor_at(const moebit_weights_args *weights, int half, float sum, float limit)
{
    static const moebit_activation_form form = MOEBIT_ACTIVATION_FORM_PLAIN;
    moebit_activation kind = weights->activation;
    moebit_activation_rule rule = {kind, form, MOEBIT_SIGMOID_EXACT, MOEBIT_TANH_EXACT, false};
    bool oai = moebit_activation_has(kind, MOEBIT_READS_ALPHA_BETA);
    bool situ = moebit_activation_has(kind, MOEBIT_READS_CAPS);
    limit = moebit_activation_has(kind, MOEBIT_READS_LIMIT) ? limit : INFINITY;
    if (half == UP) {
        float cap = situ ? weights->situ_linear_beta.value : 0;
        sum = moebit_clamp(&rule, sum, limit) + (oai ? weights->swiglu_beta.value : 0);
        return cap != 0 ? cap * moebit_capped_tanh(&rule, sum, cap) : sum;
    }
    moebit_activation_constants constants = {.gate_limit = limit,
                                             .up_limit = INFINITY,
                                             .gate_scale = 1,
                                             .up_scale = 1,
                                             .out_scale = 1,
                                             .alpha = oai ? weights->swiglu_alpha.value : 1,
                                             .situ_beta = weights->situ_beta.value};
    return moebit_activate(&rule, &constants, sum, 1);
}

interval moebit_bound_factor(const moebit_strict *strict, int half, float sum, float bias)
{
    const moebit_weights_args *weights = &strict->layer->weights;
    /* One kernel rounds the limit to BF16 too, in whichever units it has. */
    float limit = weights->swiglu_limit.value, value = factor_at(weights, half, sum, limit);
    interval range = including((interval){value, value},
                               factor_at(weights, half, sum, moebit_round_bf16(limit)));
    if (!strict->fine) {
        /* A kernel may round before it adds the bias, and again after. */
        float slack = (fabsf(sum) + (bias != 0 ? fabsf(sum - bias) : 0)) * BF16_SLACK + SUM_SLACK;
        range = including(range, factor_at(weights, half, sum - slack, limit * (1 - BF16_SLACK)));
        range = including(range, factor_at(weights, half, sum + slack, limit * (1 + BF16_SLACK)));
    }
    /* PyTorch rounds the sigmoid's argument to BF16. */
    float alpha = weights->swiglu_alpha.value, clamped = fminf(sum, limit);
    if (half == GATE && moebit_activation_has(weights->activation, MOEBIT_READS_ALPHA_BETA) &&
        alpha != 1 && alpha * clamped != 0) {
        float moved = moebit_round_bf16(alpha * clamped) / alpha;
        range = including(range, factor_at(weights, half, moved, INFINITY) / moved * clamped);
    }
    bool sigmoid = half == GATE && weights->activation != MOEBIT_ACTIVATION_RELU2;
    bool tanh = weights->activation == MOEBIT_ACTIVATION_SITU &&
                (half == GATE || weights->situ_linear_beta.value != 0);
    float absolute = fabsf(sum) * (sigmoid ? TANH_SLACK / 2 : FP32_SLACK);
    range = widened(range, tanh ? 2 * TANH_SLACK : FP32_SLACK, absolute);
    /* The sigmoid itself may be rounded to BF16, as in PyTorch. */
    float gate = fminf(sum, limit);
    if (half == GATE && moebit_activation_has(weights->activation, MOEBIT_IS_SWIGLU) && gate != 0)
        range = including(including(range, gate * moebit_round_bf16(range.low / gate)),
                          gate * moebit_round_bf16(range.high / gate));
    return perhaps_rounded(range);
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

float moebit_least_size(const moebit_strict *strict, const element *at)
{
    return magnitude(bound_h(strict, at)).low;
}

/* The scale that takes `amax` to the element `top`; 0 if kernels could disagree on it. */
static float nvfp4_scale(interval amax, float top, interval decode)
{
    amax = widened(amax, BF16_SLACK, 0); /* one recipe divides in BF16 */
    uint8_t byte = moebit_e4m3_encode(amax.low / top / decode.high);
    bool certain = byte == moebit_e4m3_encode(amax.high / top / decode.low);
    return certain && moebit_e4m3_decode(byte) * LEAST_WEIGHT >= 0x1p-6f ? moebit_e4m3_decode(byte)
                                                                         : 0;
}

static bool find_block_scale(const moebit_strict *strict, interval amax, scaling *scale)
{
    moebit_format format = strict->act_format;
    if (format == MOEBIT_FORMAT_NVFP4) {
        /* A scale that saturates would not if the routing weight came first. */
        float top = strict->four_over_six ? 4 : MOEBIT_E2M1_MAX;
        if (!strict->fine && amax.high > top * MOEBIT_E4M3_MAX * scale->decode.low)
            return false;
        scale->block = nvfp4_scale(amax, scale->to_four ? 4 : 6, scale->decode);
        if (strict->four_over_six)
            scale->rival = nvfp4_scale(amax, scale->to_four ? 6 : 4, scale->decode);
        return scale->block != 0 && (!strict->four_over_six || scale->rival != 0);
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
        if (strict->act_format == MOEBIT_FORMAT_FP8_TENSOR &&
            value * LEAST_WEIGHT !=
                round_element(strict->act_format, ends[i % 2] * LEAST_WEIGHT / step) * step)
            return false;
        /* Marlin's NVFP4 sums carry a factor of 2^-119 when they are rounded to BF16. */
        if (strict->act_format == MOEBIT_FORMAT_BF16 && strict->w13.format == MOEBIT_FORMAT_NVFP4 &&
            fmodf(value, LEAST_STEP) != 0)
            return false;
        /* A kernel need not round an intermediate that stays in 16 bits or more. */
        if (strict->act_format == MOEBIT_FORMAT_BF16 &&
            output != moebit_round_bf16(ends[i % 2] * strict->factor))
            return false;
    }
    return true;
}

/* 4-over-6 keeps the scale with the smaller error. If no element is nearer under the rival, then
 * every metric and order of the sum keeps this one. */
static bool beats_rival(interval h, const scaling *scale)
{
    const float ends[2] = {h.low, h.high}, decodes[2] = {scale->decode.low, scale->decode.high};
    for (int i = 0; i < 4; i++) {
        float value = ends[i % 2] / decodes[i / 2];
        float ours = round_element(MOEBIT_FORMAT_NVFP4, value / scale->block) * scale->block;
        float other = round_element(MOEBIT_FORMAT_NVFP4, value / scale->rival) * scale->rival;
        if (other != ours &&
            !(fabsf(value - ours) + RIVAL_SLACK * scale->block < fabsf(value - other)))
            return false;
    }
    return true;
}

bool moebit_element_fits(const moebit_strict *strict, const element *at, int role, float least,
                         scaling *scale)
{
    interval h = bound_h(strict, at), size = magnitude(h);
    scaling trial = *scale;
    if (!(size.high <= scale->cap && size.low >= least))
        return false;
    if (role & SETS_DECODE) {
        float range = role & SETS_BLOCK ? strict->h_range : MOEBIT_E4M3_MAX;
        trial.decode = widened((interval){size.low / range, size.high / range}, FP32_SLACK, 0);
    }
    if ((role & SETS_BLOCK && !find_block_scale(strict, size, &trial)) ||
        !has_one_output(strict, h, &trial) || (trial.rival != 0 && !beats_rival(h, &trial)))
        return false;
    trial.cap = role == FOLLOWS ? trial.cap : size.low;
    *scale = trial;
    return true;
}
