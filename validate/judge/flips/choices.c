/* Which elements of h a correct kernel may have otherwise, and how likely each choice is. */
#include "validate/judge/flips/flips.h"

#include "common/numerics/formats.h"

#include <stdlib.h>

#define FURTHEST 4.5f   /* spreads; a tie that lies further away is not crossed */
#define USUAL 0.7f      /* of its spread is the deviation of a kernel that rounds at every step */
#define DRIFT_STEP 0.7f /* spreads */
#define MOST_DRIFT 0.1f
#define TOP_HALF_STEP (16 / MOEBIT_E4M3_MAX)
#define SMOOTH 0.6f /* of a step; a wider spread reaches too many codes to list */

/* About the log odds against a normal value beyond that many spreads, with a heavier tail. */
static float cost_of(float distance)
{
    float deviations = fmaxf(distance, 0) / USUAL;
    return distance <= FURTHEST ? deviations * (1.6f + 0.1f * deviations) : INFINITY;
}

/* Codes as signed integers, in the order of their values. */
static int32_t nearest_code(bool fp4, float value)
{
    int32_t code = fp4 ? moebit_e2m1_encode(fabsf(value)) : moebit_e4m3_encode(fabsf(value));
    return value < 0 ? -code : code;
}

static float value_of(bool fp4, int32_t code)
{
    uint8_t magnitude = (uint8_t)moebit_least(abs(code), nearest_code(fp4, MOEBIT_E4M3_MAX));
    return copysignf(fp4 ? moebit_e2m1_decode(magnitude) : moebit_e4m3_decode(magnitude),
                     (float)code);
}

typedef struct element {
    bool fp4;
    float wanted, spread, ours; /* in the units of the decoded h */
} element;

/* Fills in the choices under one scale. Gives the step between the codes. */
static float list_codes(const element *of, float scale, float *changes, float *costs)
{
    int32_t code = nearest_code(of->fp4, of->wanted / scale);
    float nearest = scale * value_of(of->fp4, code), step = 0;
    changes[0] = nearest - of->ours;
    costs[0] = 0;
    for (int i = 1; i < MOEBIT_CODES; i++) {
        float other = scale * value_of(of->fp4, code + (i == 1 ? 1 : -1));
        changes[i] = other - of->ours;
        costs[i] = other == nearest
                       ? INFINITY
                       : cost_of(fabsf((other + nearest) / 2 - of->wanted) / of->spread);
        step = fmaxf(step, fabsf(other - nearest));
    }
    return step;
}

static void add_smooth(moebit_noise *noise, double variance)
{
    if (!isfinite(variance))
        return;
    noise->smooth += variance;
    noise->smooth_squares += variance * variance;
}

/* Whether the element is a doubt. Otherwise what it may add is smooth noise. */
static bool weigh(const element *of, const float *scales, double size, double least,
                  moebit_doubt *doubt, moebit_noise *noise)
{
    double variance = 0, largest = 0, usual_cost = 0;
    for (int i = 0; i < MOEBIT_BLOCK_SCALES && isfinite(doubt->scale_costs[i]); i++) {
        float step = list_codes(of, scales[i], doubt->changes[i], doubt->costs[i]);
        if (i == 0 && of->spread > SMOOTH * step && fabsf(of->wanted - of->ours) <= step) {
            add_smooth(noise, size * (pow(of->spread, 2) + pow(step, 2) / 6));
            return false;
        }
        for (int code = 0; code < MOEBIT_CODES; code++) {
            float cost = doubt->scale_costs[i] + doubt->costs[i][code];
            if (!isfinite(cost))
                continue;
            double square = size * doubt->changes[i][code] * doubt->changes[i][code];
            variance += square / (1 + expf(cost));
            largest = fmax(largest, square);
            usual_cost += i == 0 ? cost / (1 + expf(cost)) : 0;
        }
    }
    if (largest > least && isfinite(variance)) {
        noise->flips += variance;
        noise->cost += usual_cost;
        return true;
    }
    add_smooth(noise, variance);
    return false;
}

/* The scales that a block may have, with any per-token scale. False if ours is no number.
 * A short block's fp32 scale is listed in steps, and `drift` becomes what lies between them. */
static bool list_scales(const moebit_trace *trace, int64_t route, int64_t first, float *drift,
                        float *scales, float *costs)
{
    const moebit_blocks *h = &trace->h;
    float outer =
        moebit_present(&h->token_scale) ? (float)moebit_element_value(&h->token_scale, route) : 1;
    int64_t block = route * moebit_parts(h->cols, h->block) + first / h->block;
    scales[0] = outer * moebit_block_scale(h, route, first);
    costs[0] = 0;
    for (int i = 1; i < MOEBIT_BLOCK_SCALES; i++) {
        moebit_other_scale other = trace->other_scales && i <= MOEBIT_OTHER_SCALES
                                       ? trace->other_scales[block][i - 1]
                                       : (moebit_other_scale){0};
        scales[i] = outer * other.scale;
        costs[i] = scales[i] > 0 ? cost_of(other.distance) : INFINITY;
    }
    bool listed = *drift > 0 && *drift < MOST_DRIFT && !trace->other_scales &&
                  h->block <= MOEBIT_MOST_SHARING;
    for (int i = 1; listed && i < MOEBIT_BLOCK_SCALES; i++) {
        int steps = i % 2 ? (i + 1) / 2 : -i / 2;
        scales[i] = scales[0] * (1 + DRIFT_STEP * (float)steps * *drift);
        costs[i] = powf(DRIFT_STEP * (float)steps / USUAL, 2) / 2;
    }
    *drift *= listed ? DRIFT_STEP / 1.5f : 1;
    /* A scale that has underflowed leaves zeros, as would a huge one. */
    scales[0] = scales[0] == 0 ? 0x1p100f : scales[0];
    return isfinite(scales[0]);
}

/* The element that an fp32 scale follows keeps the top code, unless another outgrows it by half a
 * step. Gives that one's channel, and the share of its spread that counts. */
static int64_t find_top(const moebit_trace *trace, int64_t route, int64_t first, float *share)
{
    const float *values = trace->activation + route * trace->channels;
    int64_t top = first;
    float second = 0;
    for (int64_t i = first + 1; i < moebit_least(first + trace->h.block, trace->channels); i++) {
        second = fmaxf(second, fminf(fabsf(values[i]), fabsf(values[top])));
        top = fabsf(values[i]) > fabsf(values[top]) ? i : top;
    }
    *share = TOP_HALF_STEP / (TOP_HALF_STEP + 1 - second / fabsf(values[top]));
    return top;
}

int64_t moebit_list_doubts(const moebit_trace *trace, int64_t route, const float *sizes,
                           double least, moebit_doubt *doubts, moebit_noise *noise)
{
    const moebit_blocks *h = &trace->h;
    int64_t count = 0;
    for (int64_t first = 0; first < h->cols; first += h->block) {
        moebit_doubt doubt = {.group = 1};
        float scales[MOEBIT_BLOCK_SCALES], drift = moebit_scale_spread(trace, route, first);
        if (!list_scales(trace, route, first, &drift, scales, doubt.scale_costs))
            continue;
        float share = 1;
        const int64_t leader = count, top = drift > 0 ? find_top(trace, route, first, &share) : -1;
        double drifted = 0;
        for (doubt.channel = first; doubt.channel < moebit_least(first + h->block, h->cols);
             doubt.channel++) {
            int64_t at = route * h->cols + doubt.channel;
            double size = sizes[doubt.channel];
            element of = {moebit_is_fp4(h->format), trace->units[route] * trace->activation[at],
                          trace->units[route] * trace->spread[at], trace->decoded[at]};
            noise->spread += isfinite(of.spread) ? size * pow(of.spread, 2) : 0;
            of.spread = hypotf(of.spread, drift * of.wanted);
            if (doubt.channel == top &&
                fabsf(of.ours) >= (1 - TOP_HALF_STEP) * MOEBIT_E4M3_MAX * scales[0])
                of.spread *= share;
            drifted += size * pow(USUAL * drift * of.ours, 2);
            if (!moebit_is_quantized(h->format))
                add_smooth(noise, size * pow(of.spread, 2));
            else if (isfinite(of.wanted + of.ours) &&
                     weigh(&of, scales, size, least, &doubt, noise))
                doubts[count++] = doubt;
        }
        add_smooth(noise, drifted);
        if (count > leader && isfinite(doubt.scale_costs[1])) {
            doubts[leader].group = (int32_t)(count - leader);
            noise->cost += doubt.scale_costs[1] / (1 + expf(doubt.scale_costs[1]));
        }
    }
    return count;
}
