/* CUDA forbids freeing memory that another process still maps, and ranks close at their own pace.
 * So whoever maps a window holds a read lock on a file of its owner's. A rank that dies drops it.
 */
#include "comm/transports/transports.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static bool try_lock(int file, short type)
{
    return fcntl(file, F_SETLK, &(struct flock){.l_type = type, .l_whence = SEEK_SET}) == 0;
}

int moebit_window_lock_create(moebit_window_name *name)
{
    static atomic_uint made;
    (void)snprintf(name->text, sizeof name->text, "/moebit-%ld-%u-%.6f", (long)getpid(), made++,
                   moebit_seconds());
    return shm_open(name->text, O_RDWR | O_CREAT | O_EXCL, 0600);
}

int moebit_window_lock_hold(const moebit_window_name *name)
{
    const int file = shm_open(name->text, O_RDONLY, 0);
    if (file < 0 || try_lock(file, F_RDLCK))
        return file;
    close(file);
    return -1;
}

bool moebit_window_lock_await(int file, double seconds)
{
    const double since = moebit_seconds();
    while (!try_lock(file, F_WRLCK)) {
        if (moebit_seconds() - since > seconds)
            return false;
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    }
    return true;
}
