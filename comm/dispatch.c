/* The layer up to the dispatch. */
#include "comm/layer.h"

#include "common/ops/quantized_tensor.h"

/* With the router weight on x, each expert's input is another, so its own rank quantizes it. */
static bool sends_quantized(const moebit_layer_call *call)
{
    return call->plan.args.router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_X;
}

static moebit_tensor scales_for(moebit_comm *comm, const moebit_weights *weights, int64_t tokens)
{
    const moebit_format_traits *traits = moebit_format_describe(weights->act_format);
    return traits->block == 0 ? (moebit_tensor){0}
                              : moebit_comm_matrix(comm, traits->scale_dtype, tokens,
                                                   weights->hidden / traits->block);
}

/* Only linear scales can be cut by token. */
static moebit_tensor linear_scales(moebit_comm *comm, const moebit_layer_call *call)
{
    const moebit_moe_args *args = &call->plan.args;
    if (args->x_scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR || !moebit_present(&args->x_scale))
        return args->x_scale;
    moebit_swizzle_args swizzle;
    moebit_swizzle_defaults(&swizzle, sizeof swizzle);
    swizzle.scale_layout = args->x_scale_layout;
    swizzle.inverse = true;
    swizzle.swizzled = args->x_scale;
    swizzle.linear = scales_for(comm, args->weights, call->plan.tokens);
    if (swizzle.linear.dtype == MOEBIT_DTYPE_U8) /* bytes may come typed as E4M3 or as words */
        swizzle.swizzled =
            moebit_tensor_2d(args->x_scale.data, MOEBIT_DTYPE_U8,
                             moebit_tensor_rows(&args->x_scale), moebit_row_bytes(&args->x_scale));
    else if (args->x_scale_layout == MOEBIT_SCALE_LAYOUT_PACKED)
        moebit_fail(comm->context, MOEBIT_UNSUPPORTED,
                    "packed fp8_block scales cannot be dispatched");
    MOEBIT_COMM_CALL(comm, moebit_swizzle, &swizzle);
    return swizzle.linear;
}

static void place_quantized(moebit_comm *comm, const moebit_layer_call *call, moebit_moe_args *args)
{
    const moebit_range own = call->tokens;
    const moebit_weights *weights = args->weights;
    const moebit_format_traits *traits = moebit_format_describe(weights->act_format);
    if (args->first_stage == MOEBIT_STAGE_GEMM1) {
        const moebit_tensor scales = linear_scales(comm, call);
        args->x_scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
        args->x_data = moebit_rows_in(&args->x_data, own);
        args->x_scale = moebit_rows_in(&scales, own);
        args->x_token_scale = moebit_slice_flat(&args->x_token_scale, own.first, own.count, 1);
    } else if (sends_quantized(call)) {
        args->x_data =
            moebit_comm_matrix(comm, traits->dtype, own.count, weights->hidden / traits->packing);
        args->x_scale = scales_for(comm, weights, own.count);
        if (weights->per_token_scale)
            args->x_token_scale = moebit_comm_matrix(comm, MOEBIT_DTYPE_F32, own.count, 1);
    }
}

/* The layer's first stage alone, on a rank without experts, which leaves routing and quantizing. */
static void route_and_quantize(moebit_comm *comm, moebit_layer_call *call)
{
    const moebit_range own = call->tokens;
    moebit_moe_args args = call->plan.args;
    moebit_route_args route = call->route;
    moebit_tensor *const by_token[] = {&args.x,           &args.topk_ids, &args.topk_weights,
                                       &args.topk_packed, &route.logits,  &route.x};
    for (size_t i = 0; i < sizeof by_token / sizeof by_token[0]; i++)
        *by_token[i] = moebit_rows_in(by_token[i], own);
    route.token_ids = moebit_slice_flat(&route.token_ids, own.first, own.count, 1);
    args.route = args.route ? &route : NULL;
    moebit_replicas_args replicas = call->replicas;
    replicas.real_tokens = (int32_t)moebit_most(replicas.real_tokens - own.first, 0);
    args.replicas = args.replicas ? &replicas : NULL;
    args.last_stage = args.first_stage;
    args.expert_map = moebit_map_experts(comm, call, false, 0);
    args.topk_ids_out = moebit_comm_matrix(comm, MOEBIT_DTYPE_I32, own.count, call->plan.slots);
    args.topk_weights_out = moebit_comm_matrix(comm, MOEBIT_DTYPE_F32, own.count, call->plan.slots);
    place_quantized(comm, call, &args);
    /* The layer turns these into -1 if they are out of range. */
    if (moebit_present(&args.topk_ids) &&
        (args.replicas || args.topk_ids.dtype == MOEBIT_DTYPE_I64))
        moebit_check_ids(comm, &args.topk_ids,
                         args.replicas ? call->plan.replicas.experts : call->plan.num_experts,
                         own.first);
    MOEBIT_COMM_CALL(comm, moebit_moe, &args);
    call->own[MOEBIT_SENT_X] = sends_quantized(call) ? args.x_data : args.x;
    call->own[MOEBIT_SENT_X_SCALE] = args.x_scale;
    call->own[MOEBIT_SENT_X_TOKEN_SCALE] = args.x_token_scale;
    call->own[MOEBIT_SENT_IDS] = args.topk_ids_out;
    call->own[MOEBIT_SENT_WEIGHTS] = args.topk_weights_out;
}

/* Bytes that were encoded with one scale would be decoded with another. */
static void agree_on_tokens(moebit_comm *comm, const moebit_layer_call *call)
{
    const moebit_weights *weights = call->plan.args.weights;
    const moebit_expert_scales *scales =
        weights->scales + moebit_scales_offset(weights->experts, call->plan.numerics.input_scales,
                                               MOEBIT_SCALE_FOLDING_REAL);
    float scale = 0;
    moebit_transfer(comm->context, &scale, &scales->x_decode, sizeof scale);
    moebit_wait(comm->context);
    moebit_agree_real(comm, "the tokens' input scale", scale);
    moebit_agree_choice(comm, "the type of x", "dtype", (int)call->own[MOEBIT_SENT_X].dtype);
}

void moebit_dispatch_tokens(moebit_comm *comm, moebit_layer_call *call)
{
    const moebit_moe_plan *plan = &call->plan;
    const bool per_route = call->rank_share.per_route;
    call->tokens = call->rank_share.gathers ? moebit_own_tokens(comm, plan->tokens)
                                            : (moebit_range){0, plan->tokens};
    route_and_quantize(comm, call);
    agree_on_tokens(comm, call);

    /* A route takes its own id and weight along, and a token those of all its routed slots. */
    moebit_tensor *sent = memcpy(call->sent, call->own, sizeof call->sent);
    const int32_t slots = per_route ? plan->slots : plan->top_k;
    for (int i = MOEBIT_SENT_IDS; i < MOEBIT_SENT_COUNT; i++) {
        sent[i] = moebit_slice(&sent[i], 0, call->tokens.count);
        sent[i].shape[1] = slots;
    }
    const moebit_dispatch_plan_args routes = {&sent[MOEBIT_SENT_IDS], plan->top_k,
                                              plan->num_experts, per_route, call->tokens.first};
    if (!moebit_plan_dispatch(comm, routes, &call->dispatch_plan))
        return;
    const moebit_tensor tokens = moebit_row_sources(comm, &call->dispatch_plan, slots);
    const moebit_tensor by_slot =
        per_route ? moebit_row_sources(comm, &call->dispatch_plan, 1) : tokens;
    for (int i = MOEBIT_SENT_IDS; per_route && i < MOEBIT_SENT_COUNT; i++)
        sent[i] = moebit_slice_flat(&sent[i], 0, call->tokens.count * slots, 1);

    const moebit_tensor records =
        moebit_take_records(comm, sent, MOEBIT_SENT_COUNT, call->dispatch_plan.rows);
    for (int i = 0; i < MOEBIT_SENT_COUNT; i++) {
        const moebit_tensor column = moebit_record_column(&records, sent, i);
        moebit_gather_rows(comm, &column, &sent[i], i < MOEBIT_SENT_IDS ? &tokens : &by_slot);
    }
    moebit_post(comm, records, call->dispatch_plan.of);
}

moebit_moe_args moebit_expert_args(moebit_comm *comm, const moebit_layer_call *call,
                                   const moebit_tensor *rows)
{
    moebit_moe_args args;
    moebit_moe_defaults(&args, sizeof args);
    args.numerics = &call->reduction.numerics;
    args.router_weight_on_input = call->plan.args.router_weight_on_input;
    args.chunk_tokens = call->plan.args.chunk_tokens;
    args.shard_streams = call->plan.args.shard_streams;
    args.topk_ids = rows[MOEBIT_SENT_IDS];
    args.topk_weights = rows[MOEBIT_SENT_WEIGHTS];
    if (!sends_quantized(call)) {
        args.x = rows[MOEBIT_SENT_X];
        return args;
    }
    args.first_stage = MOEBIT_STAGE_GEMM1;
    args.x_data = rows[MOEBIT_SENT_X];
    args.x_scale = rows[MOEBIT_SENT_X_SCALE];
    const moebit_tensor *token_scale = &rows[MOEBIT_SENT_X_TOKEN_SCALE];
    if (moebit_present(token_scale)) { /* it can have no stride */
        args.x_token_scale = moebit_comm_matrix(comm, MOEBIT_DTYPE_F32, token_scale->shape[0], 1);
        moebit_copy_rows(comm, &args.x_token_scale, token_scale);
    }
    return args;
}
