/* What a library takes for the same work: OpenBLAS on a CPU, cuBLAS on a GPU, or a plain copy. */
#define _POSIX_C_SOURCE 200809L

#include "bench/session.h"

#include "bench/gpu.h"
#include "bench/openblas.h"
#include "common/numerics/recipe.h"

#include <time.h>

/* On a CPU the experts share copies of the widened weights, enough of them to defeat any cache. */
#define WIDE_BYTES ((int64_t)1 << 30)

/* d = a b^T; in the layer, e = d[:, :n / 2] b2^T follows. */
typedef struct products {
    const int32_t *expert_routes;
    int64_t batch, m, n, k;
    uint8_t *a, *b, *d, *e;
} products;

typedef struct copy {
    void *to, *from;
    size_t bytes;
} copy;

/* Fills a new buffer of the timed context with `piece`, over and over. */
static uint8_t *repeated(bench_session *session, const void *piece, int64_t piece_bytes,
                         int64_t bytes)
{
    moebit_context *context = session->timed.context;
    uint8_t *buffer = bench_alloc(session, context, bytes);
    int64_t filled = moebit_least(piece_bytes, bytes);
    bench_copy(session, context, buffer, piece, filled);
    for (; filled < bytes && bench_ok(session); filled *= 2) {
        const size_t more = (size_t)moebit_least(filled, bytes - filled);
        if (session->gpu)
            bench_gpu_copy(session, buffer + filled, buffer, more);
        else
            memcpy(buffer + filled, buffer, more);
    }
    return buffer;
}

/* Gaussian values of `width` bytes each: a GPU's clock, and so its speed, depends on the data. */
static uint8_t *gaussian_buffer(bench_session *session, int64_t count, int64_t width)
{
    enum {
        PIECE = 65537
    };
    void *piece = bench_alloc(session, session->host, PIECE * width);
    for (int i = 0; i < PIECE && bench_ok(session); i++) {
        const float value = session->pool[i];
        if (width == sizeof(double))
            ((double *)piece)[i] = value;
        else if (width == sizeof(float))
            ((float *)piece)[i] = value;
        else if (width == sizeof(uint16_t))
            ((uint16_t *)piece)[i] = moebit_bf16_encode(value);
        else
            ((uint8_t *)piece)[i] = moebit_e4m3_encode(value);
    }
    return repeated(session, piece, PIECE * width, count * width);
}

static void *keep_argument(bench_session *session, bench_yardstick *yardstick, const void *argument,
                           size_t bytes)
{
    yardstick->task.argument = bench_alloc(session, session->host, (int64_t)bytes);
    return bench_ok(session) ? memcpy(yardstick->task.argument, argument, bytes) : NULL;
}

static void run_copy(bench_session *session, void *argument)
{
    const copy *job = argument;
    if (session->gpu)
        bench_gpu_copy(session, job->to, job->from, job->bytes);
    else
        bench_host_copy(session, job->to, job->from, job->bytes);
}

void bench_copy_baseline(bench_session *session, bench_yardstick *yardstick)
{
    if (!session->options->baselines)
        return;
    const int64_t bytes = (int64_t)(yardstick->bytes / 2);
    copy job = {.bytes = (size_t)bytes};
    job.to = bench_alloc(session, session->timed.context, bytes);
    job.from = gaussian_buffer(session, bytes, 1);
    yardstick->copies = true;
    yardstick->baseline = "copy";
    if (keep_argument(session, yardstick, &job, sizeof job))
        yardstick->task.run = run_copy;
}

static bool has_blas(const bench_session *session)
{
    return session->cublas || session->openblas;
}

static int64_t wide_width(const bench_session *session)
{
    return session->gpu ? sizeof(uint16_t) : sizeof(float);
}

static int64_t expert_elements(const moebit_shape *shape)
{
    return 3 * (int64_t)shape->hidden * shape->intermediate;
}

static bench_gemm single_gemm(const products *job)
{
    return (bench_gemm){job->m, job->n, job->k, job->a, job->k, job->b, 0, job->d, 1};
}

static void run_bf16(bench_session *session, void *argument)
{
    const bench_gemm gemm = single_gemm(argument);
    bench_cublas_gemm(session, &gemm);
}

static void run_fp8(bench_session *session, void *argument)
{
    const bench_gemm gemm = single_gemm(argument);
    bench_cublas_gemm_fp8(session, &gemm);
}

static bool is_fp8(moebit_format format)
{
    const moebit_dtype dtype = moebit_format_describe(format)->dtype;
    return dtype == MOEBIT_DTYPE_E4M3 || dtype == MOEBIT_DTYPE_E5M2;
}

/* cuBLAS's rate on a large square product. */
static void measure_rate(bench_session *session)
{
    const int64_t size = 8192;
    const bool fp8 = is_fp8(session->options->shape.format) &&
                     is_fp8(session->options->act_format) && bench_gpu_has_fp8(session);
    products job = {.m = size, .n = size, .k = size};
    job.a = gaussian_buffer(session, size * size, fp8 ? 1 : 2);
    job.b = gaussian_buffer(session, size * size, fp8 ? 1 : 2);
    job.d = bench_alloc(session, session->timed.context, size * size * 2);
    bench_task task = {fp8 ? run_fp8 : run_bf16, &job, 0};
    bench_gpu_time(session, &task);
    if (bench_ok(session))
        session->multiply_adds_per_us = (double)(size * size * size) / task.us;
    /* That product drives the GPU to its power limit, and the clock takes a moment to recover. */
    (void)nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
}

void bench_widen_weights(bench_session *session)
{
    const moebit_shape *shape = &session->options->shape;
    if (!has_blas(session))
        return;
    const int64_t bytes = expert_elements(shape) * wide_width(session);
    session->wide_copies = shape->experts;
    if (!session->gpu)
        session->wide_copies = moebit_least(shape->experts, moebit_ceil_div(WIDE_BYTES, bytes));
    session->wide_weights = gaussian_buffer(session, session->wide_copies * expert_elements(shape),
                                            wide_width(session));
}

static void run_sgemm(bench_session *session, void *argument)
{
    const products *job = argument;
    const int64_t width = sizeof(float), stride = expert_elements(&session->options->shape) * width;
    int64_t row = 0, used = 0;
    for (int32_t expert = 0; expert < session->options->shape.experts; expert++) {
        const int64_t m = job->expert_routes[expert];
        if (m == 0)
            continue;
        const uint8_t *w13 = job->b + used++ % session->wide_copies * stride;
        const uint8_t *w2 = w13 + job->n * job->k * width;
        const uint8_t *x = job->a + row * job->k * width;
        uint8_t *h = job->d + row * job->n * width, *y = job->e + row * job->k * width;
        const bench_gemm first = {m, job->n, job->k, x, job->k, w13, 0, h, 1};
        const bench_gemm second = {m, job->k, job->n / 2, h, job->n, w2, 0, y, 1};
        bench_openblas_sgemm(session->openblas, &first);
        bench_openblas_sgemm(session->openblas, &second);
        row += m;
    }
}

/* One batched call for each GEMM, with the routes spread evenly over the experts that are used. */
static void run_cublas(bench_session *session, void *argument)
{
    const products *job = argument;
    const int64_t stride = expert_elements(&session->options->shape);
    const uint8_t *w2 = job->b + job->n * job->k * wide_width(session);
    const bench_gemm first = {job->m, job->n, job->k, job->a,    job->k,
                              job->b, stride, job->d, job->batch};
    const bench_gemm second = {job->m, job->k, job->n / 2, job->d,    job->n,
                               w2,     stride, job->e,     job->batch};
    bench_cublas_gemm(session, &first);
    bench_cublas_gemm(session, &second);
}

void bench_layer_baseline(bench_session *session, const int32_t *expert_routes,
                          bench_yardstick *yardstick)
{
    const moebit_shape *shape = &session->options->shape;
    if (!has_blas(session))
        return;
    if (session->gpu && session->multiply_adds_per_us == 0)
        measure_rate(session);
    products job = {.expert_routes = expert_routes, .b = session->wide_weights};
    for (int32_t expert = 0; expert < shape->experts; expert++)
        job.batch += expert_routes[expert] > 0;
    job.m = moebit_ceil_div(session->timed.tokens * shape->top_k, moebit_most(job.batch, 1));
    job.n = 2 * (int64_t)shape->intermediate;
    job.k = shape->hidden;
    const int64_t rows = job.batch * job.m, width = wide_width(session);
    job.a = gaussian_buffer(session, rows * job.k, width);
    job.d = bench_alloc(session, session->timed.context, rows * job.n * width);
    job.e = bench_alloc(session, session->timed.context, rows * job.k * width);
    yardstick->baseline = session->gpu ? "cublas" : "sgemm";
    if (keep_argument(session, yardstick, &job, sizeof job))
        yardstick->task.run = session->gpu ? run_cublas : run_sgemm;
}

static void run_dgemm(bench_session *session, void *argument)
{
    const bench_gemm gemm = single_gemm(argument);
    bench_openblas_dgemm(session->openblas, &gemm);
}

void bench_dot_baseline(bench_session *session, int64_t tokens, bench_yardstick *yardstick)
{
    const moebit_shape *shape = &session->options->shape;
    if (!has_blas(session))
        return;
    if (session->gpu && session->multiply_adds_per_us == 0)
        measure_rate(session);
    const int64_t width = session->gpu ? sizeof(uint16_t) : sizeof(double);
    products job = {.m = tokens, .n = 2 * (int64_t)shape->intermediate, .k = shape->hidden};
    job.a = gaussian_buffer(session, job.m * job.k, width);
    job.b = gaussian_buffer(session, job.n * job.k, width);
    job.d = bench_alloc(session, session->timed.context, job.m * job.n * width);
    yardstick->baseline = session->gpu ? "cublas" : "dgemm";
    if (keep_argument(session, yardstick, &job, sizeof job))
        yardstick->task.run = session->gpu ? run_bf16 : run_dgemm;
}
