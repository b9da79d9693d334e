/* Messages in host memory, through MPI or the caller's function. A GPU's rows are staged. */
#include "comm/transports/transports.h"

static bool exchange(moebit_comm *comm, moebit_message *messages)
{
    const moebit_comm_config *config = &comm->config;
    moebit_message *own = &messages[config->rank];
    if (own->send_bytes > 0)
        memcpy(own->receive, own->send, own->send_bytes);
    *own = (moebit_message){0};
    if (comm->mpi)
        return moebit_mpi_exchange(comm, messages);
    const int result = config->exchange(config->user, messages, config->timeout_seconds);
    return result == 0 ||
           moebit_fail(comm->context, MOEBIT_IO_ERROR,
                       "the exchange function failed with %d; a rank may be gone", result);
}

bool moebit_trade(moebit_comm *comm, const void *send, size_t send_stride, void *receive,
                  size_t bytes)
{
    moebit_message messages[MOEBIT_MAX_COMM_RANKS] = {{0}};
    for (size_t rank = 0; rank < (size_t)comm->config.ranks; rank++)
        messages[rank] = (moebit_message){(const char *)send + rank * send_stride, bytes,
                                          (char *)receive + rank * bytes, bytes};
    return exchange(comm, messages);
}

void moebit_trade_headers(moebit_comm *comm)
{
    memset(comm->received, 0, (size_t)comm->config.ranks * sizeof *comm->received);
    moebit_trade(comm, comm->sent, sizeof *comm->sent, comm->received, sizeof *comm->sent);
}

static void receive_rows(moebit_comm *comm)
{
    moebit_context *context = comm->context;
    moebit_mailbox outbox = comm->outbox, inbox = comm->inbox;
    const int64_t bytes = inbox.rows.shape[0] * moebit_row_bytes(&inbox.rows);
    if (context->backend.device_memory) {
        outbox.rows.data = moebit_download(comm, &comm->outbox.rows).data;
        inbox.rows.data = moebit_host_take(comm, bytes, 1);
    }
    moebit_message messages[MOEBIT_MAX_COMM_RANKS] = {{0}};
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        messages[rank] =
            (moebit_message){moebit_mail(&outbox, rank), (size_t)moebit_mail_bytes(&outbox, rank),
                             moebit_mail(&inbox, rank), (size_t)moebit_mail_bytes(&inbox, rank)};
    if (moebit_ok(context) && exchange(comm, messages) && context->backend.device_memory)
        moebit_transfer(context, comm->inbox.rows.data, inbox.rows.data, bytes);
}

const moebit_link moebit_host_link = {.receive_headers = moebit_trade_headers,
                                      .receive_rows = receive_rows};
