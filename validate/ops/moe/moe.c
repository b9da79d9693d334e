#include "validate/ops/moe/moe.h"

#include "common/layer/unowned_ids.h"
#include "validate/ops/unread.h"

#include <inttypes.h>
#include <string.h>

/* [T, K], from whichever form the routing has. */
static moebit_tensor routed_slots(moebit_runner *runner, const moebit_layer_arguments *layer)
{
    const moebit_moe_args *call = &layer->call;
    const moebit_route_args *route = &layer->route;
    int forms = moebit_present(&route->logits) + moebit_present(&route->gate_weight) +
                moebit_present(&call->topk_ids) + moebit_present(&call->topk_packed);
    if (forms != 1)
        moebit_runner_refuse(
            runner,
            "routing needs exactly one of the tensors logits, gate_weight, topk_ids "
            "and topk_packed, and the case has %d",
            forms);
    if (moebit_layer_routes(layer)) {
        moebit_check_router_keys(runner, route);
        const moebit_tensor *source = moebit_present(&route->x) ? &route->x : &call->x;
        if (moebit_present(&route->logits))
            source = &route->logits;
        return moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, moebit_tensor_rows(source), route->top_k);
    }
    bool packed = moebit_present(&call->topk_packed);
    moebit_tensor slots =
        moebit_matrix_like(packed ? &call->topk_packed : &call->topk_ids, MOEBIT_DTYPE_I32);
    if (moebit_file_get(runner->file, "top_k") && route->top_k != slots.shape[1])
        moebit_runner_refuse(runner, "top_k (%d) is not the %" PRId64 " columns of %s",
                             route->top_k, slots.shape[1], packed ? "topk_packed" : "topk_ids");
    return slots;
}

static void place_tokens(moebit_runner *runner, moebit_moe_args *call)
{
    call->first_stage = moebit_first_stage(runner->file, call);
    if (call->first_stage == MOEBIT_STAGE_GEMM1) {
        call->x_data = call->x;
        call->x = (moebit_tensor){0};
    }
    /* CuteDSL passes linear scales as [T, C, 1]. */
    if (call->x_scale.rank == 3 && call->x_scale.shape[2] == 1)
        call->x_scale.rank = 2;
    moebit_check_scale_axes(runner, call->x_scale_layout, &call->x_data, &call->x_scale);
    moebit_runner_stage(runner, "x_scale", &call->x_scale,
                        moebit_layout_flags(call->x_scale_layout));
}

/* The last stage's outputs are the result, and the earlier ones are intermediates. */
static void ask(moebit_runner *runner, const moebit_moe_args *call, moebit_stage stage,
                const char *name, moebit_tensor *member, moebit_tensor like)
{
    unsigned flags = stage == call->last_stage ? 0 : MOEBIT_OPTIONAL;
    /* The map comes only with the rows that it points to. */
    if (stage == MOEBIT_STAGE_GEMM2 && moebit_present(&call->row_map))
        flags = call->tile_tokens_dim ? MOEBIT_PARTIAL : 0;
    if (stage >= call->first_stage && stage <= call->last_stage)
        *member = moebit_runner_output(runner, name, like, flags);
}

typedef struct quantized_output {
    const char *name;
    moebit_tensor *member;
} quantized_output;

/* `outputs` are the data, the block scales and the per-token scales. */
static void ask_quantized(moebit_runner *runner, const moebit_layer_arguments *layer,
                          moebit_stage stage, moebit_tensor plain,
                          const quantized_output outputs[3])
{
    moebit_format format = layer->weights.act_format;
    moebit_tensor like[3] = {moebit_data_shape(format, plain)};
    if (moebit_format_describe(format)->block)
        like[1] = moebit_scale_shape(format, plain, 1);
    if (moebit_has_token_scales(&layer->weights))
        like[2] = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, plain.shape[0]);
    for (int i = 0; i < 3; i++)
        ask(runner, &layer->call, stage, outputs[i].name, outputs[i].member, like[i]);
}

static moebit_tensor floats(int64_t rows, int64_t cols)
{
    return moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, cols);
}

static void ask_stages(moebit_runner *runner, moebit_layer_arguments *layer, moebit_tensor slots)
{
    moebit_moe_args *call = &layer->call;
    const moebit_weights_args *weights = &layer->weights;
    int64_t tokens = slots.shape[0];
    int64_t hidden = weights->w2.shape[1];
    int64_t intermediate = weights->w2.shape[2] * moebit_format_describe(weights->format)->packing;
    slots.shape[1] += weights->num_shared_experts;
    int64_t routes = moebit_count_elements(&slots);

    /* With the rows of GEMM2, the weights and the map make the unfinalized triple. */
    unsigned triple = call->last_stage == MOEBIT_STAGE_GEMM2 ? 0 : MOEBIT_OPTIONAL;
    call->topk_ids_out = moebit_runner_output(runner, "out.topk_ids", slots, MOEBIT_OPTIONAL);
    call->topk_weights_out =
        moebit_runner_output(runner, "out.topk_weights", floats(tokens, slots.shape[1]), triple);
    if (call->last_stage < MOEBIT_STAGE_GEMM2)
        call->tile_tokens_dim = 0;
    else
        call->row_map = moebit_runner_output(runner, "out.expanded_idx_to_permuted_idx", slots,
                                             call->tile_tokens_dim ? 0 : triple);

    bool row_per_route = call->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X;
    ask_quantized(runner, layer, MOEBIT_STAGE_QUANTIZE,
                  floats(row_per_route ? routes : tokens, hidden),
                  (quantized_output[]){{"out.x", &call->x_data},
                                       {"out.x_scale", &call->x_scale},
                                       {"out.x_token_scale", &call->x_token_scale}});
    ask(runner, call, MOEBIT_STAGE_GEMM1, "out.gemm1", &call->gemm1,
        floats(routes, weights->w13.shape[1]));
    ask(runner, call, MOEBIT_STAGE_ACTIVATION, "out.activation", &call->activation,
        floats(routes, intermediate));
    ask_quantized(runner, layer, MOEBIT_STAGE_REQUANTIZE, floats(routes, intermediate),
                  (quantized_output[]){{"out.h", &call->h},
                                       {"out.h_scale", &call->h_scale},
                                       {"out.h_token_scale", &call->h_token_scale}});
    if (call->tile_tokens_dim && moebit_runner_ok(runner)) {
        int64_t experts = weights->keep ? weights->keep_count : weights->w13.shape[0];
        routes = moebit_permuted_rows(routes, (int32_t)experts, call->tile_tokens_dim);
    }
    ask(runner, call, MOEBIT_STAGE_GEMM2, "out.gemm2", &call->gemm2,
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, routes, hidden));
}

static void ask_result(moebit_runner *runner, moebit_layer_arguments *layer, int64_t tokens)
{
    moebit_moe_args *call = &layer->call;
    if (call->last_stage != MOEBIT_STAGE_FINALIZE)
        return;
    moebit_tensor rows =
        moebit_tensor_2d(NULL, layer->out_dtype, tokens, moebit_layer_width(layer));
    call->y = moebit_runner_output(runner, "out.y", rows, 0);
    moebit_finalizer_outputs(runner, &layer->finalize, rows);
    moebit_finalize_args plain = {0};
    moebit_finalize_defaults(&plain, sizeof plain);
    if (memcmp(&plain, &layer->finalize, sizeof plain) != 0)
        call->finalize = &layer->finalize;
}

/* Everything but the outputs. Gives [T, K]. */
static moebit_tensor connect(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_moe_args *call = &layer->call;
    moebit_weights_args *weights = &layer->weights;
    moebit_tensor slots = routed_slots(runner, layer);
    call->numerics = layer->route.numerics = runner->numerics;
    weights->num_shared_experts = layer->route.num_shared_experts;
    layer->route.num_shared_experts = 0;
    if (moebit_layer_routes(layer)) {
        call->route = &layer->route;
    } else if (call->apply_routed_scale_to_output) {
        /* Given weights lack the factor, and there is no route to carry it. */
        layer->finalize.routed_scale *= layer->route.routed_scaling_factor;
        call->apply_routed_scale_to_output = false;
    }
    if (call->tile_tokens_dim > MOEBIT_MAX_TILE_TOKENS) /* before results are sized by it */
        moebit_runner_refuse(runner, "tile_tokens_dim (%d) must be from 0 to %d",
                             call->tile_tokens_dim, MOEBIT_MAX_TILE_TOKENS);
    if (weights->block_bytes) {
        moebit_unblock_shape(&weights->w13);
        moebit_unblock_shape(&weights->w2);
    }
    moebit_runner_has_rank(runner, "w13", &weights->w13, 3, 3);
    moebit_runner_has_rank(runner, "w2", &weights->w2, 3, 3);
    place_tokens(runner, call);
    moebit_connect_replicas(runner, layer);
    return slots;
}

/* While they are on the host, so that every backend refuses the same cases. */
static void check_ids(moebit_runner *runner, const moebit_layer_arguments *layer)
{
    const moebit_moe_args *call = &layer->call;
    const moebit_weights_args *weights = &layer->weights;
    const moebit_tensor *map = &call->expert_map;
    const int64_t kept = weights->keep                  ? weights->keep_count
                         : moebit_present(&layer->keep) ? moebit_count_elements(&layer->keep)
                                                        : weights->w13.shape[0];
    const int64_t local = kept - weights->num_shared_experts;
    const int64_t experts = call->replicas
                                ? moebit_tensor_rows(&layer->replicas.logical_to_physical)
                            : call->num_experts   ? call->num_experts
                            : moebit_present(map) ? moebit_count_elements(map)
                                                  : call->local_expert_offset + local;
    const bool packed = moebit_present(&call->topk_packed);
    moebit_id_fault fault = {""};
    moebit_tensor ids;
    if (map->dtype == MOEBIT_DTYPE_I32)
        fault = moebit_find_unowned_entry(map, local);
    if (!*fault.message &&
        moebit_file_view(runner->file, packed ? "topk_packed" : "topk_ids", &ids, NULL) ==
            MOEBIT_OK &&
        moebit_is_index(ids.dtype))
        fault = moebit_find_unowned_id(&ids, packed, experts);
    if (*fault.message)
        moebit_runner_refuse(runner, "%s", fault.message);
}

static void run_unsplit(moebit_runner *runner, moebit_layer_arguments *layer, moebit_tensor slots)
{
    moebit_weights *weights = moebit_prepare_experts(runner, layer);
    if (!weights)
        return;
    layer->call.weights = weights;
    moebit_runner_stage(runner, "expert_map", &layer->call.expert_map, 0);
    ask_stages(runner, layer, slots);
    ask_result(runner, layer, slots.shape[0]);
    MOEBIT_RUNNER_CALL(runner, moebit_moe, &layer->call);
    if (moebit_runner_ok(runner))
        runner->status = moebit_context_status(runner->context, moebit_synchronize(runner->context),
                                               runner->error);
    if (runner->options->prepared)
        *runner->options->prepared = weights;
    else
        moebit_weights_destroy(runner->context, weights);
}

void moebit_run_layer(moebit_runner *runner, void *arguments)
{
    moebit_layer_arguments *layer = arguments;
    moebit_drop_unread(runner);
    moebit_tensor slots = connect(runner, layer);
    moebit_weights *parts[2];
    moebit_prepare_parts(runner, layer, parts);
    bool split = moebit_has_ranks(runner, &layer->ranks);
    if (moebit_runner_ok(runner) && !split)
        check_ids(runner, layer);
    if (moebit_runner_ok(runner) && runner->options->used_experts_only && !split)
        moebit_keep_used_experts(runner, layer, slots);
    if (!split || moebit_ranks_show_stages(runner, &layer->ranks)) {
        run_unsplit(runner, layer, slots);
    } else if (moebit_runner_ok(runner)) {
        moebit_describe_whole_experts(runner, layer);
        ask_result(runner, layer, slots.shape[0]);
    }
    if (split && moebit_runner_ok(runner))
        moebit_run_on_ranks(runner, &layer->ranks, &layer->weights, layer->call);
    moebit_weights_destroy(runner->context, parts[0]);
    moebit_weights_destroy(runner->context, parts[1]);
}
