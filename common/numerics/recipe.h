/* What the quantizer recipes of all formats share. */
#ifndef MOEBIT_NUMERICS_RECIPE_H
#define MOEBIT_NUMERICS_RECIPE_H

#include "common/numerics/formats.h"
#include "moebit/numerics.h"

#define MOEBIT_NVFP4_BLOCK 16
#define MOEBIT_MX_BLOCK 32
#define MOEBIT_FP8_BLOCK 128
#define MOEBIT_ONE_SIXTH 0x1.555556p-3f
#define MOEBIT_ONE_448TH 0x1.24924ap-9f

/* Labels for the recipes that a format's switch never meets; moebit_recipe_applies refuses them. */
#define MOEBIT_NVFP4_ONLY_RECIPES              \
    MOEBIT_RECIPE_FLASHINFER_IEEE:             \
    case MOEBIT_RECIPE_FLASHINFER_4OVER6:      \
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6: \
    case MOEBIT_RECIPE_VLLM_REF:               \
    case MOEBIT_RECIPE_CUTEDSL:                \
    case MOEBIT_RECIPE_VLLM_NORM:              \
    case MOEBIT_RECIPE_MEGAMOE:                \
    case MOEBIT_RECIPE_CUTEDSL_WIRE
#define MOEBIT_FP8_BLOCK_ONLY_RECIPES   \
    MOEBIT_RECIPE_TRTLLM_GEMM:          \
    case MOEBIT_RECIPE_VLLM_FUSED:      \
    case MOEBIT_RECIPE_BATCH_INVARIANT: \
    case MOEBIT_RECIPE_VLLM_TRITON
#define MOEBIT_RECIPES_WITHOUT_NVFP4 \
    MOEBIT_FP8_BLOCK_ONLY_RECIPES:   \
    case MOEBIT_RECIPE_CEIL:         \
    case MOEBIT_RECIPE_EVEN:         \
    case MOEBIT_RECIPE_RCEIL:        \
    case MOEBIT_RECIPE_OCP
#define MOEBIT_RECIPES_WITHOUT_MX       \
    MOEBIT_NVFP4_ONLY_RECIPES:          \
    case MOEBIT_FP8_BLOCK_ONLY_RECIPES: \
    case MOEBIT_RECIPE_TORCHAO:         \
    case MOEBIT_RECIPE_VLLM:            \
    case MOEBIT_RECIPE_TRTLLM
#define MOEBIT_RECIPES_WITHOUT_FP8_BLOCK   \
    MOEBIT_NVFP4_ONLY_RECIPES:             \
    case MOEBIT_RECIPE_MODELOPT:           \
    case MOEBIT_RECIPE_COMPRESSED_TENSORS: \
    case MOEBIT_RECIPE_CEIL:               \
    case MOEBIT_RECIPE_EVEN:               \
    case MOEBIT_RECIPE_RCEIL:              \
    case MOEBIT_RECIPE_OCP:                \
    case MOEBIT_RECIPE_FLASHINFER_NORM

/* NaN elements are ignored, unless there are no others. */
MOEBIT_INLINE float moebit_block_amax(const float *x, int count)
{
    float amax = fabsf(x[0]);
    for (int i = 1; i < count; i++)
        amax = moebit_max(amax, fabsf(x[i]));
    return amax;
}

/* Quantizers written in Python round to E2M1 by hand, in the next three ways. */
MOEBIT_INLINE uint8_t moebit_e2m1_sign_if_below_zero(float y)
{
    return y == 0 ? 0 : moebit_e2m1_encode(y);
}

MOEBIT_INLINE uint8_t moebit_e2m1_ties_down(float y)
{
    const float m = fabsf(y);
    return (uint8_t)((m > 0.25f) + (m > 0.75f) + (m > 1.25f) + (m > 1.75f) + (m > 2.5f) +
                     (m > 3.5f) + (m > 5.0f));
}

MOEBIT_INLINE uint8_t moebit_e2m1_sign_unless_above_zero(float y)
{
    return (uint8_t)(moebit_e2m1_ties_down(y) | (y <= 0 ? 8 : 0));
}

MOEBIT_INLINE uint8_t moebit_e2m1_unsigned_zero(float y)
{
    const uint8_t magnitude = moebit_e2m1_ties_down(y);
    return (uint8_t)(magnitude | (y < 0 && magnitude != 0 ? 8 : 0));
}

/* A clamp by fminf and fmaxf before the conversion, which turns a NaN into +448. */
MOEBIT_INLINE uint8_t moebit_e4m3_clamped(float y)
{
    return moebit_e4m3_encode(moebit_min(y, MOEBIT_E4M3_MAX));
}

#endif
