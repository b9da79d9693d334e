/* The block-scaled quantizers of common/numerics/ for LANES blocks of finite values: x[i] and
 * codes[i] hold element i of each block. */
#ifndef MOEBIT_CPU_RECIPES_H
#define MOEBIT_CPU_RECIPES_H

#include "cpu/kernels/functions.h"

#include "common/stages/quantize.h"

typedef struct block_scales {
    vint bytes;
    vfloat factors;
} block_scales;

/* A row's global scale, and the decode multiplier that its recipe derives from the encode one. */
typedef struct row_scale {
    moebit_global_scale global;
    float decode;
    bool ieee;
} row_scale;

static inline row_scale make_row_scale(const moebit_quantize_job *job, int64_t row)
{
    row_scale scale = {.global = moebit_quantize_global(job, row)};
    scale.ieee = job->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE ||
                 job->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6;
    scale.decode = scale.ieee ? moebit_div_ftz(1, scale.global.encode)
                              : moebit_rcp_approx(scale.global.encode);
    return scale;
}

static inline block_scales nvfp4_scales_near(vfloat wanted, const row_scale *row)
{
    const vint bytes = v_e4m3_encode(wanted);
    const vfloat step = v_e4m3_decode(bytes) * row->decode;
    return (block_scales){bytes, row->ieee ? v_min(v_div_ftz(v_all(1), step), v_all(FLT_MAX))
                                           : v_rcp_approx(step)};
}

static inline block_scales nvfp4_scales(const moebit_quantize_job *job, vfloat amax,
                                        const row_scale *row)
{
    const float encode = row->global.encode;
    const vint nonzero = amax >= FLT_MIN;
    block_scales scales;
    switch (job->recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
        scales = nvfp4_scales_near(
            v_mul(true, v_all(encode), v_mul(true, amax, v_all(MOEBIT_ONE_SIXTH))), row);
        return (block_scales){scales.bytes, (vfloat)((vint)scales.factors & nonzero)};
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
        scales = nvfp4_scales_near(
            v_mul(true, amax, v_all(moebit_mul_ftz(encode, MOEBIT_ONE_SIXTH))), row);
        return (block_scales){scales.bytes & nonzero, (vfloat)((vint)scales.factors & nonzero)};
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_VLLM_NORM:
        scales = nvfp4_scales_near(encode * (amax * MOEBIT_ONE_SIXTH), row);
        return (block_scales){scales.bytes,
                              (vfloat)((vint)scales.factors & ((scales.bytes & 0x7F) != 0))};
    default:
        for (int i = 0; i < LANES; i++) {
            const moebit_nvfp4_scale one =
                moebit_nvfp4_block_scale(job->recipe, amax[i], row->global, job->source.x.dtype);
            scales.bytes[i] = one.byte;
            scales.factors[i] = one.factor;
        }
        return scales;
    }
}

INLINE vint v_e2m1_sign_if_below_zero(vfloat y)
{
    return v_e2m1_encode(y) & (y != 0);
}

INLINE vint v_e2m1_ties_down(vfloat y)
{
    const vfloat m = v_abs(y);
    return -((m > 0.25f) + (m > 0.75f) + (m > 1.25f) + (m > 1.75f) + (m > 2.5f) + (m > 3.5f) +
             (m > 5.0f));
}

INLINE vint nvfp4_code(moebit_recipe recipe, vfloat x, vfloat factor)
{
    switch (recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_FLASHINFER_IEEE: /* a subnormal product has the code of its flushed value */
        return v_e2m1_encode(v_flush(x) * v_flush(factor));
    case MOEBIT_RECIPE_VLLM_REF:
    case MOEBIT_RECIPE_VLLM_NORM:
        return v_e2m1_sign_if_below_zero(x * factor);
    case MOEBIT_RECIPE_MODELOPT:
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        return v_e2m1_sign_if_below_zero(x / factor);
    default:
        return v_e2m1_encode(x * factor);
    }
}

/* The codes for one candidate of 4-over-6, and its error. */
static inline vfloat nvfp4_try(const moebit_four_over_six *options, const vfloat *x,
                               const row_scale *row, block_scales scales, vint *codes)
{
    const vfloat scale = v_e4m3_decode(scales.bytes);
    vfloat errors[2] = {v_all(0), v_all(0)};
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++) {
        codes[i] = nvfp4_code(MOEBIT_RECIPE_FLASHINFER, x[i], scales.factors);
        vfloat got = v_e2m1_decode(codes[i]) * scale;
        vfloat wanted = x[i];
        if (options->domain == MOEBIT_ERROR_DOMAIN_SCALED)
            wanted = v_mul(true, wanted, v_all(row->global.encode));
        else if (row->global.row_amax > 0)
            got =
                v_div_ftz(got * row->global.row_amax, v_all(MOEBIT_E2M1_MAX * options->scale_max));
        else
            got = v_mul(true, got, v_all(row->decode));
        const vfloat miss = v_add(true, got, -wanted);
        const int half = options->sum == MOEBIT_ERROR_SUM_HALVES && i >= MOEBIT_NVFP4_BLOCK / 2;
        errors[half] +=
            options->metric == MOEBIT_ERROR_METRIC_MSE ? v_flush(miss * miss) : v_abs(miss);
    }
    return errors[0] + errors[1];
}

static inline vint nvfp4_quantize_4over6(const moebit_four_over_six *options, const vfloat *x,
                                         vfloat amax, const row_scale *row, vint *codes)
{
    const vint nonzero = amax >= FLT_MIN;
    const vfloat to_six = v_mul(true, v_all(row->global.encode),
                                row->ieee ? amax / MOEBIT_E2M1_MAX : amax * MOEBIT_ONE_SIXTH);
    const block_scales six = nvfp4_scales_near(to_six, row);
    const block_scales four = nvfp4_scales_near(to_six * 1.5f, row);
    vint four_codes[MOEBIT_NVFP4_BLOCK];
    const vint better =
        nvfp4_try(options, x, row, four, four_codes) < nvfp4_try(options, x, row, six, codes);
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
        codes[i] = vi_select(better, four_codes[i], codes[i]) & nonzero;
    return vi_select(better, four.bytes, six.bytes) & nonzero;
}

/* Both quantizers return the scale bytes. */
INLINE vint nvfp4_quantize(const moebit_quantize_job *job, const vfloat *x, vfloat amax,
                           const row_scale *row, vint *codes)
{
    const moebit_recipe recipe = job->recipe;
    if (moebit_nvfp4_is_4over6(recipe))
        return nvfp4_quantize_4over6(&job->four_over_six, x, amax, row, codes);
    const block_scales scales = nvfp4_scales(job, amax, row);
    /* With such factors no product is NaN, and flushing an element changes no code. */
    if ((recipe == MOEBIT_RECIPE_FLASHINFER || recipe == MOEBIT_RECIPE_FLASHINFER_IEEE) &&
        !v_any(~(v_abs(scales.factors) < 0x1p100f))) {
        const vfloat factors = v_flush(scales.factors);
        UNROLLED
        for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
            codes[i] = v_e2m1_encode_number(x[i] * factors);
        return scales.bytes;
    }
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
        codes[i] = nvfp4_code(recipe, x[i], scales.factors);
    return scales.bytes;
}

INLINE vint mx_code(moebit_recipe recipe, bool fp4, vfloat x, vfloat factor)
{
    const vfloat y = v_mul(recipe == MOEBIT_RECIPE_FLASHINFER, x, factor);
    if (!fp4) /* clamping first differs only for a NaN */
        return v_e4m3_encode(y);
    switch (recipe) {
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        return v_e2m1_sign_if_below_zero(y);
    case MOEBIT_RECIPE_MODELOPT:
        return v_e2m1_ties_down(y) | ((y <= 0) & 8);
    case MOEBIT_RECIPE_DEEPGEMM:
        return v_e2m1_ties_down(y) | ((y < -0.25f) & 8);
    default:
        return v_e2m1_encode(y);
    }
}

INLINE vint mx_quantize(moebit_recipe recipe, bool fp4, const vfloat *x, vfloat amax, vint *codes)
{
    block_scales scales;
    for (int i = 0; i < LANES; i++) {
        const uint8_t byte = moebit_mx_block_scale(recipe, fp4, amax[i], true);
        scales.bytes[i] = byte;
        scales.factors[i] = moebit_mx_factor(recipe, byte);
    }
    for (int i = 0; i < MOEBIT_MX_BLOCK; i++)
        codes[i] = mx_code(recipe, fp4, x[i], scales.factors);
    return scales.bytes;
}

#endif
