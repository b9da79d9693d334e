/* Cases: files that hold an operation's inputs, its parameters as metadata and, optionally, results
 * named out.<name>. Part of the library moebit_tools. Their tensors are in host memory whatever
 * the context's backend is. */
#ifndef MOEBIT_CASE_H
#define MOEBIT_CASE_H

#include "moebit/context.h"
#include "moebit/file.h"

/* Sets a key of a case that has its `op`, after checking that the operation knows the key and
 * can read the value. A NULL value removes the key, or else the tensor, of that name. */
MOEBIT_API moebit_status moebit_case_set(moebit_file *file, const char *key, const char *value,
                                         moebit_error *error);

/* The known key or tensor that an unknown `name` looks like, or NULL. The string is static. */
MOEBIT_API const char *moebit_case_misspelling(const moebit_file *file, const char *name);

typedef struct moebit_run_options {
    size_t size;
    bool stages;       /* add the intermediates */
    bool results_only; /* leave the inputs out, and read only the experts that are used */
    /* Optional: run as this rank of a case with the key `parallel`; else its ranks are emulated. */
    struct moebit_comm *comm;
} moebit_run_options;

MOEBIT_API void moebit_run_defaults(moebit_run_options *options, size_t size);

/* `*result` is the case with its results made anew, or NULL on failure. It borrows the inputs, so
 * close it before `file`. `options` may be NULL. */
MOEBIT_API moebit_status moebit_case_run(moebit_context *context, const moebit_file *file,
                                         const moebit_run_options *options, moebit_file **result,
                                         moebit_error *error);

typedef enum moebit_verdict {
    MOEBIT_VERDICT_IDENTICAL,
    MOEBIT_VERDICT_CONSISTENT,
    MOEBIT_VERDICT_UNDECIDED,
    MOEBIT_VERDICT_WRONG,
} moebit_verdict;

MOEBIT_API const char *moebit_verdict_name(moebit_verdict verdict);

/* Set `size` before a call. */
typedef struct moebit_report {
    size_t size;
    moebit_verdict verdict;
    const char *stage; /* static: the first wrong result, without "out."; NULL unless wrong */
    char detail[512];  /* where and by how much the results differ; "" if they are identical */
} moebit_report;

/* Holds the case's results to its `compare` rule, or else to the bits; moebit_judge needs no rule.
 * A wrong result is a verdict and not a failure. */
MOEBIT_API moebit_status moebit_case_check(moebit_context *context, const moebit_file *file,
                                           moebit_report *report, moebit_error *error);

typedef enum moebit_data {
    MOEBIT_DATA_GAUSSIAN,
    MOEBIT_DATA_OUTLIERS,   /* a few channels are 50 times larger */
    MOEBIT_DATA_SPREAD,     /* each run of 16 has its own power of two */
    MOEBIT_DATA_CANCELLING, /* large products cancel beside small ones */
    MOEBIT_DATA_EXTREME,    /* zeros, subnormals and the largest finite values */
    MOEBIT_DATA_NONFINITE,  /* those, and NaN and Inf */
    MOEBIT_DATA_REALISTIC,  /* channels, tokens and experts of unlike size, as in a checkpoint */
    MOEBIT_DATA_EDGES,      /* ties, saturation and underflow; negative logits; quiet rows */
    MOEBIT_DATA_STRICT,     /* moe and dot: every correct kernel gives the same bits */
} moebit_data;

typedef struct moebit_generate_options {
    size_t size;
    const char *shape; /* a name or "hidden,intermediate,experts,top_k"; default "tiny" */
    int64_t tokens;    /* default 16 */
    uint64_t seed;
    moebit_data data; /* default realistic */
    bool poisoned;    /* padding that a kernel must not read holds NaN */
    uint8_t reserved[3];
    bool one_scale; /* an expert's gate and up share their global scale, as most kernels need */
} moebit_generate_options;

MOEBIT_API void moebit_generate_defaults(moebit_generate_options *options, size_t size);

/* A case with no tensors, or NULL on failure. `kind` may be NULL; only "layout" and "balance" have
 * kinds. */
MOEBIT_API moebit_status moebit_case_create(const char *op, const char *kind, moebit_file **file,
                                            moebit_error *error);

/* Adds inputs that suit the case's keys, and the keys that it still needs. Equal arguments give
 * equal bytes on every machine. `options` may be NULL. After a failure, close the file. */
MOEBIT_API moebit_status moebit_case_generate(moebit_file *file,
                                              const moebit_generate_options *options,
                                              moebit_error *error);

#endif
