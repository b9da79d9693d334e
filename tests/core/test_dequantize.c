/* Dequantization of every code under every scale, and round trips through the quantizers. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <math.h>

static moebit_dequantize_args inverse_of(moebit_quantize_args quantize)
{
    moebit_dequantize_args args;
    moebit_dequantize_defaults(&args, sizeof args);
    args.format = quantize.format;
    args.scale_layout = quantize.scale_layout;
    args.block_rows = quantize.block_rows;
    args.data = quantize.data;
    args.scale = quantize.scale;
    args.token_scale = quantize.token_scale;
    args.global_scale = quantize.global_scale;
    args.y = new_matrix(MOEBIT_DTYPE_F32, rows_of(quantize.x), cols_of(quantize.x));
    return args;
}

static moebit_tensor dequantized(moebit_dequantize_args args)
{
    args.y = new_like(args.y);
    assert_ok(moebit_dequantize(context, &args));
    return args.y;
}

static float value_of(const moebit_dequantize_args *args, int64_t row, int64_t col)
{
    float value = oracle_element(args->format, args->data, row, col) *
                  oracle_block_scale(args->format, args->scale, row, col);
    if (args->format == MOEBIT_FORMAT_FP8_TENSOR)
        return value * get(args->scale, 0, 0);
    if (args->format == MOEBIT_FORMAT_FP8_TOKEN)
        return value * get(args->scale, row, 0);
    if (args->format == MOEBIT_FORMAT_FP8_BLOCK)
        return value * get(args->scale, row / args->block_rows, col / 128);
    if (args->global_scale.dtype)
        return value / get(args->global_scale, 0, 0);
    if (args->global_decode_scale.dtype)
        return value * get(args->global_decode_scale, 0, 0);
    return args->token_scale.dtype ? value * get(args->token_scale, 0, row) : value;
}

static void assert_decodes(moebit_dequantize_args args)
{
    for (int64_t row = 0; row < rows_of(args.y); row++)
        for (int64_t col = 0; col < cols_of(args.y); col++)
            set(args.y, row, col, value_of(&args, row, col));
    assert_same("y", dequantized(args), args.y);
}

/* Row r has the scale byte r, and all 256 data bytes. */
static moebit_dequantize_args all_codes(moebit_format format, int block_rows)
{
    int64_t cols = 256 * moebit_format_describe(format)->packing;
    moebit_quantize_args shapes =
        quantize_args_for(format, new_matrix(MOEBIT_DTYPE_F32, 256, cols), "");
    shapes.block_rows = block_rows;
    moebit_dequantize_args args = inverse_of(with_quantize_outputs(shapes));
    for (int64_t i = 0; i < 256 * 256; i++)
        set_code(args.data, 0, i, (uint64_t)i);
    for (int64_t i = 0; i < rows_of(args.scale) * cols_of(args.scale); i++)
        set(args.scale, 0, i,
            args.scale.dtype == MOEBIT_DTYPE_U8 ? floorf((float)i / (float)cols_of(args.scale))
                                                : random_normal());
    return args;
}

TEST(every_code_decodes_under_every_scale)
{
    const moebit_dtype outputs[] = {MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16};
    EACH_CHOICE (format, format) {
        if (IS_ONE_OF(format, MOEBIT_FORMAT_NONE, MOEBIT_FORMAT_FP32)) /* no codes, and too many */
            continue;
        for (int i = 0; i < COUNT(outputs); i++) {
            describe("%s, output %d", moebit_choice_name("format", (int)format), i);
            moebit_dequantize_args args = all_codes(format, 1);
            args.y.dtype = outputs[i];
            assert_decodes(args);
        }
    }
    assert_decodes(all_codes(MOEBIT_FORMAT_FP8_BLOCK, 128));
}

TEST(the_global_scale_divides_or_multiplies)
{
    moebit_dequantize_args args = all_codes(MOEBIT_FORMAT_NVFP4, 1);
    args.global_scale = scalar_of(2688 / 4.375f);
    assert_decodes(args);
    args.global_scale = ABSENT, args.global_decode_scale = scalar_of(4.375f / 2688);
    assert_decodes(args);
    args.global_decode_scale = ABSENT;
    args.token_scale = uniform(new_vector(MOEBIT_DTYPE_F32, 256), 0, 1);
    assert_decodes(args);
}

static double relative_error(moebit_tensor got, moebit_tensor want)
{
    double error = 0, size = 0;
    for (int64_t i = 0; i < rows_of(want) * cols_of(want); i++) {
        error += pow(get(got, 0, i) - get(want, 0, i), 2);
        size += pow(get(want, 0, i), 2);
    }
    return sqrt(error / size);
}

/* The errors on normal data are properties of the recipes, computed apart from this library. */
TEST(a_round_trip_has_the_known_error_in_every_layout)
{
    static const struct {
        moebit_format format;
        const char *numerics;
        float error;
    } trips[] = {
        {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer", 0.0951f},
        {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6", 0.0884f},
        {MOEBIT_FORMAT_MXFP4, "recipe=rceil", 0.1169f},
        {MOEBIT_FORMAT_MXFP4, "recipe=compressed_tensors", 0.1122f},
        {MOEBIT_FORMAT_MXFP8, "recipe=rceil", 0.0266f},
        {MOEBIT_FORMAT_FP8_BLOCK, "recipe=deepgemm", 0.0257f},
    };
    moebit_tensor x = new_matrix(MOEBIT_DTYPE_BF16, 33, 2048);
    for (int row = 0; row < 33; row++) /* power-of-two scales favour some deviations */
        normal(slice(x, row, 1), exp2f((float)-row / 33));
    for (int i = 0; i < COUNT(trips); i++) {
        moebit_quantize_args args = quantize_args_for(trips[i].format, x, trips[i].numerics);
        if (args.format == MOEBIT_FORMAT_NVFP4)
            args.global_scale = scalar_of(2688 / 4.375f);
        moebit_tensor y = dequantized(inverse_of(quantized(args)));
        assert_float_equal(relative_error(y, x), trips[i].error, 0.025 * trips[i].error);
        if (args.scale.dtype != MOEBIT_DTYPE_U8)
            continue;
        EACH_CHOICE (scale_layout, layout) {
            args.scale_layout = layout;
            assert_same("y", dequantized(inverse_of(quantized(args))), y);
        }
    }
}

TEST(a_second_round_trip_changes_nothing)
{
    const moebit_format formats[] = {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8,
                                     MOEBIT_FORMAT_BF16,  MOEBIT_FORMAT_FP16,  MOEBIT_FORMAT_E4M3,
                                     MOEBIT_FORMAT_E5M2,  MOEBIT_FORMAT_FP32};
    moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 16, 512), 8);
    for (int i = 0; i < COUNT(formats); i++) {
        describe("%s", moebit_choice_name("format", (int)formats[i]));
        moebit_quantize_args args = quantized(quantize_args_for(formats[i], x, ""));
        if (!args.scale.dtype)
            assert_same("data", args.data, converted(x, args.data.dtype));
        args.x = dequantized(inverse_of(args));
        assert_same("y", dequantized(inverse_of(quantized(args))), args.x);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_decodes_under_every_scale),
        cmocka_unit_test(the_global_scale_divides_or_multiplies),
        cmocka_unit_test(a_round_trip_has_the_known_error_in_every_layout),
        cmocka_unit_test(a_second_round_trip_changes_nothing),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
