/* The layer, composed once from the backend's stages, a chunk of tokens at a time. */
#include "common/moe.h"

#include "common/dot.h"
#include "common/quantize.h"

#define TERM_FLOATS ((int32_t)(sizeof(moebit_expert_terms) / sizeof(float)))

/* The caller's tensors cut to some tokens; those that the caller lacks are absent until needed. */
typedef struct chunk {
    const moebit_moe_plan *plan;
    int64_t first_token, tokens;
    int64_t first_route, routes;
    moebit_quantized x, h;
    moebit_tensor x_token_scale, h_token_scale, gemm1, activation;
    moebit_tensor weights, row_map, gemm2; /* row_map indexes gemm2 */
    moebit_layer layer;
} chunk;

void moebit_moe_defaults(moebit_moe_args *args, size_t size)
{
    const moebit_moe_args defaults = {.last_stage = MOEBIT_STAGE_FINALIZE};
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

static moebit_tensor per_token(const chunk *part, const moebit_tensor *tensor)
{
    return moebit_slice(tensor, part->first_token, part->tokens);
}

static moebit_tensor per_route(const chunk *part, const moebit_tensor *tensor)
{
    return moebit_slice(tensor, part->first_route, part->routes);
}

static moebit_tensor per_slot(moebit_context *context, const chunk *part,
                              const moebit_tensor *tensor, moebit_dtype dtype)
{
    const int32_t slots = part->plan->slots;
    return moebit_or_scratch(context,
                             moebit_slice_flat(tensor, part->first_token, part->tokens, slots),
                             dtype, part->tokens, slots);
}

static void describe_routing(moebit_context *context, chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    const moebit_moe_args *args = &plan->args;
    moebit_layer *layer = &part->layer;
    const moebit_tensor ids_out = per_slot(context, part, &args->topk_ids_out, MOEBIT_DTYPE_I32);
    part->weights = per_slot(context, part, &args->topk_weights_out, MOEBIT_DTYPE_F32);
    part->row_map = per_slot(context, part, &args->row_map, MOEBIT_DTYPE_I32);
    const moebit_tensor ids = args->route ? ids_out : per_token(part, &args->topk_ids);
    const moebit_tensor weights =
        args->route ? part->weights : per_token(part, &args->topk_weights);
    const moebit_tensor packed = per_token(part, &args->topk_packed);
    layer->slots = (moebit_slots_job){
        .rows = part->tokens,
        .cols = plan->slots,
        .top_k = plan->top_k,
        .ids = moebit_view_of(&ids),
        .weights = moebit_view_of(&weights),
        .packed = moebit_view_of(&packed),
        .num_experts = plan->num_experts,
        .local_offset = args->local_expert_offset,
        .local_experts = args->weights->experts - args->weights->shared_experts,
        .expert_map = moebit_data(&args->expert_map),
        .route_ids = ids_out.data,
        .route_weights = part->weights.data,
        .route_experts = moebit_take(context, part->routes, sizeof(int32_t)),
        .route_rows = args->tile_tokens_dim == 0 ? part->row_map.data : NULL,
        .first_row = moebit_present(&args->gemm2) ? part->first_route : 0,
    };
    layer->routed = args->route != NULL;
    if (layer->routed) {
        layer->route = moebit_route_prepare(context, &plan->route, part->first_token, part->tokens);
        layer->route.ids = layer->slots.ids;
        layer->route.weights = layer->slots.weights;
    }
}

static void run_routing(moebit_context *context, const moebit_layer *layer)
{
    if (layer->routed)
        context->backend.route(context, &layer->route);
    MOEBIT_RUN(context, slots, &layer->slots);
}

static void slice_intermediates(moebit_context *context, chunk *part)
{
    const moebit_moe_args *args = &part->plan->args;
    const moebit_weights *weights = args->weights;
    const int64_t first_x = part->first_token * part->plan->x_rows_per_token;
    const int64_t x_rows = part->tokens * part->plan->x_rows_per_token;
    part->x = (moebit_quantized){weights->act_format, .block_rows = 1, .rows = x_rows,
                                 .cols = weights->hidden,
                                 .data = moebit_slice(&args->x_data, first_x, x_rows)};
    if (args->x_scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR) {
        part->x.scale = moebit_slice(&args->x_scale, first_x, x_rows);
    } else if (args->first_stage == MOEBIT_STAGE_GEMM1) {
        moebit_complete_quantized(context, &part->x);
        moebit_arrange_job job = moebit_arrange_job_for(
            (moebit_arrangement){.swizzle = args->x_scale_layout}, &part->x.scale,
            part->plan->tokens * part->plan->x_rows_per_token, args->x_scale.data, true);
        job.first_row = first_x;
        job.rows = x_rows;
        MOEBIT_RUN(context, arrange, &job);
    }
    part->h = (moebit_quantized){weights->act_format,
                                 .block_rows = 1,
                                 .rows = part->routes,
                                 .cols = weights->intermediate,
                                 .data = per_route(part, &args->h),
                                 .scale = per_route(part, &args->h_scale)};
    part->x_token_scale = moebit_slice_flat(&args->x_token_scale, first_x, x_rows, 1);
    part->h_token_scale =
        moebit_slice_flat(&args->h_token_scale, part->first_route, part->routes, 1);
    part->gemm1 = per_route(part, &args->gemm1);
    part->activation = per_route(part, &args->activation);
    part->gemm2 = args->last_stage < MOEBIT_STAGE_GEMM2
                      ? args->gemm2
                      : moebit_or_scratch(context, args->gemm2, MOEBIT_DTYPE_BF16, part->routes,
                                          weights->hidden);
}

static void describe_quantizers(chunk *part, moebit_routes routes)
{
    const moebit_moe_args *args = &part->plan->args;
    const moebit_numerics *numerics = &part->plan->numerics;
    moebit_quantize_job *first = &part->layer.quantize, *second = &part->layer.requantize;
    const moebit_tensor x = per_token(part, &args->x);
    *first = moebit_quantize_job_for(numerics, numerics->recipe, &x, &part->x);
    *second =
        moebit_quantize_job_for(numerics, numerics->requantize_recipe, &part->activation, &part->h);
    second->source.x.dtype = MOEBIT_DTYPE_F32;
    second->source.route_experts = routes.experts;
    if (args->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X) {
        first->source.route_weights = routes.weights;
        first->source.routes_per_row = part->plan->slots;
        first->source.route_experts = routes.experts;
    }
    if (args->weights->per_token_scale) {
        first->per_token_base = 1 / MOEBIT_NVFP4_RANGE;
        second->per_token_base = 1 / (MOEBIT_E2M1_MAX * second->four_over_six.scale_max);
        first->token_scale = part->x_token_scale.data;
        second->token_scale = part->h_token_scale.data;
        return;
    }
    first->encode = &routes.terms->x_encode;
    first->decode = &routes.terms->x_decode;
    second->encode = &routes.terms->h_encode;
    second->decode = &routes.terms->h_decode;
    second->expert_stride = TERM_FLOATS;
}

static moebit_gemm_job describe_gemm(const chunk *part, const moebit_quantized *a,
                                     const moebit_matrices *b)
{
    return (moebit_gemm_job){
        .plan = moebit_plan_dot(&part->plan->numerics, a->format, b->plain.format, b->cols),
        .a = moebit_operand_of(a),
        .b = *b,
        .routes = part->routes,
        .routes_per_row = (int32_t)(part->routes / a->rows),
        .d_stride = b->rows,
    };
}

/* Every job after routing, on whichever buffers the chunk has so far. */
static void describe_experts(chunk *part)
{
    const moebit_moe_args *args = &part->plan->args;
    const moebit_numerics *numerics = &part->plan->numerics;
    const moebit_weights *weights = args->weights;
    moebit_layer *layer = &part->layer;
    layer->folded_raw = weights->always_raw || numerics->scale_folding == MOEBIT_SCALE_FOLDING_RAW;
    layer->clamps = weights->clamps;
    const moebit_routes routes = {layer->slots.route_experts, layer->slots.route_weights,
                                  layer->folded_raw ? weights->raw_terms : weights->real_terms};
    const bool permuted = args->tile_tokens_dim > 0, kept = moebit_present(&args->gemm2);
    const moebit_tensor rows = kept && !permuted ? per_route(part, &args->gemm2) : part->gemm2;
    describe_quantizers(part, routes);
    layer->quantized = args->first_stage != MOEBIT_STAGE_QUANTIZE;
    layer->gemm1 = describe_gemm(part, &part->x, &weights->w13);
    layer->gemm2 = describe_gemm(part, &part->h, &weights->w2);
    layer->gate_up = (moebit_gate_up_job){
        .rows = part->routes,
        .cols = weights->w13.rows,
        .gate_cols = weights->intermediate,
        .routes = routes,
        .bias = weights->w13_bias,
        .token_scale = part->x_token_scale.data,
        .routes_per_row = layer->gemm1.routes_per_row,
        .weighted = args->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR,
        .bf16 = numerics->gemm1_out == MOEBIT_GEMM1_OUT_BF16,
        .values = moebit_view_of(&part->gemm1),
    };
    layer->activate = (moebit_activate_job){
        .rows = part->routes,
        .cols = weights->intermediate,
        .routes = routes,
        .rule = {weights->activation, numerics->activation_form, numerics->sigmoid, numerics->tanh},
        .bf16 = numerics->intermediate == MOEBIT_PRECISION_BF16,
        .gate_up = moebit_view_of(&part->gemm1),
        .h = moebit_view_of(&part->activation),
    };
    layer->down = (moebit_down_job){
        .rows = part->routes,
        .cols = weights->hidden,
        .routes = routes,
        .bias = numerics->bias2 == MOEBIT_ORDER_BEFORE ? weights->w2_bias : NULL,
        .token_scale = part->h_token_scale.data,
        .weighted = numerics->combine == MOEBIT_COMBINE_ATOMIC &&
                    args->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_NONE,
        .out = moebit_view_of(&rows),
        .out_rows = permuted ? part->row_map.data : NULL,
        .clears = kept && !permuted,
    };
}

static bool may_fuse(const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const bool wants_x = moebit_moe_runs(plan, MOEBIT_STAGE_QUANTIZE) &&
                         (moebit_present(&args->x_data) || moebit_present(&args->x_scale) ||
                          moebit_present(&args->x_token_scale));
    return moebit_moe_runs(plan, MOEBIT_STAGE_GEMM1) && moebit_moe_runs(plan, MOEBIT_STAGE_GEMM2) &&
           plan->numerics.gemm1_out != MOEBIT_GEMM1_OUT_FP8_BLOCK && !wants_x &&
           !moebit_present(&args->gemm1) && !moebit_present(&args->activation) &&
           !moebit_present(&args->h) && !moebit_present(&args->h_scale) &&
           !moebit_present(&args->h_token_scale);
}

static void complete_intermediates(moebit_context *context, chunk *part)
{
    const moebit_weights *weights = part->plan->args.weights;
    moebit_complete_quantized(context, &part->x);
    moebit_complete_quantized(context, &part->h);
    if (weights->per_token_scale) {
        part->x_token_scale =
            moebit_or_scratch(context, part->x_token_scale, MOEBIT_DTYPE_F32, part->x.rows, 1);
        part->h_token_scale =
            moebit_or_scratch(context, part->h_token_scale, MOEBIT_DTYPE_F32, part->routes, 1);
    }
    part->gemm1 =
        moebit_or_scratch(context, part->gemm1, MOEBIT_DTYPE_F32, part->routes, weights->w13.rows);
    part->activation = moebit_or_scratch(context, part->activation, MOEBIT_DTYPE_F32, part->routes,
                                         weights->intermediate);
}

static void sort_routes(moebit_context *context, chunk *part)
{
    moebit_layer *layer = &part->layer;
    const int32_t experts = part->plan->args.weights->experts;
    const moebit_permute_job job = {
        .tokens = part->tokens,
        .slots = part->plan->slots,
        .ids = {layer->slots.route_experts, part->plan->slots, MOEBIT_DTYPE_I32},
        .experts = experts,
        .tile = 1,
        .offsets = moebit_take(context, experts + 1, sizeof(int32_t)),
        .sources = moebit_take(context, part->routes, sizeof(int32_t)),
        .source_divisor = 1,
    };
    context->backend.permute(context, &job);
    layer->gemm1.offsets = layer->gemm2.offsets = job.offsets;
    layer->gemm1.order = layer->gemm2.order = job.sources;
}

/* TRT-LLM-gen's FP8 block GEMM stores gate and up as fp8_block before the activation. */
static void round_to_fp8_block(moebit_context *context, const chunk *part)
{
    moebit_quantized rounded = {MOEBIT_FORMAT_FP8_BLOCK, .block_rows = 1, .rows = part->routes,
                                .cols = part->layer.gate_up.cols};
    moebit_complete_quantized(context, &rounded);
    moebit_quantize_job quantize = moebit_quantize_job_for(
        &part->plan->numerics, MOEBIT_RECIPE_TRTLLM, &part->gemm1, &rounded);
    quantize.scale_type = MOEBIT_SCALE_TYPE_F32;
    moebit_quantize_compose(context, quantize);
    const moebit_dequantize_job widen = {
        .rows = rounded.rows, .cols = rounded.cols, .x = quantize.out, .y = quantize.source.x};
    MOEBIT_RUN(context, dequantize, &widen);
}

static void run_stages(moebit_context *context, chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    moebit_layer *layer = &part->layer;
    run_routing(context, layer);
    if (plan->args.first_stage == MOEBIT_STAGE_FINALIZE)
        return;
    complete_intermediates(context, part);
    describe_experts(part);
    sort_routes(context, part);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_QUANTIZE))
        moebit_quantize_compose(context, layer->quantize);
    if (moebit_moe_runs(plan, MOEBIT_STAGE_GEMM1)) {
        layer->gemm1.d = part->gemm1.data;
        layer->gemm1.d_stride = moebit_stride(&part->gemm1);
        context->backend.gemm(context, &layer->gemm1);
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
        context->backend.gemm(context, &layer->gemm2);
        MOEBIT_RUN(context, down, &layer->down);
    }
}

static void run_finalize(moebit_context *context, const chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    moebit_finalize_plan finalize = plan->finalize;
    moebit_finalize_args *args = &finalize.args;
    moebit_tensor *by_token[] = {&args->arrival, &args->shared_output, &args->residual,
                                 &args->y,       &args->residual_out,  &args->norm_out};
    for (size_t i = 0; i < sizeof by_token / sizeof by_token[0]; i++)
        *by_token[i] = per_token(part, by_token[i]);
    const bool weighted = part->layer.down.weighted ||
                          plan->args.router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_NONE;
    args->rows = part->gemm2;
    args->row_map = part->row_map;
    args->weights = weighted ? (moebit_tensor){0} : part->weights;
    finalize.tokens = part->tokens;
    finalize.routes = part->layer.down.routes;
    finalize.bias = plan->numerics.bias2 == MOEBIT_ORDER_AFTER ? plan->args.weights->w2_bias : NULL;
    moebit_finalize_compose(context, &finalize);
}

static void run_chunk(moebit_context *context, chunk *part)
{
    describe_routing(context, part);
    slice_intermediates(context, part);
    describe_experts(part);
    if (!context->backend.fused_layer || !may_fuse(part->plan) ||
        !context->backend.fused_layer(context, &part->layer))
        run_stages(context, part);
    if (moebit_moe_runs(part->plan, MOEBIT_STAGE_FINALIZE))
        run_finalize(context, part);
}

/* Leaves each route's expert in the caller's row_map. */
static void note_experts(moebit_context *context, chunk *part)
{
    describe_routing(context, part);
    part->layer.slots.route_experts = part->row_map.data;
    run_routing(context, &part->layer);
}

static void for_each_chunk(moebit_context *context, const moebit_moe_plan *plan,
                           void (*run)(moebit_context *, chunk *))
{
    const int64_t step =
        plan->args.chunk_tokens > 0 ? plan->args.chunk_tokens : context->backend.chunk_tokens;
    const size_t mark = context->workspace.used;
    for (int64_t first = 0; first < plan->tokens && moebit_ok(context); first += step) {
        const int64_t tokens = moebit_least(step, plan->tokens - first);
        chunk part = {plan, first, tokens, first * plan->slots, .routes = tokens * plan->slots};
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

static void compose(moebit_context *context, const void *opaque)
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
    if (moebit_begin(context, "moe") && moebit_adopt(context, &plan.args, sizeof plan.args, args) &&
        moebit_moe_check(context, &plan))
        act(context, compose, &plan);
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
