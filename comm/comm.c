/* Creating ranks, and what can be asked of one alone. */
#include "comm/transports/transports.h"

#include <stdlib.h>

#define DEFAULT_TIMEOUT_SECONDS 300

void moebit_comm_defaults(moebit_comm_config *config, size_t size)
{
    const moebit_comm_config defaults = {.transport = MOEBIT_TRANSPORT_MPI,
                                         .mpi_comm = -1,
                                         .timeout_seconds = DEFAULT_TIMEOUT_SECONDS};
    moebit_sized_write(config, size, &defaults, sizeof defaults);
}

static bool out_of_memory(moebit_context *context)
{
    return moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory");
}

static bool take_headers(moebit_comm *comm)
{
    const moebit_comm_config *config = &comm->config;
    if (!moebit_expect_range(comm->context, "ranks", config->ranks, 1, MOEBIT_MAX_COMM_RANKS) ||
        !moebit_expect_range(comm->context, "rank", config->rank, 0, config->ranks - 1))
        return false;
    comm->sent = calloc(2 * (size_t)config->ranks, sizeof *comm->sent);
    if (!comm->sent)
        return out_of_memory(comm->context);
    comm->received = comm->sent + config->ranks;
    return true;
}

static moebit_comm *new_comm(moebit_context *context, const moebit_link *link)
{
    moebit_comm *comm = calloc(1, sizeof *comm);
    if (!comm) {
        out_of_memory(context);
        return NULL;
    }
    comm->context = context;
    comm->link = link;
    moebit_comm_defaults(&comm->config, sizeof comm->config);
    return comm;
}

static bool configure(moebit_comm *comm, const moebit_comm_config *given)
{
    moebit_context *context = comm->context;
    moebit_comm_config *config = &comm->config;
    if ((given && !moebit_adopt(context, config, sizeof *config, given)) ||
        !moebit_expect_choice(context, "transport", (int)config->transport))
        return false;
    if (config->transport == MOEBIT_TRANSPORT_EMULATED)
        return moebit_invalid(context, "emulated ranks are made together, by moebit_comm_emulate");
    if (!(config->timeout_seconds > 0))
        return moebit_invalid(context, "timeout_seconds (%g) must be positive",
                              config->timeout_seconds);
    if (config->transport == MOEBIT_TRANSPORT_CALLBACK && !config->exchange)
        return moebit_invalid(context, "the callback transport needs an exchange function");
    if (config->transport == MOEBIT_TRANSPORT_MPI && config->exchange)
        return moebit_invalid(context, "an exchange function is not for the mpi transport");
    return (config->exchange || moebit_mpi_open(comm)) && take_headers(comm);
}

static const moebit_link *choose_link(moebit_comm *comm)
{
    const moebit_transport transport = comm->config.transport;
    if (transport == MOEBIT_TRANSPORT_MPI || transport == MOEBIT_TRANSPORT_CALLBACK)
        return &moebit_host_link;
#ifdef MOEBIT_HAVE_CUDA
    if (comm->context->config.backend == MOEBIT_BACKEND_CUDA)
        return transport == MOEBIT_TRANSPORT_NCCL ? &moebit_nccl_link : &moebit_peer_link;
#endif
    moebit_fail(comm->context, MOEBIT_UNSUPPORTED, "the %s transport needs the cuda backend",
                moebit_choice_name("transport", (int)transport));
    return &moebit_host_link;
}

static void open_link(moebit_comm *comm)
{
    comm->link = *(const moebit_link **)comm->call;
    if (comm->link->open)
        comm->link->open(comm);
}

/* The first call runs on the host's transport, so that a rank can say why it has no other. */
static moebit_status meet(moebit_comm *comm)
{
    static moebit_comm_step *const steps[] = {open_link, NULL};
    const moebit_link *link = &moebit_host_link;
    const moebit_link **chosen = moebit_call_begin(comm, "comm", sizeof(const moebit_link *));
    if (chosen) {
        link = *chosen = choose_link(comm);
        if (link->load)
            link->load(comm);
        moebit_agree(comm, "the number of ranks", comm->config.ranks);
        moebit_agree_choice(comm, "the transport", "transport", (int)comm->config.transport);
        comm->steps = steps;
    }
    moebit_status status = moebit_call_started(comm);
    if (status == MOEBIT_OK)
        status = moebit_comm_wait(comm);
    comm->link = link;
    comm->traffic = (moebit_traffic){0};
    return status;
}

moebit_status moebit_comm_create(moebit_context *context, const moebit_comm_config *config,
                                 moebit_comm **comm)
{
    moebit_comm *made = NULL;
    if (moebit_begin(context, "comm") && (comm || moebit_invalid(context, "nowhere to store it")))
        made = new_comm(context, &moebit_host_link);
    const bool configured = made && configure(made, config);
    moebit_status status = moebit_end(context);
    if (configured)
        status = meet(made);
    if (status != MOEBIT_OK)
        moebit_comm_destroy(made);
    if (comm)
        *comm = status == MOEBIT_OK ? made : NULL;
    return status;
}

static void emulate(moebit_context *context, int32_t ranks, moebit_comm **comms)
{
    for (int32_t rank = 0; rank < ranks; rank++) {
        moebit_comm *comm = comms[rank] =
            moebit_ok(context) ? new_comm(context, &moebit_emulated_link) : NULL;
        if (!comm)
            continue;
        comm->config.transport = MOEBIT_TRANSPORT_EMULATED;
        comm->config.rank = rank;
        comm->config.ranks = ranks;
        take_headers(comm);
    }
    if (moebit_ok(context) && (moebit_form_group(comms, ranks) || out_of_memory(context)))
        return;
    for (int32_t rank = 0; rank < ranks; rank++) {
        moebit_comm_destroy(comms[rank]);
        comms[rank] = NULL;
    }
}

moebit_status moebit_comm_emulate(moebit_context *context, int32_t ranks, moebit_comm **comms)
{
    if (moebit_begin(context, "comm") &&
        moebit_expect_range(context, "ranks", ranks, 1, MOEBIT_MAX_COMM_RANKS) &&
        (comms || moebit_invalid(context, "nowhere to store them")))
        emulate(context, ranks, comms);
    return moebit_end(context);
}

void moebit_comm_destroy(moebit_comm *comm)
{
    if (!comm)
        return;
    if (comm->link->close)
        comm->link->close(comm);
    moebit_mpi_close(comm);
    moebit_free(comm->context, comm->dispatched.row_map.memory);
    if (!comm->lent) {
        moebit_free_scratch(comm);
        free(comm->sent);
    }
    free(comm);
}

const moebit_comm_config *moebit_comm_settings(const moebit_comm *comm)
{
    return comm ? &comm->config : NULL;
}

moebit_status moebit_comm_traffic(const moebit_comm *comm, moebit_traffic *traffic)
{
    if (!comm)
        return MOEBIT_INVALID;
    moebit_context *context = comm->context;
    moebit_traffic checked;
    if (moebit_begin(context, "traffic") &&
        moebit_adopt(context, &checked, sizeof checked, traffic))
        moebit_sized_write(traffic, traffic->size, &comm->traffic, sizeof comm->traffic);
    return moebit_end(context);
}

moebit_range moebit_linear_share(int64_t count, int32_t ranks, int32_t rank)
{
    if (count < 0 || rank < 0 || rank >= ranks)
        return (moebit_range){0, 0};
    const int64_t each = count / ranks, more = count % ranks;
    return (moebit_range){rank * each + moebit_least(rank, more), each + (rank < more)};
}

moebit_range moebit_sequence_share(int64_t count, int32_t ranks, int32_t rank)
{
    if (count <= 0 || rank < 0 || rank >= ranks)
        return (moebit_range){0, 0};
    const int64_t chunk = (count - 1) / ranks + 1;
    const int64_t first = rank > count / chunk ? count : rank * chunk;
    return (moebit_range){first, moebit_least(chunk, count - first)};
}
