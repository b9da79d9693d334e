/* A build without CUDA cannot open a cuda context, so only bench_gpu_close() is ever called. */
#include "bench/gpu.h"

void bench_gpu_open(bench_session *session, bool blas)
{
    (void)blas;
    bench_fail(session, MOEBIT_UNSUPPORTED, "this build has no CUDA");
}

void bench_gpu_close(bench_session *session)
{
    (void)session;
}

void bench_gpu_time(bench_session *session, bench_task *task)
{
    (void)session, (void)task;
}

bool bench_gpu_has_fp8(const bench_session *session)
{
    (void)session;
    return false;
}

void bench_gpu_copy(bench_session *session, void *to, const void *from, size_t bytes)
{
    (void)session, (void)to, (void)from, (void)bytes;
}
