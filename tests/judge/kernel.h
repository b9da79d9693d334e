/* Someone else's kernel: a plain implementation that shares no code with the library or with the
 * judge's models. It rounds as its style says, and has any one of the catalogue's faults. */
#ifndef TESTS_JUDGE_KERNEL_H
#define TESTS_JUDGE_KERNEL_H

#include "tests/case/cases.h"

#include <string.h>

typedef struct style {
    int division; /* of the quantizer: 0 divides, 1 takes a reciprocal, 2 one that is an ulp off */
    int summing;  /* 0 exactly, 1 in fp32 steps of 16, 2 in steps of 64 from the end */
    int sigmoid;  /* 0 accurate, 1 off by 2^-22, 2 from a tanh that is off by 2^-11 */
    bool bf16_gemm1, bf16_h, bf16_gemm2, bf16_weights;
    bool bf16_operands; /* GEMM1 decodes both operands to BF16, global scales and all */
    bool atomic;        /* BF16 additions in a random order */
    bool f32_output;
    bool dumps; /* store the layer's intermediates too */
} style;

style random_style(void);

/* Adds the results to the case. `fault` is NULL or an id, perhaps with a suffix for its form. False
 * if the kernel has no such operation. */
bool run_kernel(moebit_file *file, const style *how, const char *fault);

/* Between the kernel's own files. */

typedef struct kernel {
    moebit_file *file;
    style style;
    const char *fault;
    int rank, ranks; /* `ranks` is 0 unless the layer is split */
} kernel;

static inline bool has(const kernel *k, const char *fault)
{
    return k->fault && strcmp(k->fault, fault) == 0;
}

/* Elements as they are stored, and the scale of each. */
typedef struct row {
    float *codes, *scales;
} row;

float *floats(int64_t count);
float *input(const kernel *k, const char *name); /* NULL if there is none */
int64_t extent(const kernel *k, const char *name, int axis);
float number(const kernel *k, const char *key, float fallback);
bool key_is(const kernel *k, const char *key, const char *value);
void store(const kernel *k, const char *name, const float *values, int64_t rows, int64_t cols,
           moebit_dtype dtype);

/* To `bits` significant bits, with no exponent below `least`. */
float round_bits(float value, int bits, int least);
float bf16(float value);

int block_of(const char *format, int64_t cols);
row quantized(const kernel *k, const char *format, const float *x, int64_t cols, float encode);
void store_quantized(const kernel *k, const char *name, const char *format, const row *rows,
                     int64_t count, int64_t cols, bool swizzled);
row stored_row(const kernel *k, const char *name, const char *format, int64_t matrix, int64_t index,
               bool swizzled);

void route_tokens(const kernel *k, float factor, int top_k, float *ids, float *weights);
void run_layer(const kernel *k);
void run_ranks(kernel k); /* in the schemes ep and tep */

#endif
