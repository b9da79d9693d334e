/* The layer after the dispatch: a rank's experts compute the rows that came, and the tokens' own
 * rank adds the outputs. */
#include "comm/layer.h"

/* The received rows on this rank's experts. `shared` of the ids are those of shared experts. */
static moebit_moe_args received_args(moebit_comm *comm, const moebit_layer_call *call,
                                     int32_t shared)
{
    moebit_tensor rows[MOEBIT_SENT_COUNT];
    for (int i = 0; i < MOEBIT_SENT_COUNT; i++)
        rows[i] = moebit_record_column(&comm->inbox.rows, call->sent, i);
    moebit_moe_args args = moebit_expert_args(comm, call, rows);
    args.weights = &call->unshared;
    args.expert_map = moebit_map_experts(comm, call, true, shared);
    return args;
}

static moebit_tensor take_outputs(moebit_comm *comm, const moebit_layer_call *call,
                                  moebit_dtype dtype)
{
    return moebit_comm_matrix(comm, dtype, comm->inbox.rows.shape[0], call->reduction.hidden);
}

/* The weighted sum, and nothing that belongs to a token and not to its routes. */
static moebit_finalize_args bare_sum(const moebit_layer_call *call)
{
    moebit_finalize_args args = moebit_partial_args(&call->reduction, (moebit_tensor){0});
    args.routed_scale = args.branch_scale = args.residual_scale = 1;
    args.residual_rounding = MOEBIT_ORDER_AFTER;
    args.residual = args.shared_output = args.arrival = (moebit_tensor){0};
    return args;
}

/* Narrows finalize to the tokens that this rank sent, and posts its outputs if others need them. */
static void narrow_to_own(moebit_comm *comm, const moebit_layer_call *call,
                          moebit_finalize_args *args)
{
    args->shared_output = moebit_rows_in(&args->shared_output, call->tokens);
    args->arrival = moebit_rows_in(&args->arrival, call->tokens);
    if (call->rank_share.gathers)
        moebit_post_share(comm, &call->reduction, args);
}

static moebit_tensor upload_row_map(moebit_comm *comm, const moebit_dispatch_plan *dispatch_plan)
{
    return moebit_upload(comm, dispatch_plan->row_map, MOEBIT_DTYPE_I32, dispatch_plan->tokens,
                         dispatch_plan->slots);
}

static void compute_tokens(moebit_comm *comm)
{
    const moebit_layer_call *call = comm->call;
    const moebit_finalize_args sum = bare_sum(call);
    moebit_moe_args args = received_args(comm, call, 0);
    args.finalize = &sum;
    args.y = take_outputs(comm, call, call->reduction.dtype);
    MOEBIT_COMM_CALL(comm, moebit_moe, &args);
    moebit_post_combine(comm, args.y, comm->inbox.of, call->rank_share.parallel.fp8_combine);
}

/* The shared experts on this rank's tokens, added to the caller's own term. */
static moebit_tensor run_shared_experts(moebit_comm *comm, const moebit_layer_call *call,
                                        moebit_tensor shared_output)
{
    moebit_finalize_args sum = bare_sum(call);
    sum.shared_output = shared_output;
    moebit_moe_args args = moebit_expert_args(comm, call, call->own);
    args.weights = call->plan.args.weights;
    args.topk_ids = call->sent[MOEBIT_SENT_IDS];
    args.topk_weights = call->sent[MOEBIT_SENT_WEIGHTS];
    args.expert_map = moebit_map_experts(comm, call, false, 0);
    args.finalize = &sum;
    args.y =
        moebit_comm_matrix(comm, call->reduction.dtype, call->tokens.count, call->reduction.hidden);
    MOEBIT_COMM_CALL(comm, moebit_moe, &args);
    return args.y;
}

static void add_token_outputs(moebit_comm *comm)
{
    const moebit_layer_call *call = comm->call;
    const moebit_reduction *reduction = &call->reduction;
    const moebit_tensor row_map = upload_row_map(comm, &call->dispatch_plan);
    moebit_finalize_args args = reduction->args;
    args.routed_scale = call->plan.finalize.args.routed_scale;
    narrow_to_own(comm, call, &args);
    if (call->plan.slots > call->plan.top_k)
        args.shared_output = run_shared_experts(comm, call, args.shared_output);
    if (args.routed_scale == 1 && args.post_eps == MOEBIT_NO_NORM &&
        !moebit_present(&args.shared_output) && !moebit_present(&args.residual_out) &&
        !moebit_present(&args.norm_out)) {
        moebit_finish_combine(comm, &row_map, &args.y);
        return;
    }
    args.rows = moebit_comm_matrix(comm, reduction->dtype, call->tokens.count, reduction->hidden);
    args.row_map = moebit_counting(comm, call->tokens.count);
    moebit_finish_combine(comm, &row_map, &args.rows);
    moebit_finalize_partials(comm, reduction, args);
}

static moebit_tensor ones(moebit_comm *comm, int64_t count)
{
    float *values = moebit_host_take(comm, count, sizeof *values);
    for (int64_t i = 0; values && i < count; i++)
        values[i] = 1;
    return moebit_upload(comm, values, MOEBIT_DTYPE_F32, count, 1);
}

static void compute_routes(moebit_comm *comm)
{
    const moebit_layer_call *call = comm->call;
    moebit_finalize_args sum = bare_sum(call); /* GEMM2's rows depend on the sum they are for */
    moebit_moe_args args = received_args(comm, call, call->plan.slots - call->plan.top_k);
    const bool late = moebit_adds_bias_late(call);
    const moebit_tensor rows =
        take_outputs(comm, call, late ? MOEBIT_DTYPE_F32 : MOEBIT_DTYPE_BF16);
    args.finalize = &sum;
    if (late) {
        /* Only this rank has the bias. The boundary's sum of one term is that term, even a -0. */
        moebit_finalize_defaults(&sum, sizeof sum);
        sum.variant = MOEBIT_FINALIZE_BOUNDARY;
        args.y = rows;
        if (call->plan.weight_site == MOEBIT_SITE_SUM)
            args.topk_weights = ones(comm, rows.shape[0]);
    } else {
        args.last_stage = MOEBIT_STAGE_GEMM2;
        args.gemm2 = rows;
    }
    MOEBIT_COMM_CALL(comm, moebit_moe, &args);
    moebit_post(comm, rows, comm->inbox.of);
}

/* The one rank's own finalize, on rows that lie elsewhere. */
static void add_route_outputs(moebit_comm *comm)
{
    const moebit_layer_call *call = comm->call;
    moebit_finalize_plan plan = call->plan.finalize;
    moebit_finalize_args *args = &plan.args;
    plan.tokens = call->tokens.count;
    narrow_to_own(comm, call, args);
    args->rows = comm->inbox.rows;
    args->row_map = upload_row_map(comm, &call->dispatch_plan);
    args->weights = call->plan.weight_site == MOEBIT_SITE_SUM ? call->own[MOEBIT_SENT_WEIGHTS]
                                                              : (moebit_tensor){0};
    if (moebit_adds_by_arrival(&plan) && !moebit_present(&args->arrival) &&
        plan.numerics.atomic_order == MOEBIT_ATOMIC_ORDER_EXPERT)
        args->arrival = call->own[MOEBIT_SENT_IDS];
    if (moebit_adds_bias_late(call)) /* the rows were narrowed before they got it */
        plan.numerics.combine_dtype = MOEBIT_COMBINE_DTYPE_BF16;
    if (moebit_ok(comm->context) && plan.tokens > 0)
        moebit_execute(comm->context, moebit_finalize_compose, &plan);
}

moebit_comm_step *const *moebit_combine_steps(const moebit_rank_share *rank_share)
{
    static moebit_comm_step *const steps[2][2][4] = {
        {{compute_tokens, add_token_outputs},
         {compute_tokens, add_token_outputs, moebit_store_shares}},
        {{compute_routes, add_route_outputs},
         {compute_routes, add_route_outputs, moebit_store_shares}},
    };
    return steps[rank_share->per_route][rank_share->gathers];
}
