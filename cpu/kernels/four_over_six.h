/* 4-over-6's choice between two scales, for LANES blocks of finite values. With moderate global
 * scales it needs no signs, and meets subnormals only in its input and in the squares. */
#ifndef MOEBIT_CPU_FOUR_OVER_SIX_H
#define MOEBIT_CPU_FOUR_OVER_SIX_H

#include "cpu/kernels/row_scale.h"

INLINE vfloat flush_magnitude(vfloat x)
{
    return (vfloat)((vint)x & ((vint)x >= (vint)v_all(FLT_MIN)));
}

/* Where 4-over-6 measures its error. */
typedef enum error_place {
    IN_INPUT,
    IN_INPUT_BY_TOKEN,
    IN_SCALED,
} error_place;

/* One element of each block, and what each candidate makes of it before the global scale. */
typedef struct element {
    vfloat magnitude, quantized[2];
} element;

/* The blocks in which the second candidate has the smaller error. */
INLINE vint compare_errors(error_place place, bool squared, const moebit_four_over_six *options,
                           const element *elements, const row_scale *row)
{
    const float encode = row->global.encode, range = MOEBIT_E2M1_MAX * options->scale_max;
    const float decode = place == IN_INPUT ? row->decode : row->global.row_amax;
    const int run = MOEBIT_NVFP4_BLOCK / (options->sum == MOEBIT_ERROR_SUM_HALVES ? 2 : 1);
    vfloat totals[2] = {v_all(0), v_all(0)};
    for (int first = 0; first < MOEBIT_NVFP4_BLOCK; first += run) {
        vfloat errors[2] = {v_all(0), v_all(0)};
        for (int i = first; i < first + run; i++) {
            const vfloat magnitude = elements[i].magnitude;
            const vfloat wanted =
                place == IN_SCALED ? flush_magnitude(magnitude * encode) : magnitude;
            UNROLLED
            for (int c = 0; c < 2; c++) {
                vfloat got = elements[i].quantized[c];
                if (place != IN_SCALED)
                    got *= decode;
                if (place == IN_INPUT_BY_TOKEN)
                    got /= range;
                const vfloat miss = got - wanted;
                errors[c] += squared ? flush_magnitude(miss * miss) : v_abs(miss);
            }
        }
        totals[0] += errors[0];
        totals[1] += errors[1];
    }
    return totals[1] < totals[0];
}

INLINE vint compare_in(error_place place, const moebit_four_over_six *options,
                       const element *elements, const row_scale *row)
{
    return options->metric == MOEBIT_ERROR_METRIC_MSE
               ? compare_errors(place, true, options, elements, row)
               : compare_errors(place, false, options, elements, row);
}

NOT_INLINED block_scales nvfp4_scales_4over6(const moebit_four_over_six *options, const vfloat *x,
                                             vfloat amax, const row_scale *row)
{
    /* Flushing would change only what rounds to a scale of 0 either way. */
    const vfloat to_six =
        row->global.encode * (row->ieee ? amax / MOEBIT_E2M1_MAX : amax * MOEBIT_ONE_SIXTH);
    const candidate both[2] = {nvfp4_candidate(to_six, row), nvfp4_candidate(to_six * 1.5f, row)};
    /* A loop of its own: in one, the chains would be too long for the processor to overlap. */
    element elements[MOEBIT_NVFP4_BLOCK];
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++) {
        elements[i].magnitude = flush_magnitude(v_abs(x[i]));
        UNROLLED
        for (int c = 0; c < 2; c++)
            elements[i].quantized[c] =
                v_round_magnitude(v_abs(x[i]) * both[c].factors, 1, 1, MOEBIT_E2M1_MAX) *
                both[c].scales;
    }
    vint four;
    if (options->domain == MOEBIT_ERROR_DOMAIN_SCALED)
        four = compare_in(IN_SCALED, options, elements, row);
    else if (row->global.row_amax > 0)
        four = compare_in(IN_INPUT_BY_TOKEN, options, elements, row);
    else
        four = compare_in(IN_INPUT, options, elements, row);
    return (block_scales){v_e4m3_encode(v_select(four, both[1].scales, both[0].scales)),
                          v_select(four, both[1].factors, both[0].factors)};
}

#endif
