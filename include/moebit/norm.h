/* RMSNorm, with an optional residual before it and an optional quantizer after it.
 * rn() rounds to the type of x, r is rsqrt(mean of squares + eps), g is weight + gain_center. */
#ifndef MOEBIT_NORM_H
#define MOEBIT_NORM_H

#include "moebit/context.h"
#include "moebit/layout.h"
#include "moebit/tensor.h"

typedef enum moebit_norm_variant {
    MOEBIT_NORM_NONE,              /* for moebit_finalize only */
    MOEBIT_NORM_SINGLE_ROUNDING,   /* rn((x * r) * g) */
    MOEBIT_NORM_ROUND_THEN_WEIGHT, /* rn(rn(x * r) * weight) */
    MOEBIT_NORM_WEIGHT_FIRST,      /* rn(x * weight) * r, quantized without another rounding */
} moebit_norm_variant;

typedef struct moebit_norm_args {
    size_t size;
    const moebit_numerics *numerics; /* `recipe` defaults to that of the real fused kernel */
    moebit_norm_variant variant;     /* default single_rounding */
    float eps;                       /* default 1e-6 */
    float gain_center;               /* single_rounding only */
    moebit_order residual_rounding;  /* of x + residual, relative to the norm; default after */
    moebit_format format;            /* none (default), nvfp4, mxfp4 or mxfp8 */
    moebit_scale_layout scale_layout;
    bool weight_before_norm; /* single_rounding only: normalise x * g */
    int32_t column_shards;   /* R, default 1: x is [R T, H / R], as gathered, with no row stride */

    moebit_tensor x;            /* float [T, H] */
    moebit_tensor weight;       /* optional: float [H] */
    moebit_tensor residual;     /* optional: float [T, H] */
    moebit_tensor global_scale; /* optional, nvfp4: F32 [1], the encode multiplier */

    moebit_tensor y;            /* out: [T, H] of x's type; may be x; with a format, its data */
    moebit_tensor y_scale;      /* out, with a format */
    moebit_tensor residual_out; /* optional out: as y, rn(x + residual); may be `residual` */
} moebit_norm_args;

MOEBIT_API void moebit_norm_defaults(moebit_norm_args *args, size_t size);
MOEBIT_API moebit_status moebit_norm(moebit_context *context, const moebit_norm_args *args);

#endif
