/* Running a call's steps, with an exchange between each two. */
#include "comm/comm.h"

#include <stdio.h>

/* Emulated ranks share a context, so each keeps its own outcome while the others run. */
static void keep_outcome(moebit_comm *comm)
{
    comm->status = comm->context->status;
    memcpy(comm->message, comm->context->message, sizeof comm->message);
}

static void enter(moebit_comm *comm)
{
    moebit_begin(comm->context, comm->operation);
    if (comm->status != MOEBIT_OK) {
        comm->context->status = comm->status;
        memcpy(comm->context->message, comm->message, sizeof comm->message);
    }
}

static moebit_status leave(moebit_comm *comm)
{
    moebit_end(comm->context);
    keep_outcome(comm);
    return comm->status;
}

void moebit_call_resume(moebit_comm *comm)
{
    keep_outcome(comm);
    enter(comm);
}

void moebit_post(moebit_comm *comm, moebit_tensor rows, const moebit_range *of)
{
    comm->outbox.rows = rows;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++)
        comm->outbox.of[rank] = of ? of[rank] : (moebit_range){0, moebit_tensor_rows(&rows)};
}

bool moebit_use_link(moebit_comm *comm, moebit_comm_step *part)
{
    moebit_context *context = comm->context;
    const moebit_status status = context->status;
    char message[sizeof context->message];
    memcpy(message, context->message, sizeof message);
    context->status = MOEBIT_OK;
    part(comm);
    const bool worked = moebit_ok(context);
    comm->closed |= !worked;
    if (status != MOEBIT_OK) {
        context->status = status;
        memcpy(context->message, message, sizeof message);
    }
    return worked;
}

static void send_outbox(moebit_comm *comm)
{
    moebit_write_headers(comm);
    comm->posted = !comm->link->send || moebit_use_link(comm, comm->link->send);
}

static void receive_rows(moebit_comm *comm)
{
    moebit_mailbox *inbox = &comm->inbox;
    int64_t rows = 0;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        inbox->of[rank] = (moebit_range){rows, comm->received[rank].rows};
        rows += comm->received[rank].rows;
    }
    inbox->rows = moebit_comm_matrix(comm, comm->outbox.rows.dtype, rows,
                                     moebit_tensor_cols(&comm->outbox.rows));
    if (!moebit_ok(comm->context))
        return;
    comm->link->receive_rows(comm);
    comm->traffic.exchanges++;
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        if (rank != comm->config.rank) {
            comm->traffic.bytes_sent += moebit_mail_bytes(&comm->outbox, rank);
            comm->traffic.bytes_received += moebit_mail_bytes(inbox, rank);
        }
    }
}

static void receive_inbox(moebit_comm *comm)
{
    comm->posted = false;
    if (moebit_use_link(comm, comm->link->receive_headers) && moebit_check_headers(comm))
        moebit_use_link(comm, receive_rows);
}

static void run_step(moebit_comm *comm)
{
    moebit_comm_step *step = *comm->steps++;
    comm->header.setting_count = 0;
    step(comm);
    if (*comm->steps)
        send_outbox(comm);
    else
        moebit_wait(comm->context);
}

/* Takes ranks that have all posted to the end of their call. A failure that is posted ends it for
 * all of them, and so does a rank that can post no more. */
static void run_to_end(moebit_comm *const *comms, int32_t count)
{
    for (int32_t posted = count; posted == count;) {
        for (int32_t i = 0; i < count; i++) {
            enter(comms[i]);
            receive_inbox(comms[i]);
            leave(comms[i]);
        }
        posted = 0;
        for (int32_t i = 0; i < count; i++) {
            enter(comms[i]);
            if (moebit_ok(comms[i]->context))
                run_step(comms[i]);
            leave(comms[i]);
            posted += comms[i]->posted;
        }
    }
}

/* Whether every emulated rank has posted. If not, this one's call fails and is dropped. */
static bool group_is_ready(moebit_comm *comm)
{
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        const moebit_comm *other = comm->group[rank];
        if (other && other->posted)
            continue;
        enter(comm);
        /* It failed within this call, where it could no longer post the cause. */
        if (other && other->phase == MOEBIT_PHASE_STARTED && other->status != MOEBIT_OK)
            moebit_fail(comm->context, other->status, "rank %d failed: %s", rank, other->message);
        moebit_fail(comm->context, MOEBIT_IO_ERROR, "rank %d %s", rank,
                    other && !other->closed ? "has not started this call" : "is gone");
        leave(comm);
        comm->posted = false;
        return false;
    }
    return true;
}

void *moebit_call_begin(moebit_comm *comm, const char *operation, size_t call_bytes)
{
    if (!comm)
        return NULL;
    moebit_context *context = comm->context;
    moebit_begin(context, operation);
    if (comm->closed) {
        moebit_fail(context, MOEBIT_IO_ERROR, "the comm was closed by an earlier failure");
        return NULL;
    }
    if (comm->phase != MOEBIT_PHASE_IDLE) {
        moebit_fail(context, MOEBIT_INVALID, "%s has not been waited for", comm->operation);
        return NULL;
    }
    comm->phase = MOEBIT_PHASE_STARTING;
    comm->operation = operation;
    comm->header.setting_count = 0;
    comm->scratch.used = comm->host_scratch.used = 0;
    comm->counting = (moebit_tensor){0};
    moebit_post(comm, moebit_tensor_2d(NULL, MOEBIT_DTYPE_U8, 0, 0), NULL);
    comm->call = moebit_host_take(comm, 1, call_bytes);
    return comm->call ? memset(comm->call, 0, call_bytes) : NULL;
}

moebit_status moebit_call_started(moebit_comm *comm)
{
    if (!comm || comm->phase != MOEBIT_PHASE_STARTING)
        return moebit_end(comm ? comm->context : NULL);
    send_outbox(comm);
    /* The others learn of a refusal now. Emulated ones find it when they wait, unless this rank has
     * started another call by then. */
    if (!moebit_ok(comm->context) && comm->posted && !comm->group)
        receive_inbox(comm);
    const moebit_status status = leave(comm);
    comm->phase = status == MOEBIT_OK ? MOEBIT_PHASE_STARTED : MOEBIT_PHASE_IDLE;
    return status;
}

moebit_status moebit_comm_wait(moebit_comm *comm)
{
    if (!comm || comm->phase != MOEBIT_PHASE_STARTED)
        return comm ? MOEBIT_OK : MOEBIT_INVALID;
    if (comm->posted && !comm->group)
        run_to_end(&comm, 1);
    while (comm->posted && group_is_ready(comm))
        run_to_end(comm->group, comm->config.ranks);
    comm->phase = MOEBIT_PHASE_IDLE;
    enter(comm);
    return leave(comm);
}

void moebit_comm_abort(moebit_comm *comm, moebit_status status, const char *reason)
{
    char kept[MOEBIT_MESSAGE_BYTES]; /* `reason` may be the context's own message */
    (void)snprintf(kept, sizeof kept, "%s", reason ? reason : "it gave up");
    if (!comm)
        return;
    (void)moebit_comm_wait(comm);
    if (comm->closed)
        return;
    moebit_call_begin(comm, "abort", 0);
    comm->context->status = moebit_is_failure(status) ? status : MOEBIT_IO_ERROR;
    memcpy(comm->context->message, kept, sizeof kept);
    comm->header.aborts = true;
    (void)moebit_call_started(comm);
    comm->closed = true;
}
