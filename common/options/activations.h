/* The properties of each activation and of each form of one. */
#ifndef MOEBIT_OPTIONS_ACTIVATIONS_H
#define MOEBIT_OPTIONS_ACTIVATIONS_H

#include "common/numerics/recipe.h"
#include "moebit/weights.h"

#include <assert.h>

typedef enum moebit_activation_trait {
    MOEBIT_GATED = 1 << 0,            /* GEMM1 gives two halves, gate and up */
    MOEBIT_UP_IS_LINEAR = 1 << 1,     /* h is proportional to up, so up may carry h's scale */
    MOEBIT_CLAMPS_AFTER = 1 << 2,     /* the limit is for the gate's function, not its argument */
    MOEBIT_READS_LIMIT = 1 << 3,      /* swiglu_limit */
    MOEBIT_READS_ALPHA_BETA = 1 << 4, /* swiglu_alpha and swiglu_beta */
    MOEBIT_READS_CAPS = 1 << 5,       /* situ_beta and situ_linear_beta */
    MOEBIT_READS_TANH = 1 << 6,       /* the option tanh */
    MOEBIT_IS_SWIGLU = 1 << 7,        /* g sigmoid(alpha g) (u + beta), of clamped g and u */
    MOEBIT_NEEDS_LIMIT = 1 << 8,      /* a finite one */
    MOEBIT_GLU = MOEBIT_GATED | MOEBIT_UP_IS_LINEAR,
} moebit_activation_trait;

/* ROW(enumerator, name, traits), in the order of moebit_activation. */
#define MOEBIT_ACTIVATIONS(ROW)                                                                  \
    ROW(SILU, "silu", MOEBIT_GLU | MOEBIT_IS_SWIGLU | MOEBIT_READS_LIMIT)                        \
    ROW(SWIGLU_OAI, "swiglu_oai",                                                                \
        MOEBIT_GLU | MOEBIT_IS_SWIGLU | MOEBIT_READS_LIMIT | MOEBIT_READS_ALPHA_BETA)            \
    ROW(SWIGLU_STEP, "swiglu_step", MOEBIT_GLU | MOEBIT_READS_LIMIT | MOEBIT_CLAMPS_AFTER)       \
    ROW(GELU, "gelu", MOEBIT_GLU)                                                                \
    ROW(GELU_TANH, "gelu_tanh", MOEBIT_GLU | MOEBIT_READS_TANH)                                  \
    ROW(RELU2, "relu2", 0)                                                                       \
    ROW(SITU, "situ", MOEBIT_GATED | MOEBIT_READS_LIMIT | MOEBIT_READS_CAPS | MOEBIT_READS_TANH) \
    ROW(SILU_NO_MUL, "silu_no_mul", 0)                                                           \
    ROW(GELU_NO_MUL, "gelu_no_mul", 0)                                                           \
    ROW(GELU_TANH_NO_MUL, "gelu_tanh_no_mul", MOEBIT_READS_TANH)                                 \
    ROW(CLAMPED_RELU2, "clamped_relu2",                                                          \
        MOEBIT_READS_LIMIT | MOEBIT_NEEDS_LIMIT | MOEBIT_CLAMPS_AFTER | MOEBIT_READS_TANH)       \
    ROW(IDENTITY, "identity", 0)

typedef enum moebit_form_trait {
    MOEBIT_CLAMP_DROPS_NAN = 1 << 0,    /* it is fminf, which turns a NaN into the limit */
    MOEBIT_CLAMPS_IN_BF16 = 1 << 1,     /* the limit is rounded */
    MOEBIT_CLAMPS_BELOW_FIRST = 1 << 2, /* which decides where a NaN goes */
    MOEBIT_DIVIDES_BY_CAP = 1 << 3,     /* the others multiply by a rounded reciprocal */
    MOEBIT_ALWAYS_ADDS_BETA = 1 << 4,   /* in every SwiGLU; a beta of zero turns -0 into +0 */
    MOEBIT_CLAMPS_INFINITIES = 1 << 5,  /* to the largest float, even without a limit */
    MOEBIT_DIVIDES_GATE = 1 << 6,       /* g / (1 + e), where the others have g * (1 / (1 + e)) */
    MOEBIT_FOLDS_ALPHA = 1 << 7,        /* into the constant of ex2_rcp */
} moebit_form_trait;

/* ROW(enumerator, name, traits), in the order of moebit_activation_form. */
#define MOEBIT_ACTIVATION_FORMS(ROW)                                                            \
    ROW(PLAIN, "plain", MOEBIT_DIVIDES_BY_CAP)                                                  \
    ROW(CUTEDSL, "cutedsl", MOEBIT_ALWAYS_ADDS_BETA | MOEBIT_FOLDS_ALPHA)                       \
    ROW(CUTLASS, "cutlass", MOEBIT_CLAMP_DROPS_NAN)                                             \
    ROW(DEEPGEMM, "deepgemm",                                                                   \
        MOEBIT_CLAMP_DROPS_NAN | MOEBIT_CLAMPS_IN_BF16 | MOEBIT_CLAMPS_BELOW_FIRST |            \
            MOEBIT_DIVIDES_BY_CAP)                                                              \
    ROW(CUTEDSL_WIRE, "cutedsl_wire", MOEBIT_CLAMP_DROPS_NAN)                                   \
    ROW(TRTLLM, "trtllm", MOEBIT_CLAMPS_INFINITIES | MOEBIT_DIVIDES_BY_CAP)                     \
    ROW(VLLM, "vllm", MOEBIT_CLAMP_DROPS_NAN | MOEBIT_DIVIDES_GATE | MOEBIT_DIVIDES_BY_CAP)     \
    ROW(VLLM_OAI, "vllm_oai",                                                                   \
        MOEBIT_CLAMP_DROPS_NAN | MOEBIT_DIVIDES_GATE | MOEBIT_DIVIDES_BY_CAP)                   \
    ROW(TRITON, "triton", MOEBIT_CLAMP_DROPS_NAN | MOEBIT_DIVIDES_GATE | MOEBIT_DIVIDES_BY_CAP) \
    ROW(TORCH, "torch", MOEBIT_CLAMPS_IN_BF16 | MOEBIT_DIVIDES_GATE | MOEBIT_DIVIDES_BY_CAP)    \
    ROW(SWAP_AB, "swap_ab", MOEBIT_ALWAYS_ADDS_BETA | MOEBIT_FOLDS_ALPHA)

#define MOEBIT_ROW_NAME(id, name, traits) name,

/* A row out of place fails these assertions, and a missing one fails -Wswitch below. */
#define MOEBIT_ROW(id, name, traits) MOEBIT_ROW_OF_##id,
enum {
    MOEBIT_ACTIVATIONS(MOEBIT_ROW) MOEBIT_ACTIVATION_ROWS
};
enum {
    MOEBIT_ROW_OF_PRESET_FORM,
    MOEBIT_ACTIVATION_FORMS(MOEBIT_ROW)
};
#undef MOEBIT_ROW
#define MOEBIT_ROW(id, name, traits) \
    static_assert((int)MOEBIT_ROW_OF_##id == (int)MOEBIT_ACTIVATION_##id, name);
MOEBIT_ACTIVATIONS(MOEBIT_ROW)
#undef MOEBIT_ROW
#define MOEBIT_ROW(id, name, traits) \
    static_assert((int)MOEBIT_ROW_OF_##id == (int)MOEBIT_ACTIVATION_FORM_##id, name);
MOEBIT_ACTIVATION_FORMS(MOEBIT_ROW)
#undef MOEBIT_ROW

/* Switches and not arrays, which device code could not read. */
MOEBIT_HOST_INLINE bool moebit_activation_has(moebit_activation kind, moebit_activation_trait trait)
{
#define MOEBIT_ROW(id, name, traits) \
    case MOEBIT_ACTIVATION_##id:     \
        return ((traits)&trait) != 0;
    switch (kind) {
        MOEBIT_ACTIVATIONS(MOEBIT_ROW) /* NOLINT(bugprone-branch-clone) */
    }
#undef MOEBIT_ROW
    return false;
}

MOEBIT_HOST_INLINE bool moebit_form_has(moebit_activation_form form, moebit_form_trait trait)
{
#define MOEBIT_ROW(id, name, traits)  \
    case MOEBIT_ACTIVATION_FORM_##id: \
        return ((traits)&trait) != 0;
    switch (form) {
        MOEBIT_ACTIVATION_FORMS(MOEBIT_ROW) /* NOLINT(bugprone-branch-clone) */
    }
#undef MOEBIT_ROW
    return false;
}

MOEBIT_HOST_INLINE bool moebit_is_gated(moebit_activation kind)
{
    return moebit_activation_has(kind, MOEBIT_GATED);
}

#endif
