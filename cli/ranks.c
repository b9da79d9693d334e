#include "cli/ranks.h"

#include "validate/staging.h"
#include "validate/text.h"

#include <stdlib.h>

#define MAX_TIMEOUT_SECONDS 1000000

/* The first of the variables that is set to a count, or 0. */
static int32_t from_launcher(const char *const *names)
{
    int64_t value = 0;
    for (; *names; names++) {
        const char *text = getenv(*names);
        if (text && moebit_parse_integer(*names, text, 0, INT32_MAX, &value, NULL) == MOEBIT_OK)
            break;
    }
    return (int32_t)value;
}

static bool was_launched(void)
{
    return from_launcher((const char *const[]){"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                               "SLURM_STEP_NUM_TASKS", NULL}) > 1;
}

/* A machine's ranks take its GPUs in order, and those left over share the last. */
static moebit_status open_own_context(const cli_args *args, moebit_context **context,
                                      moebit_error *error)
{
    cli_args own = *args;
    if (own.config.backend != MOEBIT_BACKEND_CUDA)
        return cli_open_context(args, context, error);
    own.config.device = from_launcher((const char *const[]){
        "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", NULL});
    moebit_status status = MOEBIT_OK;
    while ((status = cli_open_context(&own, context, error)) == MOEBIT_INVALID &&
           own.config.device > 0)
        own.config.device--;
    return status;
}

moebit_status cli_open_ranks(const cli_args *args, bool wanted, cli_ranks *ranks,
                             moebit_error *error)
{
    moebit_comm_config config;
    moebit_comm_defaults(&config, sizeof config);
    int transport = wanted && was_launched() ? MOEBIT_TRANSPORT_MPI : MOEBIT_TRANSPORT_EMULATED;
    int64_t count = 0, timeout = (int64_t)config.timeout_seconds;
    *ranks = (cli_ranks){0};
    MOEBIT_PROPAGATE(cli_choice(args, "transport", "transport", &transport, error));
    MOEBIT_PROPAGATE(cli_integer(args, "ranks", 1, MOEBIT_MAX_COMM_RANKS, &count, error));
    MOEBIT_PROPAGATE(cli_integer(args, "timeout", 1, MAX_TIMEOUT_SECONDS, &timeout, error));
    if (transport == MOEBIT_TRANSPORT_CALLBACK)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--transport callback is for programs that call the library");
    ranks->count = (int32_t)count;
    if (transport == MOEBIT_TRANSPORT_EMULATED)
        return cli_open_context(args, &ranks->context, error);

    config.transport = (moebit_transport)transport;
    config.timeout_seconds = (double)timeout;
    MOEBIT_PROPAGATE(open_own_context(args, &ranks->context, error));
    MOEBIT_PROPAGATE(moebit_context_status(
        ranks->context, moebit_comm_create(ranks->context, &config, &ranks->comm), error));
    ranks->count = moebit_comm_settings(ranks->comm)->ranks;
    if (count != 0 && count != ranks->count)
        return moebit_error_set(error, MOEBIT_INVALID, "--ranks is %d, but %d %s running",
                                (int)count, ranks->count,
                                ranks->count == 1 ? "process is" : "processes are");
    return MOEBIT_OK;
}

bool cli_is_first_rank(const cli_ranks *ranks)
{
    return !ranks->comm || moebit_comm_settings(ranks->comm)->rank == 0;
}

moebit_status cli_close_ranks(cli_ranks *ranks, moebit_status status, moebit_error *error)
{
    if (ranks->comm && status == MOEBIT_OK) {
        status = moebit_barrier(ranks->comm);
        if (status == MOEBIT_OK)
            status = moebit_comm_wait(ranks->comm);
        moebit_context_status(ranks->context, status, error);
    } else if (ranks->comm) {
        moebit_comm_abort(ranks->comm, status, error->message);
    }
    moebit_comm_destroy(ranks->comm);
    moebit_context_destroy(ranks->context);
    return status;
}
