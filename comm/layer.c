/* The layer across ranks: its checks, and the schemes that all-reduce. */
#include "comm/layer.h"

#include "common/layer/overrides.h"
#include "common/options/presets.h"

static const char *scheme_name(const moebit_layer_call *call)
{
    return moebit_choice_name("scheme", (int)call->rank_share.parallel.scheme);
}

/* The caller's structs need not outlive the start. */
static bool copy_arguments(moebit_context *context, moebit_layer_call *call,
                           const moebit_moe_args *given)
{
    moebit_moe_args *args = &call->plan.args;
    moebit_reduction *reduction = &call->reduction;
    moebit_moe_defaults(args, sizeof *args);
    moebit_numerics_defaults(&reduction->numerics, sizeof reduction->numerics);
    moebit_route_defaults(&call->route, sizeof call->route);
    moebit_replicas_defaults(&call->replicas, sizeof call->replicas);
    moebit_finalize_defaults(&reduction->args, sizeof reduction->args);
    if (!moebit_adopt(context, args, sizeof *args, given) ||
        !moebit_moe_check_overrides(context, args) ||
        (args->numerics && !moebit_adopt(context, &reduction->numerics, sizeof reduction->numerics,
                                         args->numerics)) ||
        (args->route && !moebit_adopt(context, &call->route, sizeof call->route, args->route)) ||
        (args->replicas &&
         !moebit_adopt(context, &call->replicas, sizeof call->replicas, args->replicas)) ||
        (args->finalize &&
         !moebit_adopt(context, &reduction->args, sizeof reduction->args, args->finalize)))
        return false;
    args->numerics = &reduction->numerics;
    call->route.numerics = reduction->args.numerics = NULL;
    args->route = args->route ? &call->route : NULL;
    args->replicas = args->replicas ? &call->replicas : NULL;
    if (args->shard_streams && args->weights)
        args->shard_streams = memcpy(call->shard_streams, args->shard_streams,
                                     (size_t)args->weights->shards * sizeof(void *));
    args->finalize = &reduction->args;
    reduction->args.y = args->y;
    return true;
}

/* Each step of a rank reads only some of the overrides, and takes them as part of a preset. */
static bool complete_numerics(moebit_context *context, moebit_layer_call *call)
{
    const moebit_numerics given = call->reduction.numerics;
    return moebit_resolve(context, &given, &call->reduction.numerics);
}

/* Every rank holds a shared expert that is kept apart, and its output becomes shared_output. */
static bool run_shared_expert(moebit_comm *comm, moebit_layer_call *call)
{
    moebit_moe_args *args = &call->plan.args, own = *args;
    moebit_finalize_args *last = &call->reduction.args;
    const moebit_tensor *output = moebit_finalize_output(last);
    call->shared_apart = args->shared != NULL;
    if (!args->shared || args->latent)
        return true;
    if (args->weights && args->weights->shared_experts > 0)
        return moebit_unsupported(comm->context,
                                  "across ranks, shared weights exclude num_shared_experts");
    if (!moebit_expect_tensor(comm->context, "the output", output, MOEBIT_FLOATS))
        return false;
    own.y =
        moebit_comm_matrix(comm, output->dtype, moebit_tensor_rows(output), args->shared->hidden);
    if (moebit_ok(comm->context))
        moebit_execute(comm->context, moebit_shared_compose, &own);
    if (call->rank_share.dispatches || comm->config.rank == 0) /* an all-reduce adds it once */
        last->shared_output = own.y;
    args->shared = NULL;
    args->shared_gate_weight = args->shared_weights = args->shared_input = (moebit_tensor){0};
    return moebit_ok(comm->context);
}

static bool expect_whole_layer(moebit_context *context, const moebit_moe_args *args)
{
    const char *local_only = args->weights && args->weights->norm_weight
                                 ? "expert_norm_weight"
                                 : moebit_block_argument(args);
    if (local_only)
        return moebit_unsupported(context, "%s does not run across ranks", local_only);
    const bool quantizes = args->first_stage == MOEBIT_STAGE_QUANTIZE;
    const moebit_tensor *const intermediates[] = {
        &args->topk_ids_out, &args->topk_weights_out, &args->row_map,
        &args->gemm1,        &args->activation,       &args->h,
        &args->h_scale,      &args->h_token_scale,    &args->gemm2};
    bool any = quantizes && (moebit_present(&args->x_data) || moebit_present(&args->x_scale) ||
                             moebit_present(&args->x_token_scale));
    for (size_t i = 0; i < sizeof intermediates / sizeof intermediates[0]; i++)
        any |= moebit_present(intermediates[i]);
    if (any || args->first_stage > MOEBIT_STAGE_GEMM1 || args->last_stage != MOEBIT_STAGE_FINALIZE)
        return moebit_invalid(context, "across ranks the layer runs from the quantizer or GEMM1 to "
                                       "the end, and gives no intermediates");
    if (args->local_expert_offset != 0)
        return moebit_invalid(context, "local_expert_offset must be 0; the scheme places experts");
    return args->num_experts != 0 || args->route || args->replicas ||
           moebit_present(&args->expert_map) ||
           moebit_invalid(context, "without a router, num_experts must count all ranks' experts");
}

/* Tokens that come weighted and quantized have a row for each route, the shared ones included. */
static bool check_weighted_tokens(moebit_context *context, const moebit_layer_call *call)
{
    const moebit_moe_args *args = &call->plan.args;
    const bool shared = args->weights && args->weights->shared_experts > 0;
    if (args->router_weight_on_input != MOEBIT_WEIGHT_ON_INPUT_X ||
        args->first_stage != MOEBIT_STAGE_GEMM1 || !(call->rank_share.dispatches || shared))
        return true;
    return moebit_unsupported(context, "tokens that come weighted and quantized need the scheme "
                                       "tep or tp, and no shared experts");
}

/* Weights of the right size may still be another rank's, or have another scheme's scales. */
static bool check_origin(const moebit_comm *comm, const moebit_layer_call *call)
{
    const moebit_weights_origin *origin = &call->plan.args.weights->origin;
    const moebit_rank_share *rank_share = &call->rank_share;
    if (origin->ranks == 0)
        return true;
    if (origin->rank != comm->config.rank || origin->ranks != comm->config.ranks)
        return moebit_invalid(comm->context, "the weights were prepared for rank %d of %d",
                              origin->rank, origin->ranks);
    return (origin->slices == rank_share->slices &&
            (origin->rank_input_scales == rank_share->rank_input_scales ||
             call->plan.numerics.input_scales == MOEBIT_INPUT_SCALES_PER_EXPERT)) ||
           moebit_invalid(comm->context, "the weights were prepared for another scheme, tp_size "
                                         "or rank_input_scales");
}

static bool check_experts(moebit_context *context, moebit_layer_call *call)
{
    const moebit_moe_args *args = &call->plan.args;
    const int32_t local = args->weights->experts - args->weights->shared_experts;
    call->unshared = *args->weights;
    call->unshared.shared_experts = 0;
    if (moebit_present(&args->expert_map))
        return !call->rank_share.dispatches ||
               moebit_invalid(context, "the scheme %s takes no expert_map", scheme_name(call));
    return moebit_own_experts(context, &call->rank_share, call->plan.num_experts, &call->experts) &&
           (local == call->experts.count ||
            moebit_invalid(context, "this rank owns %d of %d experts, but its weights hold %d",
                           (int)call->experts.count, call->plan.num_experts, local));
}

static bool check_scheme(moebit_context *context, const moebit_layer_call *call)
{
    const moebit_rank_share *rank_share = &call->rank_share;
    const moebit_finalize_variant variant = call->reduction.args.variant;
    const bool expert_norm = variant == MOEBIT_FINALIZE_EXPERT_NORM;
    if (expert_norm && rank_share->slices > 1)
        return moebit_invalid(context, "expert_norm needs whole rows, which sliced experts lack");
    if (!rank_share->dispatches || rank_share->per_route)
        return true;
    if (moebit_finalize_has_ranks(variant) && !expert_norm)
        return moebit_invalid(context, "%s is an all-reduce, which the scheme %s does not have",
                              moebit_choice_name("finalize_variant", (int)variant),
                              scheme_name(call));
    return moebit_expect_absent(context, "arrival", &call->reduction.args.arrival,
                                "when other ranks make the sums");
}

moebit_tensor moebit_map_experts(moebit_comm *comm, const moebit_layer_call *call, bool any,
                                 int32_t shared)
{
    const int32_t experts = call->plan.num_experts;
    int32_t *map = moebit_host_take(comm, experts + shared, sizeof *map);
    for (int32_t id = 0; map && id < experts + shared; id++) {
        const int64_t local = id - call->experts.first;
        map[id] = id >= experts ? (int32_t)call->experts.count + id - experts
                  : any && local >= 0 && local < call->experts.count ? (int32_t)local
                                                                     : -1;
    }
    return moebit_upload(comm, map, MOEBIT_DTYPE_I32, 1, experts + shared);
}

static void post_partial_sums(moebit_comm *comm, moebit_layer_call *call)
{
    const moebit_reduction *reduction = &call->reduction;
    moebit_moe_args args = call->plan.args;
    args.y = moebit_comm_matrix(comm, reduction->dtype, reduction->tokens, reduction->hidden);
    moebit_finalize_args partial = moebit_partial_args(reduction, args.y);
    args.finalize = &partial;
    if (!moebit_present(&args.expert_map))
        args.expert_map = moebit_map_experts(comm, call, true, 0);
    if (call->rank_share.share > 0) { /* the shared experts count once */
        args.weights = &call->unshared;
        if (moebit_present(&partial.arrival)) {
            partial.arrival = moebit_slice(&partial.arrival, 0, reduction->tokens);
            partial.arrival.shape[1] = call->plan.top_k;
        }
    }
    MOEBIT_COMM_CALL(comm, moebit_moe, &args);
    moebit_post_partials(comm, args.y);
}

moebit_status moebit_parallel_moe(moebit_comm *comm, const moebit_parallel *parallel,
                                  const moebit_moe_args *args)
{
    moebit_layer_call *call = moebit_call_begin(comm, "parallel_moe", sizeof *call);
    if (call && moebit_share_layer(comm, parallel, &call->rank_share) &&
        copy_arguments(comm->context, call, args) &&
        (call->rank_share.parallel.scheme != MOEBIT_SCHEME_HYBRID ||
         moebit_choose_hybrid_path(comm, call)) &&
        complete_numerics(comm->context, call) && run_shared_expert(comm, call) &&
        expect_whole_layer(comm->context, &call->plan.args) &&
        check_weighted_tokens(comm->context, call) &&
        moebit_moe_check(comm->context, &call->plan) && check_origin(comm, call) &&
        check_experts(comm->context, call) && check_scheme(comm->context, call)) {
        moebit_agree_on_layer(comm, call);
        const bool dispatches = call->rank_share.dispatches;
        (dispatches ? moebit_dispatch_tokens : post_partial_sums)(comm, call);
        comm->steps =
            dispatches ? moebit_combine_steps(&call->rank_share) : moebit_all_reduce_steps;
    }
    return moebit_call_started(comm);
}
