/* The NVFP4 quantizers: 16 values and a global scale in, 16 codes and a scale byte out. */
#ifndef MOEBIT_NUMERICS_RECIPE_NVFP4_H
#define MOEBIT_NUMERICS_RECIPE_NVFP4_H

#include "common/numerics/approx.h"
#include "common/numerics/recipe.h"
#include "common/numerics/typed.h"

#define MOEBIT_NVFP4_RANGE (MOEBIT_E2M1_MAX * MOEBIT_E4M3_MAX)
#define MOEBIT_LEAST_BLOCK_SCALE 0x1p-9f
#define MOEBIT_LEAST_NORMAL_SCALE 0x1p-6f

typedef struct moebit_global_scale {
    float encode;   /* G */
    float decode;   /* D */
    float row_amax; /* with a per-token scale, else 0 */
} moebit_global_scale;

typedef struct moebit_four_over_six {
    moebit_error_metric metric;
    moebit_error_domain domain;
    moebit_error_sum sum;
    float scale_max;
} moebit_four_over_six;

/* A block's scale byte, and what its elements are multiplied or divided by. */
typedef struct moebit_nvfp4_scale {
    uint8_t byte;
    float factor;
} moebit_nvfp4_scale;

MOEBIT_HOST_INLINE bool moebit_nvfp4_is_4over6(moebit_recipe recipe)
{
    return recipe == MOEBIT_RECIPE_FLASHINFER_4OVER6 ||
           recipe == MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6;
}

MOEBIT_HOST_INLINE bool moebit_nvfp4_derives_global(moebit_recipe recipe)
{
    return recipe == MOEBIT_RECIPE_MODELOPT || recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS;
}

MOEBIT_INLINE float moebit_inverse_or_zero(float x)
{
    return x == 0 ? 0.0f : 1 / x;
}

/* `dtype` is that of the tensor, in which compressed-tensors computes. */
MOEBIT_INLINE moebit_global_scale moebit_nvfp4_tensor_scale(moebit_recipe recipe, float amax,
                                                            moebit_dtype dtype)
{
    moebit_global_scale global = {0, amax / MOEBIT_NVFP4_RANGE, 0};
    if (recipe == MOEBIT_RECIPE_MODELOPT) {
        global.encode = 1 / global.decode;
        return global;
    }
    const float least_normal = dtype == MOEBIT_DTYPE_F16 ? 0x1p-14f : FLT_MIN;
    const float inverse = moebit_round_to(dtype, 1 / moebit_max(amax, least_normal));
    const float encode = moebit_round_to(dtype, inverse * MOEBIT_NVFP4_RANGE);
    global.encode = isfinite(encode) ? encode : 1.0f;
    global.decode = 1 / global.encode;
    return global;
}

MOEBIT_INLINE moebit_global_scale moebit_nvfp4_token_scale(moebit_recipe recipe, float amax,
                                                           float base)
{
    moebit_global_scale global = {0, amax * base, moebit_flush(amax)};
    switch (recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_FLASHINFER_4OVER6:
        global.decode = moebit_mul_ftz(amax, base);
        /* Inverted again for each block, and ptxas would cancel two reciprocals in a row. */
        global.encode = moebit_canonical(moebit_rcp_approx(global.decode));
        break;
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6:
        if (global.row_amax == 0) {
            global.encode = recipe == MOEBIT_RECIPE_FLASHINFER_IEEE ? FLT_MAX : 0.0f;
            global.decode = 0;
            break;
        }
        global.encode = moebit_min(moebit_div_ftz(moebit_div_ftz(1, base), amax), FLT_MAX);
        global.encode = global.encode == 0 ? 1.0f : global.encode;
        global.decode = moebit_div_ftz(1, global.encode);
        break;
    case MOEBIT_RECIPE_VLLM_REF:
    case MOEBIT_RECIPE_MODELOPT:
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
    case MOEBIT_RECIPE_MEGAMOE:
    case MOEBIT_RECIPE_TORCHAO:
        global.encode = moebit_inverse_or_zero(global.decode);
        break;
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_VLLM_NORM:
    case MOEBIT_RECIPE_DEEPGEMM:
    case MOEBIT_RECIPE_CUTEDSL:
    case MOEBIT_RECIPE_CUTEDSL_WIRE:
    case MOEBIT_RECIPE_TRTLLM:
    case MOEBIT_RECIPE_FLASHINFER_NORM:
    case MOEBIT_RECIPES_WITHOUT_NVFP4:
        global.encode = amax == 0 ? 0.0f : moebit_rcp_approx(global.decode);
    }
    return global;
}

MOEBIT_INLINE moebit_nvfp4_scale moebit_nvfp4_scale_fast(float wanted, float encode)
{
    moebit_nvfp4_scale scale = {moebit_e4m3_encode(wanted), 0};
    scale.factor = moebit_rcp_approx(moebit_e4m3_decode(scale.byte) * moebit_rcp_approx(encode));
    return scale;
}

MOEBIT_INLINE moebit_nvfp4_scale moebit_nvfp4_scale_ieee(float wanted, float encode)
{
    moebit_nvfp4_scale scale = {moebit_e4m3_encode(wanted), 0};
    const float step = moebit_e4m3_decode(scale.byte) * moebit_div_ftz(1, encode);
    scale.factor = moebit_min(moebit_div_ftz(1, step), FLT_MAX);
    return scale;
}

MOEBIT_INLINE moebit_nvfp4_scale moebit_nvfp4_scale_flashinfer(float amax, float encode)
{
    const float wanted = moebit_mul_ftz(encode, moebit_mul_ftz(amax, MOEBIT_ONE_SIXTH));
    moebit_nvfp4_scale scale = moebit_nvfp4_scale_fast(wanted, encode);
    scale.factor = moebit_flush(amax) != 0 ? scale.factor : 0.0f;
    return scale;
}

/* DeepGEMM's kernel is given D and takes its approximate reciprocal. */
MOEBIT_INLINE float moebit_deepgemm_encode(moebit_global_scale global)
{
    return global.decode == 0 ? 0.0f : moebit_rcp_approx(global.decode);
}

MOEBIT_INLINE uint8_t moebit_nvfp4_nonzero_scale(float amax, float encode)
{
    return moebit_e4m3_encode(
        moebit_max(encode * (amax * MOEBIT_ONE_SIXTH), MOEBIT_LEAST_BLOCK_SCALE));
}

MOEBIT_INLINE moebit_nvfp4_scale moebit_nvfp4_block_scale(moebit_recipe recipe, float amax,
                                                          moebit_global_scale global,
                                                          moebit_dtype dtype)
{
    const float encode = global.encode;
    const float wanted = encode * (amax * MOEBIT_ONE_SIXTH);
    moebit_nvfp4_scale scale = {0, 0};
    switch (recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
        return moebit_nvfp4_scale_flashinfer(amax, encode);
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
        if (moebit_flush(amax) == 0)
            return scale;
        return moebit_nvfp4_scale_ieee(
            moebit_mul_ftz(amax, moebit_mul_ftz(encode, MOEBIT_ONE_SIXTH)), encode);
    case MOEBIT_RECIPE_VLLM_REF:
        scale.byte = moebit_e4m3_encode(wanted);
        scale.factor =
            moebit_inverse_or_zero(moebit_e4m3_decode(scale.byte) * moebit_inverse_or_zero(encode));
        return scale;
    case MOEBIT_RECIPE_MODELOPT: {
        const float ratio = amax / (MOEBIT_E2M1_MAX * global.decode);
        scale.byte =
            moebit_e4m3_encode(ratio == 0                         ? 1.0f
                               : ratio < MOEBIT_LEAST_BLOCK_SCALE ? MOEBIT_LEAST_BLOCK_SCALE
                                                                  : ratio);
        scale.factor = moebit_e4m3_decode(scale.byte) * global.decode;
        return scale;
    }
    case MOEBIT_RECIPE_TORCHAO:
        scale.byte = moebit_e4m3_encode(
            moebit_max(amax / MOEBIT_E2M1_MAX / global.decode, MOEBIT_LEAST_NORMAL_SCALE));
        scale.factor = 1 / global.decode / moebit_e4m3_decode(scale.byte);
        return scale;
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        scale.byte = moebit_e4m3_encode(encode * moebit_round_to(dtype, amax / MOEBIT_E2M1_MAX));
        scale.byte = (scale.byte & 0x7F) == 0 ? moebit_e4m3_encode(0.125f) : scale.byte;
        scale.factor = moebit_e4m3_decode(scale.byte) / encode;
        return scale;
    case MOEBIT_RECIPE_CUTEDSL:
    case MOEBIT_RECIPE_CUTEDSL_WIRE:
        scale.byte = moebit_e4m3_encode(wanted);
        scale.factor =
            moebit_min(moebit_rcp_approx(moebit_e4m3_decode(scale.byte)) * encode, FLT_MAX);
        if (recipe == MOEBIT_RECIPE_CUTEDSL_WIRE && moebit_e4m3_decode(scale.byte) == 0)
            scale.factor = 0;
        return scale;
    case MOEBIT_RECIPE_MEGAMOE:
        scale.byte = moebit_nvfp4_nonzero_scale(amax, encode);
        scale.factor = moebit_e4m3_decode(scale.byte) / encode;
        return scale;
    case MOEBIT_RECIPE_DEEPGEMM: {
        const float inverse = moebit_deepgemm_encode(global);
        scale.byte = moebit_nvfp4_nonzero_scale(amax, inverse);
        scale.factor = inverse * moebit_rcp_approx(moebit_e4m3_decode(scale.byte));
        return scale;
    }
    case MOEBIT_RECIPE_TRTLLM: /* its factor leaves G out */
        scale.byte = moebit_e4m3_encode(fabsf(amax * encode) * MOEBIT_ONE_SIXTH);
        scale.factor = scale.byte == 0 ? 0.0f : moebit_rcp_approx(moebit_e4m3_decode(scale.byte));
        return scale;
    case MOEBIT_RECIPE_FLASHINFER_NORM: {
        scale.byte = moebit_e4m3_clamped((encode * amax) * MOEBIT_ONE_SIXTH);
        const float value = moebit_e4m3_decode(scale.byte);
        scale.factor = (value == 0 ? 0.0f : moebit_rcp_approx(value)) * encode;
        return scale;
    }
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_VLLM_NORM:
        scale = moebit_nvfp4_scale_fast(wanted, encode);
        scale.factor = moebit_e4m3_decode(scale.byte) != 0 ? scale.factor : 0.0f;
        return scale;
    case MOEBIT_RECIPE_FLASHINFER_4OVER6: /* these two choose between two scales */
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6:
    case MOEBIT_RECIPES_WITHOUT_NVFP4:
        break;
    }
    return scale;
}

MOEBIT_INLINE uint8_t moebit_nvfp4_code(moebit_recipe recipe, float x, float factor, float encode)
{
    switch (recipe) {
    case MOEBIT_RECIPE_TRTLLM:
        return moebit_e2m1_encode(moebit_mul_ftz(x, factor) * encode);
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
        return moebit_e2m1_encode(moebit_mul_ftz(x, factor));
    case MOEBIT_RECIPE_VLLM_REF:
    case MOEBIT_RECIPE_VLLM_NORM:
        return moebit_e2m1_sign_if_below_zero(x * factor);
    case MOEBIT_RECIPE_MODELOPT:
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        return moebit_e2m1_sign_if_below_zero(x / factor);
    case MOEBIT_RECIPE_MEGAMOE: {
        /* A divisor of four bits never rounds a quotient onto a tie, so this is x / S exactly. */
        const uint8_t code = moebit_e2m1_encode(x / factor);
        return code == 8 ? 0 : code;
    }
    case MOEBIT_RECIPE_FLASHINFER_4OVER6:
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6:
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_DEEPGEMM:
    case MOEBIT_RECIPE_CUTEDSL:
    case MOEBIT_RECIPE_CUTEDSL_WIRE:
    case MOEBIT_RECIPE_TORCHAO:
    case MOEBIT_RECIPE_FLASHINFER_NORM:
    case MOEBIT_RECIPES_WITHOUT_NVFP4:
        break;
    }
    return moebit_e2m1_encode(x * factor);
}

/* Quantizes with one candidate scale and returns the error that 4-over-6 compares. */
MOEBIT_INLINE float moebit_nvfp4_try(const moebit_four_over_six *options, const float *x,
                                     moebit_global_scale global, float decode,
                                     moebit_nvfp4_scale scale, uint8_t *codes)
{
    float errors[2] = {0, 0};
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++) {
        codes[i] = moebit_e2m1_encode(moebit_mul_ftz(x[i], scale.factor));
        float got = moebit_e2m1_decode(codes[i]) * moebit_e4m3_decode(scale.byte);
        float wanted = x[i];
        if (options->domain == MOEBIT_ERROR_DOMAIN_SCALED)
            wanted = moebit_mul_ftz(wanted, global.encode);
        else if (global.row_amax > 0)
            got = moebit_div_ftz(got * global.row_amax, MOEBIT_E2M1_MAX * options->scale_max);
        else
            got = moebit_mul_ftz(got, decode);
        const float miss = moebit_add(true, got, -wanted);
        const int half = options->sum == MOEBIT_ERROR_SUM_HALVES && i >= MOEBIT_NVFP4_BLOCK / 2;
        errors[half] +=
            options->metric == MOEBIT_ERROR_METRIC_MSE ? moebit_mul_ftz(miss, miss) : fabsf(miss);
    }
    return errors[0] + errors[1];
}

/* Maps the block's maximum to 6 and to 4, and keeps 4 only if it is strictly better. */
MOEBIT_INLINE uint8_t moebit_nvfp4_quantize_4over6(moebit_recipe recipe,
                                                   const moebit_four_over_six *options,
                                                   const float *x, moebit_global_scale global,
                                                   uint8_t *codes)
{
    const float amax = moebit_flush(moebit_block_amax(x, MOEBIT_NVFP4_BLOCK));
    if (amax == 0) {
        memset(codes, 0, MOEBIT_NVFP4_BLOCK);
        return 0;
    }
    const bool ieee = recipe == MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6;
    const float encode = global.encode;
    const float decode = ieee ? moebit_div_ftz(1, encode) : moebit_rcp_approx(encode);
    const float to_six =
        moebit_mul_ftz(encode, ieee ? amax / MOEBIT_E2M1_MAX : amax * MOEBIT_ONE_SIXTH);
    const moebit_nvfp4_scale six =
        ieee ? moebit_nvfp4_scale_ieee(to_six, encode) : moebit_nvfp4_scale_fast(to_six, encode);
    const moebit_nvfp4_scale four = ieee ? moebit_nvfp4_scale_ieee(to_six * 1.5f, encode)
                                         : moebit_nvfp4_scale_fast(to_six * 1.5f, encode);
    uint8_t four_codes[MOEBIT_NVFP4_BLOCK];
    const float six_error = moebit_nvfp4_try(options, x, global, decode, six, codes);
    if (!(moebit_nvfp4_try(options, x, global, decode, four, four_codes) < six_error))
        return six.byte;
    memcpy(codes, four_codes, sizeof four_codes);
    return four.byte;
}

/* Any recipe but 4-over-6. Returns the scale byte. */
MOEBIT_INLINE uint8_t moebit_nvfp4_quantize(moebit_recipe recipe, const float *x,
                                            moebit_global_scale global, moebit_dtype dtype,
                                            uint8_t *codes)
{
    const float amax = moebit_block_amax(x, MOEBIT_NVFP4_BLOCK);
    const moebit_nvfp4_scale scale = moebit_nvfp4_block_scale(recipe, amax, global, dtype);
    for (int i = 0; i < MOEBIT_NVFP4_BLOCK; i++)
        codes[i] = moebit_nvfp4_code(recipe, x[i], scale.factor, global.encode);
    return scale.byte;
}

#endif
