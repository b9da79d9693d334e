#include "bench/exchange.h"

#include "common/numerics/formats.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <stdlib.h>

#define MAX_ROUNDS 100
#define USUAL_ROUNDS 11
#define MARKS 15 /* a token's bytes and its outputs are its mark, from 1 to this */

enum {
    DATA,
    IDS,
    WEIGHTS,
    SCALES, /* if the format has any */
    PAYLOADS
};

typedef struct player {
    moebit_comm *comm;
    moebit_file *host; /* owns the host's tensors */
    moebit_staging staging;
    moebit_dispatch_args dispatch;
    moebit_combine_rows_args combine;
    moebit_tensor received, y; /* on the host */
    int32_t *copies;           /* of each token */
    int32_t *marks;            /* of each place that receives one, else 0 */
} player;

static int32_t mark_of(int32_t rank, int64_t token)
{
    return (int32_t)((rank + token) % MARKS) + 1;
}

static int32_t owner_of(int32_t id, int32_t experts, int32_t ranks)
{
    int32_t rank = ranks - 1;
    while (moebit_linear_share(experts, ranks, rank).first > id)
        rank--;
    return rank;
}

/* Draws one rank's ids as it does itself, and notes what that means for `own`. */
static void draw_routes(player *own, const moebit_shape *shape, int32_t source, int32_t *ids)
{
    const moebit_comm_config *config = moebit_comm_settings(own->comm);
    moebit_random random = moebit_random_seeded((uint64_t)source, 0);
    int32_t *marks = own->marks + (int64_t)source * own->dispatch.max_tokens;
    for (int64_t token = 0; token < own->dispatch.max_tokens; token++) {
        int32_t chosen[MOEBIT_MAX_SLOTS], copies = 0;
        bool targets[MOEBIT_MAX_COMM_RANKS] = {0};
        for (int32_t slot = 0; slot < shape->top_k;) {
            chosen[slot] = (int32_t)moebit_random_between(&random, 0, shape->experts - 1);
            int32_t first = 0;
            while (chosen[first] != chosen[slot])
                first++;
            const int32_t owner = owner_of(chosen[slot], shape->experts, config->ranks);
            copies += !targets[owner];
            targets[owner] = true;
            slot += first == slot;
        }
        if (targets[config->rank])
            *marks++ = mark_of(source, token);
        if (source == config->rank) {
            own->copies[token] = copies;
            memcpy(ids + token * shape->top_k, chosen, (size_t)shape->top_k * sizeof *ids);
        }
    }
}

static moebit_status add(player *own, moebit_tensor *tensor, moebit_dtype dtype, int64_t rows,
                         int64_t cols, moebit_error *error)
{
    char name[] = "a";
    for (const moebit_entry *at = NULL; (at = moebit_file_next(own->host, at));)
        name[0]++;
    *tensor = moebit_tensor_2d(NULL, dtype, rows, cols);
    return moebit_file_add(own->host, name, tensor, error);
}

static moebit_status make_tensors(player *own, const bench_options *options, int64_t tokens,
                                  moebit_error *error)
{
    const moebit_shape *shape = &options->shape;
    const int32_t ranks = moebit_comm_settings(own->comm)->ranks;
    const moebit_tensor plain = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, tokens, shape->hidden);
    const moebit_tensor like[PAYLOADS] = {
        [DATA] = moebit_data_shape(options->act_format, plain),
        [IDS] = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, tokens, shape->top_k),
        [WEIGHTS] = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, tokens, shape->top_k),
        [SCALES] = moebit_scale_shape(options->act_format, plain, 1)};
    moebit_dispatch_args *args = &own->dispatch;
    moebit_dispatch_defaults(args, sizeof *args);
    moebit_combine_rows_defaults(&own->combine, sizeof own->combine);
    args->num_experts = shape->experts;
    args->max_tokens = (int32_t)tokens;
    args->payload_count = moebit_present(&like[SCALES]) ? PAYLOADS : SCALES;
    args->id_payload = IDS;
    MOEBIT_PROPAGATE(moebit_file_create(&own->host, error));
    for (int32_t i = 0; i < args->payload_count; i++) {
        moebit_payload *payload = &args->payloads[i];
        const int64_t cols = moebit_tensor_cols(&like[i]);
        MOEBIT_PROPAGATE(add(own, &payload->sent, like[i].dtype, tokens, cols, error));
        MOEBIT_PROPAGATE(add(own, &payload->received, like[i].dtype, ranks * tokens, cols, error));
    }
    moebit_tensor copies, marks;
    MOEBIT_PROPAGATE(add(own, &copies, MOEBIT_DTYPE_I32, 1, tokens, error));
    MOEBIT_PROPAGATE(add(own, &marks, MOEBIT_DTYPE_I32, ranks, tokens, error));
    own->copies = copies.data;
    own->marks = marks.data;
    MOEBIT_PROPAGATE(
        add(own, &own->combine.payload, MOEBIT_DTYPE_BF16, ranks * tokens, shape->hidden, error));
    return add(own, &own->combine.y, MOEBIT_DTYPE_BF16, tokens, shape->hidden, error);
}

static size_t row_bytes(const moebit_tensor *tensor)
{
    return (size_t)tensor->shape[1] * moebit_dtype_size(tensor->dtype);
}

static moebit_status prepare(player *own, const bench_options *options, int64_t tokens,
                             moebit_error *error)
{
    const moebit_comm_config *config = moebit_comm_settings(own->comm);
    moebit_payload *payloads = own->dispatch.payloads;
    MOEBIT_PROPAGATE(make_tensors(own, options, tokens, error));
    for (int32_t source = 0; source < config->ranks; source++)
        draw_routes(own, &options->shape, source, payloads[IDS].sent.data);
    const size_t bytes = row_bytes(&payloads[DATA].sent);
    for (int64_t token = 0; token < tokens; token++)
        memset((char *)payloads[DATA].sent.data + token * bytes, mark_of(config->rank, token),
               bytes);
    uint16_t *output = own->combine.payload.data;
    for (int64_t place = 0; place < config->ranks * tokens; place++)
        for (int32_t col = 0; col < options->shape.hidden; col++)
            *output++ = moebit_bf16_encode((float)own->marks[place]);

    own->received = payloads[DATA].received;
    own->y = own->combine.y;
    moebit_staging *staging = &own->staging;
    for (int32_t i = 0; i < own->dispatch.payload_count; i++) {
        MOEBIT_PROPAGATE(moebit_staging_add(staging, "sent", &payloads[i].sent, false, 0, error));
        MOEBIT_PROPAGATE(moebit_staging_add(staging, "got", &payloads[i].received, true, 0, error));
    }
    own->dispatch.topk_ids = payloads[IDS].sent;
    MOEBIT_PROPAGATE(moebit_staging_add(staging, "rows", &own->combine.payload, false, 0, error));
    return moebit_staging_add(staging, "y", &own->combine.y, true, 0, error);
}

static bool has_its_rows(const player *own)
{
    const int32_t rank = moebit_comm_settings(own->comm)->rank;
    const uint8_t *byte = own->received.data;
    const uint16_t *sum = own->y.data;
    bool right = true;
    for (int64_t place = 0; place < own->received.shape[0]; place++)
        for (size_t i = 0; i < row_bytes(&own->received); i++)
            right &= *byte++ == own->marks[place];
    for (int64_t token = 0; token < own->y.shape[0]; token++)
        for (int64_t col = 0; col < own->y.shape[1]; col++)
            right &=
                *sum++ == moebit_bf16_encode((float)(own->copies[token] * mark_of(rank, token)));
    return right;
}

typedef enum phase {
    MEET,
    DISPATCH,
    COMBINE
} phase;

static moebit_status run_phase(const player *all, int32_t count, phase what)
{
    for (const player *own = all; own < all + count; own++)
        MOEBIT_PROPAGATE(what == MEET       ? moebit_barrier(own->comm)
                         : what == DISPATCH ? moebit_dispatch(own->comm, &own->dispatch)
                                            : moebit_combine_rows(own->comm, &own->combine));
    for (const player *own = all; own < all + count; own++)
        MOEBIT_PROPAGATE(moebit_comm_wait(own->comm));
    return MOEBIT_OK;
}

static moebit_status time_phase(const player *all, int32_t count, phase what, double *us,
                                int64_t *bytes)
{
    moebit_traffic before = {.size = sizeof before}, after = before;
    MOEBIT_PROPAGATE(run_phase(all, count, MEET));
    moebit_comm_traffic(all->comm, &before);
    const double start = bench_now_us();
    MOEBIT_PROPAGATE(run_phase(all, count, what));
    *us = bench_now_us() - start;
    moebit_comm_traffic(all->comm, &after);
    *bytes = what == DISPATCH ? after.bytes_sent - before.bytes_sent
                              : after.bytes_received - before.bytes_received;
    return MOEBIT_OK;
}

static int by_time(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The first round sizes the buffers, and does not count. */
static moebit_status time_rounds(const player *all, int32_t count, int32_t rounds,
                                 bench_exchange_row *row)
{
    double dispatches[MAX_ROUNDS + 1], combines[MAX_ROUNDS + 1];
    for (int32_t i = 0; i <= rounds; i++) {
        MOEBIT_PROPAGATE(time_phase(all, count, DISPATCH, &dispatches[i], &row->dispatch_bytes));
        MOEBIT_PROPAGATE(time_phase(all, count, COMBINE, &combines[i], &row->combine_bytes));
    }
    qsort(dispatches + 1, (size_t)rounds, sizeof(double), by_time);
    qsort(combines + 1, (size_t)rounds, sizeof(double), by_time);
    row->dispatch_us = dispatches[1 + rounds / 2];
    row->combine_us = combines[1 + rounds / 2];
    return MOEBIT_OK;
}

/* Tells each process what the others have found. */
static moebit_status share_finding(moebit_context *context, moebit_comm *comm, bool *identical,
                                   moebit_error *error)
{
    const int32_t ranks = moebit_comm_settings(comm)->ranks;
    uint8_t own = *identical, all[MOEBIT_MAX_COMM_RANKS] = {0};
    moebit_staging staging = {.context = context};
    moebit_all_gather_args args;
    moebit_all_gather_defaults(&args, sizeof args);
    args.x = moebit_tensor_2d(&own, MOEBIT_DTYPE_U8, 1, 1);
    args.y = moebit_tensor_2d(all, MOEBIT_DTYPE_U8, ranks, 1);
    moebit_status status = moebit_staging_add(&staging, "finding", &args.x, false, 0, error);
    if (status == MOEBIT_OK)
        status = moebit_staging_add(&staging, "findings", &args.y, true, 0, error);
    if (status == MOEBIT_OK)
        status = moebit_context_status(context, moebit_all_gather(comm, &args), error);
    if (status == MOEBIT_OK)
        status = moebit_context_status(context, moebit_comm_wait(comm), error);
    if (status == MOEBIT_OK)
        status = moebit_staging_fetch(&staging, error);
    moebit_staging_release(&staging);
    *identical = !memchr(all, false, (size_t)ranks);
    return status;
}

moebit_status bench_exchange(moebit_context *context, moebit_comm *const *comms, int32_t count,
                             const bench_options *options, bench_exchange_row *row,
                             moebit_error *error)
{
    const int32_t rounds = options->rounds > 0 ? options->rounds : USUAL_ROUNDS;
    player *all = calloc((size_t)count, sizeof *all);
    if (!all)
        return moebit_error_memory(error);
    moebit_status status = MOEBIT_OK;
    for (int32_t i = 0; i < count && status == MOEBIT_OK; i++) {
        all[i] = (player){.comm = comms[i], .staging = {.context = context}};
        status = prepare(&all[i], options, row->tokens, error);
    }
    if (status == MOEBIT_OK)
        status = moebit_context_status(
            context, time_rounds(all, count, rounds < MAX_ROUNDS ? rounds : MAX_ROUNDS, row),
            error);
    row->identical = true;
    for (player *own = all; own < all + count; own++) {
        if (status == MOEBIT_OK)
            status = moebit_staging_fetch(&own->staging, error);
        row->identical &= status == MOEBIT_OK && has_its_rows(own);
        moebit_staging_release(&own->staging);
        moebit_file_close(own->host);
    }
    free(all);
    if (status == MOEBIT_OK && count < moebit_comm_settings(comms[0])->ranks)
        status = share_finding(context, comms[0], &row->identical, error);
    return status;
}
