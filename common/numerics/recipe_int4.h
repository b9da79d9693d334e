/* The recipes that quantize a group of weights to INT4 with a 16-bit scale. */
#ifndef MOEBIT_NUMERICS_RECIPE_INT4_H
#define MOEBIT_NUMERICS_RECIPE_INT4_H

#include "common/numerics/recipe.h"
#include "common/numerics/typed.h"

typedef struct moebit_int4_scale {
    float value;           /* before it is rounded to be stored */
    bool by_reciprocal;    /* elements are multiplied by 1 / value, not divided */
    moebit_dtype rounding; /* of the quotients */
} moebit_int4_scale;

/* `least` <= 0 <= `most` bound the group. FlashInfer maps one of them to -8 or 7, in fp32.
 * compressed-tensors maps the larger to 7.5, and works in the types of its tensors. */
MOEBIT_INLINE moebit_int4_scale moebit_int4_scale_of(moebit_recipe recipe, float least, float most,
                                                     moebit_dtype x_dtype, moebit_dtype scale_dtype)
{
    moebit_int4_scale scale = {0, recipe == MOEBIT_RECIPE_FLASHINFER, MOEBIT_DTYPE_F32};
    if (scale.by_reciprocal) {
        scale.value = moebit_max(most * (8.0f / 7), -least) / 8;
        scale.value = scale.value > 0 ? scale.value : 1;
        return scale;
    }
    scale.value =
        moebit_round_to(scale_dtype, moebit_round_to(x_dtype, moebit_max(most, -least) / 7.5f));
    if (scale.value == 0)
        scale.value = scale_dtype == MOEBIT_DTYPE_BF16 ? 0x1p-7f : 0x1p-10f; /* the type's eps */
    if (x_dtype == scale_dtype)
        scale.rounding = x_dtype;
    return scale;
}

MOEBIT_INLINE uint8_t moebit_int4_code(moebit_int4_scale scale, float x)
{
    return moebit_int4_encode(scale.by_reciprocal
                                  ? x * (1 / scale.value)
                                  : moebit_round_to(scale.rounding, x / scale.value));
}

#endif
