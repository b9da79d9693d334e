/* The activations between the two GEMMs. */
#ifndef MOEBIT_NUMERICS_ACTIVATION_H
#define MOEBIT_NUMERICS_ACTIVATION_H

#include "common/numerics/approx.h"
#include "common/numerics/elementary.h"
#include "common/options/activations.h"
#include "moebit/weights.h"

typedef struct moebit_activation_rule {
    moebit_activation kind;
    moebit_activation_form form;
    moebit_sigmoid sigmoid;
    moebit_tanh tanh;
    bool bf16_gate; /* the gate's function is rounded before it multiplies up */
} moebit_activation_rule;

/* One expert's constants. The three scales are 1 unless scales are folded raw, where gate and up
 * arrive in units of the sums and h leaves in units of the intermediate's global scale. */
typedef struct moebit_activation_constants {
    float gate_limit; /* infinity for none */
    float up_limit;
    float gate_scale; /* after the clamp */
    float up_scale;   /* after the clamp and beta */
    float out_scale;
    float alpha;
    float beta;
    float situ_beta;
    float situ_linear_beta; /* 0 for none */
} moebit_activation_constants;

MOEBIT_INLINE float moebit_sigmoid_from_tanh(float half_tanh)
{
    return fmaf(half_tanh, 0.5f, 0.5f);
}

MOEBIT_INLINE float moebit_logistic(moebit_sigmoid sigmoid, float z)
{
    switch (sigmoid) {
    case MOEBIT_SIGMOID_EXACT:
        return 1 / (1 + moebit_exp(-z));
    case MOEBIT_SIGMOID_EXPF:
        return 1 / (1 + moebit_cuda_expf(-z));
    case MOEBIT_SIGMOID_POLYNOMIAL:
        return 1 / (1 + moebit_polynomial_exp(-z));
    case MOEBIT_SIGMOID_TANH_APPROX:
        return moebit_sigmoid_from_tanh(moebit_tanh_approx(0.5f * z));
    case MOEBIT_SIGMOID_EX2_RCP:
    case MOEBIT_SIGMOID_EX2_DIV:
        break;
    }
    return moebit_rcp_approx(1 + moebit_exp_approx(-z));
}

/* x * sigmoid(z) with a single division, where the sigmoid has one. */
MOEBIT_INLINE float moebit_over_logistic(moebit_sigmoid sigmoid, float x, float z)
{
    switch (sigmoid) {
    case MOEBIT_SIGMOID_EXACT:
        return x / (1 + moebit_exp(-z));
    case MOEBIT_SIGMOID_EXPF:
        return x / (1 + moebit_cuda_expf(-z));
    case MOEBIT_SIGMOID_POLYNOMIAL:
        return x / (1 + moebit_polynomial_exp(-z));
    case MOEBIT_SIGMOID_EX2_DIV:
        return moebit_div_full(x, 1 + moebit_exp_approx(-z));
    case MOEBIT_SIGMOID_EX2_RCP:
    case MOEBIT_SIGMOID_TANH_APPROX:
        break;
    }
    return x * moebit_logistic(sigmoid, z);
}

MOEBIT_INLINE float moebit_rule_tanh(const moebit_activation_rule *rule, float z)
{
    switch (rule->tanh) {
    case MOEBIT_TANH_SIGMOID:
        return 2 * moebit_logistic(rule->sigmoid, 2 * z) - 1;
    case MOEBIT_TANH_EXACT:
        return moebit_tanh_exact(z);
    case MOEBIT_TANH_APPROX:
        break;
    }
    return moebit_tanh_approx(z);
}

MOEBIT_INLINE bool moebit_clamp_drops_nan(const moebit_activation_rule *rule, float limit)
{
    return moebit_form_has(rule->form, MOEBIT_CLAMP_DROPS_NAN) && limit <= FLT_MAX;
}

MOEBIT_INLINE float moebit_clamp_limit(const moebit_activation_rule *rule, float limit)
{
    if (moebit_form_has(rule->form, MOEBIT_CLAMPS_INFINITIES))
        return moebit_min(limit, FLT_MAX);
    const bool narrow = moebit_form_has(rule->form, MOEBIT_CLAMPS_IN_BF16) ||
                        (rule->form == MOEBIT_ACTIVATION_FORM_TRITON && rule->bf16_gate);
    return narrow ? moebit_round_bf16(limit) : limit;
}

MOEBIT_INLINE float moebit_clamp_above(const moebit_activation_rule *rule, float x, float limit)
{
    limit = moebit_clamp_limit(rule, limit);
    return x > limit || (moebit_clamp_drops_nan(rule, limit) && isnan(x)) ? limit : x;
}

MOEBIT_INLINE float moebit_clamp(const moebit_activation_rule *rule, float x, float limit)
{
    if (moebit_form_has(rule->form, MOEBIT_CLAMPS_BELOW_FIRST))
        return moebit_clamp_above(rule, -moebit_clamp_above(rule, -x, limit), limit);
    limit = moebit_clamp_limit(rule, limit);
    x = moebit_clamp_above(rule, x, limit);
    return x < -limit ? -limit : x;
}

MOEBIT_INLINE bool moebit_divides_gate(const moebit_activation_rule *rule)
{
    return moebit_form_has(rule->form, MOEBIT_DIVIDES_GATE) ||
           (rule->form == MOEBIT_ACTIVATION_FORM_DEEPGEMM && rule->sigmoid == MOEBIT_SIGMOID_EXACT);
}

MOEBIT_INLINE float moebit_gate_times(const moebit_activation_rule *rule, float gate, float u)
{
    return (rule->bf16_gate ? moebit_round_bf16(gate) : gate) * u;
}

/* g * sigmoid(alpha g) */
MOEBIT_INLINE float moebit_swish(const moebit_activation_rule *rule, float g, float alpha)
{
    if (moebit_form_has(rule->form, MOEBIT_FOLDS_ALPHA) && rule->sigmoid == MOEBIT_SIGMOID_EX2_RCP)
        return moebit_rcp_approx(1 + moebit_ex2_approx(g * -(alpha * MOEBIT_LOG2_E))) * g;
    if (moebit_divides_gate(rule))
        return moebit_over_logistic(rule->sigmoid, g, g * alpha);
    return g * moebit_logistic(rule->sigmoid, g * alpha);
}

MOEBIT_INLINE bool moebit_divides_by_cap(const moebit_activation_rule *rule)
{
    return moebit_form_has(rule->form, MOEBIT_DIVIDES_BY_CAP);
}

/* tanh(x / cap); most kernels multiply by a rounded reciprocal. */
MOEBIT_INLINE float moebit_capped_tanh(const moebit_activation_rule *rule, float x, float cap)
{
    return moebit_rule_tanh(rule, moebit_divides_by_cap(rule) ? x / cap : x * (1 / cap));
}

MOEBIT_INLINE float moebit_gelu_tanh(const moebit_activation_rule *rule, float g)
{
    const float root = 0.7978845608028654f, cubic = 0.044715f;
    if (rule->form == MOEBIT_ACTIVATION_FORM_CUTLASS)
        return 0.5f * fmaf(g, moebit_rule_tanh(rule, g * fmaf((root * cubic) * g, g, root)), g);
    const float square = (cubic * g) * g;
    const float sum =
        rule->form == MOEBIT_ACTIVATION_FORM_SWAP_AB ? fmaf(square, g, g) : g + square * g;
    return (0.5f * g) * (1 + moebit_rule_tanh(rule, root * sum));
}

MOEBIT_INLINE float moebit_situ(const moebit_activation_rule *rule,
                                const moebit_activation_constants *constants, float g, float u)
{
    const float capped = moebit_capped_tanh(rule, g, constants->situ_beta);
    const float sigmoid = moebit_logistic(rule->sigmoid, g);
    const float gate = rule->form == MOEBIT_ACTIVATION_FORM_CUTLASS
                           ? (capped * sigmoid) * constants->situ_beta
                           : (constants->situ_beta * capped) * sigmoid;
    const float cap = constants->situ_linear_beta;
    return moebit_gate_times(rule, gate, cap != 0 ? cap * moebit_capped_tanh(rule, u, cap) : u);
}

MOEBIT_INLINE bool moebit_adds_beta(const moebit_activation_rule *rule)
{
    return moebit_activation_has(rule->kind, MOEBIT_READS_ALPHA_BETA) ||
           (moebit_activation_has(rule->kind, MOEBIT_IS_SWIGLU) &&
            moebit_form_has(rule->form, MOEBIT_ALWAYS_ADDS_BETA));
}

/* `u` has its beta and its scale, and `plain_u` has neither. */
MOEBIT_INLINE float moebit_swiglu(const moebit_activation_rule *rule,
                                  const moebit_activation_constants *constants, float g, float u,
                                  float plain_u)
{
    if (rule->form == MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE && !rule->bf16_gate)
        return (u * g) * moebit_logistic(rule->sigmoid, g * constants->alpha);
    if (rule->form == MOEBIT_ACTIVATION_FORM_TORCH && moebit_adds_beta(rule)) {
        const float z = moebit_round_bf16(g * constants->alpha);
        return moebit_gate_times(rule, g * moebit_round_bf16(moebit_logistic(rule->sigmoid, z)),
                                 moebit_round_bf16(u));
    }
    if (rule->form == MOEBIT_ACTIVATION_FORM_VLLM_OAI && !rule->bf16_gate)
        return moebit_over_logistic(rule->sigmoid, u * g, g * constants->alpha);
    const float gate = moebit_swish(rule, g, constants->alpha);
    if (rule->form != MOEBIT_ACTIVATION_FORM_TRITON || !moebit_adds_beta(rule))
        return moebit_gate_times(rule, gate, u);
    return rule->bf16_gate ? moebit_gate_times(rule, gate, moebit_round_bf16(u))
                           : fmaf(gate, plain_u, gate * constants->beta) * constants->up_scale;
}

MOEBIT_INLINE bool moebit_is_trtllm_glu(const moebit_activation_rule *rule)
{
    return rule->form == MOEBIT_ACTIVATION_FORM_TRTLLM &&
           (moebit_activation_has(rule->kind, MOEBIT_IS_SWIGLU) ||
            rule->kind == MOEBIT_ACTIVATION_GELU_TANH);
}

MOEBIT_INLINE bool moebit_sigmoid_is_ex2(moebit_sigmoid sigmoid)
{
    return sigmoid == MOEBIT_SIGMOID_EX2_RCP || sigmoid == MOEBIT_SIGMOID_EX2_DIV;
}

/* TRT-LLM-gen gives the gate's scale to the exponent and to up, and never to g itself. */
MOEBIT_INLINE float moebit_trtllm_glu(const moebit_activation_rule *rule,
                                      const moebit_activation_constants *constants, float g,
                                      float u)
{
    const float scale = constants->gate_scale, alpha = constants->alpha;
    g = g < -FLT_MAX ? -FLT_MAX : g;
    const float z = g * moebit_mul_ftz(alpha, scale);
    float factor;
    if (rule->kind == MOEBIT_ACTIVATION_GELU_TANH)
        factor =
            0.5f *
            (moebit_rule_tanh(rule, fmaf(z, z * (z * 0.044715f), z) * 0.7978845608028654f) + 1);
    else if (moebit_sigmoid_is_ex2(rule->sigmoid))
        factor = moebit_rcp_approx(
            1 + moebit_ex2_approx(g * -moebit_mul_ftz(alpha * MOEBIT_LOG2_E, scale)));
    else
        factor = moebit_logistic(rule->sigmoid, z);
    return moebit_gate_times(rule, g * factor,
                             fmaf(u, scale, moebit_mul_ftz(constants->beta, scale))) *
           constants->up_scale;
}

/* Without a gate the one input is `g`. */
MOEBIT_INLINE float moebit_activate(const moebit_activation_rule *rule,
                                    const moebit_activation_constants *constants, float g, float u)
{
    const bool clamps_later = moebit_activation_has(rule->kind, MOEBIT_CLAMPS_AFTER);
    g = clamps_later ? g : moebit_clamp_above(rule, g, constants->gate_limit);
    const float plain_u = moebit_clamp(rule, u, constants->up_limit);
    if (moebit_is_trtllm_glu(rule))
        return moebit_trtllm_glu(rule, constants, g, plain_u);
    g *= constants->gate_scale;
    u = (moebit_adds_beta(rule) ? plain_u + constants->beta : plain_u) * constants->up_scale;
    u = moebit_is_gated(rule->kind) ? u : 1;

    float h = NAN;
    switch (rule->kind) {
    case MOEBIT_ACTIVATION_SWIGLU_STEP:
        h = moebit_gate_times(
            rule, moebit_clamp_above(rule, moebit_swish(rule, g, 1), constants->gate_limit), u);
        break;
    case MOEBIT_ACTIVATION_GELU:
    case MOEBIT_ACTIVATION_GELU_NO_MUL:
        h = moebit_gate_times(rule, (0.5f * g) * (1 + moebit_erf(g * 0x1.6a09e6p-1f)), u);
        break;
    case MOEBIT_ACTIVATION_GELU_TANH_NO_MUL:
    case MOEBIT_ACTIVATION_GELU_TANH: {

        h = moebit_gate_times(rule, moebit_gelu_tanh(rule, g), u);
        break;
    }
    case MOEBIT_ACTIVATION_RELU2:
        h = -moebit_clamp_above(rule, -g, 0);
        h *= h;
        break;
    case MOEBIT_ACTIVATION_CLAMPED_RELU2:
        h = moebit_capped_tanh(rule, -moebit_clamp_above(rule, -g, 0), constants->gate_limit) *
            constants->gate_limit;
        h *= h;
        break;
    case MOEBIT_ACTIVATION_SILU_NO_MUL:
        h = moebit_gate_times(rule, moebit_swish(rule, g, 1), u);
        break;
    case MOEBIT_ACTIVATION_IDENTITY:
        h = g;
        break;
    case MOEBIT_ACTIVATION_SITU:
        h = moebit_situ(rule, constants, g, u);
        break;
    case MOEBIT_ACTIVATION_SILU:
    case MOEBIT_ACTIVATION_SWIGLU_OAI:
        h = moebit_swiglu(rule, constants, g, u, plain_u);
    }
    return h * constants->out_scale;
}

#endif
