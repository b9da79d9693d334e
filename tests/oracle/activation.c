/* The activations, in each kernel's order of operations. */
#include "tests/oracle/oracle.h"

#include <float.h>
#include <math.h>

/* As nvcc expands expf. */
static float cuda_expf(float x)
{
    float t = fminf(fmaxf(fmaf(x, float_of(0x3bbb989d), 0.5f), 0), 1);
    float n = (float)floor(252.0 * t) - 126;
    float f = fmaf(x, float_of(0x32a57060), fmaf(x, float_of(0x3fb8aa3b), -n));
    return oracle_function(MOEBIT_FUNCTION_EX2_APPROX, f) * exp2f(n);
}

static float polynomial_exp(float x)
{
    static const float series[] = {0.000198756915f,
                                   0.0013981999507f,
                                   0.0083334519073f,
                                   0.041665795894f,
                                   0.16666665459f,
                                   0.50000001201f,
                                   1,
                                   1};
    x = fmaxf(fminf(x, 88), -87);
    float k = nearbyintf(x * 1.4426950408889634f), r = (x + k * -0.693359375f) + k * 0.00021219444f;
    float p = series[0];
    for (int i = 1; i < COUNT(series); i++)
        p = p * r + series[i];
    return p * exp2f(k);
}

static float sigmoid(const moebit_numerics *n, float z)
{
    if (n->sigmoid == MOEBIT_SIGMOID_TANH_APPROX)
        return fmaf(oracle_function(MOEBIT_FUNCTION_TANH_APPROX, 0.5f * z), 0.5f, 0.5f);
    if (IS_ONE_OF(n->sigmoid, MOEBIT_SIGMOID_EX2_RCP, MOEBIT_SIGMOID_EX2_DIV))
        return rcp_approx(1 + exp_approx(-z));
    if (n->sigmoid == MOEBIT_SIGMOID_EXPF)
        return 1 / (1 + cuda_expf(-z));
    if (n->sigmoid == MOEBIT_SIGMOID_POLYNOMIAL)
        return 1 / (1 + polynomial_exp(-z));
    return 1 / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -z));
}

/* x / (1 + exp(-z)) */
static float divided(const moebit_numerics *n, float x, float z)
{
    if (IS_ONE_OF(n->sigmoid, 0, MOEBIT_SIGMOID_EXACT))
        return x / (1 + oracle_function(MOEBIT_FUNCTION_EXP, -z));
    if (n->sigmoid == MOEBIT_SIGMOID_EXPF)
        return x / (1 + cuda_expf(-z));
    if (n->sigmoid == MOEBIT_SIGMOID_POLYNOMIAL)
        return x / (1 + polynomial_exp(-z));
    float d = 1 + exp_approx(-z);
    if (n->sigmoid == MOEBIT_SIGMOID_EX2_DIV && d > 0x1p126f)
        return (x / 4) * rcp_approx(d / 4);
    return x * sigmoid(n, z);
}

static bool has_dividing_form(const moebit_numerics *n)
{
    return IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_VLLM,
                     MOEBIT_ACTIVATION_FORM_VLLM_OAI, MOEBIT_ACTIVATION_FORM_TRITON);
}

static float narrowed(const moebit_numerics *n, float gate)
{
    return n->gate_type == MOEBIT_PRECISION_BF16 ? round_to(&BF16, gate) : gate;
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
    if (has_dividing_form(n) || n->activation_form == MOEBIT_ACTIVATION_FORM_TORCH)
        return divided(n, g, g * alpha);
    if (!IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_CUTEDSL,
                   MOEBIT_ACTIVATION_FORM_SWAP_AB) ||
        n->sigmoid != MOEBIT_SIGMOID_EX2_RCP)
        return g * sigmoid(n, g * alpha);
    float k = -(alpha * float_of(0x3fb8aa3b));
    return rcp_approx(1 + oracle_function(MOEBIT_FUNCTION_EX2_APPROX, g * k)) * g;
}

static float swiglu(const moebit_numerics *n, float g, float u, float alpha)
{
    if (n->gate_type == MOEBIT_PRECISION_BF16)
        return narrowed(n, swish(n, g, alpha)) * u;
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_VLLM_OAI)
        return divided(n, u * g, g * alpha);
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE)
        return (u * g) * sigmoid(n, g * alpha);
    return swish(n, g, alpha) * u;
}

static float situ(const moebit_numerics *n, float g, float u, float b, float c)
{
    if (IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_CUTEDSL,
                  MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE, MOEBIT_ACTIVATION_FORM_SWAP_AB))
        return (c != 0 ? c * th(n, u * (1 / c)) : u) *
               narrowed(n, (b * th(n, g * (1 / b))) * sigmoid(n, g));
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTLASS)
        return narrowed(n, (th(n, g * (1 / b)) * sigmoid(n, g)) * b) *
               (c != 0 ? th(n, u * (1 / c)) * c : u);
    return narrowed(n, (b * th(n, g / b)) * sigmoid(n, g)) * (c != 0 ? c * th(n, u / c) : u);
}

static float at_most(const moebit_numerics *n, float x, float limit)
{
    bool drops_nan =
        (has_dividing_form(n) ||
         IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_CUTLASS,
                   MOEBIT_ACTIVATION_FORM_DEEPGEMM, MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE)) &&
        isfinite(limit);
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_TRTLLM)
        limit = fminf(limit, FLT_MAX);
    return isnan(x) && !drops_nan ? x : fminf(x, limit);
}

static float gelu_tanh(const moebit_numerics *n, float g)
{
    const float k0 = 0.7978845608028654f, k1 = 0.044715f;
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_CUTLASS)
        return fmaf(g, th(n, fmaf(k0 * k1 * g, g, k0) * g), g) / 2;
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_SWAP_AB)
        return (0.5f * g) * (1 + th(n, k0 * fmaf(k1 * g * g, g, g)));
    return (0.5f * g) * (1 + th(n, k0 * (g + ((k1 * g) * g) * g)));
}

static float clamped_relu2(const moebit_numerics *n, float g, float c)
{
    bool divides = !IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_SWAP_AB,
                              MOEBIT_ACTIVATION_FORM_CUTEDSL, MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE,
                              MOEBIT_ACTIVATION_FORM_CUTLASS);
    float r = -at_most(n, -g, 0), t = c * th(n, divides ? r / c : r * (1 / c));
    return t * t;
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

/* TRT-LLM-gen's gated epilogue, on clamped sums. */
static float trtllm_glu(const moebit_numerics *n, bool gelu, float x1, float x0, float alpha,
                        float beta, float scale_gate)
{
    x1 = x1 == -INFINITY ? -FLT_MAX : x1;
    float z = x1 * flushed(alpha * flushed(scale_gate)), act = sigmoid(n, z);
    float fused = flushed(alpha * float_of(0x3fb8aa3b) * flushed(scale_gate));
    if (gelu)
        act = 0.5f * (th(n, fmaf(z, z * (z * 0.044715f), z) * 0.79788456f) + 1);
    else if (IS_ONE_OF(n->sigmoid, MOEBIT_SIGMOID_EX2_RCP, MOEBIT_SIGMOID_EX2_DIV))
        act = rcp_approx(1 + oracle_function(MOEBIT_FUNCTION_EX2_APPROX, -(x1 * fused)));
    return fmaf(x0, scale_gate, flushed(flushed(beta) * flushed(scale_gate))) *
           narrowed(n, x1 * act);
}

/* With raw scales, h / a2 = scale_c * (x0 + beta') * swish(x1 * scale_gate). Where h is not linear
 * in up, both branches are scaled before the activation and scale_c multiplies its result. */
float oracle_activation(const moebit_numerics *numerics, const moebit_weights_args *weights,
                        int expert, const oracle_scales *scales, float gate, float up)
{
    const moebit_numerics *n = numerics;
    float limit = value_for(weights->swiglu_limit, expert);
    if (IS_ONE_OF(n->activation_form, MOEBIT_ACTIVATION_FORM_DEEPGEMM,
                  MOEBIT_ACTIVATION_FORM_TORCH) ||
        (n->activation_form == MOEBIT_ACTIVATION_FORM_TRITON &&
         n->gate_type == MOEBIT_PRECISION_BF16))
        limit = round_to(&BF16, limit);
    float scale_gate = scales->raw ? scales->gate : 1, scale_up = scales->raw ? scales->up : 1;
    float scale_c = scales->raw && !scales->deferred ? scales->output : 1;
    float g = gate * scale_gate;
    float clamped_g = at_most(n, gate, oracle_folded(scales, limit, scales->gate)) * scale_gate;
    float clamped_u = clamped(n, up, oracle_folded(scales, limit, scales->up));
    float beta = oracle_folded(scales, value_for(weights->swiglu_beta, expert), scales->up);
    float alpha = value_for(weights->swiglu_alpha, expert);
    bool oai = weights->activation == MOEBIT_ACTIVATION_SWIGLU_OAI;
    bool gelu = weights->activation == MOEBIT_ACTIVATION_GELU_TANH;
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_TRTLLM) {
        gate = at_most(n, gate, INFINITY), up = clamped(n, up, INFINITY);
        if (oai || gelu || weights->activation == MOEBIT_ACTIVATION_SILU)
            return scale_c *
                   trtllm_glu(n, gelu,
                              gelu ? gate
                                   : at_most(n, gate, oracle_folded(scales, limit, scales->gate)),
                              gelu ? up : clamped_u, oai ? alpha : 1, oai ? beta : 0, scale_gate);
        g = weights->activation == MOEBIT_ACTIVATION_SWIGLU_STEP ? g : gate * scale_gate;
    }
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_TORCH && oai) {
        float s = round_to(&BF16, sigmoid(n, round_to(&BF16, clamped_g * alpha)));
        return round_to(&BF16, scale_c * (clamped_u + beta)) * narrowed(n, clamped_g * s);
    }
    if (n->activation_form == MOEBIT_ACTIVATION_FORM_TRITON && oai) {
        float s = swish(n, clamped_g, alpha);
        return n->gate_type == MOEBIT_PRECISION_BF16
                   ? narrowed(n, s) * narrowed(n, scale_c * (clamped_u + beta))
                   : scale_c * fmaf(s, clamped_u, s * beta);
    }
    switch (weights->activation) {
    case MOEBIT_ACTIVATION_SILU:
        return swiglu(n, clamped_g, scale_c * clamped_u, 1);
    case MOEBIT_ACTIVATION_SWIGLU_OAI:
        return swiglu(n, clamped_g, scale_c * (clamped_u + beta), alpha);
    case MOEBIT_ACTIVATION_SWIGLU_STEP:
        return narrowed(n,
                        at_most(n, swish(n, g, 1), scales->divided ? limit * scale_gate : limit)) *
               (scale_c * clamped_u);
    case MOEBIT_ACTIVATION_GELU:
        return narrowed(n,
                        (0.5f * g) * (1 + oracle_function(MOEBIT_FUNCTION_ERF, g * sqrtf(0.5f)))) *
               (scale_c * up);
    case MOEBIT_ACTIVATION_GELU_TANH:
        return (scale_c * up) * narrowed(n, gelu_tanh(n, g));
    case MOEBIT_ACTIVATION_RELU2:
        g = at_most(n, -g, 0);
        return scale_c * (g * g);
    case MOEBIT_ACTIVATION_SILU_NO_MUL:
        return scale_c * narrowed(n, swish(n, g, 1));
    case MOEBIT_ACTIVATION_GELU_NO_MUL:
        return scale_c * narrowed(n, (0.5f * g) * (1 + oracle_function(MOEBIT_FUNCTION_ERF,
                                                                       g * sqrtf(0.5f))));
    case MOEBIT_ACTIVATION_GELU_TANH_NO_MUL:
        return scale_c * narrowed(n, gelu_tanh(n, g));
    case MOEBIT_ACTIVATION_CLAMPED_RELU2:
        return scale_c * clamped_relu2(n, g,
                                       value_for(weights->swiglu_limit, expert) *
                                           (scales->divided ? scale_gate : 1));
    case MOEBIT_ACTIVATION_IDENTITY:
        return scale_c * g;
    case MOEBIT_ACTIVATION_SITU:
        return scale_c * situ(n, clamped_g, clamped_u * scale_up,
                              value_for(weights->situ_beta, expert),
                              value_for(weights->situ_linear_beta, expert));
    }
    oracle_unknown("activation", (int)weights->activation);
}
