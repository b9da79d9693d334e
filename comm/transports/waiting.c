#include "comm/transports/transports.h"

#include <sched.h>
#include <time.h>

#define EAGER_SECONDS 0.05 /* after this a rank sleeps between looks */
#define SLEEP_NANOSECONDS 50000

double moebit_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool moebit_keep_waiting(moebit_comm *comm, double since, int32_t rank)
{
    const double waited = moebit_seconds() - since, limit = comm->config.timeout_seconds;
    comm->timed_out |= waited > limit;
    if (waited > limit && rank < 0)
        return moebit_fail(comm->context, MOEBIT_IO_ERROR,
                           "the other ranks did not answer within %g s", limit);
    if (waited > limit)
        return moebit_fail(comm->context, MOEBIT_IO_ERROR, "rank %d did not answer within %g s",
                           rank, limit);
    if (waited < EAGER_SECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL);
    return true;
}
