/* Rows through NCCL, found at run time; headers through the host. The communicator does not block,
 * so that every wait can end in time. */
#include "comm/transports/gpu.h"
#include "comm/transports/transports.h"
#include "common/runtime/dynlib.h"

#include <stdlib.h>

/* NCCL's binary interface since 2.14. */
#define NCCL_IN_PROGRESS 7
#define NCCL_UINT8 1
#define NCCL_CONFIG_MAGIC 0xCAFEBEEF
#define NCCL_2_14 21400

typedef struct nccl_id {
    char bytes[128];
} nccl_id;

typedef struct invitation {
    int result;
    nccl_id id;
} invitation;

typedef struct nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking;
} nccl_config;

typedef struct nccl {
    int (*GetUniqueId)(nccl_id *);
    int (*CommInitRankConfig)(void **, int, nccl_id, int, nccl_config *);
    int (*CommGetAsyncError)(void *, int *);
    int (*CommFinalize)(void *);
    int (*CommDestroy)(void *);
    int (*CommAbort)(void *);
    int (*GroupStart)(void);
    int (*GroupEnd)(void);
    int (*Send)(const void *, size_t, int, int, void *, void *);
    int (*Recv)(void *, size_t, int, int, void *, void *);
    const char *(*GetErrorString)(int);

    void *communicator;
    invitation own, received[MOEBIT_MAX_COMM_RANKS]; /* rank 0's is used */
} nccl;

static bool check(moebit_comm *comm, int result, const char *action)
{
    const nccl *state = comm->link_state;
    return result == 0 || result == NCCL_IN_PROGRESS ||
           moebit_fail(comm->context, MOEBIT_IO_ERROR, "NCCL cannot %s: %s", action,
                       state->GetErrorString(result));
}

static void load(moebit_comm *comm)
{
    nccl *state = comm->link_state = calloc(1, sizeof *state);
    if (!state) {
        moebit_fail(comm->context, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    /* The variable overrides the configuration, and a blocked call cannot be timed out. */
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strtol(blocking, NULL, 0) == 1 && isfinite(comm->config.timeout_seconds)) {
        moebit_fail(comm->context, MOEBIT_INVALID,
                    "NCCL_COMM_BLOCKING=1 would defeat timeout_seconds; unset "
                    "it, or make the timeout infinite");
        return;
    }
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
#define FIND(name) moebit_find_function(library, "nccl" #name, &state->name)
    if (!(library && FIND(GetUniqueId) && FIND(CommInitRankConfig) && FIND(CommGetAsyncError) &&
          FIND(CommFinalize) && FIND(CommDestroy) && FIND(CommAbort) && FIND(GroupStart) &&
          FIND(GroupEnd) && FIND(Send) && FIND(Recv) && FIND(GetErrorString)))
        moebit_fail(comm->context, MOEBIT_UNSUPPORTED,
                    "libnccl.so.2, 2.14 or later, was not found");
}

/* Rows that this rank's GPU has sent may still be on their way. Whether they have all gone. */
static bool drain(moebit_comm *comm)
{
    const nccl *state = comm->link_state;
    const double since = moebit_seconds();
    int result = state->CommFinalize(state->communicator);
    while (result == NCCL_IN_PROGRESS && moebit_keep_waiting(comm, since, -1))
        if (state->CommGetAsyncError(state->communicator, &result) != 0)
            return false;
    return result == 0;
}

static void close_nccl(moebit_comm *comm)
{
    nccl *state = comm->link_state;
    if (state && state->communicator)
        (!comm->closed && drain(comm) ? state->CommDestroy : state->CommAbort)(state->communicator);
    if (!comm->lent)
        free(state);
}

/* Waits until NCCL has queued its work and the GPU has done it. After a failure its kernels would
 * spin for ever, so they are stopped. */
static void finish(moebit_comm *comm, const char *action)
{
    nccl *state = comm->link_state;
    const double since = moebit_seconds();
    int result = 0;
    while (moebit_ok(comm->context) &&
           check(comm, state->CommGetAsyncError(state->communicator, &result), action) &&
           check(comm, result, action) && (result != 0 || moebit_stream_is_busy(comm->context)))
        moebit_keep_waiting(comm, since, -1);
    if (!moebit_ok(comm->context) && state->communicator) {
        state->CommAbort(state->communicator);
        state->communicator = NULL;
    }
}

static void open_nccl(moebit_comm *comm)
{
    static const char action[] = "start, for which each rank needs a GPU of its own";
    nccl *state = comm->link_state;
    nccl_config config = {sizeof config, NCCL_CONFIG_MAGIC, NCCL_2_14, .blocking = 0};
    /* An id holds a thread and a socket until all ranks join, so none is made before they agree. */
    if (comm->config.rank == 0)
        state->own.result = state->GetUniqueId(&state->own.id);
    if (!moebit_trade(comm, &state->own, 0, state->received, sizeof(invitation)) ||
        !check(comm, state->received[0].result, "make an id on rank 0"))
        return;
    check(comm,
          state->CommInitRankConfig(&state->communicator, comm->config.ranks, state->received[0].id,
                                    comm->config.rank, &config),
          action);
    finish(comm, action);
}

static void receive_rows(moebit_comm *comm)
{
    const nccl *state = comm->link_state;
    void *stream = comm->context->config.stream;
    if (!check(comm, state->GroupStart(), "begin a group"))
        return;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        const size_t going = (size_t)moebit_mail_bytes(&comm->outbox, rank);
        const size_t coming = (size_t)moebit_mail_bytes(&comm->inbox, rank);
        if (going > 0)
            check(comm,
                  state->Send(moebit_mail(&comm->outbox, rank), going, NCCL_UINT8, rank,
                              state->communicator, stream),
                  "send");
        if (coming > 0)
            check(comm,
                  state->Recv(moebit_mail(&comm->inbox, rank), coming, NCCL_UINT8, rank,
                              state->communicator, stream),
                  "receive");
    }
    check(comm, state->GroupEnd(), "exchange rows");
    finish(comm, "exchange rows");
}

const moebit_link moebit_nccl_link = {.load = load,
                                      .open = open_nccl,
                                      .close = close_nccl,
                                      .receive_headers = moebit_trade_headers,
                                      .receive_rows = receive_rows};
