/* The FP8 quantizers with fp32 scales for each tensor, token and block. */
#ifndef MOEBIT_NUMERICS_RECIPE_FP8_H
#define MOEBIT_NUMERICS_RECIPE_FP8_H

#include "common/numerics/approx.h"
#include "common/numerics/recipe.h"
#include "common/numerics/typed.h"

/* `dtype` is that of the tensor, in which torchao computes. */
MOEBIT_INLINE float moebit_fp8_tensor_scale(moebit_recipe recipe, moebit_dtype dtype, float amax)
{
    const float scale = amax / MOEBIT_E4M3_MAX;
    return recipe == MOEBIT_RECIPE_TORCHAO ? moebit_round_to(dtype, scale) : scale;
}

MOEBIT_INLINE float moebit_fp8_token_scale(moebit_recipe recipe, moebit_dtype dtype, float amax,
                                           float amax_limit)
{
    const float scale = moebit_fp8_tensor_scale(recipe, dtype, moebit_min(amax, amax_limit));
    return recipe == MOEBIT_RECIPE_TORCHAO ? scale : moebit_max(scale, 1.0f / 229376);
}

/* TRT-LLM-gen's GEMM derives the elements' factor first, and stores its reciprocal. */
MOEBIT_INLINE float moebit_trtllm_gemm_factor(float amax)
{
    return MOEBIT_E4M3_MAX * moebit_rcp_approx(moebit_max(amax, 0x1.c00002p-120f));
}

MOEBIT_INLINE float moebit_fp8_block_scale(moebit_recipe recipe, moebit_scale_type type,
                                           moebit_dtype dtype, float amax)
{
    float scale = NAN;
    switch (recipe) {
    case MOEBIT_RECIPE_VLLM:
        scale = moebit_max(amax, 1e-10f) / MOEBIT_E4M3_MAX;
        break;
    case MOEBIT_RECIPE_TORCHAO:
    case MOEBIT_RECIPE_VLLM_FUSED:
        scale = moebit_fp8_token_scale(recipe, dtype, amax, moebit_inf());
        break;
    case MOEBIT_RECIPE_VLLM_TRITON:
        scale = moebit_max(amax, 1e-10f) * MOEBIT_ONE_448TH;
        break;
    case MOEBIT_RECIPE_DEEPGEMM:
        scale = moebit_max(amax, 1e-4f) / MOEBIT_E4M3_MAX;
        break;
    case MOEBIT_RECIPE_TRTLLM:
        scale = moebit_max(amax * MOEBIT_ONE_448TH, FLT_MIN);
        break;
    case MOEBIT_RECIPE_TRTLLM_GEMM:
        scale = moebit_rcp_approx(moebit_trtllm_gemm_factor(amax));
        break;
    case MOEBIT_RECIPE_BATCH_INVARIANT:
    case MOEBIT_RECIPE_FLASHINFER:
        scale = moebit_max(amax / MOEBIT_E4M3_MAX, 1e-12f);
        break;
    case MOEBIT_RECIPES_WITHOUT_FP8_BLOCK:
        break;
    }
    if (type != MOEBIT_SCALE_TYPE_UE8M0)
        return scale;
    return moebit_e8m0_decode(
        moebit_e8m0_encode_up(recipe == MOEBIT_RECIPE_VLLM ? moebit_max(scale, 1e-10f) : scale));
}

/* How the elements that share a scale become codes. */
typedef struct moebit_fp8_encoding {
    float factor;
    bool divides; /* by the factor */
    bool flushes; /* the product */
    bool clamps;  /* a NaN to 448 */
} moebit_fp8_encoding;

MOEBIT_INLINE moebit_fp8_encoding moebit_fp8_encoding_of(moebit_recipe recipe,
                                                         moebit_scale_type type, float amax,
                                                         float scale)
{
    moebit_fp8_encoding encoding = {scale, false, false, false};
    switch (recipe) {
    case MOEBIT_RECIPE_BATCH_INVARIANT:
    case MOEBIT_RECIPE_DEEPGEMM:
        encoding.factor = 1 / scale;
        break;
    case MOEBIT_RECIPE_TRTLLM:
        encoding.factor = moebit_rcp_approx(scale);
        encoding.flushes = true;
        break;
    case MOEBIT_RECIPE_TRTLLM_GEMM:
        encoding.factor =
            type == MOEBIT_SCALE_TYPE_UE8M0 ? 1 / scale : moebit_trtllm_gemm_factor(amax);
        encoding.flushes = true;
        break;
    case MOEBIT_RECIPE_VLLM_TRITON:
        encoding.factor = moebit_rcp_approx(scale);
        encoding.clamps = true;
        break;
    case MOEBIT_RECIPE_TORCHAO: /* which makes NaNs of a row of zeros; that is not to pass */
        encoding.factor = scale == 0 ? 1 : scale;
        encoding.divides = true;
        break;
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_VLLM_FUSED:
    case MOEBIT_RECIPES_WITHOUT_FP8_BLOCK:
        encoding.divides = encoding.clamps = true;
        break;
    }
    return encoding;
}

MOEBIT_INLINE moebit_fp8_encoding moebit_fp8_tensor_encoding(moebit_recipe recipe, float encode,
                                                             float decode)
{
    const moebit_fp8_encoding multiplying = {encode, false, false, true};
    return recipe == MOEBIT_RECIPE_TORCHAO
               ? moebit_fp8_encoding_of(recipe, MOEBIT_SCALE_TYPE_F32, 0, decode)
               : multiplying;
}

MOEBIT_INLINE uint8_t moebit_fp8_code(moebit_fp8_encoding encoding, float x)
{
    const float y =
        encoding.divides ? x / encoding.factor : moebit_mul(encoding.flushes, x, encoding.factor);
    return encoding.clamps ? moebit_e4m3_clamped(y) : moebit_e4m3_encode(y);
}

#endif
