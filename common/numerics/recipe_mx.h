/* The MXFP4 and MXFP8 quantizers: 32 values in, 32 codes and an E8M0 byte out. */
#ifndef MOEBIT_NUMERICS_RECIPE_MX_H
#define MOEBIT_NUMERICS_RECIPE_MX_H

#include "common/numerics/recipe.h"

/* Of the recipes that take the maximum's own exponent: the fraction from which they add 1 to it. */
MOEBIT_INLINE uint32_t moebit_mx_threshold(moebit_recipe recipe, bool fp4)
{
    if (recipe == MOEBIT_RECIPE_CEIL)
        return 1;
    if (recipe == MOEBIT_RECIPE_EVEN)
        return fp4 ? 0x600000 : 0x780000;
    return recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS ? 0x600000 : 0x800000;
}

/* `finite` tells whether every element of the block is. */
MOEBIT_INLINE uint8_t moebit_mx_block_scale(moebit_recipe recipe, bool fp4, float amax, bool finite)
{
    const float inverse_max = fp4 ? MOEBIT_ONE_SIXTH : MOEBIT_ONE_448TH;
    const int max_exponent = fp4 ? 2 : 8;
    switch (recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
        return moebit_e8m0_encode_up(moebit_mul_ftz(amax, inverse_max));
    case MOEBIT_RECIPE_RCEIL:
        return finite ? moebit_e8m0_encode_up(amax * inverse_max) : 0xFF;
    case MOEBIT_RECIPE_OCP:
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
    case MOEBIT_RECIPE_CEIL:
    case MOEBIT_RECIPE_EVEN: {
        const int rounds_up = (moebit_bits(amax) & 0x7FFFFF) >= moebit_mx_threshold(recipe, fp4);
        const int exponent = moebit_exponent_field(amax) + rounds_up - max_exponent;
        return finite ? (uint8_t)moebit_most(exponent, 0) : 0xFF;
    }
    case MOEBIT_RECIPE_MODELOPT:
        return moebit_e8m0_encode_up(amax / MOEBIT_E2M1_MAX);
    case MOEBIT_RECIPE_DEEPGEMM:
        return moebit_e8m0_encode_up(moebit_max(amax, 1e-4f) /
                                     (fp4 ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX));
    case MOEBIT_RECIPE_FLASHINFER_NORM:
    case MOEBIT_RECIPES_WITHOUT_MX:
        break;
    }
    return moebit_e8m0_encode_up(amax * inverse_max);
}

MOEBIT_INLINE float moebit_mx_factor(moebit_recipe recipe, uint8_t scale)
{
    if (recipe == MOEBIT_RECIPE_FLASHINFER && (scale == 0 || scale >= 254))
        return 0;
    return moebit_pow2(127 - scale);
}

MOEBIT_INLINE uint8_t moebit_mx_code(moebit_recipe recipe, bool fp4, float x, float factor)
{
    const bool flashinfer = recipe == MOEBIT_RECIPE_FLASHINFER;
    const float y = moebit_mul(flashinfer, x, factor);
    if (!fp4)
        return flashinfer ? moebit_e4m3_clamped(y) : moebit_e4m3_encode(y);
    switch (recipe) {
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        return moebit_e2m1_sign_if_below_zero(y);
    case MOEBIT_RECIPE_MODELOPT:
        return moebit_e2m1_sign_unless_above_zero(y);
    case MOEBIT_RECIPE_DEEPGEMM:
        return moebit_e2m1_unsigned_zero(y);
    case MOEBIT_RECIPE_FLASHINFER:
    case MOEBIT_RECIPE_RCEIL:
    case MOEBIT_RECIPE_OCP:
    case MOEBIT_RECIPE_CEIL:
    case MOEBIT_RECIPE_EVEN:
    case MOEBIT_RECIPE_FLASHINFER_NORM:
    case MOEBIT_RECIPES_WITHOUT_MX:
        break;
    }
    return moebit_e2m1_encode(y);
}

/* Returns the scale byte. */
MOEBIT_INLINE uint8_t moebit_mx_quantize(moebit_recipe recipe, bool fp4, const float *x,
                                         uint8_t *codes)
{
    bool finite = true;
    for (int i = 0; i < MOEBIT_MX_BLOCK; i++)
        finite &= fabsf(x[i]) <= FLT_MAX;
    const float amax = moebit_block_amax(x, MOEBIT_MX_BLOCK);
    const uint8_t scale = moebit_mx_block_scale(recipe, fp4, amax, finite);
    const float factor = moebit_mx_factor(recipe, scale);
    for (int i = 0; i < MOEBIT_MX_BLOCK; i++)
        codes[i] = moebit_mx_code(recipe, fp4, x[i], factor);
    return scale;
}

#endif
