/* common/numerics/recipe_nvfp4.h for LANES blocks of finite values: x[i] and
 * codes[i] hold element i of each block. */
#ifndef MOEBIT_CPU_RECIPE_NVFP4_H
#define MOEBIT_CPU_RECIPE_NVFP4_H

#include "cpu/kernels/four_over_six.h"

INLINE block_scales nvfp4_scales_near(vfloat wanted, const row_scale *row)
{
    const vint bytes = v_e4m3_encode(wanted);
    return (block_scales){bytes, row->moderate ? nvfp4_candidate(wanted, row).factors
                                               : nvfp4_factors(v_e4m3_decode(bytes), row)};
}

static inline vint nvfp4_nonzero_scales(vfloat amax, float encode)
{
    return v_e4m3_encode(
        v_max(encode * (amax * MOEBIT_ONE_SIXTH), v_all(MOEBIT_LEAST_BLOCK_SCALE)));
}

static inline block_scales nvfp4_other_scales(const moebit_quantize_job *job, vfloat amax,
                                              moebit_global_scale global)
{
    const float encode = global.encode;
    const vfloat wanted = encode * (amax * MOEBIT_ONE_SIXTH);
    vint bytes;
    if (job->recipe == MOEBIT_RECIPE_VLLM_REF) {
        bytes = v_e4m3_encode(wanted);
        const vfloat step = v_e4m3_decode(bytes) * moebit_inverse_or_zero(encode);
        return (block_scales){bytes, (vfloat)((vint)(1 / step) & (step != 0))};
    }
    if (job->recipe == MOEBIT_RECIPE_MODELOPT) {
        const vfloat ratio = amax / (MOEBIT_E2M1_MAX * global.decode);
        bytes = v_e4m3_encode(
            v_select(ratio == 0, v_all(1), v_max(v_all(MOEBIT_LEAST_BLOCK_SCALE), ratio)));
        return (block_scales){bytes, v_e4m3_decode(bytes) * global.decode};
    }
    if (job->recipe == MOEBIT_RECIPE_TORCHAO) {
        bytes = v_e4m3_encode(
            v_max(amax / MOEBIT_E2M1_MAX / global.decode, v_all(MOEBIT_LEAST_NORMAL_SCALE)));
        return (block_scales){bytes, 1 / global.decode / v_e4m3_decode(bytes)};
    }
    if (job->recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS) {
        bytes = v_e4m3_encode(encode * v_round_to(job->source.x.dtype, amax / MOEBIT_E2M1_MAX));
        bytes = vi_select((bytes & 0x7F) == 0, vi_all(moebit_e4m3_encode(0.125f)), bytes);
        return (block_scales){bytes, v_e4m3_decode(bytes) / encode};
    }
    if (job->recipe == MOEBIT_RECIPE_CUTEDSL || job->recipe == MOEBIT_RECIPE_CUTEDSL_WIRE) {
        bytes = v_e4m3_encode(wanted);
        const vfloat value = v_e4m3_decode(bytes);
        const vint kept = job->recipe == MOEBIT_RECIPE_CUTEDSL ? vi_all(-1) : value != 0;
        return (block_scales){
            bytes, (vfloat)((vint)v_min(v_rcp_approx(value) * encode, v_all(FLT_MAX)) & kept)};
    }
    if (job->recipe == MOEBIT_RECIPE_MEGAMOE) {
        bytes = nvfp4_nonzero_scales(amax, encode);
        return (block_scales){bytes, v_e4m3_decode(bytes) / encode};
    }
    if (job->recipe == MOEBIT_RECIPE_DEEPGEMM) {
        const float inverse = moebit_deepgemm_encode(global);
        bytes = nvfp4_nonzero_scales(amax, inverse);
        return (block_scales){bytes, inverse * v_rcp_approx(v_e4m3_decode(bytes))};
    }
    if (job->recipe == MOEBIT_RECIPE_TRTLLM) {
        bytes = v_e4m3_encode(v_abs(amax * encode) * MOEBIT_ONE_SIXTH);
        return (block_scales){bytes,
                              (vfloat)((vint)v_rcp_approx(v_e4m3_decode(bytes)) & (bytes != 0))};
    }
    if (job->recipe == MOEBIT_RECIPE_FLASHINFER_NORM) {
        bytes = v_e4m3_clamped((encode * amax) * MOEBIT_ONE_SIXTH);
        const vfloat value = v_e4m3_decode(bytes);
        return (block_scales){bytes, (vfloat)((vint)v_rcp_approx(value) & (value != 0)) * encode};
    }
    return (block_scales){0}; /* nvfp4_can_quantize declines it */
}

static inline block_scales nvfp4_scales(const moebit_quantize_job *job, vfloat amax,
                                        const row_scale *row)
{
    const float encode = row->global.encode;
    const vint nonzero = amax >= FLT_MIN;
    block_scales scales;
    if (job->recipe == MOEBIT_RECIPE_FLASHINFER) {
        scales = nvfp4_scales_near(
            v_mul(true, v_all(encode), v_mul(true, amax, v_all(MOEBIT_ONE_SIXTH))), row);
        return (block_scales){scales.bytes, (vfloat)((vint)scales.factors & nonzero)};
    }
    if (job->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE) {
        scales = nvfp4_scales_near(
            v_mul(true, amax, v_all(moebit_mul_ftz(encode, MOEBIT_ONE_SIXTH))), row);
        return (block_scales){scales.bytes & nonzero, (vfloat)((vint)scales.factors & nonzero)};
    }
    if (job->recipe == MOEBIT_RECIPE_VLLM || job->recipe == MOEBIT_RECIPE_VLLM_NORM) {
        scales = nvfp4_scales_near(encode * (amax * MOEBIT_ONE_SIXTH), row);
        return (block_scales){scales.bytes,
                              (vfloat)((vint)scales.factors & ((scales.bytes & 0x7F) != 0))};
    }
    return nvfp4_other_scales(job, amax, row->global);
}

INLINE vint nvfp4_code(moebit_recipe recipe, vfloat x, vfloat factor, float encode)
{
    if (recipe == MOEBIT_RECIPE_TRTLLM)
        return v_e2m1_encode(v_mul(true, x, factor) * encode);
    /* a subnormal product has the code of its flushed value */
    if (recipe == MOEBIT_RECIPE_FLASHINFER || recipe == MOEBIT_RECIPE_FLASHINFER_IEEE)
        return v_e2m1_encode(v_flush(x) * v_flush(factor));
    if (recipe == MOEBIT_RECIPE_VLLM_REF || recipe == MOEBIT_RECIPE_VLLM_NORM)
        return v_e2m1_sign_if_below_zero(x * factor);
    if (recipe == MOEBIT_RECIPE_MODELOPT || recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS)
        return v_e2m1_sign_if_below_zero(x / factor);
    if (recipe == MOEBIT_RECIPE_MEGAMOE) {
        const vint code = v_e2m1_encode(x / factor);
        return code & (code != 8);
    }
    if (recipe == MOEBIT_RECIPE_VLLM || recipe == MOEBIT_RECIPE_DEEPGEMM ||
        recipe == MOEBIT_RECIPE_CUTEDSL || recipe == MOEBIT_RECIPE_CUTEDSL_WIRE ||
        recipe == MOEBIT_RECIPE_FLASHINFER_NORM || recipe == MOEBIT_RECIPE_TORCHAO)
        return v_e2m1_encode(x * factor);
    return vi_all(0); /* nvfp4_can_quantize declines it */
}

/* Whether nvfp4_quantize() can do the row. */
static inline bool nvfp4_can_quantize(moebit_recipe recipe, const row_scale *row)
{
    const unsigned recipes =
        1u << MOEBIT_RECIPE_FLASHINFER | 1u << MOEBIT_RECIPE_FLASHINFER_IEEE |
        1u << MOEBIT_RECIPE_FLASHINFER_4OVER6 | 1u << MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6 |
        1u << MOEBIT_RECIPE_VLLM | 1u << MOEBIT_RECIPE_VLLM_REF | 1u << MOEBIT_RECIPE_MODELOPT |
        1u << MOEBIT_RECIPE_COMPRESSED_TENSORS | 1u << MOEBIT_RECIPE_DEEPGEMM |
        1u << MOEBIT_RECIPE_CUTEDSL | 1u << MOEBIT_RECIPE_VLLM_NORM |
        1u << MOEBIT_RECIPE_FLASHINFER_NORM | 1u << MOEBIT_RECIPE_MEGAMOE |
        1u << MOEBIT_RECIPE_CUTEDSL_WIRE | 1u << MOEBIT_RECIPE_TRTLLM | 1u << MOEBIT_RECIPE_TORCHAO;
    if (!(recipes >> recipe & 1))
        return false;
    const float row_amax = row->global.row_amax;
    return !moebit_nvfp4_is_4over6(recipe) ||
           (row->moderate && (row_amax == 0 || is_moderate(row_amax)));
}

/* Returns the scale bytes. */
INLINE vint nvfp4_quantize(const moebit_quantize_job *job, const vfloat *x, vfloat amax,
                           const row_scale *row, vint *codes)
{
    const bool four_over_six = moebit_nvfp4_is_4over6(job->recipe);
    const moebit_recipe recipe = four_over_six ? MOEBIT_RECIPE_FLASHINFER : job->recipe;
    const block_scales scales = four_over_six
                                    ? nvfp4_scales_4over6(&job->four_over_six, x, amax, row)
                                    : nvfp4_scales(job, amax, row);
    const vint kept = four_over_six ? amax >= FLT_MIN : vi_all(-1);
    /* With such factors no product is NaN, and flushing an element changes no code. */
    if ((recipe == MOEBIT_RECIPE_FLASHINFER || recipe == MOEBIT_RECIPE_FLASHINFER_IEEE) &&
        !v_any(~(kept & (v_abs(scales.factors) < 0x1p100f)))) {
        const vfloat factors = v_flush(scales.factors);
        UNROLLED
        for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
            codes[i] = v_e2m1_encode_number(x[i] * factors);
        return scales.bytes;
    }
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
        codes[i] = nvfp4_code(recipe, x[i], scales.factors, row->global.encode) & kept;
    return scales.bytes & kept;
}

#endif
