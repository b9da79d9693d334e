/* The layer, composed once from the backend's stages, a chunk of tokens at a time. */
#include "common/layer/ids.h"
#include "common/layer/jobs.h"
#include "common/layer/multiply.h"
#include "common/layer/overrides.h"
#include "common/layer/routing.h"
#include "common/ops/quantize.h"

void moebit_moe_defaults(moebit_moe_args *args, size_t size)
{
    const moebit_moe_args defaults = {.last_stage = MOEBIT_STAGE_FINALIZE,
                                      .latent_norm_eps = 1e-6f};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

moebit_weight_site moebit_weight_site_of(const moebit_moe_args *args)
{
    const moebit_finalize_variant variant =
        args->finalize ? args->finalize->variant : MOEBIT_FINALIZE_TRTLLM;
    const moebit_combine combine =
        (moebit_combine)moebit_numerics_in_force(args->numerics, "combine");
    if (args->router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_NONE)
        return MOEBIT_SITE_INPUT;
    /* A norm of the row would take the weight out again. */
    if (variant == MOEBIT_FINALIZE_EXPERT_NORM)
        return MOEBIT_SITE_SUM;
    switch ((moebit_router_weight_at)moebit_numerics_in_force(args->numerics, "router_weight_at")) {
    case MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION:
        return MOEBIT_SITE_ACTIVATION;
    case MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR:
    case MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR_BF16:
    case MOEBIT_ROUTER_WEIGHT_AT_ROW:
    case MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED:
        return MOEBIT_SITE_ROW;
    case MOEBIT_ROUTER_WEIGHT_AT_SUM:
        break;
    }
    return moebit_combine_of(variant, combine) == MOEBIT_COMBINE_ATOMIC ? MOEBIT_SITE_GEMM2
                                                                        : MOEBIT_SITE_SUM;
}

bool moebit_moe_rows_are_weighted(const moebit_moe_args *args)
{
    return args && moebit_weight_site_of(args) != MOEBIT_SITE_SUM;
}

static bool may_fuse(const moebit_context *context, const moebit_chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    const bool whole = part->layer.gemm1.split.warps == 0 && part->layer.gemm2.split.warps == 0;
    const moebit_moe_args *args = &plan->args;
    const bool wants_x = moebit_moe_runs(plan, MOEBIT_STAGE_QUANTIZE) &&
                         (moebit_present(&args->x_data) || moebit_present(&args->x_scale) ||
                          moebit_present(&args->x_token_scale));
    return moebit_moe_runs(plan, MOEBIT_STAGE_GEMM1) && moebit_moe_runs(plan, MOEBIT_STAGE_GEMM2) &&
           plan->numerics.gemm1_out != MOEBIT_GEMM1_OUT_FP8_BLOCK && !wants_x &&
           (whole || context->backend.splits) && args->weights->shards == 1 &&
           !moebit_present(&args->gemm1) && !moebit_present(&args->activation) &&
           !moebit_present(&args->h) && !moebit_present(&args->h_scale) &&
           !moebit_present(&args->h_token_scale);
}

/* TRT-LLM-gen's FP8 block GEMM stores gate and up as fp8_block before the activation. */
static void round_to_fp8_block(moebit_context *context, const moebit_chunk *part)
{
    moebit_quantized rounded = {MOEBIT_FORMAT_FP8_BLOCK, .block_rows = 1, .rows = part->routes,
                                .cols = part->layer.gate_up.cols};
    moebit_complete_quantized(context, &rounded);
    moebit_quantize_job quantize = moebit_quantize_job_for(
        &part->plan->numerics, MOEBIT_RECIPE_TRTLLM_GEMM, &part->gemm1, &rounded);
    quantize.scale_type = MOEBIT_SCALE_TYPE_F32;
    moebit_quantize_compose(context, quantize);
    const moebit_dequantize_job widen = {
        .rows = rounded.rows, .cols = rounded.cols, .x = quantize.out, .y = quantize.source.x};
    MOEBIT_RUN(context, dequantize, &widen);
}

static void run_stages(moebit_context *context, moebit_chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    moebit_layer *layer = &part->layer;
    moebit_run_routing(context, layer);
    if (plan->args.first_stage == MOEBIT_STAGE_FINALIZE)
        return;
    moebit_complete_intermediates(context, part);
    moebit_describe_experts(part);
    moebit_sort_routes(context, layer);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_QUANTIZE))
        moebit_quantize_compose(context, layer->quantize);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_GEMM1)) {
        layer->gemm1.d = part->gemm1.data;
        layer->gemm1.d_stride = moebit_stride(&part->gemm1);
        moebit_multiply(context, part, &layer->gemm1, plan->args.weights->w13_pieces);
        MOEBIT_RUN(context, gate_up, &layer->gate_up);
        if (plan->numerics.gemm1_out == MOEBIT_GEMM1_OUT_FP8_BLOCK)
            round_to_fp8_block(context, part);
    }
    if (moebit_moe_runs(plan, MOEBIT_STAGE_ACTIVATION))
        MOEBIT_RUN(context, activate, &layer->activate);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_REQUANTIZE))
        moebit_quantize_compose(context, layer->requantize);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_GEMM2)) {
        layer->gemm2.d = moebit_take(context, part->routes * layer->down.cols, sizeof(float));
        layer->down.sums = (moebit_view){layer->gemm2.d, layer->gemm2.d_stride, MOEBIT_DTYPE_F32};
        moebit_multiply(context, part, &layer->gemm2, plan->args.weights->w2_pieces);
        MOEBIT_RUN(context, down, &layer->down);
    }
}

static void run_finalize(moebit_context *context, const moebit_chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    moebit_finalize_plan finalize = plan->finalize;
    moebit_finalize_args *args = &finalize.args;
    moebit_tensor *by_token[] = {&args->arrival, &args->shared_output, &args->residual,
                                 &args->y,       &args->residual_out,  &args->norm_out};
    for (size_t i = 0; i < sizeof by_token / sizeof by_token[0]; i++)
        *by_token[i] = moebit_chunk_tokens(part, by_token[i]);
    args->rows = part->gemm2;
    args->row_map = part->row_map;
    args->weights = plan->weight_site == MOEBIT_SITE_SUM ? part->weights : (moebit_tensor){0};
    finalize.tokens = part->tokens;
    finalize.routes = part->layer.down.routes;
    finalize.bias = plan->numerics.bias2 == MOEBIT_ORDER_AFTER ? plan->args.weights->w2_bias : NULL;
    moebit_finalize_compose(context, &finalize);
}

static void run_chunk(moebit_context *context, moebit_chunk *part)
{
    moebit_describe_routing(context, part);
    moebit_slice_intermediates(context, part);
    moebit_describe_experts(part);
    if (!context->backend.fused_layer || !may_fuse(context, part) ||
        !context->backend.fused_layer(context, &part->layer))
        run_stages(context, part);
    if (moebit_moe_runs(part->plan, MOEBIT_STAGE_FINALIZE))
        run_finalize(context, part);
}

/* Leaves each route's expert in the caller's row_map. */
static void note_experts(moebit_context *context, moebit_chunk *part)
{
    moebit_describe_routing(context, part);
    part->layer.slots.route_experts = part->row_map.data;
    part->layer.slots.replicas.load = NULL; /* the second routing counts */
    moebit_run_routing(context, &part->layer);
}

static void for_each_chunk(moebit_context *context, const moebit_moe_plan *plan,
                           void (*run)(moebit_context *, moebit_chunk *))
{
    const int64_t step =
        plan->args.chunk_tokens > 0 ? plan->args.chunk_tokens : context->backend.chunk_tokens;
    const size_t mark = context->workspace.used;
    for (int64_t first = 0; first < plan->tokens && moebit_ok(context); first += step) {
        const int64_t tokens = moebit_least(step, plan->tokens - first);
        moebit_chunk part = {plan, first, tokens, first * plan->slots,
                             .routes = tokens * plan->slots};
        run(context, &part);
        context->workspace.used = mark;
    }
}

/* A permuted row depends on the whole batch, so all of it is routed beforehand. */
static void permute_batch(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const size_t mark = context->workspace.used;
    for_each_chunk(context, plan, note_experts);
    const moebit_permute_job job = {
        .tokens = plan->tokens,
        .slots = plan->slots,
        .ids = {args->row_map.data, plan->slots, MOEBIT_DTYPE_I32},
        .experts = args->weights->experts,
        .tile = args->tile_tokens_dim,
        .offsets = moebit_take(context, args->weights->experts + 1, sizeof(int32_t)),
        .row_map = args->row_map.data,
    };
    context->backend.permute(context, &job);
    context->workspace.used = mark;
}

void moebit_moe_compose(moebit_context *context, const void *opaque)
{
    const moebit_moe_plan *plan = opaque;
    if (plan->args.tile_tokens_dim > 0)
        permute_batch(context, plan);
    for_each_chunk(context, plan, run_chunk);
}

static moebit_status call(moebit_context *context, const moebit_moe_args *args,
                          void (*act)(moebit_context *, moebit_composition *, const void *))
{
    moebit_moe_plan plan;
    moebit_moe_defaults(&plan.args, sizeof plan.args);
    if (!moebit_begin(context, "moe") ||
        !moebit_adopt(context, &plan.args, sizeof plan.args, args) ||
        !moebit_moe_check_overrides(context, &plan.args))
        return moebit_end(context);
    if (moebit_block_argument(&plan.args))
        act(context, moebit_block_compose, &plan.args);
    else if (moebit_moe_check(context, &plan) &&
             moebit_moe_check_ids(context, &plan, act == moebit_execute))
        act(context, moebit_moe_compose, &plan);
    return moebit_end(context);
}

moebit_status moebit_moe(moebit_context *context, const moebit_moe_args *args)
{
    return call(context, args, moebit_execute);
}

moebit_status moebit_moe_reserve(moebit_context *context, const moebit_moe_args *args)
{
    return call(context, args, moebit_reserve);
}
