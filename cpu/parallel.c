#include "cpu/cpu.h"

#include "common/runtime/interrupt.h"

#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

/* On a busy machine one thread may take every task, and ThreadSanitizer would see no race. */
#ifdef MOEBIT_EXPOSE_RACES
#define SCHEDULE static, 1
#else
#define SCHEDULE dynamic
#endif

/* OpenMP's workers do not survive fork(), and a child that asks for them waits for ever. The
 * handler is set on loading, because another library may be the one that started them. */
static bool forked;

static void note_fork(void)
{
    forked = true;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, NULL, note_fork);
}
#endif

/* Thread 0 is the caller's, and tells the others. */
static bool goes_on(atomic_bool *stopped, int32_t thread)
{
    if (thread == 0 && moebit_interrupted())
        atomic_store(stopped, true);
    return !atomic_load_explicit(stopped, memory_order_relaxed);
}

int32_t moebit_cpu_threads(int32_t wanted)
{
#ifdef _OPENMP
    return wanted > 0 ? wanted : (int32_t)moebit_least(omp_get_max_threads(), MOEBIT_MAX_THREADS);
#else
    (void)wanted;
    return 1;
#endif
}

void moebit_cpu_parallel(const moebit_context *context, int64_t count, moebit_cpu_task *task,
                         const void *work)
{
    atomic_bool stopped = !moebit_ok(context);
#ifdef _OPENMP
    if (context->config.threads > 1 && count > 1 && !forked) {
        /* Always the whole team, because libgomp ends the threads that a smaller one leaves out.
         * Inside a caller's parallel region it may have one thread only. */
#pragma omp parallel num_threads(context->config.threads)
        {
            moebit_fp_state saved;
            moebit_fp_enter(&saved);
#pragma omp for schedule(SCHEDULE) nowait
            for (int64_t index = 0; index < count; index++)
                if (goes_on(&stopped, omp_get_thread_num()))
                    task(work, index, omp_get_thread_num());
            moebit_fp_leave(&saved);
        }
        return;
    }
#endif
    for (int64_t index = 0; index < count && goes_on(&stopped, 0); index++)
        task(work, index, 0);
}

static int64_t take_index(moebit_cpu_team *team)
{
    int64_t index = 0;
#ifdef _OPENMP
#pragma omp atomic capture
#endif
    index = team->next++;
    return index;
}

/* A thread stays with its team, so that pinned threads keep reading the same weights. With fewer
 * threads than teams it serves several. */
static void serve_teams(moebit_cpu_team *teams, int32_t count, moebit_cpu_task *task,
                        int32_t thread, int32_t threads, atomic_bool *stopped)
{
    const int32_t first = thread * count / threads;
    for (int32_t i = first; i == first || i < (thread + 1) * count / threads; i++)
        for (int64_t index = 0; (index = take_index(&teams[i])) < teams[i].count;)
            if (goes_on(stopped, thread))
                task(teams[i].work, index, thread);
}

void moebit_cpu_parallel_teams(const moebit_context *context, moebit_cpu_team *teams, int32_t count,
                               moebit_cpu_task *task)
{
    atomic_bool stopped = !moebit_ok(context);
#ifdef _OPENMP
    if (context->config.threads > 1 && !forked) {
#pragma omp parallel num_threads(context->config.threads)
        {
            moebit_fp_state saved;
            moebit_fp_enter(&saved);
            serve_teams(teams, count, task, omp_get_thread_num(), omp_get_num_threads(), &stopped);
            moebit_fp_leave(&saved);
        }
        return;
    }
#endif
    serve_teams(teams, count, task, 0, 1, &stopped);
}

moebit_cpu_scratch moebit_cpu_take_scratch(moebit_context *context, size_t bytes)
{
    const size_t stride = (size_t)moebit_round_up((int64_t)bytes, MOEBIT_ALIGNMENT);
    return (moebit_cpu_scratch){moebit_take(context, context->config.threads, stride), stride};
}
