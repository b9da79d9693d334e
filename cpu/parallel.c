#include "cpu/cpu.h"

#ifdef _OPENMP
#include <omp.h>
#endif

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
#ifdef _OPENMP
    if (context->config.threads > 1 && count > 1) {
        /* Always the whole team, because libgomp ends the threads that a smaller one leaves out.
         * Inside a caller's parallel region it may have one thread only. */
#pragma omp parallel num_threads(context->config.threads)
        {
            moebit_fp_state saved;
            moebit_fp_enter(&saved);
#pragma omp for schedule(dynamic) nowait
            for (int64_t index = 0; index < count; index++)
                task(work, index, omp_get_thread_num());
            moebit_fp_leave(&saved);
        }
        return;
    }
#endif
    (void)context;
    for (int64_t index = 0; index < count; index++)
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
                        int32_t thread, int32_t threads)
{
    const int32_t first = thread * count / threads;
    for (int32_t i = first; i == first || i < (thread + 1) * count / threads; i++)
        for (int64_t index = 0; (index = take_index(&teams[i])) < teams[i].count;)
            task(teams[i].work, index, thread);
}

void moebit_cpu_parallel_teams(const moebit_context *context, moebit_cpu_team *teams, int32_t count,
                               moebit_cpu_task *task)
{
#ifdef _OPENMP
    if (context->config.threads > 1) {
#pragma omp parallel num_threads(context->config.threads)
        {
            moebit_fp_state saved;
            moebit_fp_enter(&saved);
            serve_teams(teams, count, task, omp_get_thread_num(), omp_get_num_threads());
            moebit_fp_leave(&saved);
        }
        return;
    }
#endif
    (void)context;
    serve_teams(teams, count, task, 0, 1);
}

moebit_cpu_scratch moebit_cpu_take_scratch(moebit_context *context, size_t bytes)
{
    const size_t stride = (size_t)moebit_round_up((int64_t)bytes, MOEBIT_ALIGNMENT);
    return (moebit_cpu_scratch){moebit_take(context, context->config.threads, stride), stride};
}
