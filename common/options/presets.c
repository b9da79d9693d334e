/* The presets, each in one block. docs/explanation/status.md gives the evidence for their choices.
 */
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
#define FP4 (FORMAT(NVFP4) | FORMAT(MXFP4))
#define FP8 (FORMAT(FP8_TENSOR) | FORMAT(FP8_TOKEN) | FORMAT(FP8_BLOCK))
#define INTEGERS (FORMAT(INT4) | FORMAT(INT4_G128) | FORMAT(INT4_FP16) | FORMAT(INT4_G128_FP16))
#define METHOD(name) MOEBIT_BIT(MOEBIT_ROUTING_##name)
#define ACTIVATION(name) MOEBIT_BIT(MOEBIT_ACTIVATION_##name)
#define EXACT_CHOICE(field, names, exact, ...) .field = (exact),

/* clang-format off */

static const moebit_preset_block exact = {.title = "exact sums", RULES(
    ALWAYS(MOEBIT_OPTIONS(EXACT_CHOICE)),
    {{.formats = FORMAT(NVFP4)}, {.recipe = MOEBIT_RECIPE_FLASHINFER_IEEE}},
    {{.formats = MX}, {.recipe = MOEBIT_RECIPE_RCEIL}},
    {{.formats = INTEGERS}, {.recipe = MOEBIT_RECIPE_COMPRESSED_TENSORS}},
    {{.methods = METHOD(GROUPED_TOPK)}, {.normalize = MOEBIT_NORMALIZE_DIVIDE_FIRST}},
    ALWAYS(.recipe = MOEBIT_RECIPE_VLLM, .normalize = MOEBIT_NORMALIZE_SCALE_FIRST))};

/* The GPU's instructions in place of exact functions. The other presets start from this one. */
static const moebit_preset_block blackwell = {.title = "moebit on Blackwell", RULES(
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

static const moebit_preset_block hopper = {.title = "moebit on Hopper", .bases = {&blackwell}, RULES(
    ALWAYS(.accumulate = MOEBIT_ACCUMULATE_SM90))};

/* Not a preset. All kernels but TRT-LLM-gen take routing from their caller, modelled on vLLM. */
static const moebit_preset_block vllm_routing = {RULES(
    {{.methods = METHOD(DEEPSEEK_V3), .grouped = true}, {.normalize = MOEBIT_NORMALIZE_SCALE_FIRST}},
    {{.methods = METHOD(DEEPSEEK_V3)}, {.sum_order = MOEBIT_SUM_ORDER_BUTTERFLY}},
    /* DeepSeek-V2's groups have no bias, so vLLM leaves them to PyTorch. */
    {{.methods = METHOD(GROUPED_TOPK), .grouped = true},
     {.normalize = MOEBIT_NORMALIZE_DIVIDE_FIRST}},
    ALWAYS(.router_exp = MOEBIT_ACCURACY_EXACT,
           .division = MOEBIT_ACCURACY_EXACT,
           .softmax = MOEBIT_SOFTMAX_RECIPROCAL,
           .normalize = MOEBIT_NORMALIZE_FACTOR_FIRST,
           .sum_order = MOEBIT_SUM_ORDER_SLOT))};

static const moebit_preset_block trtllm = {
    .title = "TRT-LLM-gen on Blackwell",
    .quantized = FORMAT(NVFP4) | MX | FP8, .weight_only = FORMAT(BF16) | FORMAT(MXFP4),
    .bases = {&blackwell}, RULES(
    {{.methods = METHOD(DEEPSEEK_V3), .grouped = true}, {.bias_type = MOEBIT_PRECISION_BF16}},
    {{.methods = METHOD(LOGIT_BIAS_SIGMOID_RENORM) | METHOD(LOGIT_BIAS_SIGMOID)},
     {.router_sigmoid = MOEBIT_ROUTER_SIGMOID_EXP}},
    {{.formats = FORMAT(FP8_BLOCK)}, {.requantize_recipe = MOEBIT_RECIPE_TRTLLM,
                                      .gemm1_out = MOEBIT_GEMM1_OUT_FP8_BLOCK,
                                      .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS}},
    {{.per_token_scale = true, .formats = FORMAT(NVFP4)},
     {.requantize_recipe = MOEBIT_RECIPE_FLASHINFER}},
    {{.formats = FORMAT(NVFP4)}, {.requantize_recipe = MOEBIT_RECIPE_TRTLLM}},
    {{.formats = MX}, {.requantize_recipe = MOEBIT_RECIPE_OCP}},
    {{.activations = ACTIVATION(GELU_TANH)}, {.tanh = MOEBIT_TANH_APPROX}},
    ALWAYS(.router_sigmoid = MOEBIT_ROUTER_SIGMOID_TANH_APPROX,
           .naive_softmax = MOEBIT_NAIVE_SOFTMAX_CHOSEN,
           .weights_type = MOEBIT_PRECISION_BF16,
           .scale_folding = MOEBIT_SCALE_FOLDING_DEFERRED,
           .sigmoid = MOEBIT_SIGMOID_EX2_DIV,
           .activation_form = MOEBIT_ACTIVATION_FORM_TRTLLM,
           .overflow = MOEBIT_OVERFLOW_SATURATE,
           .subnormals = MOEBIT_SUBNORMALS_FLUSH))};

static const moebit_preset_block cutedsl = {
    .title = "FlashInfer's CuTe DSL MoE on Blackwell", .quantized = FP4, .weight_only = FORMAT(NVFP4),
    .bases = {&vllm_routing, &blackwell}, RULES(
    {{.formats = MX}, {.requantize_recipe = MOEBIT_RECIPE_RCEIL}},
    {{.per_token_scale = true}, {.recipe = MOEBIT_RECIPE_VLLM,
                                 .requantize_recipe = MOEBIT_RECIPE_VLLM}},
    {{.formats = FORMAT(NVFP4)}, {.requantize_recipe = MOEBIT_RECIPE_CUTEDSL}},
    ALWAYS(.combine = MOEBIT_COMBINE_ATOMIC))};

static const moebit_preset_block cutlass = {
    .title = "FlashInfer's CUTLASS MoE on Blackwell",
    .quantized = FORMAT(NVFP4) | MX | FORMAT(FP8_TENSOR), .weight_only = FORMAT(BF16),
    .bases = {&vllm_routing, &blackwell}, RULES(
    {{.activations = ACTIVATION(GELU_TANH) | ACTIVATION(CLAMPED_RELU2)},
     {.tanh = MOEBIT_TANH_APPROX}},
    {{.formats = FORMAT(FP8_TENSOR)}, {.intermediate = MOEBIT_PRECISION_F32}},
    ALWAYS(.gemm1_out = MOEBIT_GEMM1_OUT_BF16,
           .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS,
           .intermediate = MOEBIT_PRECISION_BF16,
           .bias1 = MOEBIT_BIAS1_ACTIVATION,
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

static const moebit_preset_block deepgemm = {
    .title = "DeepGEMM's MegaMoE on Blackwell", .quantized = FORMAT(MXFP4), .bases = {&megamoe}, RULES(
    ALWAYS(.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION))};

static const moebit_preset_block deepgemm_nvfp4 = {
    .title = "DeepGEMM's NVFP4 MegaMoE on Blackwell", .quantized = FORMAT(NVFP4),
    .bases = {&megamoe}, RULES(
    ALWAYS(.input_scales = MOEBIT_INPUT_SCALES_PER_EXPERT, .combine = MOEBIT_COMBINE_ROUNDED))};

static const moebit_preset_block cutedsl_wire = {
    .title = "FlashInfer's MegaMoE on Blackwell", .quantized = FORMAT(NVFP4) | MX,
    .bases = {&vllm_routing, &blackwell}, RULES(
    {{.formats = FORMAT(NVFP4)}, {.recipe = MOEBIT_RECIPE_CUTEDSL_WIRE,
                                  .activation_form = MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE}},
    {{.formats = MX}, {.recipe = MOEBIT_RECIPE_RCEIL}},
    ALWAYS(.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION,
           .activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS))};

static const moebit_preset_block cutlass_hopper = {
    .title = "FlashInfer's CUTLASS MoE on Hopper",
    .quantized = FORMAT(FP8_TENSOR), .weight_only = FORMAT(BF16), .bases = {&cutlass}, RULES(
    ALWAYS(.accumulate = MOEBIT_ACCUMULATE_SM90, .promotion = MOEBIT_PROMOTION_NONE))};

/* Not a preset: GEMMs on Hopper that store BF16, with vLLM's activation kernels between them. */
static const moebit_preset_block vllm_hopper = {.bases = {&vllm_routing, &hopper}, RULES(
    {{.activations = ACTIVATION(SWIGLU_OAI)}, {.activation_form = MOEBIT_ACTIVATION_FORM_VLLM_OAI,
                                               .gate_type = MOEBIT_PRECISION_F32}},
    ALWAYS(.promotion = MOEBIT_PROMOTION_NONE,
           .gemm1_out = MOEBIT_GEMM1_OUT_BF16,
           .sigmoid = MOEBIT_SIGMOID_EXPF,
           .tanh = MOEBIT_TANH_EXACT,
           .activation_form = MOEBIT_ACTIVATION_FORM_VLLM,
           .gate_type = MOEBIT_PRECISION_BF16,
           .intermediate = MOEBIT_PRECISION_BF16))};

static const moebit_preset_block vllm_fused_experts = {
    .title = "vLLM's fused_experts on Hopper", .quantized = FORMAT(FP8_BLOCK),
    .bases = {&vllm_hopper}, RULES(
    ALWAYS(.scale_order = MOEBIT_SCALE_ORDER_INPUT_FIRST,
           .router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR))};

/* The same kernel, but for one fused activation and quantizer. */
static const moebit_preset_block vllm_triton = {
    .title = "vLLM's Triton MoE on Hopper", .quantized = FP8, .weight_only = FORMAT(BF16),
    .bases = {&vllm_fused_experts}, RULES(
    {{.formats = FORMAT(FP8_BLOCK), .activations = ACTIVATION(SILU), .f32_scales = true},
     {.activation_form = MOEBIT_ACTIVATION_FORM_PLAIN,
      .gate_type = MOEBIT_PRECISION_F32,
      .intermediate = MOEBIT_PRECISION_F32,
      .requantize_recipe = MOEBIT_RECIPE_VLLM_FUSED}})};

/* Tiles of fewer than 64 rows exchange the operands, and with them the block scales. */
#define SWAP_AB {{.formats = FORMAT(FP8_BLOCK)}, {.scale_order = MOEBIT_SCALE_ORDER_WEIGHT_FIRST}}

static const moebit_preset_block vllm_fused_experts_swap_ab = {
    .title = "vLLM's fused_experts on Hopper, with SWAP_AB", .quantized = FORMAT(FP8_BLOCK),
    .bases = {&vllm_fused_experts}, RULES(SWAP_AB)};

static const moebit_preset_block vllm_triton_swap_ab = {
    .title = "vLLM's Triton MoE on Hopper, with SWAP_AB", .quantized = FORMAT(FP8_BLOCK),
    .bases = {&vllm_triton}, RULES(SWAP_AB)};

static const moebit_preset_block vllm_cutlass = {
    .title = "vLLM's CUTLASS MoE on Hopper", .quantized = FORMAT(FP8_TENSOR) | FORMAT(FP8_TOKEN),
    .bases = {&vllm_hopper}, RULES(
    ALWAYS(.scale_order = MOEBIT_SCALE_ORDER_WEIGHT_FIRST))};

static const moebit_preset_block deepgemm_hopper = {
    .title = "DeepGEMM on Hopper", .quantized = FORMAT(FP8_BLOCK), .bases = {&vllm_hopper}, RULES(
    {{.formats = FORMAT(FP8_BLOCK)}, {.requantize_recipe = MOEBIT_RECIPE_VLLM_TRITON}},
    ALWAYS(.sigmoid = MOEBIT_SIGMOID_EX2_DIV,
           .activation_form = MOEBIT_ACTIVATION_FORM_TRITON,
           .gate_type = MOEBIT_PRECISION_BF16))};

static const moebit_preset_block scaled_mm = {
    .title = "torch._scaled_mm (cuBLASLt) on Hopper", .quantized = FORMAT(FP8_BLOCK),
    .bases = {&vllm_hopper}};

static const moebit_preset_block triton_kernels = {
    .title = "OpenAI's triton_kernels on Hopper", .weight_only = FORMAT(MXFP4),
    .bases = {&vllm_hopper}, RULES(
    ALWAYS(.gemm1_out = MOEBIT_GEMM1_OUT_FP32,
           .sigmoid = MOEBIT_SIGMOID_EX2_DIV,
           .activation_form = MOEBIT_ACTIVATION_FORM_TRITON,
           .gate_type = MOEBIT_PRECISION_F32,
           .router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR_BF16,
           .combine = MOEBIT_COMBINE_SORTED))};

static const moebit_preset_block transformers = {
    .title = "transformers' grouped_mm experts on Hopper", .weight_only = FORMAT(BF16),
    .bases = {&vllm_hopper}, RULES(
    ALWAYS(.activation_form = MOEBIT_ACTIVATION_FORM_TORCH,
           .gate_type = MOEBIT_PRECISION_BF16,
           .router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ROW,
           .bias1 = MOEBIT_BIAS1_AFTER,
           .bias2 = MOEBIT_ORDER_AFTER))};

static const moebit_preset_block transformers_eager = {
    .title = "transformers' eager experts on Hopper", .weight_only = FORMAT(BF16),
    .bases = {&transformers}, RULES(
    ALWAYS(.combine = MOEBIT_COMBINE_ATOMIC))};

static const moebit_preset_block marlin = {
    .title = "Marlin on Hopper", .weight_only = FP4, .bases = {&vllm_hopper}, RULES(
    ALWAYS(.warp_split = MOEBIT_WARP_SPLIT_2X32,
           .router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED,
           .bias1 = MOEBIT_BIAS1_AFTER,
           .bias2 = MOEBIT_ORDER_AFTER))};

static const moebit_preset_block humming = {
    .title = "Humming on Hopper", .weight_only = FP4, .bases = {&vllm_hopper}, RULES(
    ALWAYS(.warp_split = MOEBIT_WARP_SPLIT_2X64))};

/* These two have the shortest slices, which the kernels take where a layer has few tiles. */
static const moebit_preset_block marlin_stream_k = {
    .title = "Marlin on Hopper, with stream-K", .weight_only = FP4, .bases = {&marlin}, RULES(
    ALWAYS(.stream_k1 = MOEBIT_STREAM_K_64, .stream_k2 = MOEBIT_STREAM_K_64))};

static const moebit_preset_block humming_stream_k = {
    .title = "Humming on Hopper, whose stream-K adds partial sums in BF16", .weight_only = FP4,
    .bases = {&humming}, RULES(
    ALWAYS(.stream_k1 = MOEBIT_STREAM_K_256,
           .stream_k2 = MOEBIT_STREAM_K_256,
           .stream_k_sum = MOEBIT_PRECISION_BF16))};

static const moebit_preset_block cutedsl_swap_ab = {
    .title = "FlashInfer's swap-AB CuTe DSL MoE on B200", .quantized = FP4,
    .bases = {&cutedsl}, RULES(
    {{.formats = FORMAT(NVFP4)}, {.requantize_recipe = MOEBIT_RECIPE_VLLM}},
    {{.formats = MX}, {.requantize_recipe = MOEBIT_RECIPE_FLASHINFER}},
    ALWAYS(.activation_form = MOEBIT_ACTIVATION_FORM_SWAP_AB))};

static const moebit_preset_block cutedsl_swap_ab_b300 = {
    .title = "FlashInfer's swap-AB CuTe DSL MoE on B300", .quantized = FORMAT(NVFP4),
    .bases = {&cutedsl_swap_ab}, RULES(
    ALWAYS(.instruction = MOEBIT_INSTRUCTION_K96, .tile_k = MOEBIT_TILE_K_256))};

/* Only FP4 activations use the GPU's ex2 and rcp. The rest starts from `exact`. */
static const moebit_preset_block batch_invariant = {
    .title = "FlashInfer's batch_invariant MoE on Blackwell",
    .quantized = FORMAT(NVFP4) | MX | FORMAT(FP8_TENSOR) | FORMAT(FP8_BLOCK),
    .weight_only = FORMAT(BF16), RULES(
    {{.formats = FP4}, {.sigmoid = MOEBIT_SIGMOID_EX2_RCP}},
    {{.formats = FORMAT(FP8_TENSOR)}, {.intermediate = MOEBIT_PRECISION_F32}},
    {{.formats = FORMAT(FP8_BLOCK)}, {.recipe = MOEBIT_RECIPE_BATCH_INVARIANT}},
    {{.activations = ACTIVATION(SWIGLU_OAI)}, {.activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS}},
    ALWAYS(.accumulate = MOEBIT_ACCUMULATE_SM100,
           .sigmoid = MOEBIT_SIGMOID_POLYNOMIAL,
           .activation_form = MOEBIT_ACTIVATION_FORM_VLLM,
           .intermediate = MOEBIT_PRECISION_BF16,
           .combine = MOEBIT_COMBINE_UNFUSED))};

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
    X(CUTEDSL_WIRE, cutedsl_wire) \
    X(VLLM_TRITON, vllm_triton) \
    X(VLLM_TRITON_SWAP_AB, vllm_triton_swap_ab) \
    X(VLLM_FUSED_EXPERTS, vllm_fused_experts) \
    X(VLLM_FUSED_EXPERTS_SWAP_AB, vllm_fused_experts_swap_ab) \
    X(VLLM_CUTLASS, vllm_cutlass) \
    X(DEEPGEMM_HOPPER, deepgemm_hopper) \
    X(SCALED_MM, scaled_mm) \
    X(TRITON_KERNELS, triton_kernels) \
    X(TRANSFORMERS, transformers) \
    X(TRANSFORMERS_EAGER, transformers_eager) \
    X(MARLIN, marlin) \
    X(HUMMING, humming) \
    X(CUTLASS_HOPPER, cutlass_hopper) \
    X(MARLIN_STREAM_K, marlin_stream_k) \
    X(HUMMING_STREAM_K, humming_stream_k) \
    X(CUTEDSL_SWAP_AB, cutedsl_swap_ab) \
    X(CUTEDSL_SWAP_AB_B300, cutedsl_swap_ab_b300) \
    X(BATCH_INVARIANT, batch_invariant)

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
