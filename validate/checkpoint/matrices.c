#include "validate/checkpoint/matrices.h"

#include "common/numerics/bits.h"
#include "moebit/quantize.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <math.h>
#include <stdlib.h>

static moebit_role scale_role(const moebit_linear *linear)
{
    return linear->format == MOEBIT_FORMAT_FP8_TENSOR ? MOEBIT_ROLE_GLOBAL_SCALE
                                                      : MOEBIT_ROLE_SCALE;
}

static int64_t block_rows_of(moebit_format format)
{
    return moebit_weight_block_rows(format);
}

static int64_t block_cols_of(moebit_format format)
{
    int32_t block = moebit_format_describe(format)->block;
    return block ? block : MOEBIT_WHOLE;
}

bool moebit_linear_is(const moebit_linear *linear, moebit_format format)
{
    bool regroups = moebit_is_int4(format) && moebit_is_int4(linear->format) &&
                    moebit_scales_type_of(format) == moebit_scales_type_of(linear->format);
    if (linear->format != format && !regroups)
        return linear->format == MOEBIT_FORMAT_FP8_TENSOR && format == MOEBIT_FORMAT_FP8_TOKEN;
    const moebit_format_traits *traits = moebit_format_describe(format);
    return linear->first_col % traits->packing == 0 && linear->cols % traits->packing == 0 &&
           (!moebit_has_weight_scales(format) ||
            moebit_linear_tiles(linear, MOEBIT_ROLE_SCALE, block_rows_of(format),
                                block_cols_of(format)));
}

void moebit_linear_store(const moebit_linear *linear, moebit_format format,
                         const moebit_tensor *data, const moebit_tensor *scale)
{
    moebit_linear_copy(linear, MOEBIT_ROLE_WEIGHT, 1, moebit_format_describe(format)->packing,
                       data);
    if (moebit_has_weight_scales(format))
        moebit_linear_copy(linear, scale_role(linear), block_rows_of(format), block_cols_of(format),
                           scale);
}

moebit_tensor moebit_weight_scale_shape(moebit_format format, moebit_tensor plain)
{
    return moebit_has_weight_scales(format)
               ? moebit_scale_shape(format, plain, block_rows_of(format))
               : (moebit_tensor){0};
}

moebit_tensor moebit_band_of(const moebit_tensor *stack, int64_t matrix, int band, int bands)
{
    if (!moebit_present(stack))
        return *stack;
    int64_t rows = stack->shape[1] / bands, cols = stack->shape[2];
    size_t offset =
        (size_t)((matrix * bands + band) * rows * cols) * moebit_dtype_size(stack->dtype);
    return moebit_tensor_2d((char *)stack->data + offset, stack->dtype, rows, cols);
}

/* Decodes to the columns of `values` from `first_col` on. */
static moebit_status dequantize(moebit_context *context, const moebit_linear *linear,
                                moebit_format format, void *room, const moebit_tensor *values,
                                int64_t first_col, moebit_error *error)
{
    moebit_tensor plain = moebit_tensor_2d((float *)values->data + first_col, MOEBIT_DTYPE_F32,
                                           linear->rows, linear->cols);
    moebit_dequantize_args args;
    moebit_dequantize_defaults(&args, sizeof args);
    args.format = format;
    args.y = plain;
    args.y.row_stride = moebit_tensor_cols(values);
    plain.data = room;
    args.scale = moebit_weight_scale_shape(format, plain);
    args.data = moebit_data_shape(format, plain);
    args.data.data =
        (char *)room + (moebit_has_weight_scales(format) ? moebit_count_bytes(&args.scale) : 0);
    moebit_linear_store(linear, format, &args.data, &args.scale);
    float global = 1;
    if (format == MOEBIT_FORMAT_NVFP4) {
        global = moebit_linear_value(linear, MOEBIT_ROLE_GLOBAL_SCALE, 0, 0);
        *(linear->encodes ? &args.global_scale : &args.global_decode_scale) =
            moebit_tensor_1d(&global, MOEBIT_DTYPE_F32, 1);
    }
    return moebit_context_status(context, moebit_dequantize(context, &args), error);
}

/* Whatever its blocks are, a column of them has one scale for each row. */
static moebit_status decode_fp8(moebit_context *context, const moebit_linear *linear, void *room,
                                const moebit_tensor *values, moebit_error *error)
{
    int64_t block = linear->grids[scale_role(linear)].block_cols;
    for (int64_t col = 0, width = 0; col < linear->cols; col += width) {
        width = block - (linear->first_col + col) % block;
        width = width < linear->cols - col ? width : linear->cols - col;
        moebit_linear column = moebit_linear_cols(*linear, col, width);
        MOEBIT_PROPAGATE(
            dequantize(context, &column, MOEBIT_FORMAT_FP8_TOKEN, room, values, col, error));
    }
    return MOEBIT_OK;
}

moebit_status moebit_linear_decode(moebit_context *context, const moebit_linear *linear,
                                   const moebit_tensor *values, float *largest, moebit_error *error)
{
    const moebit_entry *weight = linear->grids[MOEBIT_ROLE_WEIGHT].entry;
    bool fp8 = weight->dtype == MOEBIT_DTYPE_E4M3;
    int32_t block = moebit_format_describe(linear->format)->block;
    if (!fp8 && block && (linear->first_col % block || linear->cols % block))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the columns of %s that are needed are no whole blocks of %d",
                                weight->name, block);
    /* The stored bytes, and a scale for each row or block. */
    size_t bytes = (size_t)(linear->rows * (linear->cols + (int64_t)sizeof(float))) * 2;
    void *room = moebit_is_quantized(linear->format) ? malloc(bytes) : NULL;
    moebit_status status = MOEBIT_OK;
    if (!moebit_is_quantized(linear->format))
        moebit_linear_copy(linear, MOEBIT_ROLE_WEIGHT, 1, 1, values);
    else if (!room)
        return moebit_error_memory(error);
    else
        status = fp8 ? decode_fp8(context, linear, room, values, error)
                     : dequantize(context, linear, linear->format, room, values, 0, error);
    free(room);
    if (status == MOEBIT_OK)
        *largest =
            moebit_largest_magnitude(values->data, linear->rows * moebit_tensor_cols(values));
    if (status == MOEBIT_OK && !isfinite(*largest))
        return moebit_error_set(error, MOEBIT_INVALID, "%s holds a NaN or an infinity%s",
                                weight->name,
                                moebit_is_quantized(linear->format) ? ", or its scales do" : "");
    return status;
}

moebit_status moebit_convert(moebit_context *context, moebit_tensor from, moebit_tensor to,
                             moebit_error *error)
{
    moebit_dequantize_args args;
    moebit_dequantize_defaults(&args, sizeof args);
    args.format = moebit_float_format(from.dtype);
    args.data = from;
    args.y = to;
    return moebit_context_status(context, moebit_dequantize(context, &args), error);
}

/* Magnitudes are in the order of their bits, NaN last, and integers are compared in vectors. */
float moebit_largest_magnitude(const float *values, int64_t count)
{
    int32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t magnitude = (int32_t)(moebit_bits(values[i]) & INT32_MAX);
        largest = magnitude > largest ? magnitude : largest;
    }
    return moebit_float((uint32_t)largest);
}
