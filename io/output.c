#include "io/output.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_WRITE ((size_t)1 << 30)
#define NAME_ATTEMPTS 1000
#define NEW_FILE_MODE 0666

/* Functions here return false and leave the cause in errno. */
typedef struct draft {
    int descriptor;
    char directory[PATH_MAX];
    char name[PATH_MAX + 64]; /* "" while the file has none */
} draft;

static bool write_spans(int descriptor, const moebit_span *spans, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (size_t done = 0; done < spans[i].bytes;) {
            size_t left = spans[i].bytes - done;
            ssize_t written = write(descriptor, (const char *)spans[i].data + done,
                                    left < MAX_WRITE ? left : MAX_WRITE);
            if (written < 0 && errno != EINTR)
                return false;
            done += written > 0 ? (size_t)written : 0;
        }
    }
    return true;
}

/* Creates the draft under an unused name, or gives such a name to the nameless one. An interrupt
 * would leave that name behind, so it is held off until replace() ends. */
static bool name_draft(draft *file)
{
    sigset_t interrupts;
    sigemptyset(&interrupts);
    for (const int *number = (const int[]){MOEBIT_INTERRUPTS, 0}; *number; number++)
        sigaddset(&interrupts, *number);
    sigprocmask(SIG_BLOCK, &interrupts, NULL);
    char self[64];
    snprintf(self, sizeof self, "/proc/self/fd/%d", file->descriptor);
    for (int attempt = 0; attempt < NAME_ATTEMPTS; attempt++) {
        snprintf(file->name, sizeof file->name, "%s/.moebit-%ld-%d.tmp", file->directory,
                 (long)getpid(), attempt);
        if (file->descriptor >= 0) {
            if (linkat(AT_FDCWD, self, AT_FDCWD, file->name, AT_SYMLINK_FOLLOW) == 0)
                return true;
        } else {
            file->descriptor =
                open(file->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, NEW_FILE_MODE);
            if (file->descriptor >= 0)
                return true;
        }
        if (errno != EEXIST)
            break;
    }
    file->name[0] = '\0';
    return false;
}

/* Of all up to the last slash. */
static int directory_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path + 1) : 0;
}

static bool open_draft(draft *file, const char *path)
{
    snprintf(file->directory, sizeof file->directory, "%.*s.", directory_length(path), path);
#ifdef O_TMPFILE
    /* A nameless file leaves nothing behind if the process is killed. */
    if (access("/proc/self/fd", X_OK) == 0)
        file->descriptor = open(file->directory, O_TMPFILE | O_WRONLY | O_CLOEXEC, NEW_FILE_MODE);
#endif
    return file->descriptor >= 0 || name_draft(file);
}

static bool replace(const char *path, const struct stat *old, const moebit_span *spans,
                    size_t count)
{
    draft file = {.descriptor = -1};
    sigset_t callers_mask;
    sigprocmask(SIG_BLOCK, NULL, &callers_mask);
    bool done = open_draft(&file, path);
    if (done && old)
        (void)fchmod(file.descriptor, old->st_mode & 0777); /* not every file system can */
    done = done && write_spans(file.descriptor, spans, count) && fsync(file.descriptor) == 0 &&
           (file.name[0] || name_draft(&file)) && rename(file.name, path) == 0;
    int cause = errno;
    if (file.descriptor >= 0)
        close(file.descriptor);
    if (!done && file.name[0])
        unlink(file.name);
    sigprocmask(SIG_SETMASK, &callers_mask, NULL);
    errno = cause;
    return done;
}

/* There is no file at `path`, but there may be a link to where one shall be. */
static bool create(const char *path, const moebit_span *spans, size_t count)
{
    char link[PATH_MAX], target[2 * PATH_MAX];
    ssize_t length = readlink(path, link, sizeof link);
    if (length <= 0)
        return replace(path, NULL, spans, count);
    snprintf(target, sizeof target, "%.*s%.*s", *link == '/' ? 0 : directory_length(path), path,
             (int)length, link);
    return create(target, spans, count);
}

static bool write_directly(const char *path, const moebit_span *spans, size_t count)
{
    int descriptor = open(path, O_WRONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    bool done = write_spans(descriptor, spans, count);
    int cause = errno;
    close(descriptor);
    errno = cause;
    return done;
}

moebit_status moebit_write_whole(const char *path, const moebit_span *spans, size_t count,
                                 moebit_error *error)
{
    struct stat old;
    char target[PATH_MAX];
    bool done = false;
    if (stat(path, &old) != 0)
        done = errno == ENOENT && create(path, spans, count);
    else if (S_ISREG(old.st_mode))
        done = access(path, W_OK) == 0 && realpath(path, target) &&
               replace(target, &old, spans, count);
    else
        done = write_directly(path, spans, count);
    return done ? MOEBIT_OK : moebit_error_system(error, "cannot write");
}
