/* Tensors in scratch memory, and their elements by row and column. */
#ifndef TESTS_SUPPORT_TENSORS_H
#define TESTS_SUPPORT_TENSORS_H

#include "tests/support/codes.h"
#include "tests/support/harness.h"

#define ABSENT ((moebit_tensor){0})
#define VALUES(...) ((const float[]){__VA_ARGS__})

/* Filled with a byte that shows what was never written. A type of NONE gives an absent tensor. */
moebit_tensor new_vector(moebit_dtype dtype, int64_t count);
moebit_tensor new_matrix(moebit_dtype dtype, int64_t rows, int64_t cols);
moebit_tensor new_stack(moebit_dtype dtype, int64_t matrices, int64_t rows, int64_t cols);
moebit_tensor new_like(moebit_tensor model);

/* From values in row order; integer types take them too. */
moebit_tensor vector_of(moebit_dtype dtype, int64_t count, const float *values);
moebit_tensor matrix_of(moebit_dtype dtype, int64_t rows, int64_t cols, const float *values);
moebit_tensor scalar_of(float value);

moebit_tensor copy_of(moebit_tensor tensor);
moebit_tensor converted(moebit_tensor tensor, moebit_dtype dtype);

/* A copy with a gap after each row. */
moebit_tensor strided(moebit_tensor tensor);

/* A view of part of the first axis. */
moebit_tensor slice(moebit_tensor tensor, int64_t first, int64_t count);

/* A copy with the entries `order` of the first axis. */
moebit_tensor gathered(moebit_tensor tensor, const int32_t *order, int64_t count);

int64_t rows_of(moebit_tensor tensor);
int64_t cols_of(moebit_tensor tensor);
const element_type *element_type_of(moebit_dtype dtype); /* NULL for integers */

uint64_t get_code(moebit_tensor tensor, int64_t row, int64_t col);
void set_code(moebit_tensor tensor, int64_t row, int64_t col, uint64_t code);
float get(moebit_tensor tensor, int64_t row, int64_t col);
void set(moebit_tensor tensor, int64_t row, int64_t col, float value);
void fill(moebit_tensor tensor, float value);

/* A row, widened, in scratch memory. */
float *get_row(moebit_tensor tensor, int64_t row);

/* E2M1 codes in a U8 tensor, by element. */
uint32_t get_nibble(moebit_tensor tensor, int64_t row, int64_t col);
void set_nibble(moebit_tensor tensor, int64_t row, int64_t col, uint32_t code);

/* These compare bits, and accept absent tensors. */
bool same_bits(moebit_tensor a, moebit_tensor b);
void assert_same(const char *name, moebit_tensor got, moebit_tensor want);
void assert_untouched(const char *name, moebit_tensor tensor);
void assert_bits(float got, float want);

static inline bool is_int4(moebit_format format)
{
    return IS_ONE_OF(format, MOEBIT_FORMAT_INT4, MOEBIT_FORMAT_INT4_G128, MOEBIT_FORMAT_INT4_FP16,
                     MOEBIT_FORMAT_INT4_G128_FP16);
}

static inline bool is_linear_in_up(moebit_activation activation)
{
    return IS_ONE_OF(activation, MOEBIT_ACTIVATION_SILU, MOEBIT_ACTIVATION_SWIGLU_OAI,
                     MOEBIT_ACTIVATION_SWIGLU_STEP, MOEBIT_ACTIVATION_GELU,
                     MOEBIT_ACTIVATION_GELU_TANH);
}

static inline bool has_gate(moebit_activation activation)
{
    return is_linear_in_up(activation) || activation == MOEBIT_ACTIVATION_SITU;
}

#endif
