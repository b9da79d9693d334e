#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */
#include "common/runtime/interrupt.h"

#include "moebit/interrupt.h"

#include <time.h>

static _Thread_local struct {
    moebit_interrupt_check check;
    void *user;
    double period;
    double due;
    moebit_context *context;
} watch;

void moebit_set_interrupt_check(moebit_interrupt_check check, void *user, double seconds)
{
    watch.check = check;
    watch.user = user;
    watch.period = seconds;
    watch.due = 0;
}

moebit_context *moebit_interruptible(moebit_context *context)
{
    moebit_context *former = watch.context;
    watch.context = context;
    return former;
}

bool moebit_interrupted(void)
{
    if (!watch.check || !watch.context)
        return false;
    if (!moebit_ok(watch.context))
        return true;
    struct timespec clock;
    (void)clock_gettime(CLOCK_MONOTONIC, &clock);
    const double now = (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
    if (now < watch.due)
        return false;
    /* After a yes the check stays due, so that a caller who tries again is stopped again. */
    if (watch.check(watch.user))
        return !moebit_fail(watch.context, MOEBIT_IO_ERROR, "interrupted");
    watch.due = now + watch.period;
    return false;
}
