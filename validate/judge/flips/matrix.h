/* Kept apart, since the library's own headers do not mix with those of the tools. */
#ifndef MOEBIT_VALIDATE_JUDGE_FLIPS_MATRIX_H
#define MOEBIT_VALIDATE_JUDGE_FLIPS_MATRIX_H

#include "moebit/numerics.h"
#include "moebit/weights.h"

/* Decodes the first expert's w2 as F32 [H, I], without its global scale. The weights must be those
 * of the reference backend, in one shard. */
void moebit_decode_w2(const moebit_weights *weights, float *matrix);

/* What the activation of an expert is multiplied by before it is quantized. */
float moebit_h_encode(const moebit_weights *weights, const moebit_numerics *numerics,
                      int64_t place);

#endif
