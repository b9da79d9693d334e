#include "cli/ranks.h"

#include "io/text.h"
#include "validate/case/staging.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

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

static int32_t launched_processes(void)
{
    return from_launcher(
        (const char *const[]){"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", NULL});
}

/* A machine's ranks take its GPUs in turn. The first that opens, going down, is the last one. */
static moebit_status open_own_context(const cli_args *args, moebit_context **context,
                                      moebit_error *error)
{
    if (args->config.backend != MOEBIT_BACKEND_CUDA)
        return cli_open_context(args, context, error);
    const int32_t local_rank = from_launcher((const char *const[]){
        "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", NULL});
    cli_args own = *args;
    own.config.device = local_rank;
    moebit_status status;
    while ((status = cli_open_context(&own, context, error)) == MOEBIT_INVALID &&
           own.config.device > 0)
        own.config.device--;
    const int32_t device = local_rank % (own.config.device + 1);
    if (status != MOEBIT_OK || device == own.config.device)
        return status;
    moebit_context_destroy(*context);
    own.config.device = device;
    return cli_open_context(&own, context, error);
}

static void stop_waiting(int signal_number)
{
    static const char message[] = "moebit: the other ranks did not start within --timeout\n";
    (void)signal_number;
    const ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
    (void)written;
    _exit(CLI_BAD_INPUT);
}

/* MPI_Init waits for every process and has no time limit, so only a signal can end it. */
static moebit_status join_processes(const moebit_comm_config *config, cli_ranks *ranks,
                                    moebit_error *error)
{
    signal(SIGALRM, stop_waiting);
    alarm((unsigned)config->timeout_seconds + 1);
    const moebit_status status = moebit_comm_create(ranks->context, config, &ranks->comm);
    alarm(0);
    MOEBIT_PROPAGATE(moebit_context_status(ranks->context, status, error));
    const int32_t met = moebit_comm_settings(ranks->comm)->ranks;
    if (met == 1 && launched_processes() > 1)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%d processes were launched, but MPI finds this one alone: the "
                                "launcher belongs to another MPI than the library that was loaded",
                                launched_processes());
    if (ranks->count != 0 && ranks->count != met)
        return moebit_error_set(error, MOEBIT_INVALID, "--ranks is %d, but %d %s running",
                                ranks->count, met, met == 1 ? "process is" : "processes are");
    ranks->count = met;
    return MOEBIT_OK;
}

moebit_status cli_open_ranks(const cli_args *args, bool wanted, cli_ranks *ranks,
                             moebit_error *error)
{
    moebit_comm_config config;
    moebit_comm_defaults(&config, sizeof config);
    int transport =
        wanted && launched_processes() > 1 ? MOEBIT_TRANSPORT_MPI : MOEBIT_TRANSPORT_EMULATED;
    int64_t count = 0, timeout = (int64_t)config.timeout_seconds;
    *ranks = (cli_ranks){0};
    MOEBIT_PROPAGATE(cli_choice(args, "transport", "transport", &transport, error));
    MOEBIT_PROPAGATE(cli_integer(args, "ranks", 1, MOEBIT_MAX_COMM_RANKS, &count, error));
    MOEBIT_PROPAGATE(cli_integer(args, "timeout", 1, MAX_TIMEOUT_SECONDS, &timeout, error));
    if (transport == MOEBIT_TRANSPORT_CALLBACK)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "--transport callback is for programs that call the library");
    MOEBIT_PROPAGATE(cli_only_if(args, wanted, (const char *[]){"transport", "timeout", NULL},
                                 "to what is split over ranks", error));
    ranks->count = (int32_t)count;
    if (transport == MOEBIT_TRANSPORT_EMULATED)
        return cli_open_context(args, &ranks->context, error);

    config.transport = (moebit_transport)transport;
    config.timeout_seconds = (double)timeout;
    MOEBIT_PROPAGATE(open_own_context(args, &ranks->context, error));
    return join_processes(&config, ranks, error);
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
