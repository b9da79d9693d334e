/* Running a user's kernel as a command, on files in a private folder. */
#include "cli/subject.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NOT_EXECUTABLE 126 /* the shell's statuses */
#define NOT_FOUND 127

static char *path_in(const cli_subject *subject, const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%s.safetensors", subject->directory, name);
    return path;
}

moebit_status cli_prepare_command(const char *command, cli_subject *subject, moebit_error *error)
{
    MOEBIT_PROPAGATE(cli_prepare_children(subject->directory, error));
    if (asprintf(&subject->script, "%s \"$@\"", command) < 0) {
        subject->script = NULL;
        return moebit_error_memory(error);
    }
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

/* The command's output goes to stderr, to keep ours readable by programs. */
static moebit_status run(char *const words[], int64_t timeout, moebit_error *error)
{
    cli_child child = {words, STDERR_FILENO, STDERR_FILENO, timeout, 0};
    MOEBIT_PROPAGATE(cli_run_child(&child, error));
    const int status = child.status;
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
    char *words[] = {"/bin/sh",
                     "-c",
                     subject->script,
                     "sh",
                     path_in(subject, "in", in),
                     path_in(subject, "out", out),
                     NULL};
    unlink(out); /* earlier results may still be mapped */
    MOEBIT_PROPAGATE(cli_about(in, moebit_file_save(inputs, in, error), error));
    MOEBIT_PROPAGATE(run(words, subject->timeout, error));
    moebit_status status = moebit_file_open(out, results, error);
    cli_about("the command's output", status, error);
    return status == MOEBIT_OK || status == MOEBIT_OUT_OF_MEMORY ? status : MOEBIT_DEVICE_ERROR;
}
