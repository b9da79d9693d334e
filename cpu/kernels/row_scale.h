/* From a row's global NVFP4 scale to its blocks' factors, as FlashInfer and vLLM derive them. */
#ifndef MOEBIT_CPU_ROW_SCALE_H
#define MOEBIT_CPU_ROW_SCALE_H

#include "cpu/kernels/functions.h"

#include "ref/quantize.h"

typedef struct block_scales {
    vint bytes;
    vfloat factors;
} block_scales;

#define SCALE_SIGNIFICANDS 8 /* of E4M3 */

typedef struct row_scale {
    moebit_global_scale global;
    float decode;
    bool ieee;
    /* No factor overflows or is subnormal, so doubling a block's scale halves its factor. */
    bool moderate;
    int32_t factors[SCALE_SIGNIFICANDS + LANES]; /* the bits of those of the scales from 1 to 2 */
} row_scale;

/* Block scales as floats. */
typedef struct candidate {
    vfloat scales, factors;
} candidate;

INLINE bool is_moderate(float x)
{
    return x >= 0x1p-40f && x <= 0x1p40f;
}

static inline vfloat nvfp4_factors(vfloat scales, const row_scale *row)
{
    const vfloat step = scales * row->decode;
    return row->ieee ? v_min(v_div_ftz(v_all(1), step), v_all(FLT_MAX)) : v_rcp_approx(step);
}

static inline row_scale make_row_scale(const moebit_quantize_job *job, int64_t row)
{
    row_scale scale = {.global = moebit_quantize_global(job, row)};
    scale.ieee = job->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE ||
                 job->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6;
    scale.decode = scale.ieee ? moebit_div_ftz(1, scale.global.encode)
                              : moebit_rcp_approx(scale.global.encode);
    scale.moderate = is_moderate(scale.global.encode);
    for (int first = 0; first < SCALE_SIGNIFICANDS; first += LANES) {
        const vfloat scales = 1 + v_from_int(vi_lanes() + first) / SCALE_SIGNIFICANDS;
        const vfloat factors = nvfp4_factors(scales, &scale);
        memcpy(scale.factors + first, &factors, sizeof factors);
    }
    return scale;
}

/* The nearest block scales, for a moderate row. */
INLINE candidate nvfp4_candidate(vfloat wanted, const row_scale *row)
{
    const vfloat scales = v_round_magnitude(wanted, 3, 7, MOEBIT_E4M3_MAX);
    const vint factors =
        vi_look_up(row->factors, (vint)scales >> 20) - ((vint)v_power(scales) - (vint)v_all(1));
    return (candidate){
        scales, v_select(scales == 0, v_all(row->ieee ? FLT_MAX : INFINITY), (vfloat)factors)};
}

#endif
