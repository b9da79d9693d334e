/* The presets, each in one block. docs/numerics.md gives the evidence for their choices. */
#include "common/options/presets.h"

#define RULES(...)                                      \
    .rules = (const moebit_preset_rule[]){__VA_ARGS__}, \
    .rule_count = sizeof((const moebit_preset_rule[]){__VA_ARGS__}) / sizeof(moebit_preset_rule)
#define ALWAYS(...)                \
    {                              \
        .choices = { __VA_ARGS__ } \
    }
#define FORMAT(name) MOEBIT_BIT(MOEBIT_FORMAT_##name)
#define MX (FORMAT(MXFP4) | FORMAT(MXFP8))
#define METHOD(name) MOEBIT_BIT(MOEBIT_ROUTING_##name)
#define ACTIVATION(name) MOEBIT_BIT(MOEBIT_ACTIVATION_##name)
#define EXACT_CHOICE(field, names, exact, ...) .field = (exact),

/* clang-format off */

static const moebit_preset_block exact = {RULES(
    ALWAYS(MOEBIT_OPTIONS(EXACT_CHOICE)),
    {{.formats = FORMAT(NVFP4)}, {.recipe = MOEBIT_RECIPE_FLASHINFER_IEEE}},
    {{.formats = MX}, {.recipe = MOEBIT_RECIPE_RCEIL}},
    {{.methods = METHOD(GROUPED_TOPK)}, {.normalize = MOEBIT_NORMALIZE_DIVIDE_FIRST}},
    ALWAYS(.recipe = MOEBIT_RECIPE_VLLM, .normalize = MOEBIT_NORMALIZE_SCALE_FIRST))};

/* The GPU's instructions in place of exact functions. The other presets start from this one. */
static const moebit_preset_block blackwell = {RULES(
    {{.formats = FORMAT(NVFP4) | MX}, {.recipe = MOEBIT_RECIPE_FLASHINFER}},
    {{.narrow_fp8 = true}, {.promotion = MOEBIT_PROMOTION_128}},
    ALWAYS(.accumulate = MOEBIT_ACCUMULATE_SM100,
           .router_sigmoid = MOEBIT_ROUTER_SIGMOID_EXP,
           .router_exp = MOEBIT_ACCURACY_APPROX,
           .division = MOEBIT_ACCURACY_APPROX,
           .sigmoid = MOEBIT_SIGMOID_EX2_RCP,
           .tanh = MOEBIT_TANH_SIGMOID,
           .activation_form = MOEBIT_ACTIVATION_FORM_CUTEDSL,
           .rsqrt = MOEBIT_ACCURACY_APPROX))};

static const moebit_preset_block hopper = {.bases = {&blackwell}, RULES(
    ALWAYS(.accumulate = MOEBIT_ACCUMULATE_SM90))};

/* Not a preset. All kernels but TRT-LLM-gen take routing from their caller, modelled on vLLM. */
static const moebit_preset_block vllm_routing = {RULES(
    ALWAYS(.router_exp = MOEBIT_ACCURACY_EXACT,
           .division = MOEBIT_ACCURACY_EXACT,
           .softmax = MOEBIT_SOFTMAX_RECIPROCAL,
           .normalize = MOEBIT_NORMALIZE_DIVIDE_FIRST,
           .sum_order = MOEBIT_SUM_ORDER_SLOT))};

static const moebit_preset_block trtllm = {.models_a_kernel = true, .bases = {&blackwell}, RULES(
    {{.methods = METHOD(DEEPSEEK_V3), .grouped = true}, {.bias_type = MOEBIT_PRECISION_BF16}},
    {{.formats = FORMAT(FP8_BLOCK)}, {.requantize_recipe = MOEBIT_RECIPE_TRTLLM,
                                      .gemm1_out = MOEBIT_GEMM1_OUT_FP8_BLOCK,
                                      .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS}},
    ALWAYS(.router_sigmoid = MOEBIT_ROUTER_SIGMOID_TANH_APPROX,
           .naive_softmax = MOEBIT_NAIVE_SOFTMAX_CHOSEN,
           .weights_type = MOEBIT_PRECISION_BF16,
           .scale_folding = MOEBIT_SCALE_FOLDING_RAW,
           .sigmoid = MOEBIT_SIGMOID_EX2_DIV,
           .activation_form = MOEBIT_ACTIVATION_FORM_PLAIN,
           .subnormals = MOEBIT_SUBNORMALS_FLUSH))};

static const moebit_preset_block cutedsl = {
    .models_a_kernel = true, .bases = {&vllm_routing, &blackwell}, RULES(
    {{.formats = MX}, {.requantize_recipe = MOEBIT_RECIPE_RCEIL}},
    {{.per_token_scale = true}, {.recipe = MOEBIT_RECIPE_VLLM,
                                 .requantize_recipe = MOEBIT_RECIPE_VLLM}},
    {{.formats = FORMAT(NVFP4)}, {.requantize_recipe = MOEBIT_RECIPE_CUTEDSL}},
    ALWAYS(.combine = MOEBIT_COMBINE_ATOMIC))};

static const moebit_preset_block cutlass = {
    .models_a_kernel = true, .bases = {&vllm_routing, &blackwell}, RULES(
    {{.activations = ACTIVATION(GELU_TANH)}, {.tanh = MOEBIT_TANH_APPROX}},
    {{.formats = FORMAT(FP8_TENSOR)}, {.intermediate = MOEBIT_PRECISION_F32}},
    ALWAYS(.gemm1_out = MOEBIT_GEMM1_OUT_BF16,
           .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS,
           .intermediate = MOEBIT_PRECISION_BF16,
           .bias2 = MOEBIT_ORDER_AFTER,
           .subnormals = MOEBIT_SUBNORMALS_FLUSH))};

/* Not a preset: what DeepGEMM's two MegaMoE kernels share. */
static const moebit_preset_block megamoe = {.bases = {&vllm_routing, &blackwell}, RULES(
    {{.formats = FORMAT(NVFP4)}, {.recipe = MOEBIT_RECIPE_MEGAMOE,
                                  .requantize_recipe = MOEBIT_RECIPE_DEEPGEMM}},
    {{.formats = MX}, {.recipe = MOEBIT_RECIPE_DEEPGEMM, .requantize_recipe = MOEBIT_RECIPE_RCEIL}},
    {{.formats = FORMAT(FP8_BLOCK)}, {.recipe = MOEBIT_RECIPE_DEEPGEMM}},
    ALWAYS(.gemm1_out = MOEBIT_GEMM1_OUT_BF16,
           .activation_form = MOEBIT_ACTIVATION_FORM_DEEPGEMM,
           .tanh = MOEBIT_TANH_EXACT))};

static const moebit_preset_block deepgemm = {.models_a_kernel = true, .bases = {&megamoe}, RULES(
    ALWAYS(.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION))};

static const moebit_preset_block deepgemm_nvfp4 = {
    .models_a_kernel = true, .bases = {&megamoe}, RULES(
    ALWAYS(.input_scales = MOEBIT_INPUT_SCALES_PER_EXPERT, .combine = MOEBIT_COMBINE_ROUNDED))};

static const moebit_preset_block cutedsl_wire = {
    .models_a_kernel = true, .bases = {&vllm_routing, &blackwell}, RULES(
    {{.formats = FORMAT(NVFP4)}, {.recipe = MOEBIT_RECIPE_CUTEDSL_WIRE,
                                  .activation_form = MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE}},
    {{.formats = MX}, {.recipe = MOEBIT_RECIPE_RCEIL}},
    ALWAYS(.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION,
           .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS))};

/* X(value, block). A preset has the name of its block. */
#define PRESETS(X) \
    X(EXACT, exact) \
    X(HOPPER, hopper) \
    X(BLACKWELL, blackwell) \
    X(TRTLLM, trtllm) \
    X(CUTEDSL, cutedsl) \
    X(CUTLASS, cutlass) \
    X(DEEPGEMM, deepgemm) \
    X(DEEPGEMM_NVFP4, deepgemm_nvfp4) \
    X(CUTEDSL_WIRE, cutedsl_wire)

/* clang-format on */

#define NAME(value, block) [MOEBIT_PRESET_##value] = #block,
const char *const moebit_preset_names[] = {PRESETS(NAME) NULL};

#define CASE(value, block)      \
    case MOEBIT_PRESET_##value: \
        return &(block);

const moebit_preset_block *moebit_preset_block_of(moebit_preset preset)
{
    switch (preset) {
        PRESETS(CASE)
    }
    return NULL;
}
