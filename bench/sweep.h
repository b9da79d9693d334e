/* Times many layers beside the plain one, which is NVFP4 under the context's native preset. */
#ifndef MOEBIT_BENCH_SWEEP_H
#define MOEBIT_BENCH_SWEEP_H

#include "bench/bench.h"

#define BENCH_MAX_COUNTS 8

typedef struct bench_layer {
    char name[128]; /* weights/tokens/preset, and /option if it has one */
    bench_options options;
    bench_row rows[BENCH_MAX_COUNTS];
    double ratios[BENCH_MAX_COUNTS], worst; /* to the plain layer's times */
    bool differs;
} bench_layer;

typedef struct bench_sweep {
    /* Globs for names, with commas between. NULL stands for every pair under exact, hopper and
     * blackwell, each format's usual pair under every preset, and each option on the plain layer.
     */
    const char *patterns;
    const int64_t *tokens;
    int counts;

    bench_layer *layers; /* the worst first; for the caller to free(), also after a failure */
    int layer_count;
} bench_sweep;

/* Each layer gets a notice as it ends. One that the library refuses is left out. */
moebit_status bench_run_sweep(moebit_context *context, const bench_options *options,
                              bench_sweep *sweep, moebit_error *error);

#endif
