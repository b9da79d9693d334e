/* A quantized tensor that is written element by element, and not by a quantizer. */
#ifndef MOEBIT_VALIDATE_GENERATE_MATRIX_H
#define MOEBIT_VALIDATE_GENERATE_MATRIX_H

#include "validate/generate/generator.h"

/* Rows count through all matrices of a batch. Scales are linear, and 128 x 128 for fp8_block. */
typedef struct moebit_matrix {
    moebit_format format;
    moebit_tensor data;
    moebit_tensor scale; /* absent without blocks */
    int64_t rows, cols;  /* of one matrix, in elements */
} moebit_matrix;

/* All bytes start as zero. */
moebit_matrix moebit_make_matrix(moebit_generator *generator, const char *name,
                                 const char *scale_name, moebit_format format, moebit_tensor plain);

/* Values must be exact in the format. */
void moebit_matrix_put(const moebit_matrix *matrix, int64_t row, int64_t col, float value);
void moebit_matrix_put_scale(const moebit_matrix *matrix, int64_t row, int64_t col, float value);

/* The scale of the block that holds this element; 1 without blocks. */
float moebit_matrix_scale(const moebit_matrix *matrix, int64_t row, int64_t col);

/* Gives every element a random E2M1 value times `gain`, which is 1 for the FP4 formats. */
void moebit_matrix_scramble(const moebit_matrix *matrix, moebit_random *random, float gain);

/* Rounds to the type of a float tensor. */
void moebit_float_put(const moebit_tensor *tensor, int64_t index, float value);

/* How many of a row's `cols` elements share a scale; 0 if the row has none of its own. */
int64_t moebit_scale_span(moebit_format format, int64_t cols);

#endif
