/* common/numerics/recipe_mx.h for LANES blocks of finite values: x[i] and codes[i] hold element i
 * of each block. */
#ifndef MOEBIT_CPU_RECIPE_MX_H
#define MOEBIT_CPU_RECIPE_MX_H

#include "cpu/kernels/formats.h"

#include "common/numerics/recipe_mx.h"

INLINE vint v_e2m1_ties_down(vfloat y)
{
    const vfloat m = v_abs(y);
    return -((m > 0.25f) + (m > 0.75f) + (m > 1.25f) + (m > 1.75f) + (m > 2.5f) + (m > 3.5f) +
             (m > 5.0f));
}

INLINE vint mx_code(moebit_recipe recipe, bool fp4, vfloat x, vfloat factor)
{
    const vfloat y = v_mul(recipe == MOEBIT_RECIPE_FLASHINFER, x, factor);
    if (!fp4) /* clamping first differs only for a NaN */
        return v_e4m3_encode(y);
    if (recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS)
        return v_e2m1_sign_if_below_zero(y);
    if (recipe == MOEBIT_RECIPE_MODELOPT)
        return v_e2m1_ties_down(y) | ((y <= 0) & 8);
    if (recipe == MOEBIT_RECIPE_DEEPGEMM)
        return v_e2m1_ties_down(y) | ((y < -0.25f) & 8);
    if (recipe == MOEBIT_RECIPE_FLASHINFER || recipe == MOEBIT_RECIPE_RCEIL ||
        recipe == MOEBIT_RECIPE_OCP || recipe == MOEBIT_RECIPE_CEIL ||
        recipe == MOEBIT_RECIPE_EVEN || recipe == MOEBIT_RECIPE_FLASHINFER_NORM)
        return v_e2m1_encode(y);
    return vi_all(0); /* mx_can_quantize declines it */
}

static inline bool mx_can_quantize(moebit_recipe recipe)
{
    const unsigned recipes = 1u << MOEBIT_RECIPE_FLASHINFER | 1u << MOEBIT_RECIPE_RCEIL |
                             1u << MOEBIT_RECIPE_OCP | 1u << MOEBIT_RECIPE_COMPRESSED_TENSORS |
                             1u << MOEBIT_RECIPE_MODELOPT | 1u << MOEBIT_RECIPE_DEEPGEMM |
                             1u << MOEBIT_RECIPE_FLASHINFER_NORM | 1u << MOEBIT_RECIPE_CEIL |
                             1u << MOEBIT_RECIPE_EVEN;
    return recipes >> recipe & 1;
}

/* Returns the scale bytes. */
static inline vint mx_quantize(moebit_recipe recipe, bool fp4, const vfloat *x, vfloat amax,
                               vint *codes)
{
    vint bytes;
    vfloat factors;
    for (int i = 0; i < LANES; i++) {
        const uint8_t byte = moebit_mx_block_scale(recipe, fp4, amax[i], true);
        bytes[i] = byte;
        factors[i] = moebit_mx_factor(recipe, byte);
    }
    for (int i = 0; i < MOEBIT_MX_BLOCK; i++)
        codes[i] = mx_code(recipe, fp4, x[i], factors);
    return bytes;
}

#endif
