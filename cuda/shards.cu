/* The GEMMs of several shards side by side, each on a stream of its own. */
#include "cuda/cuda.cuh"

#include <stdlib.h>

namespace moebit
{

struct shard_lanes {
    cudaEvent_t fork;
    cudaEvent_t joins[MOEBIT_MAX_SHARDS];
    cudaStream_t streams[MOEBIT_MAX_SHARDS];
};

static bool have_event(moebit_context *context, cudaEvent_t *event)
{
    return *event || check(context, cudaEventCreateWithFlags(event, cudaEventDisableTiming),
                           "create an event");
}

/* Made on first use, which is while the workspace is measured. */
static shard_lanes *open_lanes(moebit_context *context, int32_t count, bool with_streams)
{
    shard_lanes *&lanes = state_of(context)->lanes;
    if (!lanes && !(lanes = static_cast<shard_lanes *>(calloc(1, sizeof *lanes)))) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return nullptr;
    }
    have_event(context, &lanes->fork);
    for (int32_t i = 0; i < count && have_event(context, &lanes->joins[i]); i++)
        if (with_streams && !lanes->streams[i])
            check(context, cudaStreamCreateWithFlags(&lanes->streams[i], cudaStreamNonBlocking),
                  "create a stream");
    return moebit_ok(context) ? lanes : nullptr;
}

void close_lanes(moebit_context *context)
{
    shard_lanes *lanes = state_of(context)->lanes;
    if (!lanes)
        return;
    if (lanes->fork)
        (void)cudaEventDestroy(lanes->fork);
    for (int i = 0; i < MOEBIT_MAX_SHARDS; i++) {
        if (lanes->joins[i])
            (void)cudaEventDestroy(lanes->joins[i]);
        if (lanes->streams[i])
            (void)cudaStreamDestroy(lanes->streams[i]);
    }
    (void)cudaGetLastError();
    free(lanes);
}

/* A shard has its own tile counters, and its share of the multiprocessors for persistent blocks. */
static void gemm_on(moebit_context *context, const moebit_gemm_job *job, cudaStream_t stream,
                    int32_t shards)
{
    cuda_state *state = state_of(context);
    tile_counters *counters = state->counters;
    const int multiprocessors = state->multiprocessors;
    void *own_stream = context->config.stream;
    context->config.stream = stream;
    state->counters = take<tile_counters>(context, 1);
    state->multiprocessors = static_cast<int>(moebit_most(multiprocessors / shards, 1));
    if (moebit_running(context))
        context->backend.fill(context, state->counters, 0, sizeof(tile_counters), 1, 0);
    gemm(context, job);
    context->config.stream = own_stream;
    state->counters = counters;
    state->multiprocessors = multiprocessors;
}

void gemm_shards(moebit_context *context, const moebit_gemm_job *jobs, int32_t count,
                 void *const *streams)
{
    const shard_lanes *lanes = open_lanes(context, count, !streams);
    if (!lanes)
        return;
    const bool forks =
        moebit_running(context) &&
        check(context, cudaEventRecord(lanes->fork, stream_of(context)), "fork the shards");
    for (int32_t i = 0; i < count; i++) {
        const cudaStream_t stream =
            streams ? static_cast<cudaStream_t>(streams[i]) : lanes->streams[i];
        if (forks)
            check(context, cudaStreamWaitEvent(stream, lanes->fork), "start a shard");
        gemm_on(context, &jobs[i], stream, count);
        if (forks)
            check(context, cudaEventRecord(lanes->joins[i], stream), "end a shard");
    }
    /* Even after a failure, since a capture cannot end with a stream still forked. */
    for (int32_t i = 0; forks && i < count; i++)
        check(context, cudaStreamWaitEvent(stream_of(context), lanes->joins[i]), "join the shards");
}

} // namespace moebit
