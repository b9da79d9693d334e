/* What the parts of the benchmark share. The first failure sticks: after it, nothing is allocated
 * or run, so callers test bench_ok() only before they touch memory. */
#ifndef MOEBIT_BENCH_SESSION_H
#define MOEBIT_BENCH_SESSION_H

#include "bench/bench.h"
#include "common/options/formats.h"
#include "validate/generate/random.h"

#define BENCH_MAX_BUFFERS 96
#define BENCH_MAX_OUTPUTS 2

/* Rows in host memory, plain or quantized. */
typedef struct bench_matrix {
    moebit_tensor data, scale;
    float decode; /* the global scale of nvfp4 and fp8_tensor, else 1 */
} bench_matrix;

/* One backend's copy of an operation's arguments. */
typedef struct bench_side {
    moebit_context *context;
    moebit_weights *weights;
    moebit_tensor constants[2];

    int64_t tokens;
    const int64_t *picks; /* the tokens of a sample; NULL for the first `tokens` */
    moebit_tensor outputs[BENCH_MAX_OUTPUTS];
    moebit_route_args route;
    union {
        moebit_moe_args moe;
        moebit_quantize_args quantize;
        moebit_norm_args norm;
        moebit_finalize_args finalize;
        moebit_dot_args dot;
    } args;
} bench_side;

typedef struct bench_task {
    void (*run)(bench_session *session, void *argument);
    void *argument;
    double us;
} bench_task;

/* `batch` products d = a b^T of row-major matrices: a is [m, k], b [n, k] and d [m, n]. */
typedef struct bench_gemm {
    int64_t m, n, k;
    const void *a;
    int64_t a_stride; /* elements between rows */
    const void *b;
    int64_t b_stride; /* elements between matrices */
    void *d;
    int64_t batch;
} bench_gemm;

/* What an operation is compared with. */
typedef struct bench_yardstick {
    double bytes; /* that must be read or, if the baseline is a copy, moved */
    double multiply_adds;
    bool copies;
    const char *baseline;
    bench_task task; /* the baseline, if `run` is set */
} bench_yardstick;

typedef struct bench_workload {
    void (*make)(bench_session *);                  /* the inputs, in host memory */
    void (*prepare)(bench_session *, bench_side *); /* what all token counts share */
    void (*bind)(bench_session *, bench_side *);    /* the arguments for the side's tokens */
    moebit_status (*call)(const bench_side *);
    void (*weigh)(bench_session *, const bench_side *, bench_yardstick *);
} bench_workload;

extern const bench_workload bench_moe, bench_quantize, bench_norm_quantize, bench_finalize_norm,
    bench_dot;

struct bench_session {
    const bench_options *options;
    const bench_workload *workload;
    moebit_error *error;
    moebit_status status;

    moebit_context *host; /* makes the inputs */
    bench_side timed, checker;
    struct bench_gpu *gpu; /* NULL on a CPU */
    struct bench_cublas *cublas;
    struct bench_openblas *openblas;
    uint8_t *sweep; /* much larger than the caches */
    size_t sweep_bytes;
    double bytes_per_us, multiply_adds_per_us; /* a GPU's, measured once */

    moebit_random random;
    float *pool; /* Gaussian values that inputs are cut from */
    bench_matrix x, logits, rows, gain, w13, w2;
    bench_matrix resident[2]; /* w13 and w2 in the timed context's memory */
    uint8_t *wide_weights;    /* the baseline's */
    int64_t wide_copies;

    struct {
        moebit_context *context;
        void *memory;
    } buffers[BENCH_MAX_BUFFERS];
    int buffer_count;
};

/* session.c */

static inline bool bench_ok(const bench_session *session)
{
    return session->status == MOEBIT_OK;
}

void bench_fail(bench_session *session, moebit_status status, const char *format, ...)
    MOEBIT_FORMAT_STRING(3);

/* Records the failure of a call on `context`. */
void bench_check(bench_session *session, const moebit_context *context, moebit_status status);

/* Memory of `context` until the row ends or, outside a row, the session. NULL after a failure. */
void *bench_alloc(bench_session *session, moebit_context *context, int64_t bytes);

void bench_copy(bench_session *session, moebit_context *context, void *to, const void *from,
                int64_t bytes);

/* data.c */

int64_t bench_row_bytes(const moebit_tensor *tensor);
int64_t bench_bytes(const moebit_tensor *tensor);
moebit_tensor bench_tensor(bench_session *session, moebit_context *context, moebit_dtype dtype,
                           int64_t rows, int64_t cols);

/* BF16 values of that standard deviation, with outlier channels if asked. */
moebit_tensor bench_gaussian(bench_session *session, int64_t rows, int64_t cols, float deviation,
                             bool outliers);

/* Gaussian activations, with outliers as the options say, and a bound on their magnitude. */
moebit_tensor bench_tokens(bench_session *session, int64_t cols);
float bench_token_amax(const bench_session *session);

/* The global decode scale that maps `amax` to the format's largest value; 1 if it has none. */
float bench_decode_scale(moebit_format format, float amax);

/* The data and scale tensors that `rows` x `cols` elements need in `format`. */
bench_matrix bench_quantized_shape(bench_session *session, moebit_context *context,
                                   moebit_format format, int64_t rows, int64_t cols,
                                   int32_t block_rows);
bench_matrix bench_quantized(bench_session *session, moebit_tensor x, moebit_format format,
                             float amax, int32_t block_rows);

/* A copy in the side's memory: of all rows, or of those of its tokens. */
moebit_tensor bench_upload(bench_session *session, const bench_side *side, moebit_tensor host);
moebit_tensor bench_upload_tokens(bench_session *session, const bench_side *side,
                                  moebit_tensor host);

/* host_timer.c */

/* The buffer that is read to flush the caches and to measure the bandwidth, on a CPU. */
void bench_allocate_sweep(bench_session *session);

/* The least time of each task over interleaved rounds, each run from cold caches. Returns the
 * read bandwidth, in bytes per microsecond. */
double bench_host_time(bench_session *session, bench_task *const *tasks, int count);

/* memcpy on the timed context's threads. */
void bench_host_copy(const bench_session *session, void *to, const void *from, size_t bytes);

/* baseline.c: each sets the yardstick's task, unless its library is absent. */

void bench_copy_baseline(bench_session *session, bench_yardstick *yardstick);
void bench_layer_baseline(bench_session *session, const int32_t *expert_routes,
                          bench_yardstick *yardstick);
void bench_dot_baseline(bench_session *session, int64_t tokens, bench_yardstick *yardstick);

/* The memory of the layer's baseline, which all rows share. */
void bench_widen_weights(bench_session *session);

#endif
