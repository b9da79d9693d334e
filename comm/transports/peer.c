/* The one-sided exchange. A rank's kernels write its header and rows into every other rank's window
 * and then raise a flag there. The host watches its own flags, so no kernel ever spins.
 *
 * A window has two halves, used in turn. Nobody can write round n + 2 before this rank has sent
 * n + 1, which its stream does only after it has read round n. */
#include "comm/transports/gpu.h"
#include "comm/transports/transports.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_BYTES (2 << 20) /* CUDA shares whole pages of this size */
#define UNMAP_SECONDS 2.0 /* after this a window that others map is left until the process ends */
#define FIRST_CAPACITY (64 << 10)

/* The host's transport carries these whenever the windows are made anew. */
typedef struct window_offer {
    int32_t made;
    moebit_ipc_handle handle;
    moebit_window_name lock;
} window_offer;

/* A window is [R] flags, [2, R] headers and [2, R, capacity] bytes of rows. */
typedef struct peer {
    int64_t capacity;
    uint64_t round;
    uint8_t *windows[MOEBIT_MAX_COMM_RANKS];
    int locks[MOEBIT_MAX_COMM_RANKS]; /* of the windows, or -1 */
    window_offer offer, offers[MOEBIT_MAX_COMM_RANKS];
} peer;

static int64_t header_offset(const moebit_comm *comm, uint64_t half, int32_t source)
{
    const int32_t ranks = comm->config.ranks;
    return moebit_round_up(ranks * (int64_t)sizeof(uint64_t), MOEBIT_ALIGNMENT) +
           ((int64_t)half * ranks + source) * (int64_t)sizeof(moebit_header);
}

static int64_t rows_offset(const moebit_comm *comm, uint64_t half, int32_t source)
{
    const peer *state = comm->link_state;
    return moebit_round_up(header_offset(comm, 2, 0), MOEBIT_ALIGNMENT) +
           ((int64_t)half * comm->config.ranks + source) * state->capacity;
}

static void unmap_others(moebit_comm *comm)
{
    peer *state = comm->link_state;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        if (rank != comm->config.rank) {
            moebit_ipc_unmap(state->windows[rank]);
            state->windows[rank] = NULL;
            if (state->locks[rank] >= 0)
                close(state->locks[rank]);
            state->locks[rank] = -1;
        }
    }
}

static void map_window(moebit_comm *comm, int32_t rank)
{
    peer *state = comm->link_state;
    state->locks[rank] = moebit_window_lock_hold(&state->offers[rank].lock);
    if (state->locks[rank] < 0)
        moebit_fail(comm->context, MOEBIT_DEVICE_ERROR,
                    "rank %d does not share this rank's /dev/shm", rank);
    else
        state->windows[rank] = moebit_ipc_map(comm->context, &state->offers[rank].handle);
}

static void free_window(moebit_comm *comm, uint8_t *window, int lock)
{
    if (lock < 0 || moebit_window_lock_await(lock, UNMAP_SECONDS))
        moebit_free(comm->context, window);
    if (lock >= 0)
        close(lock);
}

static void send_offer(moebit_comm *comm)
{
    peer *state = comm->link_state;
    moebit_trade(comm, &state->offer, 0, state->offers, sizeof state->offer);
}

/* Tells the others how this rank has fared, even after a failure, and learns how they have. */
static bool trade_offers(moebit_comm *comm)
{
    moebit_context *context = comm->context;
    peer *state = comm->link_state;
    state->offer.made = moebit_ok(context);
    if (!moebit_use_link(comm, send_offer))
        return false;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        if (!state->offers[rank].made)
            moebit_fail(context, MOEBIT_DEVICE_ERROR, "rank %d cannot share its memory", rank);
    return moebit_ok(context);
}

/* All ranks do this together, when no write is under way. */
static void make_windows(moebit_comm *comm, int64_t capacity)
{
    moebit_context *context = comm->context;
    peer *state = comm->link_state;
    uint8_t **own = &state->windows[comm->config.rank], *old = *own;
    int *lock = &state->locks[comm->config.rank];
    const int old_lock = *lock;
    moebit_wait(context);
    unmap_others(comm);
    state->capacity = moebit_round_up(capacity, MOEBIT_ALIGNMENT);
    *own = context->backend.alloc(context,
                                  (size_t)moebit_round_up(rows_offset(comm, 2, 0), PAGE_BYTES));
    const moebit_tensor flags = moebit_tensor_1d(*own, MOEBIT_DTYPE_I64, comm->config.ranks);
    moebit_fill(context, &flags, 0);
    moebit_wait(context);
    *lock = moebit_window_lock_create(&state->offer.lock);
    if (*lock < 0)
        moebit_fail(context, MOEBIT_IO_ERROR, "cannot make a file in /dev/shm");
    if (moebit_ok(context))
        moebit_ipc_export(context, *own, &state->offer.handle);
    const bool offered = trade_offers(comm);
    free_window(comm, old, old_lock);
    for (int32_t rank = 0; rank < comm->config.ranks && moebit_ok(context); rank++)
        if (rank != comm->config.rank)
            map_window(comm, rank);
    if (offered)
        trade_offers(comm);
    shm_unlink(state->offer.lock.text);
}

static void load(moebit_comm *comm)
{
    peer *state = comm->link_state = calloc(1, sizeof(peer));
    if (!state)
        moebit_fail(comm->context, MOEBIT_OUT_OF_MEMORY, "out of memory");
    for (int32_t rank = 0; state && rank < comm->config.ranks; rank++)
        state->locks[rank] = -1;
}

static void open_peer(moebit_comm *comm)
{
    make_windows(comm, FIRST_CAPACITY);
}

static void close_peer(moebit_comm *comm)
{
    peer *state = comm->link_state;
    if (!state)
        return;
    unmap_others(comm);
    free_window(comm, state->windows[comm->config.rank], state->locks[comm->config.rank]);
    if (!comm->lent)
        free(state);
}

/* Rows that do not fit stay behind, and the header tells everyone so. */
static void send_all(moebit_comm *comm)
{
    peer *state = comm->link_state;
    const int32_t ranks = comm->config.ranks, self = comm->config.rank;
    const uint64_t half = ++state->round % 2;
    const int64_t most_bytes = comm->header.most_bytes, header_bytes = sizeof(moebit_header);
    const bool fits = most_bytes <= state->capacity;

    /* One upload holds the headers, then two spans for each rank, then its flag's address. */
    const int64_t each = header_bytes + (int64_t)(2 * sizeof(moebit_gpu_span) + sizeof(uint64_t *));
    const moebit_tensor lists = moebit_comm_matrix(comm, MOEBIT_DTYPE_U8, ranks, each);
    moebit_header *headers = moebit_host_take(comm, ranks, (size_t)each);
    if (!headers)
        return;
    moebit_gpu_span *spans = (moebit_gpu_span *)(headers + ranks);
    uint64_t **flags = (uint64_t **)(spans + 2 * (size_t)ranks);
    const moebit_header *device_headers = lists.data;
    const moebit_gpu_span *device_spans = (const moebit_gpu_span *)(device_headers + ranks);
    for (int32_t rank = 0; rank < ranks; rank++) {
        uint8_t *window = state->windows[rank];
        headers[rank] = comm->sent[rank];
        spans[rank] = (moebit_gpu_span){window + header_offset(comm, half, self),
                                        &device_headers[rank], header_bytes};
        spans[ranks + rank] = (moebit_gpu_span){
            window + rows_offset(comm, half, self), moebit_mail(&comm->outbox, rank),
            fits && rank != self ? moebit_mail_bytes(&comm->outbox, rank) : 0};
        flags[rank] = (uint64_t *)window + self;
    }
    moebit_transfer(comm->context, lists.data, headers, ranks * each);
    moebit_copy_spans(comm->context, device_spans, 2 * ranks,
                      moebit_most(fits ? most_bytes : 0, header_bytes));
    moebit_raise_flags(comm->context, (uint64_t *const *)(device_spans + 2 * (size_t)ranks), ranks,
                       state->round);
}

static void read_window(moebit_comm *comm, void *to, int64_t offset, size_t bytes_per_rank)
{
    const peer *state = comm->link_state;
    moebit_transfer(comm->context, to, state->windows[comm->config.rank] + offset,
                    comm->config.ranks * (int64_t)bytes_per_rank);
    moebit_wait(comm->context);
}

static void await_flags(moebit_comm *comm)
{
    const peer *state = comm->link_state;
    const double since = moebit_seconds();
    uint64_t flags[MOEBIT_MAX_COMM_RANKS] = {0};
    int32_t late = 0;
    do {
        read_window(comm, flags, 0, sizeof *flags);
        while (late < comm->config.ranks && flags[late] >= state->round)
            late++;
    } while (moebit_ok(comm->context) && late < comm->config.ranks &&
             moebit_keep_waiting(comm, since, late));
}

static void receive_headers(moebit_comm *comm)
{
    const peer *state = comm->link_state;
    await_flags(comm);
    read_window(comm, comm->received, header_offset(comm, state->round % 2, 0),
                sizeof(moebit_header));
}

static void receive_rows(moebit_comm *comm)
{
    const peer *state = comm->link_state;
    const int32_t ranks = comm->config.ranks, self = comm->config.rank;
    int64_t most_bytes = 0;
    for (int32_t rank = 0; rank < ranks; rank++)
        most_bytes = moebit_most(most_bytes, comm->received[rank].most_bytes);
    if (most_bytes > state->capacity) {
        make_windows(comm, most_bytes + most_bytes / 2);
        send_all(comm);
        await_flags(comm);
    }
    moebit_gpu_span spans[MOEBIT_MAX_COMM_RANKS];
    for (int32_t rank = 0; rank < ranks && moebit_ok(comm->context); rank++)
        spans[rank] = (moebit_gpu_span){
            moebit_mail(&comm->inbox, rank),
            rank == self ? moebit_mail(&comm->outbox, self)
                         : state->windows[self] + rows_offset(comm, state->round % 2, rank),
            moebit_mail_bytes(&comm->inbox, rank)};
    const moebit_tensor list = moebit_upload(comm, spans, MOEBIT_DTYPE_U8, ranks, sizeof *spans);
    moebit_copy_spans(comm->context, list.data, ranks, most_bytes);
}

const moebit_link moebit_peer_link = {.load = load,
                                      .open = open_peer,
                                      .close = close_peer,
                                      .send = send_all,
                                      .receive_headers = receive_headers,
                                      .receive_rows = receive_rows};
