/* The FP8 quantizers with fp32 scales per token and per block. */
#ifndef MOEBIT_NUMERICS_RECIPE_FP8_H
#define MOEBIT_NUMERICS_RECIPE_FP8_H

#include "common/numerics/approx.h"
#include "common/numerics/recipe.h"

MOEBIT_INLINE float moebit_fp8_token_scale(float amax, float amax_limit)
{
    return moebit_max(moebit_min(amax, amax_limit) / MOEBIT_E4M3_MAX, 1.0f / 229376);
}

MOEBIT_INLINE float moebit_fp8_block_scale(moebit_recipe recipe, moebit_scale_type type, float amax)
{
    float scale = NAN;
    switch (recipe) {
    case MOEBIT_RECIPE_VLLM:
        scale = moebit_max(amax, 1e-10f) / MOEBIT_E4M3_MAX;
        break;
    case MOEBIT_RECIPE_DEEPGEMM:
        scale = moebit_max(amax, 1e-4f) / MOEBIT_E4M3_MAX;
        break;
    case MOEBIT_RECIPE_TRTLLM:
        scale = moebit_max(amax * MOEBIT_ONE_448TH, FLT_MIN);
        break;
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

MOEBIT_INLINE uint8_t moebit_fp8_code(moebit_recipe recipe, float x, float scale)
{
    switch (recipe) {
    case MOEBIT_RECIPE_DEEPGEMM:
        return moebit_e4m3_encode(x * (1 / scale));
    case MOEBIT_RECIPE_TRTLLM:
        return moebit_e4m3_encode(moebit_mul_ftz(x, moebit_rcp_approx(scale)));
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPES_WITHOUT_FP8_BLOCK:
        break;
    }
    return moebit_e4m3_clamped(x / scale);
}

#endif
