#include "bench/gpu.h"

#include "bench/gpu_read.h"

#include <math.h>
#include <stdlib.h>

#define SWEEP_BYTES ((size_t)1 << 30)
#define FLUSH_BYTES ((size_t)1 << 28) /* the end of the sweep, which a whole read reaches last */
#define WARM_REPLAYS 3
#define LEAST_REPLAYS 9
#define MOST_REPLAYS 101
#define ROW_US 1e5 /* replays go on for about this long */
#define BRIEF_US 4e3
#define FLUSH_US 100

typedef struct bench_gpu {
    cudaStream_t stream;
    cudaEvent_t events[2 * MOST_REPLAYS];
    int capability; /* 90 for sm_90 */
} bench_gpu;

static bool succeeds(bench_session *session, cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        bench_fail(session,
                   error == cudaErrorMemoryAllocation ? MOEBIT_OUT_OF_MEMORY : MOEBIT_DEVICE_ERROR,
                   "%s: %s", call, cudaGetErrorString(error));
    return bench_ok(session);
}

/* Makes the call unless something has failed already. */
#define CUDA(session, function, ...) \
    (bench_ok(session) && succeeds(session, function(__VA_ARGS__), #function))

static void read_sweep(bench_session *session, void *argument)
{
    (void)argument;
    (void)CUDA(session, bench_gpu_read, session->sweep, SWEEP_BYTES, session->gpu->stream);
}

void bench_gpu_open(bench_session *session, bool blas)
{
    moebit_context *context = session->timed.context;
    bench_gpu *gpu = session->gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        bench_fail(session, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    int device = moebit_context_settings(context)->device, major = 0, minor = 0;
    if (device < 0)
        (void)CUDA(session, cudaGetDevice, &device);
    (void)CUDA(session, cudaSetDevice, device);
    (void)CUDA(session, cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, device);
    (void)CUDA(session, cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, device);
    gpu->capability = 10 * major + minor;
    for (int i = 0; i < 2 * MOST_REPLAYS; i++)
        (void)CUDA(session, cudaEventCreate, &gpu->events[i]);
    if (CUDA(session, cudaStreamCreateWithFlags, &gpu->stream, cudaStreamNonBlocking))
        bench_check(session, context, moebit_context_set_stream(context, gpu->stream));

    session->sweep = bench_alloc(session, context, (int64_t)SWEEP_BYTES);
    (void)CUDA(session, cudaMemsetAsync, session->sweep, 0, SWEEP_BYTES, gpu->stream);
    if (session->options->baselines) {
        bench_task task = {read_sweep, NULL, 0};
        bench_gpu_time(session, &task);
        session->bytes_per_us = bench_ok(session) ? (double)SWEEP_BYTES / task.us : 0;
    }
    if (blas && bench_ok(session))
        bench_cublas_open(session, gpu->stream);
}

void bench_gpu_close(bench_session *session)
{
    bench_gpu *gpu = session->gpu;
    if (!gpu)
        return;
    bench_cublas_close(session);
    for (int i = 0; i < 2 * MOST_REPLAYS; i++)
        if (gpu->events[i])
            (void)cudaEventDestroy(gpu->events[i]);
    if (gpu->stream) {
        (void)moebit_context_set_stream(session->timed.context, NULL);
        (void)cudaStreamDestroy(gpu->stream);
    }
    free(gpu);
}

/* NULL after a failure. */
static cudaGraphExec_t capture(bench_session *session, const bench_task *task)
{
    cudaStream_t stream = session->gpu->stream;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replayable = NULL;
    if (!CUDA(session, cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal))
        return NULL;
    task->run(session, task->argument);
    (void)succeeds(session, cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
    (void)CUDA(session, cudaGraphInstantiateWithFlags, &replayable, graph, 0);
    if (graph)
        (void)cudaGraphDestroy(graph);
    return replayable;
}

static int by_value(const void *a, const void *b)
{
    const float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

/* Everything is enqueued ahead, so the host's launch time hides behind the flushes. */
static double median_us(bench_session *session, cudaGraphExec_t graph, int replays)
{
    const bench_gpu *gpu = session->gpu;
    for (int i = 0; i < replays; i++) {
        (void)CUDA(session, bench_gpu_read, session->sweep + SWEEP_BYTES - FLUSH_BYTES, FLUSH_BYTES,
                   gpu->stream);
        (void)CUDA(session, cudaEventRecord, gpu->events[2 * i], gpu->stream);
        (void)CUDA(session, cudaGraphLaunch, graph, gpu->stream);
        (void)CUDA(session, cudaEventRecord, gpu->events[2 * i + 1], gpu->stream);
    }
    (void)CUDA(session, cudaStreamSynchronize, gpu->stream);
    float ms[MOST_REPLAYS] = {0};
    for (int i = 0; i < replays; i++)
        (void)CUDA(session, cudaEventElapsedTime, &ms[i], gpu->events[2 * i],
                   gpu->events[2 * i + 1]);
    qsort(ms, (size_t)replays, sizeof *ms, by_value);
    return 1e3 * ms[replays / 2];
}

void bench_gpu_time(bench_session *session, bench_task *task)
{
    if (!bench_ok(session))
        return;
    /* A plain run first: workspaces and kernels are set up on first use, which a capture forbids.
     */
    task->run(session, task->argument);
    (void)CUDA(session, cudaStreamSynchronize, session->gpu->stream);
    cudaGraphExec_t graph = capture(session, task);
    if (!graph)
        return;
    const bool brief = session->options->brief;
    task->us = median_us(session, graph, brief ? 1 : WARM_REPLAYS);
    double replays =
        brief ? BRIEF_US / (task->us + FLUSH_US) : fmax(LEAST_REPLAYS, ROW_US / (task->us + 1));
    replays = session->options->rounds > 0 ? session->options->rounds : replays;
    if (replays >= 1)
        task->us = median_us(session, graph, replays < MOST_REPLAYS ? (int)replays : MOST_REPLAYS);
    (void)cudaGraphExecDestroy(graph);
}

bool bench_gpu_has_fp8(const bench_session *session)
{
    return session->gpu->capability >= 89;
}

void bench_gpu_copy(bench_session *session, void *to, const void *from, size_t bytes)
{
    (void)CUDA(session, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice,
               session->gpu->stream);
}
