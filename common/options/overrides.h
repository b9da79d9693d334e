/* Which options of the numerics a call reads. A preset sets them all, but an override that no step
 * of the call reads is refused, by the core and in a case alike.
 *
 * `numerics` are in force: 0 is a choice that the preset makes by format or method, and counts as
 * any value. An override that states what the call does anyway counts as read. */
#ifndef MOEBIT_COMMON_OPTIONS_OVERRIDES_H
#define MOEBIT_COMMON_OPTIONS_OVERRIDES_H

#include "common/numerics/recipe_nvfp4.h"
#include "common/options/mma_models.h"
#include "common/options/options.h"
#include "common/options/unread.h"
#include "moebit/moe.h"

typedef uint64_t moebit_option_mask;

_Static_assert(MOEBIT_OPTION_COUNT <= 64, "a mask has a bit for each option");

#define MOEBIT_OPTION_BIT(field) ((moebit_option_mask)1 << MOEBIT_OPTION_##field)
#define IF(condition, field) ((condition) ? MOEBIT_OPTION_BIT(field) : 0)
#define MAY_BE(field, value) (!numerics->field || numerics->field == (value))

static inline moebit_option_mask moebit_options_of_quantizer(const moebit_numerics *numerics,
                                                             moebit_format format)
{
    const bool four_over_six =
        format == MOEBIT_FORMAT_NVFP4 && (moebit_nvfp4_is_4over6(numerics->recipe) ||
                                          moebit_nvfp4_is_4over6(numerics->requantize_recipe));
    return IF(moebit_scales_type_of(format) != MOEBIT_SCALES_NONE, recipe) |
           IF(format == MOEBIT_FORMAT_FP8_BLOCK, scale_type) | IF(four_over_six, scale_max) |
           IF(four_over_six, error_metric) | IF(four_over_six, error_domain) |
           IF(four_over_six, error_sum);
}

static inline bool moebit_instruction_applies(const moebit_numerics *numerics, moebit_format a,
                                              moebit_format b)
{
    bool four_bit = false, lowers = false;
    /* The tools cannot link the models, so only the type of a member is asked. */
#define ROW(value, name, sixteen, eight, four, lowers_mma_sync, ...)                   \
    if (numerics->accumulate == MOEBIT_ACCUMULATE_##value) {                           \
        four_bit = _Generic((four), const moebit_mma_model * : true, default : false); \
        lowers = lowers_mma_sync;                                                      \
    }
    MOEBIT_ARCHITECTURES(ROW)
#undef ROW
    switch (numerics->instruction) {
    case MOEBIT_INSTRUCTION_MXF8F6F4:
        return four_bit && moebit_is_mx(a) && moebit_is_mx(b);
    case MOEBIT_INSTRUCTION_MMA_SYNC:
        return lowers && moebit_is_plain_fp8(a) && moebit_is_plain_fp8(b);
    case MOEBIT_INSTRUCTION_K96:
        return four_bit && a == MOEBIT_FORMAT_NVFP4 && b == a;
    case MOEBIT_INSTRUCTION_NATIVE:
        break;
    }
    return true;
}

static inline moebit_option_mask moebit_options_of_dot(const moebit_numerics *numerics,
                                                       moebit_format a, moebit_format b)
{
    const bool narrow = a != MOEBIT_FORMAT_FP32 && b != MOEBIT_FORMAT_FP32;
    const bool scaled = a == MOEBIT_FORMAT_FP8_BLOCK || b == MOEBIT_FORMAT_FP8_BLOCK;
    const bool fp8 = moebit_is_plain_fp8(a) && moebit_is_plain_fp8(b);
    const bool chosen = moebit_instruction_applies(numerics, a, b);
    return IF(narrow || numerics->accumulate == MOEBIT_ACCUMULATE_EXACT, accumulate) |
           IF(chosen, instruction) | IF(scaled, scale_order) | IF(true, split_k) |
           IF(scaled ? numerics->promotion == MOEBIT_PROMOTION_128 : fp8, promotion) |
           IF(numerics->split_k > 1 || (chosen && numerics->instruction == MOEBIT_INSTRUCTION_K96),
              tile_k);
}

static inline moebit_option_mask moebit_options_of_norm(bool any)
{
    return IF(any, norm_tree) | IF(any, norm_mean) | IF(any, rsqrt) | IF(any, subnormals);
}

static inline moebit_option_mask moebit_options_of_router(const moebit_numerics *numerics,
                                                          const moebit_route_args *args)
{
    const moebit_method_traits traits = moebit_method_traits_of(args->method);
    const moebit_weight_rule rule = traits.weight_rule;
    const bool by_scoring = traits.reads & MOEBIT_METHOD_SCORING;
    const bool softmax =
        by_scoring ? args->scoring == MOEBIT_SCORING_SOFTMAX
                   : traits.score == MOEBIT_SCORE_SOFTMAX || rule == MOEBIT_WEIGHT_SOFTMAX;
    const bool sigmoid = by_scoring ? args->scoring == MOEBIT_SCORING_SIGMOID
                                    : traits.score == MOEBIT_SCORE_SIGMOID ||
                                          traits.score == MOEBIT_SCORE_LATE_SIGMOID ||
                                          rule == MOEBIT_WEIGHT_SIGMOID;
    const bool scored =
        by_scoring ? args->scoring != MOEBIT_SCORING_NONE : traits.score != MOEBIT_SCORE_LOGIT;
    const bool sums =
        args->renormalize && (rule == MOEBIT_WEIGHT_NORMALIZED ||
                              rule == MOEBIT_WEIGHT_FLOORED_SUM || rule == MOEBIT_WEIGHT_SOFTMAX);
    const bool naive = args->method == MOEBIT_ROUTING_RENORMALIZE_NAIVE;
    const bool biased = args->routing_bias.dtype != MOEBIT_DTYPE_NONE;
    return IF(true, weights_type) | IF(sigmoid, router_sigmoid) | IF(softmax, router_exp) |
           IF(softmax, softmax) | IF(naive, naive_softmax) | IF(scored || biased, score_type) |
           IF(biased, bias_type) | IF(sums, sum_order) |
           IF(sums && rule == MOEBIT_WEIGHT_NORMALIZED, normalize) |
           IF(softmax || sums || (sigmoid && MAY_BE(router_sigmoid, MOEBIT_ROUTER_SIGMOID_EXP)),
              division) |
           IF(args->gate_weight.dtype != MOEBIT_DTYPE_NONE, accumulate) |
           moebit_options_of_norm(args->gate_norm_weight.dtype != MOEBIT_DTYPE_NONE);
}

static inline moebit_option_mask moebit_options_of_finalizer(const moebit_numerics *numerics,
                                                             const moebit_finalize_args *args)
{
    const bool normed = args->variant == MOEBIT_FINALIZE_BOUNDARY
                            ? args->post_eps != MOEBIT_NO_NORM || args->next_eps != MOEBIT_NO_NORM
                            : moebit_finalize_has_ranks(args->variant) ||
                                  args->norm_variant != MOEBIT_NORM_NONE ||
                                  args->norm_weight.dtype != MOEBIT_DTYPE_NONE;
    const moebit_combine combine = moebit_combine_of(args->variant, numerics->combine);
    const bool by_arrival = combine == MOEBIT_COMBINE_ATOMIC || combine == MOEBIT_COMBINE_SORTED;
    return IF(combine == numerics->combine, combine) | IF(true, subnormals) |
           IF(args->variant != MOEBIT_FINALIZE_EXPERT_NORM, combine_dtype) |
           IF(by_arrival && args->arrival.dtype == MOEBIT_DTYPE_NONE, atomic_order) |
           IF(args->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE, rank_sum) |
           moebit_options_of_norm(normed);
}

/* What prepared weights and their arguments both tell. */
typedef struct moebit_expert_traits {
    moebit_format format, act_format; /* none if there are no such experts */
    moebit_activation activation;
    bool per_token_scale; /* also for fp8_token activations */
    bool w13_bias, w2_bias;
} moebit_expert_traits;

static inline moebit_option_mask moebit_options_of_activation(const moebit_numerics *numerics,
                                                              moebit_activation activation)
{
    const bool has_tanh = moebit_activation_has(activation, MOEBIT_READS_TANH);
    bool has_sigmoid = has_tanh && MAY_BE(tanh, MOEBIT_TANH_SIGMOID), has_gate = true;
    switch (activation) {
    case MOEBIT_ACTIVATION_SILU:
    case MOEBIT_ACTIVATION_SWIGLU_OAI:
    case MOEBIT_ACTIVATION_SWIGLU_STEP:
    case MOEBIT_ACTIVATION_SITU:
    case MOEBIT_ACTIVATION_SILU_NO_MUL:
        has_sigmoid = true;
        break;
    case MOEBIT_ACTIVATION_RELU2:
    case MOEBIT_ACTIVATION_CLAMPED_RELU2:
    case MOEBIT_ACTIVATION_IDENTITY:
        has_gate = false;
        break;
    case MOEBIT_ACTIVATION_GELU:
    case MOEBIT_ACTIVATION_GELU_TANH:
    case MOEBIT_ACTIVATION_GELU_NO_MUL:
    case MOEBIT_ACTIVATION_GELU_TANH_NO_MUL:
        break;
    }
    return IF(has_tanh, tanh) | IF(has_sigmoid, sigmoid) | IF(has_gate, gate_type) |
           IF(true, activation_form);
}

static inline moebit_option_mask moebit_options_of_experts(const moebit_numerics *numerics,
                                                           const moebit_expert_traits *experts)
{
    if (experts->format == MOEBIT_FORMAT_NONE)
        return 0;
    const moebit_option_mask quantizer = moebit_options_of_quantizer(numerics, experts->act_format);
    const bool sliced =
        numerics->stream_k1 != MOEBIT_STREAM_K_NONE || numerics->stream_k2 != MOEBIT_STREAM_K_NONE;
    return quantizer | IF(quantizer & MOEBIT_OPTION_BIT(recipe), requantize_recipe) |
           moebit_options_of_dot(numerics, experts->act_format, experts->format) |
           moebit_options_of_activation(numerics, experts->activation) |
           IF(moebit_has_input_scales(experts->act_format, false) || experts->per_token_scale,
              scale_order) |
           IF(experts->w13_bias && MAY_BE(gemm1_out, MOEBIT_GEMM1_OUT_BF16), bias1) |
           IF(experts->w2_bias, bias2) | IF(sliced, stream_k_sum) |
           IF(!experts->per_token_scale || numerics->intermediate == MOEBIT_PRECISION_BF16,
              intermediate) |
           IF(true, scale_folding) | IF(true, gemm1_out) | IF(true, overflow) |
           IF(true, warp_split) | IF(true, stream_k1) | IF(true, stream_k2);
}

typedef struct moebit_layer_traits {
    const moebit_moe_args *call;    /* its stages count as a part of the whole layer */
    const moebit_route_args *route; /* or NULL */
    const moebit_finalize_args *finalize;
    moebit_expert_traits routed, shared, latent;
    bool shared_slots;
} moebit_layer_traits;

static inline moebit_option_mask moebit_options_of_layer(const moebit_numerics *numerics,
                                                         const moebit_layer_traits *layer)
{
    const moebit_moe_args *call = layer->call;
    const bool weighted = call->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_NONE &&
                          layer->finalize->variant != MOEBIT_FINALIZE_EXPERT_NORM;
    return moebit_options_of_experts(numerics, &layer->routed) |
           moebit_options_of_experts(numerics, &layer->shared) |
           moebit_options_of_experts(numerics, &layer->latent) |
           (layer->route ? moebit_options_of_router(numerics, layer->route) : 0) |
           moebit_options_of_finalizer(numerics, layer->finalize) |
           moebit_options_of_norm(call->latent_in_norm_weight.dtype != MOEBIT_DTYPE_NONE ||
                                  call->latent_out_norm_weight.dtype != MOEBIT_DTYPE_NONE) |
           IF(moebit_has_input_scales(layer->routed.act_format, layer->routed.per_token_scale),
              input_scales) |
           IF(weighted || numerics->router_weight_at == MOEBIT_ROUTER_WEIGHT_AT_SUM,
              router_weight_at) |
           IF(layer->shared_slots, shared_sum);
}

#undef IF
#undef MAY_BE

/* What reads an option that not every layer does. */
static inline const char *moebit_reader_of(int option)
{
#define BY(field, reader) [MOEBIT_OPTION_##field] = reader
    static const char four_over_six[] = "a 4-over-6 recipe, such as recipe=flashinfer_4over6";
    static const char *const readers[MOEBIT_OPTION_COUNT] = {
        BY(recipe, "a quantizer of a format with scales"),
        BY(requantize_recipe, "a layer whose act_format has scales"),
        BY(scale_type, "a quantizer of fp8_block"),
        BY(scale_max, four_over_six),
        BY(error_metric, four_over_six),
        BY(error_domain, four_over_six),
        BY(error_sum, four_over_six),
        BY(accumulate, "a product of operands that are narrower than fp32"),
        BY(instruction, "an architecture and formats that have this instruction"),
        BY(promotion, "a product of FP8 without block scales"),
        BY(scale_order, "a product whose operands both have fp32 scales"),
        BY(split_k, "a dot product or a layer"),
        BY(tile_k, "a product with split_k or the instruction k96"),
        BY(stream_k_sum, "a layer with stream_k1 or stream_k2"),
        BY(weights_type, "a router"),
        BY(score_type, "a router whose scores are not its logits"),
        BY(bias_type, "a router with a routing_bias"),
        BY(router_sigmoid, "a router with a sigmoid"),
        BY(router_exp, "a router with a softmax"),
        BY(softmax, "a router with a softmax"),
        BY(naive_softmax, "the routing_method renormalize_naive"),
        BY(normalize, "a router that renormalizes and has a routed_scaling_factor"),
        BY(sum_order, "a router that renormalizes"),
        BY(division, "a router that divides"),
        BY(sigmoid, "an activation with a sigmoid"),
        BY(tanh, "an activation with a tanh"),
        BY(gate_type, "an activation with a sigmoid or a GELU"),
        BY(intermediate, "a layer without a scale for each token"),
        BY(bias1, "a layer with w13_bias and gemm1_out=bf16"),
        BY(bias2, "a layer with w2_bias"),
        BY(input_scales, "a layer with static input scales"),
        BY(router_weight_at, "a layer without router_weight_on_input or expert_norm"),
        BY(shared_sum, "a layer with num_shared_experts"),
        BY(combine, "the finalize variant trtllm"),
        BY(combine_dtype, "a finalize variant other than expert_norm"),
        BY(atomic_order, "an atomic or sorted sum without an arrival"),
        BY(rank_sum, "the finalize variant cutedsl_allreduce"),
        BY(norm_tree, "a norm"),
        BY(norm_mean, "a norm"),
        BY(rsqrt, "a norm"),
        BY(subnormals, "a norm or finalize"),
    };
#undef BY
    return readers[option] ? readers[option] : "a layer";
}

/* Finds the first override in `given` that is not in `read` and that differs from the preset. */
static inline void moebit_unread_override(const moebit_numerics *given, moebit_option_mask read,
                                          moebit_unread *found)
{
    const moebit_numerics preset = {.size = sizeof preset, .preset = given->preset};
    for (int i = 0; i < MOEBIT_OPTION_COUNT && !found->name; i++) {
        const moebit_option *option = &moebit_options()[i];
        int32_t value;
        memcpy(&value, (const char *)given + option->offset, sizeof value);
        if (value == 0 || (read >> i & 1) ||
            value == moebit_numerics_in_force(&preset, option->key))
            continue;
        char why[160];
        (void)snprintf(why, sizeof why, "here, since it needs %s; leave it out",
                       moebit_reader_of(i));
        moebit_unread_key(found, true, option->key, why);
    }
}

/* `given` may be NULL. */
bool moebit_has_overrides(const moebit_numerics *given);

/* The core's refusal. `given` may be NULL, and `resolved` is what moebit_resolve() made of it.
 * Numerics that leave the preset nothing to resolve are a preset of the caller's own. */
bool moebit_expect_overrides_read(moebit_context *context, const moebit_numerics *given,
                                  const moebit_numerics *resolved, moebit_option_mask read);

#endif
