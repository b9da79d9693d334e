/* d = a b^T + c in fp32, accumulated as the numerics say. Global scales play no part. */
#ifndef MOEBIT_DOT_H
#define MOEBIT_DOT_H

#include "moebit/context.h"
#include "moebit/tensor.h"

typedef enum moebit_pairing {
    MOEBIT_PAIRING_ALL,  /* d[m, n] */
    MOEBIT_PAIRING_ROWS, /* d[m], of row m with row m */
} moebit_pairing;

/* Formats: any but fp8_tensor and fp8_token, whose elements are e4m3. A product with fp32 has no
 * tensor-core model and is always summed exactly. Scales are linear; those of fp8_block have a
 * row for each row of the operand, or one for each 128. */
typedef struct moebit_dot_args {
    size_t size;
    const moebit_numerics *numerics;
    moebit_format a_format; /* default nvfp4 */
    moebit_format b_format; /* default nvfp4 */
    moebit_pairing pairing;

    moebit_tensor a; /* [M, K / packing] */
    moebit_tensor a_scale;
    moebit_tensor b; /* [N, K / packing] */
    moebit_tensor b_scale;
    moebit_tensor c; /* optional: F32, shaped as d; may be d itself */

    moebit_tensor d; /* out: F32 [M, N], or [M] when pairing rows */
} moebit_dot_args;

MOEBIT_API void moebit_dot_defaults(moebit_dot_args *args, size_t size);
MOEBIT_API moebit_status moebit_dot(moebit_context *context, const moebit_dot_args *args);

#endif
