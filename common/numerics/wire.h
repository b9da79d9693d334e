/* A row's round trip through the narrow formats in which FlashInfer's MegaMoE sends it home. */
#ifndef MOEBIT_NUMERICS_WIRE_H
#define MOEBIT_NUMERICS_WIRE_H

#include "common/numerics/approx.h"
#include "common/numerics/recipe.h"

typedef struct moebit_wire_scale {
    float encode, decode;
} moebit_wire_scale;

MOEBIT_INLINE int moebit_wire_block(moebit_combine_dtype dtype)
{
    switch (dtype) {
    case MOEBIT_COMBINE_DTYPE_NVFP4:
        return MOEBIT_NVFP4_BLOCK;
    case MOEBIT_COMBINE_DTYPE_MXFP8:
    case MOEBIT_COMBINE_DTYPE_BF16:
        break;
    }
    return MOEBIT_MX_BLOCK;
}

MOEBIT_INLINE moebit_wire_scale moebit_wire_scale_of(moebit_combine_dtype dtype, float amax)
{
    const float decode = dtype == MOEBIT_COMBINE_DTYPE_NVFP4
                             ? moebit_round_bf16(amax) * MOEBIT_ONE_SIXTH
                             : moebit_e8m0_decode(moebit_e8m0_encode_up(amax * MOEBIT_ONE_448TH));
    /* The kernel's mask for a scale of zero, which also shrinks blocks below 1e-30. */
    const float mask = moebit_min(decode * 1e30f, 1);
    const moebit_wire_scale scale = {moebit_min(moebit_rcp_approx(decode), FLT_MAX) * mask, decode};
    return scale;
}

MOEBIT_INLINE float moebit_wire_value(moebit_combine_dtype dtype, moebit_wire_scale scale, float x)
{
    x *= scale.encode;
    return scale.decode * (dtype == MOEBIT_COMBINE_DTYPE_NVFP4
                               ? moebit_e2m1_decode(moebit_e2m1_encode(x))
                               : moebit_e4m3_decode(moebit_e4m3_encode(x)));
}

#endif
