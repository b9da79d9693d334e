#include "validate/ops/moe.h"

/* Most drawn layers have the formats that models come in, and NVFP4 has most of the recipes. */
static void fit_formats(moebit_maker *maker, moebit_layer_arguments *layer)
{
    moebit_weights_args *weights = &layer->weights;
    moebit_numerics *numerics = &maker->settings.numerics;
    if (moebit_draw_one_in(maker, 3, false))
        weights->format = MOEBIT_FORMAT_NVFP4;
    if (!moebit_draw_one_in(maker, 4, false))
        weights->act_format = moebit_usual_act_format(weights->format);
    if (weights->format <= MOEBIT_FORMAT_MXFP4 && moebit_draw_one_in(maker, 6, false))
        weights->act_format = MOEBIT_FORMAT_BF16;
    if (weights->act_format != MOEBIT_FORMAT_NVFP4)
        weights->per_token_scale = false;
    if (weights->format == MOEBIT_FORMAT_FP8_BLOCK)
        layer->scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    if (layer->w13_layout)
        weights->layout = MOEBIT_WEIGHT_LAYOUT_GATE_UP;
    moebit_fit_recipe(maker, &numerics->recipe, weights->act_format);
    moebit_fit_recipe(maker, &numerics->requantize_recipe, weights->act_format);
}

static void fit_stages(moebit_maker *maker, moebit_layer_arguments *layer)
{
    moebit_moe_args *call = &layer->call;
    if (moebit_draw_one_in(maker, 10, false))
        call->first_stage = MOEBIT_STAGE_GEMM1;
    if (call->first_stage > call->last_stage)
        call->last_stage = MOEBIT_STAGE_FINALIZE;
    if (call->first_stage != MOEBIT_STAGE_GEMM1 ||
        !moebit_scale_layout_applies(call->x_scale_layout, layer->weights.act_format))
        call->x_scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    /* Backends have their own path for the plain sum. */
    if (call->last_stage != MOEBIT_STAGE_FINALIZE || moebit_draw_one_in(maker, 2, false))
        moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
}

static void make_replicas(moebit_maker *maker, moebit_layer_arguments *layer)
{
    if (maker->exploring)
        layer->call.local_expert_offset = 0;
    if (moebit_draw_one_in(maker, 4, false))
        return;
    moebit_make_placement(maker, maker->shape.experts, layer->redundant);
    if (moebit_draw_one_in(maker, 2, false))
        moebit_make_replica_tables(maker, maker->shape.experts, layer->redundant);
}

/* Places a part of the experts on this rank, by an offset or by a map and perhaps a list to keep.
 * Gives the experts in the weights, the shared ones included. */
static int64_t make_placement(moebit_maker *maker, moebit_layer_arguments *layer, int64_t *kept)
{
    moebit_moe_args *call = &layer->call;
    int64_t experts = call->num_experts = maker->shape.experts;
    int64_t shared = layer->route.num_shared_experts;
    if (layer->redundant) {
        make_replicas(maker, layer);
        *kept = experts + layer->redundant + shared;
        return experts + shared;
    }
    bool mapped = moebit_draw_one_in(maker, 6, false);
    if (maker->exploring && (mapped || call->local_expert_offset >= experts))
        call->local_expert_offset = 0;
    int64_t local = experts - call->local_expert_offset;
    if (local < 1) {
        maker->status = moebit_error_set(maker->error, MOEBIT_INVALID,
                                         "local_expert_offset (%d) leaves none of the %d experts",
                                         call->local_expert_offset, call->num_experts);
        return *kept = 0;
    }
    if (moebit_draw_one_in(maker, 4, false))
        local = moebit_draw(maker, 1, local, local);
    *kept = local + shared;
    if (!mapped)
        return *kept;

    int64_t turn = moebit_draw(maker, 0, experts - 1, 0);
    moebit_tensor map =
        moebit_make_zeros(maker, "expert_map", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts));
    for (int64_t id = 0; id < moebit_count_elements(&map); id++) {
        int64_t place = (experts + turn - id) % experts;
        moebit_element_put(&map, id, (uint64_t)(place < local ? place : -1));
    }
    if (moebit_draw_one_in(maker, 2, false))
        return *kept;
    moebit_tensor keep =
        moebit_make_zeros(maker, "keep", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, *kept));
    for (int64_t i = 0; i < moebit_count_elements(&keep); i++)
        moebit_element_put(&keep, i, (uint64_t)(i < local ? local - i : i + 1));
    return *kept + 1;
}

static void make_packed(moebit_maker *maker, moebit_tensor slots)
{
    moebit_make_ids(maker, "topk_packed", slots, maker->shape.experts);
    if (moebit_maker_ok(maker))
        maker->status = moebit_file_view(maker->file, "topk_packed", &slots, maker->error);
    for (int64_t i = 0; moebit_maker_ok(maker) && i < moebit_count_elements(&slots); i++) {
        uint64_t weight =
            (uint64_t)moebit_random_between(&maker->random, 0x3d00, 0x3f80); /* BF16 */
        moebit_element_put(&slots, i, moebit_element_bits(&slots, i) << 16 | weight);
    }
}

static void make_routing(moebit_maker *maker, moebit_layer_arguments *layer)
{
    moebit_route_args *route = &layer->route;
    bool given = maker->routes == MOEBIT_ROUTES_INVALID_IDS || moebit_draw_one_in(maker, 4, false);
    if (!given) {
        bool with_gate = moebit_draw_one_in(maker, 4, moebit_key_given(maker, "logits_dtype"));
        moebit_make_router(maker, route, with_gate);
        if (with_gate && layer->call.first_stage != MOEBIT_STAGE_QUANTIZE)
            moebit_make_values(
                maker, "gate_input",
                moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, maker->tokens, maker->shape.hidden), 1);
        return;
    }
    route->top_k = route->top_k ? route->top_k : maker->shape.top_k;
    moebit_tensor slots = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, maker->tokens, route->top_k);
    if (moebit_draw_one_in(maker, 3, false)) {
        make_packed(maker, slots);
        return;
    }
    slots.dtype = moebit_draw_index_type(maker);
    moebit_make_ids(maker, "topk_ids", slots, maker->shape.experts);
    slots.dtype = moebit_draw_float_type(maker, MOEBIT_DTYPE_F32);
    moebit_make_around(maker, "topk_weights", slots, 0.5f, 0.45f);
}

static void make_quantized_rows(moebit_maker *maker, const moebit_layer_arguments *layer,
                                const char *const names[3], int64_t rows, int64_t cols)
{
    moebit_format format = layer->weights.act_format;
    moebit_quantized_request request = {
        .name = names[0],
        .scale_name = moebit_format_describe(format)->block ? names[1] : NULL,
        .format = format,
        .plain = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, cols),
        .block_rows = 1,
        .scale_layout = layer->call.x_scale_layout,
        .deviation = 1};
    float decode = moebit_make_quantized(maker, &request);
    if (moebit_has_token_scales(&layer->weights))
        moebit_make_around(maker, names[2], moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, rows), decode,
                           decode / 4);
}

/* What the first stage reads. */
static void make_input(moebit_maker *maker, const moebit_layer_arguments *layer, int64_t experts)
{
    const moebit_moe_args *call = &layer->call;
    int64_t routes =
        maker->tokens * ((int64_t)layer->route.top_k + layer->route.num_shared_experts);
    int64_t hidden = maker->shape.hidden;
    moebit_tensor rows =
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, routes, maker->shape.intermediate);
    switch (call->first_stage) {
    case MOEBIT_STAGE_QUANTIZE:
        rows.dtype = moebit_draw_float_type(maker, MOEBIT_DTYPE_BF16);
        moebit_make_values(maker, "x", moebit_tensor_2d(NULL, rows.dtype, maker->tokens, hidden),
                           1);
        break;
    case MOEBIT_STAGE_GEMM1:
        make_quantized_rows(
            maker, layer, (const char *[]){"x", "x_scale", "x_token_scale"},
            call->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X ? routes : maker->tokens,
            hidden);
        break;
    case MOEBIT_STAGE_ACTIVATION:
        rows.shape[1] *= layer->weights.activation == MOEBIT_ACTIVATION_RELU2 ? 1 : 2;
        moebit_make_values(maker, "gemm1", rows, 1);
        break;
    case MOEBIT_STAGE_REQUANTIZE:
        moebit_make_values(maker, "activation", rows, 1);
        break;
    case MOEBIT_STAGE_GEMM2:
        make_quantized_rows(maker, layer, (const char *[]){"h", "h_scale", "h_token_scale"}, routes,
                            rows.shape[1]);
        break;
    case MOEBIT_STAGE_FINALIZE:
        if (call->tile_tokens_dim)
            routes = moebit_permuted_rows(routes, (int32_t)experts, call->tile_tokens_dim);
        moebit_make_values(maker, "gemm2",
                           moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, routes, hidden), 1);
        break;
    }
}

void moebit_settle_layer_keys(moebit_maker *maker, moebit_layer_arguments *layer)
{
    if (!moebit_key_given(maker, "format"))
        layer->weights.format = maker->shape.format;
    if (!moebit_key_given(maker, "act_format"))
        layer->weights.act_format = moebit_usual_act_format(layer->weights.format);
    if (layer->call.x_scale_layout && !moebit_key_given(maker, "first_stage"))
        layer->call.first_stage = MOEBIT_STAGE_GEMM1;
    if (layer->weights.activation == MOEBIT_ACTIVATION_SITU && layer->weights.situ_beta.value == 0)
        layer->weights.situ_beta.value = 4;
    if (layer->call.num_experts)
        maker->shape.experts = layer->call.num_experts;
}

void moebit_make_layer(moebit_maker *maker, void *arguments)
{
    moebit_layer_arguments *layer = arguments;
    moebit_settle_layer_keys(maker, layer);
    if (maker->exploring) {
        fit_formats(maker, layer);
        fit_stages(maker, layer);
    }
    int64_t kept = 0;
    moebit_make_experts(maker, layer, make_placement(maker, layer, &kept));
    make_routing(maker, layer);
    make_input(maker, layer, kept);
    bool plain = layer->finalize.variant == MOEBIT_FINALIZE_TRTLLM && !layer->finalize.norm_variant;
    if (!plain ||
        (layer->call.last_stage == MOEBIT_STAGE_FINALIZE && layer->finalize.routed_scale != 1))
        moebit_make_finalizer(maker, &layer->finalize, 1,
                              (int64_t)layer->route.top_k + layer->route.num_shared_experts);
    else if (maker->exploring)
        moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
}
