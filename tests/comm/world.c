#include "tests/comm/world.h"
#include "tests/support/skip.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_STAGED 512
#define PATIENCE_SECONDS 120

int ranks, first_played, end_played;
moebit_comm *comms[MAX_RANKS];
moebit_context *device;
moebit_comm_config comm_config;

static struct {
    void *host, *memory;
    size_t bytes;
} staged[MAX_STAGED];
static int staged_count;
static char start_messages[MAX_RANKS][512];
static int sockets[MAX_RANKS][MAX_RANKS];

void stage(moebit_tensor *tensor)
{
    const int64_t rows = rows_of(*tensor), cols = cols_of(*tensor);
    if (!tensor->dtype || rows * cols == 0 ||
        moebit_context_settings(device)->backend != MOEBIT_BACKEND_CUDA)
        return;
    const int64_t span = (rows - 1) * (tensor->row_stride ? tensor->row_stride : cols) + cols;
    int at = 0;
    while (at < staged_count && staged[at].host != tensor->data)
        at++;
    assert_true(at < MAX_STAGED);
    if (at == staged_count) {
        staged_count++;
        staged[at].host = tensor->data;
        staged[at].bytes = (size_t)span * moebit_dtype_size(tensor->dtype);
        assert_started(moebit_alloc(device, staged[at].bytes, &staged[at].memory));
        assert_started(moebit_copy(device, staged[at].memory, tensor->data, staged[at].bytes));
    }
    assert_true(staged[at].bytes >= (size_t)span * moebit_dtype_size(tensor->dtype));
    tensor->data = staged[at].memory;
}

static void fetch_staged(void)
{
    while (staged_count > 0) {
        const int at = --staged_count;
        assert_started(moebit_copy(device, staged[at].host, staged[at].memory, staged[at].bytes));
        moebit_free(device, staged[at].memory);
    }
}

static void expect_outcome(moebit_status got, const char *message, moebit_status want,
                           const char *words)
{
    if (got != want || !strstr(message, words))
        fail_case("status %s (\"%s\"), not %s (\"%s\")", moebit_choice_name("status", (int)got),
                  message, moebit_choice_name("status", (int)want), words);
}

void expect_on_device(moebit_status got, moebit_status want, const char *words)
{
    expect_outcome(got, moebit_last_error(device), want, words);
}

void wait_for_all(void)
{
    EACH_PLAYED (rank)
        assert_started(moebit_comm_wait(comms[rank]));
    fetch_staged();
}

moebit_status started_by(int rank, moebit_status status)
{
    snprintf(start_messages[rank], sizeof start_messages[rank], "%s", moebit_last_error(device));
    return status;
}

void assert_all_fail(const moebit_status *started, moebit_status want, const char *words)
{
    EACH_PLAYED (rank) {
        if (started[rank] == MOEBIT_OK)
            expect_on_device(moebit_comm_wait(comms[rank]), want, words);
        else
            expect_outcome(started[rank], start_messages[rank], want, words);
    }
    fetch_staged();
}

/* Moves what the socket is ready for. False if its other end has gone. */
static bool move_some(const struct pollfd *socket, moebit_message *left)
{
    const int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    if (socket->revents & POLLIN && left->receive_bytes) {
        const ssize_t bytes = recv(socket->fd, left->receive, left->receive_bytes, flags);
        left->receive = (char *)left->receive + bytes;
        left->receive_bytes -= (size_t)bytes;
        return bytes > 0;
    }
    if (socket->revents & POLLOUT) {
        const ssize_t bytes = send(socket->fd, left->send, left->send_bytes, flags);
        left->send = (const char *)left->send + bytes;
        left->send_bytes -= (size_t)bytes;
        return bytes > 0;
    }
    return socket->revents == 0;
}

static int exchange_on_sockets(void *user, const moebit_message *messages, double timeout_seconds)
{
    const int *own = user;
    moebit_message left[MAX_RANKS];
    memcpy(left, messages, (size_t)ranks * sizeof *left);
    for (;;) {
        struct pollfd open[MAX_RANKS];
        bool busy = false;
        EACH_RANK (rank) {
            const short events = (short)((left[rank].send_bytes ? POLLOUT : 0) |
                                         (left[rank].receive_bytes ? POLLIN : 0));
            open[rank] = (struct pollfd){events ? own[rank] : -1, events, 0};
            busy |= events != 0;
        }
        if (!busy)
            return 0;
        if (poll(open, (nfds_t)ranks, (int)(timeout_seconds * 1000)) <= 0)
            return 1;
        EACH_RANK (rank)
            if (!move_some(&open[rank], &left[rank]))
                return 2;
    }
}

static bool open_device(moebit_backend backend, moebit_error *error)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = backend;
    config.threads = 1;
    return moebit_context_create(&config, &device, error) == MOEBIT_OK;
}

static int run_as_one_rank(moebit_backend backend, int (*run_suites)(void))
{
    moebit_comm *comm = NULL;
    moebit_error error;
    if (!open_device(backend, &error))
        return status_without_context(&error);
    const moebit_status status = moebit_comm_create(device, &comm_config, &comm);
    int result = status == MOEBIT_UNSUPPORTED ? SKIPPED : 1;
    if (status == MOEBIT_OK) {
        ranks = moebit_comm_settings(comm)->ranks;
        first_played = moebit_comm_settings(comm)->rank;
        end_played = first_played + 1;
        comms[first_played] = comm;
        result = run_suites() != 0;
    } else {
        fprintf(stderr, "%s\n", moebit_last_error(device));
    }
    moebit_comm_destroy(comm);
    moebit_context_destroy(device);
    return result;
}

static void close_sockets_but(int kept)
{
    EACH_RANK (rank)
        EACH_RANK (other)
            if (rank != kept && other != rank)
                close(sockets[rank][other]);
}

/* NCCL refuses two ranks on one GPU unless it takes them for two machines. */
static void pose_as_machine(int rank)
{
    char name[32];
    snprintf(name, sizeof name, "rank-%d", rank);
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_RAS_ENABLE", "0", 1); /* its monitor would listen on a fixed port */
}

static int run_forked(moebit_backend backend, int (*run_suites)(void))
{
    EACH_RANK (rank) {
        for (int other = 0; other < rank; other++) {
            int pair[2];
            if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) != 0)
                return 1;
            sockets[rank][other] = pair[0];
            sockets[other][rank] = pair[1];
        }
    }
    EACH_RANK (rank) {
        const pid_t child = fork();
        if (child < 0)
            return 1;
        if (child == 0) {
            close_sockets_but(rank);
            pose_as_machine(rank);
            comm_config.rank = rank;
            comm_config.ranks = ranks;
            comm_config.exchange = exchange_on_sockets;
            comm_config.user = sockets[rank];
            return run_as_one_rank(backend, run_suites);
        }
    }
    close_sockets_but(-1);
    int worst = 0;
    for (int status = 0; wait(&status) > 0;)
        if (status != 0 && worst != 1)
            worst = WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED ? SKIPPED : 1;
    return worst;
}

static int run_emulated(moebit_backend backend, char *counts, int (*run_suites)(void))
{
    moebit_error error;
    if (!open_device(backend, &error))
        return status_without_context(&error);
    int failures = 0;
    while (*counts) {
        ranks = end_played = (int)strtol(counts + (*counts == ','), &counts, 10);
        if (ranks > MAX_RANKS || moebit_comm_emulate(device, ranks, comms) != MOEBIT_OK)
            return 1;
        failures += run_suites();
        EACH_RANK (rank)
            moebit_comm_destroy(comms[rank]);
    }
    moebit_context_destroy(device);
    return failures != 0;
}

int run_in_world(int count, char **words, int (*run_suites)(void))
{
    if (count < WORLD_WORDS)
        return 2;
    const moebit_backend backend = (moebit_backend)moebit_choice_value("backend", words[1]);
    moebit_comm_defaults(&comm_config, sizeof comm_config);
    comm_config.transport = (moebit_transport)moebit_choice_value("transport", words[3]);
    comm_config.timeout_seconds = PATIENCE_SECONDS;
    if (strcmp(words[2], "mpirun") == 0)
        return run_as_one_rank(backend, run_suites);
    if (strncmp(words[2], "fork=", strlen("fork=")) != 0)
        return run_emulated(backend, words[2], run_suites);
    ranks = (int)strtol(words[2] + strlen("fork="), NULL, 10);
    return run_forked(backend, run_suites);
}
