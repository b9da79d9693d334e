/* The activations, in each kernel's order of operations. */
#include "tests/oracle/oracle.h"

#include <math.h>

static float sigmoid(const moebit_numerics *n, float z)
{
    if (n->sigmoid == MOEBIT_SIGMOID_TANH_APPROX)
        return fmaf(oracle_function(MOEBIT_FUNCTION_TANH_APPROX, 0.5f * z), 0.5f, 0.5f);
    if (IS_ONE_OF(n->sigmoid, MOEBIT_SIGMOID_EX2_RCP, MOEBIT_SIGMOID_EX2_DIV))
        return rcp_approx(1 + exp_approx(-z));
    return 1 / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -z));
}

static float th(const moebit_numerics *n, float z)
{
    if (n->tanh == MOEBIT_TANH_SIGMOID)
        return 2 * sigmoid(n, 2 * z) - 1;
    return oracle_function(
        n->tanh == MOEBIT_TANH_APPROX ? MOEBIT_FUNCTION_TANH_APPROX : MOEBIT_FUNCTION_TANH, z);
}

static float swish(const moebit_numerics *n, float g, float alpha)
{
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_DEEPGEMM &&
        IS_ONE_OF(n->sigmoid, 0, MOEBIT_SIGMOID_EXACT))
        return g / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -g * alpha));
    if (n->activation_form != MOEBIT_ACTIVATION_FORM_CUTEDSL ||
        n->sigmoid != MOEBIT_SIGMOID_EX2_RCP)
        return g * sigmoid(n, g * alpha);
    float k = -(alpha * float_of(0x3fb8aa3b));
    return rcp_approx(1 + oracle_function(MOEBIT_FUNCTION_EX2_APPROX, g * k)) * g;
}

static float swiglu(const moebit_numerics *n, float g, float u, float alpha)
{
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE)
        return (u * g) * sigmoid(n, g * alpha);
    return swish(n, g, alpha) * u;
}

static float situ(const moebit_numerics *n, float g, float u, float b, float c)
{
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTEDSL ||
        n->activation_form == MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE)
        return (c != 0 ? c * th(n, u * (1 / c)) : u) * ((b * th(n, g * (1 / b))) * sigmoid(n, g));
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTLASS)
        return ((th(n, g * (1 / b)) * sigmoid(n, g)) * b) * (c != 0 ? th(n, u * (1 / c)) * c : u);
    return ((b * th(n, g / b)) * sigmoid(n, g)) * (c != 0 ? c * th(n, u / c) : u);
}

static float at_most(const moebit_numerics *n, float x, float limit)
{
    bool drops_nan =
        IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_CUTLASS,
                  MOEBIT_ACTIVATION_FORM_DEEPGEMM, MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE) &&
        isfinite(limit);
    return isnan(x) && !drops_nan ? x : fminf(x, limit);
}

static float value_for(moebit_parameter parameter, int expert)
{
    return parameter.per_expert.dtype ? get(parameter.per_expert, 0, expert) : parameter.value;
}

static float clamped(const moebit_numerics *n, float x, float limit)
{
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_DEEPGEMM && isfinite(limit))
        return fminf(fmaxf(x, -limit), limit);
    return -at_most(n, -at_most(n, x, limit), limit);
}

/* With raw scales, h / a2 = scale_c * (x0 + beta') * swish(x1 * scale_gate). Where h is not linear
 * in up, both branches are scaled before the activation and scale_c multiplies its result. */
float oracle_activation(const moebit_numerics *numerics, const moebit_weights_args *weights,
                        int expert, const oracle_scales *scales, float gate, float up)
{
    const moebit_numerics *n = numerics;
    float limit = value_for(weights->swiglu_limit, expert);
    limit = n->activation_form == MOEBIT_ACTIVATION_FORM_DEEPGEMM ? round_to(&BF16, limit) : limit;
    float scale_gate = scales->raw ? scales->gate : 1, scale_up = scales->raw ? scales->up : 1;
    float scale_c = scales->raw ? scales->output : 1;
    float g = gate * scale_gate;
    float clamped_g = at_most(n, gate, oracle_folded(scales, limit, scales->gate)) * scale_gate;
    float clamped_u = clamped(n, up, oracle_folded(scales, limit, scales->up));
    float beta = oracle_folded(scales, value_for(weights->swiglu_beta, expert), scales->up);
    switch (weights->activation) {
    case MOEBIT_ACTIVATION_SILU:
        return swiglu(n, clamped_g, scale_c * clamped_u, 1);
    case MOEBIT_ACTIVATION_SWIGLU_OAI:
        return swiglu(n, clamped_g, scale_c * (clamped_u + beta),
                      value_for(weights->swiglu_alpha, expert));
    case MOEBIT_ACTIVATION_SWIGLU_STEP:
        return at_most(n, swish(n, g, 1), scales->divided ? limit * scale_gate : limit) *
               (scale_c * clamped_u);
    case MOEBIT_ACTIVATION_GELU:
        return ((0.5f * g) * (1 + oracle_function(MOEBIT_FUNCTION_ERF, g * sqrtf(0.5f)))) *
               (scale_c * up);
    case MOEBIT_ACTIVATION_GELU_TANH:
        return (scale_c * up) *
               ((0.5f * g) * (1 + th(n, 0.7978845608028654f * (g + ((0.044715f * g) * g) * g))));
    case MOEBIT_ACTIVATION_RELU2:
        g = at_most(n, -g, 0);
        return scale_c * (g * g);
    case MOEBIT_ACTIVATION_SITU:
        return scale_c * situ(n, clamped_g, clamped_u * scale_up,
                              value_for(weights->situ_beta, expert),
                              value_for(weights->situ_linear_beta, expert));
    }
    oracle_unknown("activation", (int)weights->activation);
}
