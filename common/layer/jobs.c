#include "common/layer/jobs.h"

#include "common/layer/multiply.h"
#include "common/ops/quantize.h"
#include "common/options/mma_models.h"

#define SCALE_FLOATS ((int32_t)(sizeof(moebit_expert_scales) / sizeof(float)))

moebit_tensor moebit_chunk_tokens(const moebit_chunk *part, const moebit_tensor *tensor)
{
    return moebit_slice(tensor, part->first_token, part->tokens);
}

static moebit_tensor per_route(const moebit_chunk *part, const moebit_tensor *tensor)
{
    return moebit_slice(tensor, part->first_route, part->routes);
}

static moebit_tensor per_slot(moebit_context *context, const moebit_chunk *part,
                              const moebit_tensor *tensor, moebit_dtype dtype)
{
    const int32_t slots = part->plan->slots;
    return moebit_or_scratch(context,
                             moebit_slice_flat(tensor, part->first_token, part->tokens, slots),
                             dtype, part->tokens, slots);
}

void moebit_describe_routing(moebit_context *context, moebit_chunk *part)
{
    const moebit_moe_plan *plan = part->plan;
    const moebit_moe_args *args = &plan->args;
    moebit_layer *layer = &part->layer;
    const moebit_tensor ids_out = per_slot(context, part, &args->topk_ids_out, MOEBIT_DTYPE_I32);
    part->weights = per_slot(context, part, &args->topk_weights_out, MOEBIT_DTYPE_F32);
    part->row_map = per_slot(context, part, &args->row_map, MOEBIT_DTYPE_I32);
    const moebit_tensor ids = args->route ? ids_out : moebit_chunk_tokens(part, &args->topk_ids);
    const moebit_tensor weights =
        args->route ? part->weights : moebit_chunk_tokens(part, &args->topk_weights);
    const moebit_tensor packed = moebit_chunk_tokens(part, &args->topk_packed);
    const moebit_tensor shared_weights = moebit_chunk_tokens(part, &args->shared_weights);
    layer->slots = (moebit_slots_job){
        .rows = part->tokens,
        .cols = plan->slots,
        .top_k = plan->top_k,
        .ids = moebit_view_of(&ids),
        .weights = moebit_view_of(&weights),
        .shared_weights = moebit_view_of(&shared_weights),
        .packed = moebit_view_of(&packed),
        .replicas = plan->replicas,
        .num_experts = plan->num_experts,
        .local_offset = args->local_expert_offset,
        .local_experts = args->weights->experts - args->weights->shared_experts,
        .expert_map = moebit_address_of(&args->expert_map),
        .route_ids = ids_out.data,
        .route_weights = part->weights.data,
        .route_experts = moebit_take(context, part->routes, sizeof(int32_t)),
        .route_rows = args->tile_tokens_dim == 0 ? part->row_map.data : NULL,
        .first_row = moebit_present(&args->gemm2) ? part->first_route : 0,
    };
    layer->slots.replicas.first_token = part->first_token;
    layer->routed = args->route != NULL;
    if (layer->routed) {
        layer->route = moebit_route_prepare(context, &plan->route, part->first_token, part->tokens);
        layer->route.ids = layer->slots.ids;
        layer->route.weights = layer->slots.weights;
    }
}

void moebit_slice_intermediates(moebit_context *context, moebit_chunk *part)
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
        moebit_arrange_job job = moebit_scale_job_for(
            args->x_scale_layout, &part->x.scale, part->plan->tokens * part->plan->x_rows_per_token,
            args->x_scale.data, true);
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

static void describe_quantizers(moebit_chunk *part, moebit_routes routes)
{
    const moebit_moe_args *args = &part->plan->args;
    const moebit_numerics *numerics = &part->plan->numerics;
    moebit_quantize_job *first = &part->layer.quantize, *second = &part->layer.requantize;
    const moebit_tensor x = moebit_chunk_tokens(part, &args->x);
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
    if (moebit_has_row_scales(args->weights->act_format)) {
        first->out.scales = part->x_token_scale.data;
        second->out.scales = part->h_token_scale.data;
        first->out.scale_stride = second->out.scale_stride = 1;
        return;
    }
    if (args->weights->per_token_scale) {
        first->per_token_base = 1 / MOEBIT_NVFP4_RANGE;
        second->per_token_base = args->weights->h_token_base != 0
                                     ? args->weights->h_token_base
                                     : 1 / (MOEBIT_E2M1_MAX * second->four_over_six.scale_max);
        first->token_scale = part->x_token_scale.data;
        second->token_scale = part->h_token_scale.data;
        return;
    }
    first->encode = &routes.scales->x_encode;
    first->decode = &routes.scales->x_decode;
    second->encode = &routes.scales->h_encode;
    second->decode = &routes.scales->h_decode;
    second->expert_stride = SCALE_FLOATS;
}

static moebit_gemm_job describe_gemm(const moebit_chunk *part, const moebit_quantized *a,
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
void moebit_describe_experts(moebit_chunk *part)
{
    const moebit_moe_args *args = &part->plan->args;
    const moebit_numerics *numerics = &part->plan->numerics;
    const moebit_weights *weights = args->weights;
    moebit_layer *layer = &part->layer;
    layer->folded_raw = weights->always_raw || numerics->scale_folding != MOEBIT_SCALE_FOLDING_REAL;
    layer->clamps = weights->clamps;
    const moebit_routes routes = {layer->slots.route_experts, layer->slots.route_weights,
                                  weights->scales + moebit_scales_offset(weights->experts,
                                                                         numerics->input_scales,
                                                                         numerics->scale_folding)};
    const bool saturates = numerics->overflow == MOEBIT_OVERFLOW_SATURATE;
    const bool bf16_gate_up = numerics->gemm1_out == MOEBIT_GEMM1_OUT_BF16;
    const moebit_weight_site weight_site = part->plan->weight_site;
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
        .channel_scale = weights->w13_channel_scale,
        .token_scale = part->x_token_scale.data,
        .routes_per_row = layer->gemm1.routes_per_row,
        .weighted = args->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR,
        .bf16 = bf16_gate_up && !(weights->w13_bias && numerics->bias1 == MOEBIT_BIAS1_ACTIVATION),
        .saturates = saturates,
        .rounds_before_bias =
            bf16_gate_up && weights->w13_bias && numerics->bias1 != MOEBIT_BIAS1_BEFORE,
        .scale_order = numerics->scale_order,
        .values = moebit_view_of(&part->gemm1),
    };
    layer->activate = (moebit_activate_job){
        .rows = part->routes,
        .cols = weights->intermediate,
        .routes = routes,
        .rule = {weights->activation, numerics->activation_form, numerics->sigmoid, numerics->tanh,
                 numerics->gate_type == MOEBIT_PRECISION_BF16},
        .saturates = saturates,
        .weighted = weight_site == MOEBIT_SITE_ACTIVATION,
        .bf16 = numerics->intermediate == MOEBIT_PRECISION_BF16,
        .gate_up = moebit_view_of(&part->gemm1),
        .h = moebit_view_of(&part->activation),
    };
    layer->down = (moebit_down_job){
        .rows = part->routes,
        .cols = weights->hidden,
        .routes = routes,
        .bias = numerics->bias2 == MOEBIT_ORDER_BEFORE ? weights->w2_bias : NULL,
        .channel_scale = weights->w2_channel_scale,
        .token_scale = part->h_token_scale.data,
        .weighted = weight_site == MOEBIT_SITE_GEMM2,
        .weight_at = numerics->router_weight_at,
        .scale_order = numerics->scale_order,
        .rounds_before_bias = part->plan->rounds_before_bias2,
        .saturates = saturates,
        .out = moebit_view_of(&rows),
        .out_rows = permuted ? part->row_map.data : NULL,
        .clears = kept && !permuted,
    };
    moebit_describe_splits(numerics, layer);
}

void moebit_complete_intermediates(moebit_context *context, moebit_chunk *part)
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
