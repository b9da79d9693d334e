/* The activation rules that are compiled with every choice known. Any other gives the same bits
 * from the same code, at about three times the instructions. */
#ifndef MOEBIT_CUDA_RULES_CUH
#define MOEBIT_CUDA_RULES_CUH

#include "common/numerics/activation.h"
#include "cuda/cuda.cuh"

/* X(activation, form, sigmoid, tanh, bf16_gate). These are in the experts kernel too: the
 * activations under `hopper`, and SiLU and gpt-oss's in the kernels that serve on Hopper. */
#define MOEBIT_FUSED_RULES(X)                             \
    X(SILU, CUTEDSL, EX2_RCP, SIGMOID, false)             \
    X(SWIGLU_OAI, CUTEDSL, EX2_RCP, SIGMOID, false)       \
    X(SWIGLU_STEP, CUTEDSL, EX2_RCP, SIGMOID, false)      \
    X(GELU, CUTEDSL, EX2_RCP, SIGMOID, false)             \
    X(GELU_TANH, CUTEDSL, EX2_RCP, SIGMOID, false)        \
    X(SITU, CUTEDSL, EX2_RCP, SIGMOID, false)             \
    X(RELU2, CUTEDSL, EX2_RCP, SIGMOID, false)            \
    X(CLAMPED_RELU2, CUTEDSL, EX2_RCP, SIGMOID, false)    \
    X(IDENTITY, CUTEDSL, EX2_RCP, SIGMOID, false)         \
    X(SILU_NO_MUL, CUTEDSL, EX2_RCP, SIGMOID, false)      \
    X(GELU_NO_MUL, CUTEDSL, EX2_RCP, SIGMOID, false)      \
    X(GELU_TANH_NO_MUL, CUTEDSL, EX2_RCP, SIGMOID, false) \
    X(SILU, PLAIN, EXPF, EXACT, false)                    \
    X(SILU, CUTLASS, EX2_RCP, SIGMOID, false)             \
    X(SILU, VLLM, EXPF, EXACT, true)                      \
    X(SILU, TRITON, EX2_DIV, EXACT, true)                 \
    X(SILU, TRITON, EX2_DIV, EXACT, false)                \
    X(SWIGLU_OAI, VLLM_OAI, EXPF, EXACT, false)           \
    X(SWIGLU_OAI, TRITON, EX2_DIV, EXACT, false)

#define MOEBIT_OTHER_RULES(X)                 \
    X(SILU, PLAIN, EXACT, EXACT, false)       \
    X(SILU, SWAP_AB, EX2_RCP, SIGMOID, false) \
    X(SILU, TRTLLM, EX2_DIV, SIGMOID, false)  \
    X(SWIGLU_OAI, TRTLLM, EX2_DIV, SIGMOID, false)

namespace moebit
{

#define MOEBIT_RULE(kind, form, sigmoid, tanh, bf16_gate)                           \
    moebit_activation_rule{MOEBIT_ACTIVATION_##kind, MOEBIT_ACTIVATION_FORM_##form, \
                           MOEBIT_SIGMOID_##sigmoid, MOEBIT_TANH_##tanh, bf16_gate},

constexpr moebit_activation_rule known_rules[] = {MOEBIT_FUSED_RULES(MOEBIT_RULE)
                                                      MOEBIT_OTHER_RULES(MOEBIT_RULE)};
constexpr moebit_activation_rule fused_rules[] = {MOEBIT_FUSED_RULES(MOEBIT_RULE)};
constexpr int fused_rule_count = sizeof fused_rules / sizeof *fused_rules;
constexpr int plain_rule = 0, oai_rule = 1;
constexpr int known_rule_count = sizeof known_rules / sizeof *known_rules;

/* known_rule_count for any other. */
inline int index_of(const moebit_activation_rule &rule)
{
    int index = 0;
    for (const moebit_activation_rule &known : known_rules) {
        if (known.kind == rule.kind && known.form == rule.form && known.sigmoid == rule.sigmoid &&
            known.tanh == rule.tanh && known.bf16_gate == rule.bf16_gate)
            break;
        index++;
    }
    return index;
}

/* One after the other: the values go round, to stay in registers. */
__device__ __forceinline__ float4 activate_in_turn(moebit_activation_rule rule,
                                                   moebit_activation_constants constants,
                                                   float4 gate, float4 up)
{
#pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
        gate = {gate.y, gate.z, gate.w, moebit_activate(&rule, &constants, gate.x, up.x)};
        up = {up.y, up.z, up.w, 0};
    }
    return gate;
}

/* Not a lambda, which the compiler would leave a call, with the rule unknown inside. */
template <int index>
__device__ __forceinline__ float activate_known(const moebit_activation_constants &constants,
                                                float gate, float up)
{
    constexpr moebit_activation_rule rule = known_rules[index];
    return moebit_activate(&rule, &constants, gate, up);
}

/* Under one of the first `rules` known rules. It is a call so that a kernel has their code once. */
template <int rules>
static __device__ __noinline__ float4 activate_four(int index,
                                                    moebit_activation_constants constants,
                                                    float4 gate, float4 up)
{
    with_known_index<0, rules>(index, [&](auto known) {
        constexpr int i = decltype(known)::value;
        gate = {
            activate_known<i>(constants, gate.x, up.x), activate_known<i>(constants, gate.y, up.y),
            activate_known<i>(constants, gate.z, up.z), activate_known<i>(constants, gate.w, up.w)};
    });
    return gate;
}

} // namespace moebit

#endif
