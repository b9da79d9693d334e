#include "cli/child.h"

#include "bench/bench.h"
#include "cli/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t interrupted;

static void note_interruption(int number)
{
    interrupted = number;
}

moebit_status cli_prepare_children(char folder[CLI_FOLDER_BYTES], moebit_error *error)
{
    const char *parent = getenv("TMPDIR");
    snprintf(folder, CLI_FOLDER_BYTES, "%s/moebit-XXXXXX", parent && *parent ? parent : "/tmp");
    if (!mkdtemp(folder)) {
        moebit_error_format(error, MOEBIT_IO_ERROR, "%.500s: cannot make the folder: %s", folder,
                            strerror(errno));
        *folder = '\0';
        return MOEBIT_IO_ERROR;
    }
    /* A child has its own process group, so the terminal's signals must be passed on. */
    cli_catch_interrupts(note_interruption);
    return MOEBIT_OK;
}

/* Gives an errno value. */
static int start(const cli_child *child, pid_t *process)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    int failure = posix_spawn_file_actions_init(&files);
    if (failure)
        return failure;
    failure = posix_spawnattr_init(&attributes);
    if (!failure) {
        if (posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0) ||
            posix_spawn_file_actions_adddup2(&files, child->output, STDOUT_FILENO) ||
            posix_spawn_file_actions_adddup2(&files, child->errors, STDERR_FILENO) ||
            posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP))
            failure = ENOMEM;
        else
            failure =
                posix_spawnp(process, child->words[0], &files, &attributes, child->words, environ);
        posix_spawnattr_destroy(&attributes);
    }
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

moebit_status cli_run_child(cli_child *child, moebit_error *error)
{
    pid_t process = 0, ended = 0;
    int failure = start(child, &process), status = 0;
    if (failure)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "cannot start %.200s: %s",
                                child->words[0], strerror(failure));
    double deadline = bench_now_us() + 1e6 * (double)child->timeout;
    while ((ended = waitpid(process, &status, WNOHANG)) == 0 && !interrupted &&
           bench_now_us() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    if (ended == 0) {
        kill(-process, SIGKILL);
        waitpid(process, &status, 0);
    }
    if (interrupted || ended < 0)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "interrupted");
    if (ended == 0)
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, CLI_TIMED_OUT);
    if (!WIFEXITED(status))
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, "the command was ended by signal %d",
                                WTERMSIG(status));
    child->status = WEXITSTATUS(status);
    return MOEBIT_OK;
}
