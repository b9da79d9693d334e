#include "validate/ops/moe/moe.h"

#include "common/options/activations.h"

#include <math.h>

/* Most drawn layers have the formats that models come in, and NVFP4 has most of the recipes. */
static void fit_formats(moebit_generator *generator, moebit_layer_arguments *layer)
{
    moebit_weights_args *weights = &layer->weights;
    moebit_numerics *numerics = &generator->settings.numerics;
    if (moebit_draw_one_in(generator, 3, false))
        weights->format = MOEBIT_FORMAT_NVFP4;
    if (!moebit_draw_one_in(generator, 4, false))
        weights->act_format = moebit_usual_act_format(weights->format);
    if (moebit_format_describe(weights->format)->packing == 2 &&
        moebit_draw_one_in(generator, 6, false))
        weights->act_format = MOEBIT_FORMAT_BF16;
    if (weights->act_format != MOEBIT_FORMAT_NVFP4)
        weights->per_token_scale = false;
    if (weights->format == MOEBIT_FORMAT_FP8_BLOCK)
        layer->scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    if (layer->w13_layout)
        weights->layout = MOEBIT_WEIGHT_LAYOUT_GATE_UP;
    moebit_fit_recipe(generator, &numerics->recipe, weights->act_format);
    moebit_fit_recipe(generator, &numerics->requantize_recipe, weights->act_format);
}

static void fit_stages(moebit_generator *generator, moebit_layer_arguments *layer)
{
    moebit_moe_args *call = &layer->call;
    if (moebit_draw_one_in(generator, 10, false))
        call->first_stage = MOEBIT_STAGE_GEMM1;
    if (call->first_stage > call->last_stage)
        call->last_stage = MOEBIT_STAGE_FINALIZE;
    if (call->first_stage != MOEBIT_STAGE_GEMM1 ||
        !moebit_scale_layout_applies(call->x_scale_layout, layer->weights.act_format))
        call->x_scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    /* Backends have their own path for the plain sum. */
    if (call->last_stage != MOEBIT_STAGE_FINALIZE || moebit_draw_one_in(generator, 2, false))
        moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
}

static void make_replicas(moebit_generator *generator, moebit_layer_arguments *layer)
{
    if (generator->randomized)
        layer->call.local_expert_offset = 0;
    if (moebit_draw_one_in(generator, 4, false))
        return;
    moebit_make_placement(generator, generator->shape.experts, layer->redundant);
    if (moebit_draw_one_in(generator, 2, false))
        moebit_make_replica_tables(generator, generator->shape.experts, layer->redundant);
}

/* Places a part of the experts on this rank, by an offset or by a map and perhaps a list to keep.
 * Gives the experts in the weights, the shared ones included. */
static int64_t make_placement(moebit_generator *generator, moebit_layer_arguments *layer,
                              int64_t *kept)
{
    moebit_moe_args *call = &layer->call;
    int64_t experts = call->num_experts = generator->shape.experts;
    int64_t shared = layer->route.num_shared_experts;
    if (layer->redundant) {
        make_replicas(generator, layer);
        *kept = experts + layer->redundant + shared;
        return experts + shared;
    }
    bool mapped = moebit_draw_one_in(generator, 6, false);
    if (generator->randomized && (mapped || call->local_expert_offset >= experts))
        call->local_expert_offset = 0;
    int64_t local = experts - call->local_expert_offset;
    if (local < 1) {
        generator->status =
            moebit_error_set(generator->error, MOEBIT_INVALID,
                             "local_expert_offset (%d) leaves none of the %d experts",
                             call->local_expert_offset, call->num_experts);
        return *kept = 0;
    }
    if (moebit_draw_one_in(generator, 4, false))
        local = moebit_draw(generator, 1, local, local);
    *kept = local + shared;
    if (!mapped)
        return *kept;

    int64_t turn = moebit_draw(generator, 0, experts - 1, 0);
    moebit_tensor map = moebit_make_zeros(generator, "expert_map",
                                          moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts));
    for (int64_t id = 0; id < moebit_count_elements(&map); id++) {
        int64_t place = (experts + turn - id) % experts;
        moebit_element_put(&map, id, (uint64_t)(place < local ? place : -1));
    }
    if (moebit_draw_one_in(generator, 2, false))
        return *kept;
    moebit_tensor keep =
        moebit_make_zeros(generator, "keep", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, *kept));
    for (int64_t i = 0; i < moebit_count_elements(&keep); i++)
        moebit_element_put(&keep, i, (uint64_t)(i < local ? local - i : i + 1));
    return *kept + 1;
}

static void make_packed(moebit_generator *generator, moebit_tensor slots)
{
    moebit_make_ids(generator, "topk_packed", slots, generator->shape.experts);
    if (moebit_generator_ok(generator))
        generator->status =
            moebit_file_view(generator->file, "topk_packed", &slots, generator->error);
    for (int64_t i = 0; moebit_generator_ok(generator) && i < moebit_count_elements(&slots); i++) {
        uint64_t weight =
            (uint64_t)moebit_random_between(&generator->random, 0x3d00, 0x3f80); /* BF16 */
        moebit_element_put(&slots, i, moebit_element_bits(&slots, i) << 16 | weight);
    }
}

static void make_routing(moebit_generator *generator, moebit_layer_arguments *layer)
{
    moebit_route_args *route = &layer->route;
    bool given = generator->given_routes || generator->routes == MOEBIT_ROUTES_INVALID_IDS ||
                 moebit_draw_one_in(generator, 4, false);
    if (!given) {
        bool with_gate =
            moebit_draw_one_in(generator, 4, moebit_key_given(generator, "logits_dtype"));
        moebit_make_router(generator, route, with_gate);
        if (with_gate && layer->call.first_stage != MOEBIT_STAGE_QUANTIZE)
            moebit_make_values(generator, "gate_input",
                               moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, generator->tokens,
                                                generator->shape.hidden),
                               1);
        return;
    }
    route->top_k = route->top_k ? route->top_k : generator->shape.top_k;
    moebit_tensor slots = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, route->top_k);
    if (moebit_draw_one_in(generator, 3, false)) {
        make_packed(generator, slots);
        return;
    }
    slots.dtype = moebit_draw_index_type(generator);
    moebit_make_ids(generator, "topk_ids", slots, generator->shape.experts);
    slots.dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_F32);
    moebit_make_around(generator, "topk_weights", slots, 0.5f, 0.45f);
}

static void make_quantized_rows(moebit_generator *generator, const moebit_layer_arguments *layer,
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
    float decode = moebit_make_quantized(generator, &request);
    if (moebit_has_token_scales(&layer->weights))
        moebit_make_around(generator, names[2], moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, rows),
                           decode, decode / 4);
}

/* What the first stage reads. */
static void make_input(moebit_generator *generator, const moebit_layer_arguments *layer,
                       int64_t experts)
{
    const moebit_moe_args *call = &layer->call;
    int64_t routes =
        generator->tokens * ((int64_t)layer->route.top_k + layer->route.num_shared_experts);
    int64_t hidden = generator->shape.hidden;
    moebit_tensor rows =
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, routes, generator->shape.intermediate);
    switch (call->first_stage) {
    case MOEBIT_STAGE_QUANTIZE:
        rows.dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
        moebit_make_values(generator, "x",
                           moebit_tensor_2d(NULL, rows.dtype, generator->tokens, hidden), 1);
        break;
    case MOEBIT_STAGE_GEMM1:
        make_quantized_rows(
            generator, layer, (const char *[]){"x", "x_scale", "x_token_scale"},
            call->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X ? routes : generator->tokens,
            hidden);
        break;
    case MOEBIT_STAGE_ACTIVATION:
        rows.shape[1] *= moebit_is_gated(layer->weights.activation) ? 2 : 1;
        moebit_make_values(generator, "gemm1", rows, 1);
        break;
    case MOEBIT_STAGE_REQUANTIZE:
        moebit_make_values(generator, "activation", rows, 1);
        break;
    case MOEBIT_STAGE_GEMM2:
        make_quantized_rows(generator, layer, (const char *[]){"h", "h_scale", "h_token_scale"},
                            routes, rows.shape[1]);
        break;
    case MOEBIT_STAGE_FINALIZE:
        if (call->tile_tokens_dim)
            routes = moebit_permuted_rows(routes, (int32_t)experts, call->tile_tokens_dim);
        moebit_make_values(generator, "gemm2",
                           moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, routes, hidden), 1);
        break;
    }
}

/* Sometimes each expert has its own norm weight in place of the one for all. */
static void make_expert_gains(moebit_generator *generator, const moebit_layer_arguments *layer)
{
    if (layer->finalize.variant != MOEBIT_FINALIZE_EXPERT_NORM ||
        layer->finalize.weight_before_norm || layer->ranks.ranks ||
        !moebit_draw_one_in(generator, 2, false))
        return;
    moebit_tensor w2 = moebit_made_tensor(generator, "w2");
    moebit_file_remove(generator->file, "norm_weight");
    moebit_make_around(generator, "expert_norm_weight",
                       moebit_tensor_2d(NULL, moebit_draw_float_type(generator, MOEBIT_DTYPE_F32),
                                        w2.shape[0], w2.shape[1]),
                       1, 0.5f);
}

void moebit_settle_layer_keys(moebit_generator *generator, moebit_layer_arguments *layer)
{
    if (!moebit_key_given(generator, "format"))
        layer->weights.format = generator->shape.format;
    if (!moebit_key_given(generator, "act_format"))
        layer->weights.act_format = moebit_usual_act_format(layer->weights.format);
    if (layer->call.x_scale_layout && !moebit_key_given(generator, "first_stage"))
        layer->call.first_stage = MOEBIT_STAGE_GEMM1;
    if (moebit_activation_has(layer->weights.activation, MOEBIT_READS_CAPS) &&
        layer->weights.situ_beta.value == 0)
        layer->weights.situ_beta.value = 4;
    if (moebit_activation_has(layer->weights.activation, MOEBIT_NEEDS_LIMIT) &&
        layer->weights.swiglu_limit.value == INFINITY)
        layer->weights.swiglu_limit.value = 3;
    if (layer->call.num_experts)
        generator->shape.experts = layer->call.num_experts;
}

void moebit_make_layer(moebit_generator *generator, void *arguments)
{
    moebit_layer_arguments *layer = arguments;
    moebit_settle_layer_keys(generator, layer);
    if (generator->randomized) {
        fit_formats(generator, layer);
        fit_stages(generator, layer);
    }
    int64_t kept = 0;
    moebit_make_experts(generator, layer, make_placement(generator, layer, &kept));
    moebit_make_parts(generator, layer);
    make_routing(generator, layer);
    make_input(generator, layer, kept);
    bool plain = layer->finalize.variant == MOEBIT_FINALIZE_TRTLLM && !layer->finalize.norm_variant;
    if (!plain ||
        (layer->call.last_stage == MOEBIT_STAGE_FINALIZE && layer->finalize.routed_scale != 1))
        moebit_make_finalizer(generator, &layer->finalize, 1,
                              (int64_t)layer->route.top_k + layer->route.num_shared_experts);
    else if (generator->randomized)
        moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
    if (moebit_file_find(generator->file, "shared_w13"))
        moebit_file_remove(generator->file, "shared_output");
    make_expert_gains(generator, layer);
}
