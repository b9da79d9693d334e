/* common/numerics/activation.h, a vector at a time. */
#ifndef MOEBIT_CPU_ACTIVATION_H
#define MOEBIT_CPU_ACTIVATION_H

#include "cpu/kernels/functions.h"

#include "common/numerics/activation.h"

/* Whether there is vector code for all of the rule. Any other runs the scalar function. */
static inline bool v_can_activate(const moebit_activation_rule *rule)
{
    const unsigned kinds = 1u << MOEBIT_ACTIVATION_SILU | 1u << MOEBIT_ACTIVATION_SWIGLU_OAI |
                           1u << MOEBIT_ACTIVATION_SWIGLU_STEP | 1u << MOEBIT_ACTIVATION_GELU |
                           1u << MOEBIT_ACTIVATION_GELU_TANH | 1u << MOEBIT_ACTIVATION_RELU2 |
                           1u << MOEBIT_ACTIVATION_SITU | 1u << MOEBIT_ACTIVATION_SILU_NO_MUL |
                           1u << MOEBIT_ACTIVATION_GELU_NO_MUL |
                           1u << MOEBIT_ACTIVATION_GELU_TANH_NO_MUL |
                           1u << MOEBIT_ACTIVATION_CLAMPED_RELU2 | 1u << MOEBIT_ACTIVATION_IDENTITY;
    const unsigned forms =
        1u << MOEBIT_ACTIVATION_FORM_PLAIN | 1u << MOEBIT_ACTIVATION_FORM_CUTEDSL |
        1u << MOEBIT_ACTIVATION_FORM_CUTLASS | 1u << MOEBIT_ACTIVATION_FORM_DEEPGEMM |
        1u << MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE | 1u << MOEBIT_ACTIVATION_FORM_TRTLLM |
        1u << MOEBIT_ACTIVATION_FORM_VLLM | 1u << MOEBIT_ACTIVATION_FORM_VLLM_OAI |
        1u << MOEBIT_ACTIVATION_FORM_TRITON | 1u << MOEBIT_ACTIVATION_FORM_TORCH |
        1u << MOEBIT_ACTIVATION_FORM_SWAP_AB;
    const unsigned sigmoids = 1u << MOEBIT_SIGMOID_EXACT | 1u << MOEBIT_SIGMOID_EX2_RCP |
                              1u << MOEBIT_SIGMOID_EX2_DIV | 1u << MOEBIT_SIGMOID_TANH_APPROX |
                              1u << MOEBIT_SIGMOID_EXPF | 1u << MOEBIT_SIGMOID_POLYNOMIAL;
    const unsigned tanhs =
        1u << MOEBIT_TANH_EXACT | 1u << MOEBIT_TANH_SIGMOID | 1u << MOEBIT_TANH_APPROX;
    return (kinds >> rule->kind) & (forms >> rule->form) & (sigmoids >> rule->sigmoid) &
           (tanhs >> rule->tanh) & 1;
}

static inline vfloat v_logistic(moebit_sigmoid sigmoid, vfloat z)
{
    if (sigmoid == MOEBIT_SIGMOID_EXACT)
        return 1 / (1 + v_exp(-z));
    if (sigmoid == MOEBIT_SIGMOID_EXPF)
        return 1 / (1 + v_cuda_expf(-z));
    if (sigmoid == MOEBIT_SIGMOID_POLYNOMIAL)
        return 1 / (1 + v_polynomial_exp(-z));
    if (sigmoid == MOEBIT_SIGMOID_TANH_APPROX) /* halving loses only what the sum would */
        return v_mul_add(v_tanh_approx(0.5f * z), v_all(0.5f), v_all(0.5f));
    return v_rcp_approx(1 + v_exp_approx(-z));
}

static inline vfloat v_over_logistic(moebit_sigmoid sigmoid, vfloat x, vfloat z)
{
    switch (sigmoid) {
    case MOEBIT_SIGMOID_EXACT:
        return x / (1 + v_exp(-z));
    case MOEBIT_SIGMOID_EXPF:
        return x / (1 + v_cuda_expf(-z));
    case MOEBIT_SIGMOID_POLYNOMIAL:
        return x / (1 + v_polynomial_exp(-z));
    case MOEBIT_SIGMOID_EX2_DIV:
        return v_div_full(x, 1 + v_exp_approx(-z));
    case MOEBIT_SIGMOID_EX2_RCP:
    case MOEBIT_SIGMOID_TANH_APPROX:
        break;
    }
    return x * v_logistic(sigmoid, z);
}

INLINE vfloat v_gate_times(const moebit_activation_rule *rule, vfloat gate, vfloat u)
{
    return (rule->bf16_gate ? v_round_bf16(gate) : gate) * u;
}

static inline vfloat v_rule_tanh(const moebit_activation_rule *rule, vfloat z)
{
    if (rule->tanh == MOEBIT_TANH_SIGMOID)
        return 2 * v_logistic(rule->sigmoid, 2 * z) - 1;
    return rule->tanh == MOEBIT_TANH_EXACT ? v_tanh_exact(z) : v_tanh_approx(z);
}

INLINE vfloat v_clamp_above(const moebit_activation_rule *rule, vfloat x, float limit)
{
    limit = moebit_clamp_limit(rule, limit);
    const vfloat clamped = v_min(v_all(limit), x);
    if (moebit_clamp_drops_nan(rule, limit))
        return v_select(v_is_nan(x), v_all(limit), clamped);
    return clamped;
}

INLINE vfloat v_clamp(const moebit_activation_rule *rule, vfloat x, float limit)
{
    if (moebit_form_has(rule->form, MOEBIT_CLAMPS_BELOW_FIRST))
        return v_clamp_above(rule, -v_clamp_above(rule, -x, limit), limit);
    return v_max(v_all(-moebit_clamp_limit(rule, limit)), v_clamp_above(rule, x, limit));
}

INLINE vfloat v_swish(const moebit_activation_rule *rule, vfloat g, float alpha)
{
    if (moebit_form_has(rule->form, MOEBIT_FOLDS_ALPHA) && rule->sigmoid == MOEBIT_SIGMOID_EX2_RCP)
        return v_rcp_approx(1 + v_ex2_approx(g * -(alpha * MOEBIT_LOG2_E))) * g;
    if (moebit_divides_gate(rule))
        return v_over_logistic(rule->sigmoid, g, g * alpha);
    return g * v_logistic(rule->sigmoid, g * alpha);
}

INLINE vfloat v_capped_tanh(const moebit_activation_rule *rule, vfloat x, float cap)
{
    return v_rule_tanh(rule, moebit_divides_by_cap(rule) ? x / cap : x * (1 / cap));
}

INLINE vfloat v_gelu_tanh(const moebit_activation_rule *rule, vfloat g)
{
    const float root = 0.7978845608028654f, cubic = 0.044715f;
    if (rule->form == MOEBIT_ACTIVATION_FORM_CUTLASS)
        return 0.5f * v_fma(g, v_rule_tanh(rule, g * v_fma((root * cubic) * g, g, v_all(root))), g);
    const vfloat square = (cubic * g) * g;
    const vfloat sum =
        rule->form == MOEBIT_ACTIVATION_FORM_SWAP_AB ? v_fma(square, g, g) : g + square * g;
    return (0.5f * g) * (1 + v_rule_tanh(rule, root * sum));
}

INLINE vfloat v_situ(const moebit_activation_rule *rule,
                     const moebit_activation_constants *constants, vfloat g, vfloat u)
{
    const vfloat capped = v_capped_tanh(rule, g, constants->situ_beta);
    const vfloat sigmoid = v_logistic(rule->sigmoid, g);
    const vfloat gate = rule->form == MOEBIT_ACTIVATION_FORM_CUTLASS
                            ? (capped * sigmoid) * constants->situ_beta
                            : (constants->situ_beta * capped) * sigmoid;
    const float cap = constants->situ_linear_beta;
    return v_gate_times(rule, gate, cap != 0 ? cap * v_capped_tanh(rule, u, cap) : u);
}

INLINE vfloat v_swiglu(const moebit_activation_rule *rule,
                       const moebit_activation_constants *constants, vfloat g, vfloat u,
                       vfloat plain_u)
{
    if (rule->form == MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE && !rule->bf16_gate)
        return (u * g) * v_logistic(rule->sigmoid, g * constants->alpha);
    if (rule->form == MOEBIT_ACTIVATION_FORM_TORCH && moebit_adds_beta(rule)) {
        const vfloat z = v_round_bf16(g * constants->alpha);
        return v_gate_times(rule, g * v_round_bf16(v_logistic(rule->sigmoid, z)), v_round_bf16(u));
    }
    if (rule->form == MOEBIT_ACTIVATION_FORM_VLLM_OAI && !rule->bf16_gate)
        return v_over_logistic(rule->sigmoid, u * g, g * constants->alpha);
    const vfloat gate = v_swish(rule, g, constants->alpha);
    if (rule->form != MOEBIT_ACTIVATION_FORM_TRITON || !moebit_adds_beta(rule))
        return v_gate_times(rule, gate, u);
    return rule->bf16_gate ? v_gate_times(rule, gate, v_round_bf16(u))
                           : v_fma(gate, plain_u, gate * constants->beta) * constants->up_scale;
}

INLINE vfloat v_trtllm_glu(const moebit_activation_rule *rule,
                           const moebit_activation_constants *constants, vfloat g, vfloat u)
{
    const float scale = constants->gate_scale, alpha = constants->alpha;
    g = v_max(v_all(-FLT_MAX), g);
    const vfloat z = g * moebit_mul_ftz(alpha, scale);
    vfloat factor;
    if (rule->kind == MOEBIT_ACTIVATION_GELU_TANH)
        factor =
            0.5f * (v_rule_tanh(rule, v_fma(z, z * (z * 0.044715f), z) * 0.7978845608028654f) + 1);
    else if (moebit_sigmoid_is_ex2(rule->sigmoid))
        factor = v_rcp_approx(1 + v_ex2_approx(g * -moebit_mul_ftz(alpha * MOEBIT_LOG2_E, scale)));
    else
        factor = v_logistic(rule->sigmoid, z);
    return v_gate_times(rule, g * factor,
                        v_fma(u, v_all(scale), v_all(moebit_mul_ftz(constants->beta, scale)))) *
           constants->up_scale;
}

INLINE vfloat v_gated(const moebit_activation_rule *rule,
                      const moebit_activation_constants *constants, vfloat g, vfloat u,
                      vfloat plain_u)
{
    if (rule->kind == MOEBIT_ACTIVATION_SWIGLU_STEP)
        return v_gate_times(rule, v_clamp_above(rule, v_swish(rule, g, 1), constants->gate_limit),
                            u);
    if (rule->kind == MOEBIT_ACTIVATION_GELU || rule->kind == MOEBIT_ACTIVATION_GELU_NO_MUL)
        return v_gate_times(rule, (0.5f * g) * (1 + v_erf(g * 0x1.6a09e6p-1f)), u);
    if (rule->kind == MOEBIT_ACTIVATION_GELU_TANH ||
        rule->kind == MOEBIT_ACTIVATION_GELU_TANH_NO_MUL) {

        return v_gate_times(rule, v_gelu_tanh(rule, g), u);
    }
    if (rule->kind == MOEBIT_ACTIVATION_RELU2) {
        const vfloat negated = v_clamp_above(rule, -g, 0);
        return negated * negated;
    }
    if (rule->kind == MOEBIT_ACTIVATION_CLAMPED_RELU2) {
        const float cap = constants->gate_limit;
        const vfloat capped = v_capped_tanh(rule, -v_clamp_above(rule, -g, 0), cap) * cap;
        return capped * capped;
    }
    if (rule->kind == MOEBIT_ACTIVATION_SILU_NO_MUL)
        return v_gate_times(rule, v_swish(rule, g, 1), u);
    if (rule->kind == MOEBIT_ACTIVATION_IDENTITY)
        return g;
    if (rule->kind == MOEBIT_ACTIVATION_SITU)
        return v_situ(rule, constants, g, u);
    if (rule->kind == MOEBIT_ACTIVATION_SILU || rule->kind == MOEBIT_ACTIVATION_SWIGLU_OAI)
        return v_swiglu(rule, constants, g, u, plain_u);
    return v_all(NAN); /* v_can_activate declines it */
}

INLINE vfloat v_activate(const moebit_activation_rule *rule,
                         const moebit_activation_constants *constants, vfloat g, vfloat u)
{
    if (!moebit_activation_has(rule->kind, MOEBIT_CLAMPS_AFTER))
        g = v_clamp_above(rule, g, constants->gate_limit);
    const vfloat plain_u = v_clamp(rule, u, constants->up_limit);
    if (moebit_is_trtllm_glu(rule))
        return v_trtllm_glu(rule, constants, g, plain_u);
    u = moebit_adds_beta(rule) ? plain_u + constants->beta : plain_u;
    u = moebit_is_gated(rule->kind) ? u * constants->up_scale : v_all(1);
    return v_gated(rule, constants, g * constants->gate_scale, u, plain_u) * constants->out_scale;
}

#endif
