#include "tests/support/calls.h"

static int64_t blocks_in(int64_t count, int64_t block)
{
    return (count + block - 1) / block;
}

moebit_quantize_args quantize_args_for(moebit_format format, moebit_tensor x, const char *numerics)
{
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.numerics = numerics_of(numerics);
    args.format = format;
    args.x = x;
    return with_quantize_outputs(args);
}

moebit_quantize_args with_quantize_outputs(moebit_quantize_args args)
{
    const moebit_format_traits *traits = moebit_format_describe(args.format);
    int64_t rows = rows_of(args.x), cols = cols_of(args.x);
    if (args.format == MOEBIT_FORMAT_MXFP8)
        cols = blocks_in(cols, args.alignment) * args.alignment;
    args.data = new_matrix(traits->dtype, rows, cols / traits->packing);
    int64_t scale_rows = moebit_scale_rows(args.scale_layout, blocks_in(rows, args.block_rows));
    int64_t scale_cols = traits->block ? blocks_in(cols, traits->block) : 1;
    args.scale = args.format == MOEBIT_FORMAT_FP8_TENSOR
                     ? new_vector(MOEBIT_DTYPE_F32, 1)
                     : new_matrix(traits->scale_dtype, scale_rows,
                                  moebit_scale_cols(args.scale_layout, scale_cols));
    bool per_token = args.per_token_base != 0;
    bool global = args.format == MOEBIT_FORMAT_NVFP4 && !per_token;
    args.token_scale = per_token ? new_vector(MOEBIT_DTYPE_F32, rows) : ABSENT;
    args.global_scale_out = global ? new_vector(MOEBIT_DTYPE_F32, 1) : ABSENT;
    args.global_decode_scale_out = new_like(args.global_scale_out);
    return args;
}

moebit_quantize_args with_unit_scale(moebit_quantize_args args)
{
    const int recipe = moebit_numerics_in_force(args.numerics, "recipe");
    if (args.format == MOEBIT_FORMAT_NVFP4 && args.per_token_base == 0 &&
        !args.global_scale.dtype && !args.global_decode_scale.dtype &&
        recipe != MOEBIT_RECIPE_MODELOPT && recipe != MOEBIT_RECIPE_COMPRESSED_TENSORS)
        args.global_scale = scalar_of(1);
    return args;
}

moebit_quantize_args quantized(moebit_quantize_args args)
{
    args = with_quantize_outputs(args);
    assert_ok(moebit_quantize(context, &args));
    return args;
}

moebit_tensor swizzled(moebit_tensor linear, moebit_scale_layout layout)
{
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = layout;
    args.linear = linear;
    int64_t rows = linear.shape[linear.rank - 2], matrices = linear.rank == 3 ? linear.shape[0] : 1;
    args.swizzled = new_matrix(linear.dtype, matrices * moebit_scale_rows(layout, rows),
                               moebit_scale_cols(layout, cols_of(linear)));
    assert_ok(moebit_swizzle(context, &args));
    return args.swizzled;
}
