/* Times operations through the public API, beside a floor and a library baseline. */
#ifndef MOEBIT_BENCH_H
#define MOEBIT_BENCH_H

#include "validate/generate/shapes.h"

#include "moebit/moebit.h"

typedef enum bench_operation {
    BENCH_MOE,
    BENCH_QUANTIZE,
    BENCH_NORM_QUANTIZE,
    BENCH_FINALIZE_NORM,
    BENCH_DOT,
    BENCH_EXCHANGE, /* has no session; see exchange.h */
} bench_operation;

/* What a layer has beside its formats and numerics. */
typedef struct bench_features {
    moebit_activation activation;
    moebit_routing_method method;
    moebit_dtype gate;   /* of its weights; none for given logits */
    moebit_dtype tokens; /* BF16 or F16, and likewise the output */
    bool bias;           /* after both GEMMs */
    bool shared_expert;
    bool per_token_scale;
} bench_features;

#define BENCH_PLAIN_FEATURES                                \
    ((bench_features){.activation = MOEBIT_ACTIVATION_SILU, \
                      .method = MOEBIT_ROUTING_RENORMALIZE, \
                      .tokens = MOEBIT_DTYPE_BF16})

typedef struct bench_options {
    bench_operation operation;
    moebit_shape shape; /* with the format of the weights */
    moebit_format act_format;
    moebit_numerics numerics;
    int64_t most_tokens;
    int32_t rounds;          /* 0 for as many as fit a short time */
    bool outliers;           /* one channel in 256 is 50 times as large */
    bool skewed;             /* every token picks expert 0, and low ids are favoured */
    bool baselines;          /* measure the floor and the baseline too */
    const char *blas_kernel; /* OpenBLAS's name for it; NULL for the processor's best */
    void (*notice)(const char *text);
    bench_features features;
    bool brief;     /* one of many rows: few timings, few tokens checked, and no baseline */
    bool unchecked; /* the bits are not compared */
} bench_options;

static inline bool bench_multiplies(const bench_options *options)
{
    return options->operation == BENCH_MOE || options->operation == BENCH_DOT;
}

/* What was not measured is 0. */
typedef struct bench_row {
    int64_t tokens;
    double us;
    double floor_us;
    const char *baseline; /* NULL if there is none */
    double baseline_us;
    const char *blas_kernel;     /* the one that OpenBLAS ran, or NULL */
    double multiply_adds;        /* of the GEMMs, or else 0 */
    double elements;             /* tokens times hidden size */
    double bytes_per_us;         /* the memory bandwidth behind the floor */
    double multiply_adds_per_us; /* cuBLAS's rate behind the floor */

    const char *checked_against; /* a backend's name; NULL if unchecked */
    int64_t checked_tokens;
    int64_t wrong_token; /* the first whose bits differ, or -1 */
} bench_row;

typedef struct bench_session bench_session;

/* Makes the inputs. `context`, `options` and `error` must outlive the session, which the caller
 * closes even after a failure. */
moebit_status bench_open(moebit_context *context, const bench_options *options,
                         bench_session **opened, moebit_error *error);

/* Takes up a change of the options' act_format or features, and forgets any failure since the
 * session was opened. The numerics may change without it. */
moebit_status bench_prepare(bench_session *session);

moebit_status bench_measure(bench_session *session, int64_t tokens, bench_row *row);

void bench_close(bench_session *session);

/* A monotonic clock. */
double bench_now_us(void);

#endif
