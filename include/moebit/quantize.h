/* Quantization along the last axis, and its inverse. */
#ifndef MOEBIT_QUANTIZE_H
#define MOEBIT_QUANTIZE_H

#include "moebit/context.h"
#include "moebit/layout.h"
#include "moebit/tensor.h"

/* A global scale has two directions: the encode multiplier G (2688 / amax for NVFP4) and the
 * decode multiplier D, about 1 / G. Give at most one, as an F32 with one element. With neither,
 * fp8_tensor and NVFP4's recipes modelopt and compressed_tensors derive it from the whole tensor,
 * and other recipes take 1. */
typedef struct moebit_quantize_args {
    size_t size;
    const moebit_numerics *numerics;
    moebit_format format;             /* default nvfp4; the unscaled formats only convert */
    moebit_scale_layout scale_layout; /* default linear; packed fp8_block needs scale_type ue8m0 */
    int32_t block_rows;               /* fp8_block: 1 (default) or 128 */
    int32_t alignment;    /* mxfp8: pad rows with zeros to a multiple of this; default 32 */
    float per_token_base; /* nvfp4: if not 0, a row's D is about its amax times this */
    float amax_limit;     /* fp8_token: an upper bound on a row's amax; default infinity */

    moebit_tensor x; /* float [R, K]; K a multiple of the block, but for mxfp8 and fp8_block */
    moebit_tensor global_scale;        /* optional G */
    moebit_tensor global_decode_scale; /* optional D */

    moebit_tensor data;                    /* out; see moebit_format */
    moebit_tensor scale;                   /* out; swizzled padding is zeroed */
    moebit_tensor token_scale;             /* out, with per_token_base: F32 [R], each row's D */
    moebit_tensor global_scale_out;        /* optional out, nvfp4: F32 [1], the G in use */
    moebit_tensor global_decode_scale_out; /* optional out, nvfp4: F32 [1], the D in use */
} moebit_quantize_args;

MOEBIT_API void moebit_quantize_defaults(moebit_quantize_args *args, size_t size);
MOEBIT_API moebit_status moebit_quantize(moebit_context *context, const moebit_quantize_args *args);

/* y = (element * block scale) * D, or (element * block scale) / G, in fp32. */
typedef struct moebit_dequantize_args {
    size_t size;
    moebit_format format;             /* default nvfp4 */
    moebit_scale_layout scale_layout; /* default linear */
    int32_t block_rows;               /* fp8_block: 1 (default) or 128 */

    moebit_tensor data;
    moebit_tensor scale;
    moebit_tensor global_scale;        /* nvfp4: at most one of these three; G */
    moebit_tensor global_decode_scale; /* D */
    moebit_tensor token_scale;         /* F32 [R], each row's D */

    moebit_tensor y; /* out: float [R, K] */
} moebit_dequantize_args;

MOEBIT_API void moebit_dequantize_defaults(moebit_dequantize_args *args, size_t size);
MOEBIT_API moebit_status moebit_dequantize(moebit_context *context,
                                           const moebit_dequantize_args *args);

#endif
