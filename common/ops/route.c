#include "common/ops/route.h"

#include "common/ops/norm.h"
#include "common/ops/quantized_tensor.h"
#include "common/options/mma_models.h"
#include "common/options/overrides.h"
#include "common/options/presets.h"
#include "common/options/routing_methods.h"
#include "common/runtime/shapes.h"

void moebit_route_defaults(moebit_route_args *args, size_t size)
{
    const moebit_route_args defaults = {
        .method = MOEBIT_ROUTING_RENORMALIZE,
        .n_group = 1,
        .topk_group = 1,
        .routed_scaling_factor = 1,
        .logits_dtype = MOEBIT_PRECISION_F32,
        .renormalize = true,
        .logit_scale = 1,
        .gate_norm_eps = 1e-6f,
    };
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool uses_groups(const moebit_route_args *args)
{
    return args->n_group > 1 && moebit_method_reads(args->method, MOEBIT_METHOD_GROUPS);
}

static bool check_logits(moebit_context *context, moebit_route_plan *plan)
{
    const moebit_route_args *args = &plan->args;
    const bool gated = moebit_present(&args->gate_weight);
    if (gated == moebit_present(&args->logits))
        return moebit_invalid(context, "give either logits or gate_weight");
    const moebit_tensor *input = gated ? &args->x : &args->logits;
    if (!moebit_expect_tensor(context, gated ? "x" : "logits", input, MOEBIT_FLOATS) ||
        !moebit_expect_matrix(context, "gate_weight", &args->gate_weight,
                              MOEBIT_FLOATS | MOEBIT_OPTIONAL,
                              moebit_tensor_rows(&args->gate_weight), moebit_tensor_cols(input)))
        return false;
    const int64_t experts =
        gated ? moebit_tensor_rows(&args->gate_weight) : moebit_tensor_cols(input);
    plan->tokens = moebit_tensor_rows(input);
    plan->experts = (int32_t)experts;
    const unsigned bias = MOEBIT_FLOATS | MOEBIT_OPTIONAL;
    return moebit_expect_range(context, "the number of experts", experts, 1, MOEBIT_MAX_EXPERTS) &&
           moebit_expect_flat(context, "gate_bias", &args->gate_bias, bias, experts) &&
           moebit_expect_flat(context, "routing_bias", &args->routing_bias, bias, experts) &&
           moebit_expect_flat(context, "per_expert_scale", &args->per_expert_scale, bias,
                              experts) &&
           (gated ? moebit_expect_flat(context, "gate_norm_weight", &args->gate_norm_weight, bias,
                                       moebit_tensor_cols(input))
                  : moebit_expect_absent(context, "gate_norm_weight", &args->gate_norm_weight,
                                         "without gate_weight"));
}

static bool check_constants(moebit_context *context, const moebit_route_args *args)
{
    if (!isfinite(args->logit_scale))
        return moebit_invalid(context, "logit_scale (%g) must be finite", args->logit_scale);
    if (!isfinite(args->routed_scaling_factor))
        return moebit_invalid(context, "routed_scaling_factor (%g) must be finite",
                              args->routed_scaling_factor);
    if (args->gate_norm_eps != 1e-6f && !moebit_present(&args->gate_norm_weight))
        return moebit_invalid(context, "gate_norm_eps needs gate_norm_weight");
    if (args->group_keys != 0 &&
        !(uses_groups(args) && moebit_method_reads(args->method, MOEBIT_METHOD_SCORING)))
        return moebit_invalid(context, "group_keys needs grouped_topk with n_group above 1");
    return moebit_expect_range(context, "group_keys", args->group_keys, 0, 2) &&
           moebit_expect_eps(context, "logit_softcap", args->logit_softcap) &&
           moebit_expect_eps(context, "gate_norm_eps", args->gate_norm_eps);
}

static bool check_hash(moebit_context *context, const moebit_route_plan *plan)
{
    const moebit_route_args *args = &plan->args;
    if (!moebit_present(&args->hash_table))
        return moebit_expect_absent(context, "token_ids", &args->token_ids, "without hash_table");
    if (!moebit_method_reads(args->method, MOEBIT_METHOD_SCORING) || uses_groups(args))
        return moebit_invalid(context, "hash_table needs grouped_topk with one group");
    return moebit_expect_absent(context, "routing_bias", &args->routing_bias,
                                "with hash_table, which makes the choice") &&
           moebit_expect_matrix(context, "hash_table", &args->hash_table, MOEBIT_INDICES,
                                moebit_tensor_rows(&args->hash_table), args->top_k) &&
           moebit_expect_flat(context, "token_ids", &args->token_ids, MOEBIT_INDICES, plan->tokens);
}

bool moebit_route_check_hashed_ids(moebit_context *context, const moebit_route_plan *plan)
{
    const moebit_tensor *table = &plan->args.hash_table, *tokens = &plan->args.token_ids;
    if (!moebit_present(table) || context->backend.device_memory)
        return true;
    bool valid = moebit_expect_indices(context, "token_ids", tokens, moebit_tensor_rows(table),
                                       "rows in hash_table");
    /* The table is as long as the vocabulary, so only the rows in use are read. */
    for (int64_t token = 0; valid && token < plan->tokens; token++) {
        const int64_t row = moebit_load_index(moebit_view_of(tokens), 0, token);
        if (row < 0)
            continue;
        const moebit_tensor ids = moebit_slice(table, row, 1);
        valid = moebit_expect_indices(context, "hash_table", &ids, plan->experts, "experts");
    }
    return valid;
}

static bool check_groups(moebit_context *context, const moebit_route_args *args, int32_t experts)
{
    if (!moebit_expect_multiple(context, "the number of experts", experts, args->n_group,
                                "n_group") ||
        !moebit_expect_range(context, "topk_group", args->topk_group, 1, args->n_group))
        return false;
    const int32_t eligible = args->topk_group * (experts / args->n_group);
    return args->top_k <= eligible ||
           moebit_invalid(context, "top_k (%d) exceeds the %d experts of the groups that are kept",
                          args->top_k, eligible);
}

bool moebit_route_check(moebit_context *context, moebit_route_plan *plan)
{
    const moebit_route_args *args = &plan->args;
    if (!moebit_expect_choice(context, "routing_method", (int)args->method) ||
        !moebit_expect_choice(context, "scoring", (int)args->scoring) ||
        !moebit_expect_choice(context, "precision", (int)args->logits_dtype) ||
        !moebit_expect_range(context, "top_k", args->top_k, 1, MOEBIT_MAX_SLOTS) ||
        !moebit_expect_range(context, "num_shared_experts", args->num_shared_experts, 0,
                             MOEBIT_MAX_SLOTS - args->top_k) ||
        !moebit_expect_range(context, "n_group", args->n_group, 0, MOEBIT_MAX_EXPERTS) ||
        !check_logits(context, plan) || !check_constants(context, args) ||
        !check_hash(context, plan))
        return false;
    moebit_unread unread = {0};
    moebit_unread_by_router(args, plan->factor_on_output, &unread);
    if (!moebit_expect_read(context, &unread) ||
        !moebit_expect_vector(context, "gate_bias", &args->gate_bias) ||
        !moebit_expect_vector(context, "routing_bias", &args->routing_bias) ||
        !moebit_expect_vector(context, "per_expert_scale", &args->per_expert_scale) ||
        !moebit_expect_vector(context, "gate_norm_weight", &args->gate_norm_weight))
        return false;
    if (args->top_k > plan->experts)
        return moebit_invalid(context, "top_k (%d) exceeds num_experts (%d)", args->top_k,
                              plan->experts);
    moebit_choose_for_routing(&plan->numerics, args);
    return !uses_groups(args) || check_groups(context, args, plan->experts);
}

static moebit_score score_of(moebit_scoring scoring)
{
    switch (scoring) {
    case MOEBIT_SCORING_SOFTMAX:
        return MOEBIT_SCORE_SOFTMAX;
    case MOEBIT_SCORING_SIGMOID:
        return MOEBIT_SCORE_SIGMOID;
    case MOEBIT_SCORING_SQRTSOFTPLUS:
        return MOEBIT_SCORE_SQRTSOFTPLUS;
    case MOEBIT_SCORING_NONE:
        break;
    }
    return MOEBIT_SCORE_LOGIT;
}

static void describe_method(const moebit_route_plan *plan, moebit_route_job *job)
{
    const moebit_route_args *args = &plan->args;
    moebit_routing_method method = args->method;
    if (method == MOEBIT_ROUTING_RENORMALIZE_NAIVE &&
        plan->numerics.naive_softmax == MOEBIT_NAIVE_SOFTMAX_CHOSEN)
        method = MOEBIT_ROUTING_RENORMALIZE;
    const moebit_method_traits traits = moebit_method_traits_of(method);
    job->score = traits.score;
    job->weight_rule = traits.weight_rule;
    if (traits.reads & MOEBIT_METHOD_SCORING) {
        job->score = score_of(args->scoring);
        const int32_t usual_keys = moebit_present(&args->routing_bias) ? 2 : 1;
        job->group_keys = args->group_keys ? args->group_keys : usual_keys;
    }
    if ((traits.reads & MOEBIT_METHOD_RENORMALIZE) && !args->renormalize)
        job->weight_rule =
            traits.reads & MOEBIT_METHOD_FACTOR ? MOEBIT_WEIGHT_SCALED : MOEBIT_WEIGHT_SCORE;
    if (traits.reads & MOEBIT_METHOD_FACTOR)
        job->factor = args->routed_scaling_factor;
    if (traits.reads & MOEBIT_METHOD_BIAS)
        job->routing_bias = moebit_view_of(&args->routing_bias);
    if (uses_groups(args)) {
        job->groups = args->n_group;
        job->groups_kept = args->topk_group;
    }
}

static moebit_operand float_operand(const moebit_tensor *tensor)
{
    const moebit_quantized matrix = {
        .format = tensor->dtype == MOEBIT_DTYPE_F32    ? MOEBIT_FORMAT_FP32
                  : tensor->dtype == MOEBIT_DTYPE_BF16 ? MOEBIT_FORMAT_BF16
                                                       : MOEBIT_FORMAT_FP16,
        .block_rows = 1,
        .data = *tensor,
    };
    return moebit_operand_of(&matrix);
}

/* A router that works in fp32 keeps its normalised input so. */
static moebit_tensor normalize_input(moebit_context *context, const moebit_route_plan *plan,
                                     const moebit_tensor *x)
{
    const moebit_route_args *args = &plan->args;
    const moebit_dtype dtype =
        args->logits_dtype == MOEBIT_PRECISION_BF16 ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F32;
    const moebit_tensor y = moebit_or_scratch(context, (moebit_tensor){0}, dtype,
                                              moebit_tensor_rows(x), moebit_tensor_cols(x));
    moebit_norm_job job = moebit_norm_job_for(&plan->numerics, MOEBIT_NORM_TREE_FLASHINFER_CUTE, x,
                                              dtype, args->gate_norm_eps);
    job.weight = moebit_view_of(&args->gate_norm_weight);
    job.y = moebit_view_of(&y);
    MOEBIT_RUN(context, norm, &job);
    return y;
}

static moebit_view run_gate(moebit_context *context, const moebit_route_plan *plan,
                            const moebit_tensor *x)
{
    moebit_gemm_job job = {
        .a = float_operand(x),
        .b = {.experts = 1,
              .rows = plan->experts,
              .cols = moebit_tensor_cols(x),
              .plain = float_operand(&plan->args.gate_weight)},
        .routes = moebit_tensor_rows(x),
        .routes_per_row = 1,
        .d_stride = plan->experts,
    };
    moebit_numerics numerics = plan->numerics;
    numerics.split_k = 1;
    if (job.a.format != job.b.plain.format) /* widening to BF16 would round FP16 */
        numerics.accumulate = MOEBIT_ACCUMULATE_EXACT;
    job.plan = moebit_plan_dot(&numerics, job.a.format, job.b.plain.format, job.b.cols);
    job.d = moebit_take(context, job.routes * plan->experts, sizeof *job.d);
    context->backend.gemm(context, &job);
    return (moebit_view){job.d, job.d_stride, MOEBIT_DTYPE_F32};
}

moebit_route_job moebit_route_prepare(moebit_context *context, const moebit_route_plan *plan,
                                      int64_t first_token, int64_t tokens)
{
    const moebit_route_args *args = &plan->args;
    const moebit_numerics *numerics = &plan->numerics;
    const bool gated = moebit_present(&args->gate_weight);
    moebit_tensor input = moebit_slice(gated ? &args->x : &args->logits, first_token, tokens);
    if (moebit_present(&args->gate_norm_weight))
        input = normalize_input(context, plan, &input);
    const moebit_tensor token_ids = moebit_slice_flat(&args->token_ids, first_token, tokens, 1);
    moebit_route_job job = {
        .tokens = tokens,
        .experts = plan->experts,
        .top_k = args->top_k,
        .groups = 1,
        .groups_kept = 1,
        .group_keys = 2,
        .factor = 1,
        .logit_scale = args->logit_scale,
        .logit_softcap = args->logit_softcap,
        .sigmoid = numerics->router_sigmoid,
        .exp = numerics->router_exp,
        .division = numerics->division,
        .softmax = numerics->softmax,
        .normalize = numerics->normalize,
        .sum_order = numerics->sum_order,
        .bf16_logits = gated && args->logits_dtype == MOEBIT_PRECISION_BF16,
        .bf16_scores = numerics->score_type == MOEBIT_PRECISION_BF16,
        .bf16_bias = numerics->bias_type == MOEBIT_PRECISION_BF16,
        .bf16_weights = numerics->weights_type == MOEBIT_PRECISION_BF16,
        .logits = gated ? run_gate(context, plan, &input) : moebit_view_of(&input),
        .gate_bias = moebit_view_of(&args->gate_bias),
        .expert_scale = moebit_view_of(&args->per_expert_scale),
        .hash_table = moebit_view_of(&args->hash_table),
        .token_ids = moebit_view_of(&token_ids),
        .hash_rows = moebit_tensor_rows(&args->hash_table),
    };
    describe_method(plan, &job);
    return job;
}

static void compose(moebit_context *context, const void *opaque)
{
    const moebit_route_plan *plan = opaque;
    if (plan->tokens == 0)
        return;
    moebit_route_job job = moebit_route_prepare(context, plan, 0, plan->tokens);
    job.shared = plan->args.num_shared_experts;
    job.ids = moebit_view_of(&plan->args.topk_ids);
    job.weights = moebit_view_of(&plan->args.topk_weights);
    context->backend.route(context, &job);
}

static bool check(moebit_context *context, moebit_route_plan *plan)
{
    const moebit_route_args *args = &plan->args;
    if (!moebit_resolve(context, args->numerics, &plan->numerics) ||
        !moebit_expect_overrides_read(context, args->numerics, &plan->numerics,
                                      moebit_options_of_router(&plan->numerics, args)) ||
        !moebit_route_check(context, plan))
        return false;
    const int32_t slots = args->top_k + args->num_shared_experts;
    return (moebit_present(&args->gate_weight) ||
            moebit_expect_absent(context, "x", &args->x, "without gate_weight")) &&
           moebit_expect_matrix(context, "topk_ids", &args->topk_ids, MOEBIT_INDICES, plan->tokens,
                                slots) &&
           moebit_expect_matrix(context, "topk_weights", &args->topk_weights, MOEBIT_FLOATS,
                                plan->tokens, slots) &&
           moebit_route_check_hashed_ids(context, plan);
}

moebit_status moebit_route(moebit_context *context, const moebit_route_args *args)
{
    moebit_route_plan plan = {0};
    moebit_route_defaults(&plan.args, sizeof plan.args);
    if (moebit_begin(context, "route") &&
        moebit_adopt(context, &plan.args, sizeof plan.args, args) && check(context, &plan))
        moebit_execute(context, compose, &plan);
    return moebit_end(context);
}
