/* Running a user's kernel as a command, on files in a private folder. */
#include "cli/subject.h"

#include "bench/bench.h"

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

#define NOT_EXECUTABLE 126 /* the shell's statuses */
#define NOT_FOUND 127

static volatile sig_atomic_t interrupted;

static void note_interruption(int number)
{
    interrupted = number;
}

static char *path_in(const cli_subject *subject, const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%s.safetensors", subject->directory, name);
    return path;
}

moebit_status cli_prepare_command(const char *command, cli_subject *subject, moebit_error *error)
{
    const char *parent = getenv("TMPDIR");
    snprintf(subject->directory, sizeof subject->directory, "%s/moebit-XXXXXX",
             parent && *parent ? parent : "/tmp");
    if (!mkdtemp(subject->directory)) {
        moebit_error_format(error, MOEBIT_IO_ERROR, "%.500s: cannot make the folder: %s",
                            subject->directory, strerror(errno));
        *subject->directory = '\0';
        return MOEBIT_IO_ERROR;
    }
    if (asprintf(&subject->script, "%s \"$@\"", command) < 0) {
        subject->script = NULL;
        return moebit_error_memory(error);
    }
    /* The command has its own process group, so the terminal's signals must be passed on. */
    cli_catch_interrupts(note_interruption);
    return MOEBIT_OK;
}

void cli_clean_up_command(cli_subject *subject)
{
    char path[PATH_MAX];
    free(subject->script);
    if (!*subject->directory)
        return;
    unlink(path_in(subject, "in", path));
    unlink(path_in(subject, "out", path));
    rmdir(subject->directory);
}

/* Gives an errno value. The command's output goes to stderr, to keep ours readable by programs. */
static int start(char *const words[], pid_t *child)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    int failure = posix_spawn_file_actions_init(&files);
    if (failure)
        return failure;
    failure = posix_spawnattr_init(&attributes);
    if (!failure) {
        if (posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0) ||
            posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO) ||
            posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP))
            failure = ENOMEM;
        else
            failure = posix_spawn(child, "/bin/sh", &files, &attributes, words, environ);
        posix_spawnattr_destroy(&attributes);
    }
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

static moebit_status await(pid_t child, int64_t timeout, moebit_error *error)
{
    double deadline = bench_now_us() + 1e6 * (double)timeout;
    int status = 0;
    pid_t ended = 0;
    while ((ended = waitpid(child, &status, WNOHANG)) == 0 && !interrupted &&
           bench_now_us() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    if (ended == 0) {
        kill(-child, SIGKILL);
        waitpid(child, &status, 0);
    }
    if (interrupted || ended < 0)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "interrupted");
    if (ended == 0)
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, CLI_TIMED_OUT);
    if (!WIFEXITED(status))
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, "the command was ended by signal %d",
                                WTERMSIG(status));
    status = WEXITSTATUS(status);
    if (status == NOT_EXECUTABLE || status == NOT_FOUND)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "the command cannot be run");
    if (status == CLI_UNSUPPORTED)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "the command does not take the case");
    return status == 0 ? MOEBIT_OK
                       : moebit_error_set(error, MOEBIT_DEVICE_ERROR,
                                          "the command exited with status %d", status);
}

moebit_status cli_run_subject_command(cli_subject *subject, const moebit_file *inputs,
                                      moebit_file **results, moebit_error *error)
{
    char in[PATH_MAX], out[PATH_MAX];
    char *words[] = {
        "sh", "-c", subject->script, "sh", path_in(subject, "in", in), path_in(subject, "out", out),
        NULL};
    unlink(out); /* earlier results may still be mapped */
    MOEBIT_PROPAGATE(cli_about(in, moebit_file_save(inputs, in, error), error));
    pid_t child = 0;
    int failure = start(words, &child);
    if (failure)
        return moebit_error_set(error, MOEBIT_IO_ERROR, "cannot start the command: %s",
                                strerror(failure));
    MOEBIT_PROPAGATE(await(child, subject->timeout, error));
    moebit_status status = moebit_file_open(out, results, error);
    cli_about("the command's output", status, error);
    return status == MOEBIT_OK || status == MOEBIT_OUT_OF_MEMORY ? status : MOEBIT_DEVICE_ERROR;
}
