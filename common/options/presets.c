#include "common/options/presets.h"

static const moebit_numerics exact_choices = {
    .size = sizeof(moebit_numerics),
    .accumulate = MOEBIT_ACCUMULATE_EXACT,
    .instruction = MOEBIT_INSTRUCTION_NATIVE,
    .split_k = 1,
    .error_metric = MOEBIT_ERROR_METRIC_MAE,
    .error_domain = MOEBIT_ERROR_DOMAIN_INPUT,
    .error_sum = MOEBIT_ERROR_SUM_ORDERED,
    .scale_max = MOEBIT_SCALE_MAX_448,
    .scale_type = MOEBIT_SCALE_TYPE_F32,
    .router_sigmoid = MOEBIT_ROUTER_SIGMOID_EXACT,
    .router_exp = MOEBIT_ACCURACY_EXACT,
    .division = MOEBIT_ACCURACY_EXACT,
    .softmax = MOEBIT_SOFTMAX_DIVIDE,
    .naive_softmax = MOEBIT_NAIVE_SOFTMAX_ALL,
    .score_type = MOEBIT_PRECISION_F32,
    .bias_type = MOEBIT_PRECISION_F32,
    .weights_type = MOEBIT_PRECISION_F32,
    .sum_order = MOEBIT_SUM_ORDER_BUTTERFLY,
    .scale_folding = MOEBIT_SCALE_FOLDING_REAL,
    .gemm1_out = MOEBIT_GEMM1_OUT_FP32,
    .sigmoid = MOEBIT_SIGMOID_EXACT,
    .tanh = MOEBIT_TANH_EXACT,
    .activation_form = MOEBIT_ACTIVATION_FORM_PLAIN,
    .intermediate = MOEBIT_PRECISION_F32,
    .bias2 = MOEBIT_ORDER_BEFORE,
    .input_scales = MOEBIT_INPUT_SCALES_MAX,
    .router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_SUM,
    .combine = MOEBIT_COMBINE_ORDERED,
    .combine_dtype = MOEBIT_COMBINE_DTYPE_BF16,
    .atomic_order = MOEBIT_ATOMIC_ORDER_EXPERT,
    .shared_sum = MOEBIT_SHARED_SUM_FUSED,
    .rank_sum = MOEBIT_RANK_SUM_ORDERED,
    .rsqrt = MOEBIT_ACCURACY_EXACT,
    .subnormals = MOEBIT_SUBNORMALS_KEEP,
};

static void use_gpu_instructions(moebit_numerics *choices)
{
    choices->accumulate = MOEBIT_ACCUMULATE_SM100;
    choices->router_sigmoid = MOEBIT_ROUTER_SIGMOID_EXP;
    choices->router_exp = MOEBIT_ACCURACY_APPROX;
    choices->division = MOEBIT_ACCURACY_APPROX;
    choices->sigmoid = MOEBIT_SIGMOID_EX2_RCP;
    choices->tanh = MOEBIT_TANH_SIGMOID;
    choices->activation_form = MOEBIT_ACTIVATION_FORM_CUTEDSL;
    choices->rsqrt = MOEBIT_ACCURACY_APPROX;
}

/* All kernels but TRT-LLM-gen take routing from their caller, which is modelled on vLLM. */
static void route_as_vllm(moebit_numerics *choices)
{
    choices->router_exp = MOEBIT_ACCURACY_EXACT;
    choices->division = MOEBIT_ACCURACY_EXACT;
    choices->softmax = MOEBIT_SOFTMAX_RECIPROCAL;
    choices->normalize = MOEBIT_NORMALIZE_DIVIDE_FIRST;
    choices->sum_order = MOEBIT_SUM_ORDER_SLOT;
}

static void follow_deepgemm(moebit_numerics *choices)
{
    route_as_vllm(choices);
    choices->gemm1_out = MOEBIT_GEMM1_OUT_BF16;
    choices->activation_form = MOEBIT_ACTIVATION_FORM_DEEPGEMM;
    choices->tanh = MOEBIT_TANH_EXACT;
}

moebit_numerics moebit_preset_choices(moebit_preset preset)
{
    moebit_numerics choices = exact_choices;
    if (preset != MOEBIT_PRESET_EXACT)
        use_gpu_instructions(&choices);
    switch (preset) {
    case MOEBIT_PRESET_HOPPER:
        choices.accumulate = MOEBIT_ACCUMULATE_SM90;
        break;
    case MOEBIT_PRESET_TRTLLM:
        choices.router_sigmoid = MOEBIT_ROUTER_SIGMOID_TANH_APPROX;
        choices.naive_softmax = MOEBIT_NAIVE_SOFTMAX_CHOSEN;
        choices.weights_type = MOEBIT_PRECISION_BF16;
        choices.scale_folding = MOEBIT_SCALE_FOLDING_RAW;
        choices.sigmoid = MOEBIT_SIGMOID_EX2_DIV;
        choices.subnormals = MOEBIT_SUBNORMALS_FLUSH;
        choices.bias_type = 0;
        choices.gemm1_out = 0;
        choices.activation_form = 0;
        break;
    case MOEBIT_PRESET_CUTEDSL:
        route_as_vllm(&choices);
        choices.combine = MOEBIT_COMBINE_ATOMIC;
        break;
    case MOEBIT_PRESET_CUTLASS:
        route_as_vllm(&choices);
        choices.gemm1_out = MOEBIT_GEMM1_OUT_BF16;
        choices.activation_form = MOEBIT_ACTIVATION_FORM_CUTLASS;
        choices.bias2 = MOEBIT_ORDER_AFTER;
        choices.subnormals = MOEBIT_SUBNORMALS_FLUSH;
        choices.tanh = 0;
        choices.intermediate = 0;
        break;
    case MOEBIT_PRESET_DEEPGEMM:
        follow_deepgemm(&choices);
        choices.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION;
        break;
    case MOEBIT_PRESET_DEEPGEMM_NVFP4:
        follow_deepgemm(&choices);
        choices.input_scales = MOEBIT_INPUT_SCALES_PER_EXPERT;
        choices.combine = MOEBIT_COMBINE_ROUNDED;
        break;
    case MOEBIT_PRESET_CUTEDSL_WIRE:
        route_as_vllm(&choices);
        choices.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION;
        choices.activation_form = 0;
        break;
    default:
        break;
    }
    return choices;
}

static bool is_deepgemm(moebit_preset preset)
{
    return preset == MOEBIT_PRESET_DEEPGEMM || preset == MOEBIT_PRESET_DEEPGEMM_NVFP4;
}

moebit_recipe moebit_preset_recipe(moebit_preset preset, moebit_format format)
{
    const bool exact = preset == MOEBIT_PRESET_EXACT, nvfp4 = format == MOEBIT_FORMAT_NVFP4;
    if (is_deepgemm(preset) && moebit_recipe_applies(MOEBIT_RECIPE_DEEPGEMM, format))
        return nvfp4 ? MOEBIT_RECIPE_MEGAMOE : MOEBIT_RECIPE_DEEPGEMM;
    if (preset == MOEBIT_PRESET_CUTEDSL_WIRE && (nvfp4 || moebit_is_mx(format)))
        return nvfp4 ? MOEBIT_RECIPE_CUTEDSL_WIRE : MOEBIT_RECIPE_RCEIL;
    if (nvfp4)
        return exact ? MOEBIT_RECIPE_FLASHINFER_IEEE : MOEBIT_RECIPE_FLASHINFER;
    if (moebit_is_mx(format))
        return exact ? MOEBIT_RECIPE_RCEIL : MOEBIT_RECIPE_FLASHINFER;
    return MOEBIT_RECIPE_VLLM;
}

moebit_promotion moebit_choose_promotion(const moebit_numerics *numerics)
{
    if (numerics->promotion)
        return numerics->promotion;
    /* Kernels promote only where the FP8 accumulator is narrow. */
    const bool narrow = numerics->accumulate == MOEBIT_ACCUMULATE_SM89 ||
                        numerics->accumulate == MOEBIT_ACCUMULATE_SM90;
    return narrow && numerics->preset != MOEBIT_PRESET_EXACT ? MOEBIT_PROMOTION_128
                                                             : MOEBIT_PROMOTION_NONE;
}

void moebit_choose_for_routing(moebit_numerics *numerics, const moebit_route_args *route)
{
    if (!numerics->normalize)
        numerics->normalize = route->method == MOEBIT_ROUTING_GROUPED_TOPK
                                  ? MOEBIT_NORMALIZE_DIVIDE_FIRST
                                  : MOEBIT_NORMALIZE_SCALE_FIRST;
    if (!numerics->bias_type)
        numerics->bias_type = route->method == MOEBIT_ROUTING_DEEPSEEK_V3 && route->n_group > 1
                                  ? MOEBIT_PRECISION_BF16
                                  : MOEBIT_PRECISION_F32;
}

/* Kernels that requantize in an epilogue do not use their library's quantizer. */
static moebit_recipe epilogue_recipe(const moebit_numerics *numerics, moebit_format format,
                                     bool per_token_scale)
{
    if (numerics->preset == MOEBIT_PRESET_TRTLLM && format == MOEBIT_FORMAT_FP8_BLOCK)
        return MOEBIT_RECIPE_TRTLLM;
    if ((numerics->preset == MOEBIT_PRESET_CUTEDSL || is_deepgemm(numerics->preset)) &&
        moebit_is_mx(format))
        return MOEBIT_RECIPE_RCEIL;
    if (is_deepgemm(numerics->preset) && format == MOEBIT_FORMAT_NVFP4)
        return MOEBIT_RECIPE_DEEPGEMM;
    if (numerics->preset == MOEBIT_PRESET_CUTEDSL && format == MOEBIT_FORMAT_NVFP4 &&
        !per_token_scale)
        return MOEBIT_RECIPE_CUTEDSL;
    return numerics->recipe;
}

/* Two libraries have a kernel for each format, with its own order of products. */
static moebit_activation_form form_by_format(moebit_preset preset, moebit_format format)
{
    if (preset == MOEBIT_PRESET_CUTEDSL_WIRE)
        return format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_ACTIVATION_FORM_CUTEDSL_WIRE
                                             : MOEBIT_ACTIVATION_FORM_CUTLASS;
    return format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_ACTIVATION_FORM_CUTLASS
                                             : MOEBIT_ACTIVATION_FORM_PLAIN;
}

void moebit_choose_for_experts(moebit_numerics *numerics, moebit_format act_format,
                               moebit_activation activation, bool per_token_scale)
{
    if (!numerics->requantize_recipe)
        numerics->requantize_recipe = numerics->recipe;
    if (!numerics->recipe)
        numerics->recipe = numerics->preset == MOEBIT_PRESET_CUTEDSL && per_token_scale
                               ? MOEBIT_RECIPE_VLLM
                               : moebit_preset_recipe(numerics->preset, act_format);
    if (!numerics->requantize_recipe)
        numerics->requantize_recipe = epilogue_recipe(numerics, act_format, per_token_scale);

    const bool fp8_block = act_format == MOEBIT_FORMAT_FP8_BLOCK;
    if (!numerics->gemm1_out)
        numerics->gemm1_out = fp8_block ? MOEBIT_GEMM1_OUT_FP8_BLOCK : MOEBIT_GEMM1_OUT_FP32;
    if (!numerics->activation_form)
        numerics->activation_form = form_by_format(numerics->preset, act_format);
    if (!numerics->tanh)
        numerics->tanh =
            activation == MOEBIT_ACTIVATION_GELU_TANH ? MOEBIT_TANH_APPROX : MOEBIT_TANH_SIGMOID;
    if (!numerics->intermediate)
        numerics->intermediate =
            act_format == MOEBIT_FORMAT_FP8_TENSOR ? MOEBIT_PRECISION_F32 : MOEBIT_PRECISION_BF16;
    if (per_token_scale)
        numerics->intermediate = MOEBIT_PRECISION_BF16;
}

bool moebit_models_a_kernel(moebit_preset preset)
{
    return preset >= MOEBIT_PRESET_TRTLLM;
}

moebit_norm_tree moebit_choose_tree(const moebit_numerics *numerics, moebit_norm_tree kernel_tree)
{
    if (numerics->norm_tree)
        return numerics->norm_tree;
    return moebit_models_a_kernel(numerics->preset) ? kernel_tree : MOEBIT_NORM_TREE_BLOCK256;
}
