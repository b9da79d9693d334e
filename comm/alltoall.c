/* The all-to-all alone: dispatch and combine on the caller's payloads. */
#include "comm/routes.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct dispatch_call {
    moebit_dispatch_args args;
    moebit_tensor sent[MOEBIT_MAX_PAYLOADS];
    moebit_dispatch_plan plan;
} dispatch_call;

void moebit_dispatch_defaults(moebit_dispatch_args *args, size_t size)
{
    const moebit_dispatch_args defaults = {.id_payload = -1, .invalid_id = -1};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static moebit_swizzle_args swizzle_of(const moebit_payload *payload, moebit_tensor linear)
{
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = payload->scale_layout;
    args.linear = linear;
    args.swizzled = payload->received;
    return args;
}

static bool check_payload(moebit_comm *comm, const moebit_dispatch_args *args, int32_t index)
{
    moebit_context *context = comm->context;
    const moebit_payload *payload = &args->payloads[index];
    const moebit_scale_layout layout = payload->scale_layout;
    const int64_t rows = (int64_t)comm->config.ranks * args->max_tokens;
    const int64_t cols = moebit_tensor_cols(&payload->sent);
    char sent[32], received[32];
    (void)snprintf(sent, sizeof sent, "payload %d", index);
    (void)snprintf(received, sizeof received, "received payload %d", index);
    if (!moebit_expect_matrix(context, sent, &payload->sent,
                              index == args->id_payload ? MOEBIT_I32 : MOEBIT_ANY_DTYPE,
                              moebit_tensor_rows(&args->topk_ids), cols) ||
        !moebit_expect_choice(context, "scale_layout", (int)layout))
        return false;
    moebit_agree_choice(comm, "a payload's type", "dtype", (int)payload->sent.dtype);
    moebit_agree(comm, "a payload's number of columns", cols);
    const unsigned dtype = MOEBIT_ONLY(payload->sent.dtype);
    if (layout == MOEBIT_SCALE_LAYOUT_LINEAR)
        return moebit_expect_matrix(context, received, &payload->received, dtype, rows, cols);
    return moebit_expect_flat(context, received, &payload->received, dtype,
                              moebit_scale_rows(layout, rows) * moebit_scale_cols(layout, cols));
}

static bool check_dispatch(moebit_comm *comm, const moebit_dispatch_args *args)
{
    moebit_context *context = comm->context;
    const int32_t ranks = comm->config.ranks;
    const int64_t tokens = moebit_tensor_rows(&args->topk_ids);
    const int64_t top_k = moebit_tensor_cols(&args->topk_ids);
    const unsigned table = MOEBIT_I32 | MOEBIT_OPTIONAL;
    if (comm->dispatched.awaits_combine)
        return moebit_invalid(context, "the last dispatch has not been combined");
    if (!moebit_expect_range(context, "num_experts", args->num_experts, ranks,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "max_tokens", args->max_tokens, 1, INT32_MAX / ranks - 1) ||
        !moebit_expect_range(context, "payload_count", args->payload_count, 1,
                             MOEBIT_MAX_PAYLOADS) ||
        !moebit_expect_range(context, "id_payload", args->id_payload, -1,
                             args->payload_count - 1) ||
        !moebit_expect_tensor(context, "topk_ids", &args->topk_ids, MOEBIT_INDICES) ||
        !moebit_expect_range(context, "top_k", top_k, 1, MOEBIT_MAX_SLOTS))
        return false;
    if (tokens > args->max_tokens)
        return moebit_invalid(context, "%" PRId64 " tokens exceed max_tokens (%d)", tokens,
                              args->max_tokens);
    moebit_agree(comm, "num_experts", args->num_experts);
    moebit_agree(comm, "max_tokens", args->max_tokens);
    moebit_agree(comm, "top_k", top_k);
    moebit_agree(comm, "payload_count", args->payload_count);
    for (int32_t i = 0; i < args->payload_count; i++)
        if (!check_payload(comm, args, i))
            return false;
    return moebit_expect_flat(context, "received_counts", &args->received_counts, table, ranks) &&
           moebit_expect_flat(context, "target_ranks", &args->target_ranks, table,
                              tokens * top_k) &&
           moebit_expect_flat(context, "target_rows", &args->target_rows, table, tokens * top_k);
}

/* I32 [R * M, 1]: the row of the inbox that each place gets, or `unused`. */
static moebit_tensor places_of_inbox(moebit_comm *comm, int32_t max_tokens, int32_t unused)
{
    const int64_t count = (int64_t)comm->config.ranks * max_tokens;
    int32_t *rows = moebit_host_take(comm, count, sizeof *rows);
    for (int64_t place = 0; rows && place < count; place++) {
        const moebit_range from = comm->inbox.of[place / max_tokens];
        rows[place] =
            place % max_tokens < from.count ? (int32_t)(from.first + place % max_tokens) : unused;
    }
    return moebit_upload(comm, rows, MOEBIT_DTYPE_I32, count, 1);
}

/* The ids, and after them a row of the invalid one. */
static moebit_tensor with_invalid_row(moebit_comm *comm, const moebit_tensor *ids, int32_t invalid)
{
    const int64_t rows = ids->shape[0], cols = ids->shape[1];
    const moebit_tensor all = moebit_comm_matrix(comm, MOEBIT_DTYPE_I32, rows + 1, cols);
    const moebit_tensor used = moebit_slice(&all, 0, rows);
    int32_t *last = moebit_host_take(comm, cols, sizeof *last);
    for (int64_t col = 0; last && col < cols; col++)
        last[col] = invalid;
    moebit_copy_rows(comm, &used, ids);
    moebit_transfer(comm->context, moebit_slice(&all, rows, 1).data, last, moebit_row_bytes(&all));
    return all;
}

static void store_table(moebit_comm *comm, const moebit_tensor *table, const int32_t *values)
{
    if (moebit_present(table))
        moebit_transfer(comm->context, table->data, values,
                        moebit_elements(table) * (int64_t)sizeof *values);
}

static void keep_for_combine(moebit_comm *comm, dispatch_call *call)
{
    moebit_dispatched *kept = &comm->dispatched;
    moebit_dispatch_plan *plan = &call->plan;
    const int64_t routes = plan->tokens * plan->slots, bytes = routes * (int64_t)sizeof(int32_t);
    moebit_transfer(comm->context, moebit_grow(comm->context, &kept->row_map, (size_t)bytes),
                    plan->row_map, bytes);
    kept->awaits_combine = true;
    kept->tokens = plan->tokens;
    kept->top_k = plan->slots;
    kept->max_tokens = call->args.max_tokens;
    memcpy(kept->received, comm->inbox.of, sizeof kept->received);
}

static void store_tables(moebit_comm *comm, const dispatch_call *call)
{
    const moebit_dispatch_plan *plan = &call->plan;
    const int64_t routes = plan->tokens * plan->slots;
    int32_t counts[MOEBIT_MAX_COMM_RANKS];
    int32_t *rows = moebit_host_take(comm, routes, sizeof *rows);
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        counts[rank] = (int32_t)comm->inbox.of[rank].count;
    for (int64_t route = 0; rows && route < routes; route++) {
        const int32_t target = plan->targets[route];
        rows[route] = target < 0 ? -1 : plan->row_map[route] - (int32_t)plan->of[target].first;
    }
    store_table(comm, &call->args.received_counts, counts);
    store_table(comm, &call->args.target_ranks, plan->targets);
    store_table(comm, &call->args.target_rows, rows);
}

static void store_payloads(moebit_comm *comm)
{
    dispatch_call *call = comm->call;
    const moebit_dispatch_args *args = &call->args;
    const moebit_tensor places =
        places_of_inbox(comm, args->max_tokens, (int32_t)comm->inbox.rows.shape[0]);
    keep_for_combine(comm, call);
    for (int32_t i = 0; i < args->payload_count; i++) {
        const moebit_payload *payload = &args->payloads[i];
        const bool swizzles = payload->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR;
        moebit_tensor rows = moebit_record_column(&comm->inbox.rows, call->sent, i);
        if (i == args->id_payload)
            rows = with_invalid_row(comm, &rows, args->invalid_id);
        const moebit_tensor linear =
            swizzles ? moebit_comm_matrix(comm, rows.dtype, places.shape[0], rows.shape[1])
                     : payload->received;
        moebit_gather_rows(comm, &linear, &rows, &places);
        const moebit_swizzle_args swizzle = swizzle_of(payload, linear);
        if (swizzles)
            MOEBIT_COMM_CALL(comm, moebit_swizzle, &swizzle);
    }
    store_tables(comm, call);
}

static void post_payloads(moebit_comm *comm, dispatch_call *call)
{
    static moebit_comm_step *const steps[] = {store_payloads, NULL};
    const moebit_dispatch_args *args = &call->args;
    const moebit_dispatch_plan_args routes = {.ids = &args->topk_ids,
                                              .top_k = (int32_t)moebit_tensor_cols(&args->topk_ids),
                                              .experts = args->num_experts};
    if (!moebit_plan_dispatch(comm, routes, &call->plan))
        return;
    for (int32_t i = 0; i < args->payload_count; i++)
        call->sent[i] = args->payloads[i].sent;
    const moebit_tensor tokens = moebit_row_sources(comm, &call->plan, routes.top_k);
    const moebit_tensor records =
        moebit_take_records(comm, call->sent, args->payload_count, call->plan.rows);
    for (int32_t i = 0; i < args->payload_count; i++) {
        const moebit_tensor column = moebit_record_column(&records, call->sent, i);
        moebit_gather_rows(comm, &column, &call->sent[i], &tokens);
    }
    moebit_post(comm, records, call->plan.of);
    comm->steps = steps;
}

moebit_status moebit_dispatch(moebit_comm *comm, const moebit_dispatch_args *args)
{
    dispatch_call *call = moebit_call_begin(comm, "dispatch", sizeof *call);
    if (call) {
        moebit_dispatch_defaults(&call->args, sizeof call->args);
        if (moebit_adopt(comm->context, &call->args, sizeof call->args, args) &&
            check_dispatch(comm, &call->args))
            post_payloads(comm, call);
    }
    return moebit_call_started(comm);
}

void moebit_combine_rows_defaults(moebit_combine_rows_args *args, size_t size)
{
    const moebit_combine_rows_args defaults = {0};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool check_combine(moebit_comm *comm, const moebit_combine_rows_args *args)
{
    moebit_context *context = comm->context;
    const moebit_dispatched *kept = &comm->dispatched;
    const int64_t hidden = moebit_tensor_cols(&args->payload);
    if (!kept->awaits_combine)
        return moebit_invalid(context, "there is no dispatch to combine");
    moebit_agree(comm, "the hidden size", hidden);
    moebit_agree(comm, "fp8", args->fp8);
    moebit_agree_choice(comm, "the payload's type", "dtype", (int)args->payload.dtype);
    return moebit_expect_matrix(context, "payload", &args->payload, MOEBIT_FLOATS,
                                (int64_t)comm->config.ranks * kept->max_tokens, hidden) &&
           moebit_expect_matrix(context, "y", &args->y, MOEBIT_FLOATS, kept->tokens, hidden);
}

static void add_outputs(moebit_comm *comm)
{
    const moebit_combine_rows_args *args = comm->call;
    moebit_dispatched *kept = &comm->dispatched;
    const moebit_tensor row_map =
        moebit_tensor_2d(kept->row_map.memory, MOEBIT_DTYPE_I32, kept->tokens, kept->top_k);
    moebit_finish_combine(comm, &row_map, &args->y);
    kept->awaits_combine = false;
}

static void post_used_rows(moebit_comm *comm, const moebit_combine_rows_args *args)
{
    static moebit_comm_step *const steps[] = {add_outputs, NULL};
    const moebit_dispatched *kept = &comm->dispatched;
    const moebit_range last = kept->received[comm->config.ranks - 1];
    const int64_t count = last.first + last.count;
    int32_t *places = moebit_host_take(comm, count, sizeof *places);
    for (int32_t rank = 0; places && rank < comm->config.ranks; rank++)
        for (int32_t i = 0; i < kept->received[rank].count; i++)
            places[kept->received[rank].first + i] = rank * kept->max_tokens + i;
    const moebit_tensor map = moebit_upload(comm, places, MOEBIT_DTYPE_I32, count, 1);
    const moebit_tensor rows =
        moebit_comm_matrix(comm, args->payload.dtype, count, moebit_tensor_cols(&args->payload));
    moebit_gather_rows(comm, &rows, &args->payload, &map);
    moebit_post_combine(comm, rows, kept->received, args->fp8);
    comm->steps = steps;
}

moebit_status moebit_combine_rows(moebit_comm *comm, const moebit_combine_rows_args *args)
{
    moebit_combine_rows_args *call = moebit_call_begin(comm, "combine_rows", sizeof *call);
    if (call && moebit_adopt(comm->context, call, sizeof *call, args) && check_combine(comm, call))
        post_used_rows(comm, call);
    return moebit_call_started(comm);
}
