/* Ranks in one thread, which read each other's outboxes. */
#include "comm/transports/transports.h"

#include <stdlib.h>

static void receive_headers(moebit_comm *comm)
{
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        comm->received[rank] = comm->group[rank]->sent[comm->config.rank];
}

static void receive_rows(moebit_comm *comm)
{
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        moebit_transfer(comm->context, moebit_mail(&comm->inbox, rank),
                        moebit_mail(&comm->group[rank]->outbox, comm->config.rank),
                        moebit_mail_bytes(&comm->inbox, rank));
}

bool moebit_form_group(moebit_comm *const *comms, int32_t ranks)
{
    moebit_comm **group = comms[0]->group = calloc((size_t)ranks, sizeof(moebit_comm *));
    for (int32_t rank = 0; group && rank < ranks; rank++) {
        group[rank] = comms[rank];
        comms[rank]->group = group;
    }
    return group != NULL;
}

static void leave_group(moebit_comm *comm)
{
    if (!comm->group)
        return;
    comm->group[comm->config.rank] = NULL;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        if (comm->group[rank])
            return;
    free(comm->group);
}

const moebit_link moebit_emulated_link = {
    .close = leave_group, .receive_headers = receive_headers, .receive_rows = receive_rows};
