/* The cpu backend. This folder divides the work among threads; kernels/ does it, in a version for
 * each instruction set. */
#ifndef MOEBIT_CPU_CPU_H
#define MOEBIT_CPU_CPU_H

#include "common/runtime/context.h"

#define MOEBIT_CPU_MAX_TILE 128
#define MOEBIT_CPU_MAX_GEMMS 8

/* Computes columns [first, end) of one row of a stage's job. */
typedef void moebit_cpu_span(const void *job, int64_t row, int64_t first, int64_t end);

/* Some routes of one expert, and where their sums go. */
typedef struct moebit_cpu_tile {
    const moebit_gemm_job *job;
    int64_t expert;
    int32_t count;
    int64_t routes[MOEBIT_CPU_MAX_TILE];
    float *sums[MOEBIT_CPU_MAX_TILE]; /* each route's row */
    void *scratch;
} moebit_cpu_tile;

/* A layout of weights. */
typedef struct moebit_cpu_packing {
    size_t (*bytes)(const moebit_context *, const moebit_matrices *);
    void (*pack)(moebit_context *, const moebit_matrices *, int64_t expert,
                 const moebit_operand *plain);
} moebit_cpu_packing;

typedef struct moebit_cpu_gemm {
    /* NULL if it takes every job. One that cannot read strips declines a job whose b is packed. */
    bool (*takes)(const moebit_context *, const moebit_gemm_job *);
    bool splits;                       /* it follows job->split */
    const moebit_cpu_packing *packing; /* for a plain b, before each job; NULL if it stays plain */
    int32_t tile_routes;               /* the most in a tile */
    int32_t panel_cols;                /* a range of columns is best a multiple of this */
    size_t (*scratch_bytes)(int64_t routes, int64_t depth);
    void (*start)(const moebit_cpu_tile *); /* once, before any `run`; may be NULL */
    /* `first_col` is a multiple of 16 if b is packed. */
    void (*run)(const moebit_cpu_tile *, int64_t first_col, int64_t end_col);
} moebit_cpu_gemm;

typedef struct moebit_cpu_kernels {
    moebit_cpu_span *evaluate, *amax, *gate_up, *activate, *down, *add_part, *finalize;
    moebit_cpu_span *quantize;   /* `first` starts a block of the format */
    moebit_cpu_span *dequantize; /* likewise */
    moebit_cpu_span *norm;       /* whole rows only */
    /* The last that takes a job runs it, and the first takes all. */
    const moebit_cpu_gemm *gemms[MOEBIT_CPU_MAX_GEMMS];
    int32_t gemm_count;
    int32_t strip_rows; /* of packed weights: a power of two up to 64 */
    void (*measure_strip)(const moebit_matrices *, uint8_t *strip); /* completes its headers */
} moebit_cpu_kernels;

/* Overwrites those of its parent's kernels that an instruction set has. */
typedef void moebit_cpu_init(moebit_cpu_kernels *kernels);

typedef struct moebit_cpu {
    moebit_cpu_kernels kernels;
    bool rounds_toward_zero; /* when asked to; Valgrind does not */
} moebit_cpu;

static inline const moebit_cpu_kernels *moebit_cpu_kernels_of(const moebit_context *context)
{
    return &((const moebit_cpu *)context->state)->kernels;
}

/* isa.c */

/* The best that the build, the processor and the operating system all support. */
moebit_isa moebit_cpu_best_isa(void);
/* False if they do not support this one. */
bool moebit_cpu_load_kernels(moebit_isa isa, moebit_cpu_kernels *kernels);
void moebit_cpu_name(char *name, size_t size);

/* parallel.c */

int32_t moebit_cpu_threads(int32_t wanted);

/* Runs every index below `count` once, in any order. `thread` is below config.threads. */
typedef void moebit_cpu_task(const void *work, int64_t index, int32_t thread);
void moebit_cpu_parallel(const moebit_context *context, int64_t count, moebit_cpu_task *task,
                         const void *work);

/* The same for several works at once, each on its own equal share of the threads. */
typedef struct moebit_cpu_team {
    const void *work;
    int64_t count;
    int64_t next; /* starts at 0 */
} moebit_cpu_team;

void moebit_cpu_parallel_teams(const moebit_context *context, moebit_cpu_team *teams, int32_t count,
                               moebit_cpu_task *task);

/* `bytes` of scratch for each thread, on cache lines of its own. */
typedef struct moebit_cpu_scratch {
    uint8_t *base;
    size_t stride;
} moebit_cpu_scratch;

moebit_cpu_scratch moebit_cpu_take_scratch(moebit_context *context, size_t bytes);

static inline void *moebit_cpu_scratch_of(moebit_cpu_scratch scratch, int32_t thread)
{
    return scratch.base + (size_t)thread * scratch.stride;
}

/* stages.c */

void moebit_cpu_stages(moebit_backend_table *table);

/* pack.c */

extern const moebit_cpu_packing moebit_cpu_strips;

bool moebit_cpu_can_pack(const moebit_matrices *matrices);

/* 0 for what should stay plain. */
size_t moebit_cpu_packed_bytes(const moebit_context *context, const moebit_matrices *matrices);
void moebit_cpu_pack(moebit_context *context, const moebit_matrices *matrices, int64_t expert,
                     const moebit_operand *plain);

/* gemm.c */

/* Takes a tile's sums while they are in the cache, instead of job->d. Columns [first, end) are
 * ready and, if `halves` is set, the same ones in the second half of each row. */
typedef struct moebit_cpu_epilogue {
    void (*run)(const void *work, const moebit_cpu_tile *tile, int64_t first, int64_t end);
    const void *work;
    bool halves;
} moebit_cpu_epilogue;

bool moebit_cpu_splits(const moebit_context *context, const moebit_gemm_job *job);

/* `epilogue` may be NULL. */
void moebit_cpu_multiply(moebit_context *context, const moebit_gemm_job *job,
                         const moebit_cpu_epilogue *epilogue);
void moebit_cpu_multiply_shards(moebit_context *context, const moebit_gemm_job *jobs, int32_t count,
                                void *const *streams);

/* layer.c */

bool moebit_cpu_fused_layer(moebit_context *context, const moebit_layer *layer);

#endif
