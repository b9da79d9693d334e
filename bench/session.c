#include "bench/session.h"

#include "bench/gpu.h"
#include "bench/openblas.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The reference takes about a second for a token of a real layer. */
#define REF_SAMPLE 2
#define CPU_SAMPLE 16

void bench_fail(bench_session *session, moebit_status status, const char *format, ...)
{
    if (!bench_ok(session))
        return;
    char message[384];
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
    session->status = moebit_error_set(session->error, status, "%s", message);
}

void bench_check(bench_session *session, const moebit_context *context, moebit_status status)
{
    if (status != MOEBIT_OK)
        bench_fail(session, status, "%s", moebit_last_error(context));
}

void *bench_alloc(bench_session *session, moebit_context *context, int64_t bytes)
{
    if (session->buffer_count == BENCH_MAX_BUFFERS)
        bench_fail(session, MOEBIT_OUT_OF_MEMORY, "the benchmark has too many buffers");
    void *memory = NULL;
    if (bench_ok(session))
        bench_check(session, context, moebit_alloc(context, (size_t)bytes, &memory));
    if (!bench_ok(session))
        return NULL;
    session->buffers[session->buffer_count].context = context;
    session->buffers[session->buffer_count++].memory = memory;
    return memory;
}

void bench_copy(bench_session *session, moebit_context *context, void *to, const void *from,
                int64_t bytes)
{
    if (bench_ok(session))
        bench_check(session, context, moebit_copy(context, to, from, (size_t)bytes));
}

static void free_buffers(bench_session *session, int kept)
{
    while (session->buffer_count > kept) {
        const int last = --session->buffer_count;
        moebit_free(session->buffers[last].context, session->buffers[last].memory);
    }
}

static moebit_context *open_context(bench_session *session, moebit_backend backend)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = backend;
    moebit_context *context = NULL;
    moebit_error refusal;
    const moebit_status status = moebit_context_create(&config, &context, &refusal);
    if (status != MOEBIT_OK)
        bench_fail(session, status, "%s", refusal.message);
    return context;
}

static moebit_backend backend_of(const bench_side *side)
{
    return moebit_context_settings(side->context)->backend;
}

static void open_libraries(bench_session *session)
{
    const bench_options *options = session->options;
    const bool blas = options->baselines && !options->brief && bench_multiplies(options);
    if (backend_of(&session->timed) == MOEBIT_BACKEND_CUDA)
        bench_gpu_open(session, blas);
    else if (blas)
        bench_openblas_open(session);
}

static void drop_weights(bench_side *side)
{
    if (side->weights)
        moebit_weights_destroy(side->context, side->weights);
    side->weights = NULL;
}

moebit_status bench_prepare(bench_session *session)
{
    session->status = MOEBIT_OK;
    drop_weights(&session->timed);
    drop_weights(&session->checker);
    session->workload->prepare(session, &session->timed);
    if (bench_ok(session) && !session->options->unchecked)
        session->workload->prepare(session, &session->checker);
    return session->status;
}

moebit_status bench_open(moebit_context *context, const bench_options *options,
                         bench_session **opened, moebit_error *error)
{
    static const bench_workload *const workloads[] = {
        [BENCH_MOE] = &bench_moe,
        [BENCH_QUANTIZE] = &bench_quantize,
        [BENCH_NORM_QUANTIZE] = &bench_norm_quantize,
        [BENCH_FINALIZE_NORM] = &bench_finalize_norm,
        [BENCH_DOT] = &bench_dot,
    };
    bench_session *session = *opened = calloc(1, sizeof *session);
    if (!session)
        return moebit_error_memory(error);
    session->options = options;
    session->workload = workloads[options->operation];
    session->error = error;
    session->random = moebit_random_seeded(1, 0);
    session->timed.context = context;
    session->host = open_context(session, MOEBIT_BACKEND_CPU);
    const bool times_cpu = backend_of(&session->timed) == MOEBIT_BACKEND_CPU;
    session->checker.context =
        open_context(session, times_cpu ? MOEBIT_BACKEND_REF : MOEBIT_BACKEND_CPU);

    if (bench_ok(session))
        open_libraries(session);
    if (bench_ok(session))
        session->workload->make(session);
    bench_allocate_sweep(session);
    return bench_ok(session) ? bench_prepare(session) : session->status;
}

static void run_side(bench_session *session, void *argument)
{
    const bench_side *side = argument;
    if (bench_ok(session))
        bench_check(session, side->context, session->workload->call(side));
}

static int64_t first_wrong_token(bench_session *session, int output)
{
    const bench_side *sample = &session->checker;
    const moebit_tensor *got = &session->timed.outputs[output];
    const int64_t bytes = bench_row_bytes(got);
    uint8_t *row = bench_alloc(session, session->host, bytes);
    for (int64_t i = 0; i < sample->tokens && bytes > 0; i++) {
        bench_copy(session, session->timed.context, row,
                   (const uint8_t *)got->data + sample->picks[i] * bytes, bytes);
        const uint8_t *wanted = (const uint8_t *)sample->outputs[output].data + i * bytes;
        if (bench_ok(session) && memcmp(row, wanted, (size_t)bytes) != 0)
            return sample->picks[i];
    }
    return -1;
}

/* Tokens are independent, so another backend can compute a few of them alone. */
static void check_bits(bench_session *session, bench_row *row)
{
    bench_side *sample = &session->checker;
    const bool slow = backend_of(sample) == MOEBIT_BACKEND_REF || session->options->brief;
    const int64_t wanted = slow && row->multiply_adds > 0 ? REF_SAMPLE : CPU_SAMPLE;
    int64_t picks[CPU_SAMPLE];
    sample->tokens = row->tokens < wanted ? row->tokens : wanted;
    for (int64_t i = 0; i < sample->tokens; i++)
        picks[i] = i == 0 ? 0 : i * (row->tokens - 1) / (sample->tokens - 1);
    sample->picks = picks;
    session->workload->bind(session, sample);
    run_side(session, sample);

    row->checked_against = moebit_choice_name("backend", (int)backend_of(sample));
    row->checked_tokens = sample->tokens;
    for (int output = 0; output < BENCH_MAX_OUTPUTS && row->wrong_token < 0; output++)
        if (bench_ok(session) && sample->outputs[output].dtype != MOEBIT_DTYPE_NONE)
            row->wrong_token = first_wrong_token(session, output);
    sample->picks = NULL;
}

static void set_floor(const bench_session *session, const bench_yardstick *yardstick,
                      bench_row *row)
{
    if (yardstick->copies) {
        row->floor_us = yardstick->task.us;
        row->bytes_per_us = yardstick->bytes / yardstick->task.us;
        return;
    }
    row->bytes_per_us = session->bytes_per_us;
    row->multiply_adds_per_us = session->multiply_adds_per_us;
    row->floor_us = yardstick->bytes / row->bytes_per_us;
    if (row->multiply_adds_per_us > 0)
        row->floor_us = fmax(row->floor_us, row->multiply_adds / row->multiply_adds_per_us);
}

static void time_row(bench_session *session, bench_row *row)
{
    bench_task subject = {run_side, &session->timed, 0};
    bench_yardstick yardstick = {0};
    session->workload->weigh(session, &session->timed, &yardstick);
    bench_task *const tasks[] = {&subject, &yardstick.task};
    const int count = yardstick.task.run ? 2 : 1;
    if (session->gpu)
        for (int i = 0; i < count; i++)
            bench_gpu_time(session, tasks[i]);
    else
        session->bytes_per_us = bench_host_time(session, tasks, count);

    row->us = subject.us;
    row->multiply_adds = yardstick.multiply_adds;
    row->elements = (double)row->tokens * session->options->shape.hidden;
    row->baseline = yardstick.task.run ? yardstick.baseline : NULL;
    row->baseline_us = yardstick.task.us;
    row->blas_kernel = session->openblas ? bench_openblas_kernel(session->openblas) : NULL;
    if (session->options->baselines && bench_ok(session))
        set_floor(session, &yardstick, row);
}

moebit_status bench_measure(bench_session *session, int64_t tokens, bench_row *row)
{
    const int kept = session->buffer_count;
    *row = (bench_row){.tokens = tokens, .wrong_token = -1};
    session->timed.tokens = tokens;
    session->workload->bind(session, &session->timed);
    if (bench_ok(session))
        time_row(session, row);
    if (bench_ok(session) && !session->options->unchecked)
        check_bits(session, row);
    free_buffers(session, kept);
    return session->status;
}

void bench_close(bench_session *session)
{
    if (!session)
        return;
    free_buffers(session, 0);
    drop_weights(&session->timed);
    drop_weights(&session->checker);
    bench_gpu_close(session);
    free(session->openblas);
    moebit_context_destroy(session->checker.context);
    moebit_context_destroy(session->host);
    free(session);
}
