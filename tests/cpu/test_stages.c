/* The vectorised stages, on rows that end inside a vector and rows that several threads share. */
#include "tests/cpu/variants.h"

#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <stdio.h>

#define LONG_ROW (16384 + 160)

static const moebit_dtype float_types[] = {MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F32, MOEBIT_DTYPE_F16};

static moebit_status call_evaluate(moebit_context *backend, const void *arguments)
{
    return moebit_evaluate(backend, arguments);
}

static moebit_status call_quantize(moebit_context *backend, const void *arguments)
{
    return moebit_quantize(backend, arguments);
}

static moebit_status call_dequantize(moebit_context *backend, const void *arguments)
{
    return moebit_dequantize(backend, arguments);
}

static moebit_status call_norm(moebit_context *backend, const void *arguments)
{
    return moebit_norm(backend, arguments);
}

static moebit_status call_finalize(moebit_context *backend, const void *arguments)
{
    return moebit_finalize(backend, arguments);
}

static moebit_status call_route(moebit_context *backend, const void *arguments)
{
    return moebit_route(backend, arguments);
}

static moebit_tensor input(moebit_dtype dtype, int64_t rows, int64_t cols, int kind)
{
    return fenced(sample(new_matrix(dtype, rows, cols), (sample_kind)kind));
}

/* Every sign, exponent and leading fraction, with low bits at and beside each kind of tie. */
TEST(functions_over_all_exponents)
{
    static const uint32_t low_bits[] = {0, 1, 0x1000, 0x8000, 0xFFFF};
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.x = new_matrix(MOEBIT_DTYPE_F32, COUNT(low_bits) + 2, 65536 + 3);
    for (int row = 0; row < rows_of(args.x); row++)
        for (uint32_t col = 0; col < cols_of(args.x); col++)
            set_code(args.x, row, col,
                     col << 16 | (row < COUNT(low_bits) ? low_bits[row] : random_bits() >> 16));
    args.x = fenced(args.x);
    args.y = new_like(args.x);
    for (int function = 0; moebit_choices("function")[function]; function++) {
        describe("%s", moebit_choice_name("function", function));
        args.function = (moebit_function)function;
        assert_all_agree(call_evaluate, &args, (moebit_tensor *[]){&args.y, NULL});
    }
}

static void assert_quantizers_agree(moebit_quantize_args args)
{
    args = with_quantize_outputs(args);
    assert_all_agree(call_quantize, &args,
                     (moebit_tensor *[]){&args.data, &args.scale, &args.token_scale,
                                         &args.global_scale_out, NULL});
}

static void try_recipe(moebit_format format, const char *numerics)
{
    static const float global_scales[] = {1,         37.5f,    0x1p-39f, 0x1p39f,
                                          0x1p-120f, 0x1p120f, 0x1p127f};
    for (int round = 0; round < 3 * SAMPLE_KINDS; round++) {
        describe("format %d, %s, round %d", format, numerics, round);
        int64_t cols = round == 0 ? LONG_ROW : 32 * (int64_t)random_between(1, 20);
        if (is_int4(format))
            cols += -cols & (moebit_format_describe(format)->block - 1);
        const moebit_tensor x = input(float_types[round % 3], round ? 5 : 2, cols, round / 3);
        moebit_quantize_args args = quantize_args_for(format, x, numerics);
        assert_quantizers_agree(args);
        if (format != MOEBIT_FORMAT_NVFP4)
            continue;
        assert_quantizers_agree(with_unit_scale(args));
        args.scale_layout = RANDOM_OF(MOEBIT_SCALE_LAYOUT_LINEAR, MOEBIT_SCALE_LAYOUT_128X4,
                                      MOEBIT_SCALE_LAYOUT_8X4);
        args.global_scale = scalar_of(global_scales[random_between(0, COUNT(global_scales) - 1)]);
        assert_quantizers_agree(args);
        args.global_scale = ABSENT;
        args.per_token_base = 1.0f / 2688;
        assert_quantizers_agree(args);
    }
}

TEST(every_recipe)
{
    EACH_CHOICE (format, format) {
        if (format == MOEBIT_FORMAT_NONE || !moebit_format_describe(format)->scale_dtype)
            continue;
        for (int recipe = 1; moebit_choices("recipe")[recipe]; recipe++) {
            char numerics[64];
            snprintf(numerics, sizeof numerics, "recipe=%s", moebit_choice_name("recipe", recipe));
            if (moebit_recipe_applies((moebit_recipe)recipe, format))
                try_recipe(format, numerics);
        }
    }
    try_recipe(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6 error_metric=mse error_sum=halves");
    try_recipe(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_ieee_4over6 error_domain=scaled");
    try_recipe(MOEBIT_FORMAT_NVFP4,
               "recipe=flashinfer_4over6 error_metric=mse error_domain=scaled");
}

TEST(quantizers_stop_at_the_end_of_a_row)
{
    EACH_CHOICE (format, format) {
        if (format == MOEBIT_FORMAT_NONE || moebit_format_describe(format)->packing != 1)
            continue;
        for (int64_t cols = 1; cols < 600; cols += 47) {
            describe("format %d, %d columns", format, (int)cols);
            moebit_quantize_args args = quantize_args_for(
                format, input(float_types[cols % 3], 2, cols, SAMPLE_SPREAD), "exact");
            args = with_quantize_outputs(args);
            assert_all_agree(call_quantize, &args,
                             (moebit_tensor *[]){&args.data, &args.scale, NULL});
        }
    }
}

static moebit_tensor any_codes(moebit_tensor tensor)
{
    if (!tensor.data)
        return tensor;
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        set_code(tensor, 0, i, random_bits());
    return fenced(tensor);
}

TEST(any_codes_and_scales_decode)
{
    EACH_CHOICE (format, format) {
        const moebit_format_traits *traits = moebit_format_describe(format);
        for (int round = 0; round < 12 && format != MOEBIT_FORMAT_NONE; round++) {
            describe("format %d, round %d", format, round);
            int64_t cols = round == 0 ? LONG_ROW : 47 * round;
            cols += traits->block && format != MOEBIT_FORMAT_FP8_BLOCK ? -cols & (traits->block - 1)
                                                                       : 0;
            const moebit_quantize_args shapes = with_quantize_outputs(
                quantize_args_for(format, new_matrix(MOEBIT_DTYPE_F32, 3, cols), "exact"));
            moebit_dequantize_args args;
            moebit_dequantize_defaults(&args, sizeof args);
            args.format = format;
            args.data = any_codes(shapes.data);
            args.scale = any_codes(shapes.scale);
            if (format == MOEBIT_FORMAT_NVFP4)
                *(round % 2 ? &args.global_scale : &args.global_decode_scale) = scalar_of(37.3f);
            args.y = new_matrix(float_types[round % 3], 3, cols);
            assert_all_agree(call_dequantize, &args, (moebit_tensor *[]){&args.y, NULL});
        }
    }
}

TEST(every_norm_tree)
{
    static const int64_t widths[] = {1, 37, 520, 2880, LONG_ROW};
    for (int tree = 1; moebit_choices("norm_tree")[tree]; tree++) {
        for (int round = 0; round < 4 * COUNT(widths); round++) {
            describe("tree %d, round %d", tree, round);
            const moebit_dtype dtype = float_types[round % 3];
            const int64_t cols = widths[round % COUNT(widths)];
            const int kind = random_between(0, SAMPLE_KINDS - 1);
            moebit_numerics *numerics = numerics_of(round % 2 ? "subnormals=flush" : "hopper");
            numerics->norm_tree = (moebit_norm_tree)tree;
            moebit_norm_args args;
            moebit_norm_defaults(&args, sizeof args);
            args.numerics = numerics;
            args.variant = round % 4 ? MOEBIT_NORM_SINGLE_ROUNDING : MOEBIT_NORM_ROUND_THEN_WEIGHT;
            args.weight_before_norm = round % 4 == 1;
            args.x = input(dtype, 3, cols, kind);
            args.weight = fenced(normal(new_vector(dtype, cols), 1));
            args.residual = input(dtype, 3, cols, kind);
            args.y = new_like(args.x), args.residual_out = new_like(args.x);
            assert_all_agree(call_norm, &args,
                             (moebit_tensor *[]){&args.y, &args.residual_out, NULL});
        }
    }
}

TEST(every_finalize_variant)
{
    static const char *const options[] = {"exact", "subnormals=flush rank_sum=two_lanes",
                                          "rank_sum=switch atomic_order=slot_reversed"};
    static const int64_t widths[] = {5, 2048 + 9, LONG_ROW};
    EACH_CHOICE (finalize_variant, variant) {
        const bool has_ranks = finalizes_over_ranks(variant);
        for (int round = 0; round < 9; round++) {
            describe("variant %d, round %d", variant, round);
            const int64_t cols = widths[round / 3], ranks = has_ranks ? 3 : 1;
            const moebit_dtype dtype = float_types[random_between(0, 2)];
            const int kind = random_between(0, SAMPLE_KINDS - 1);
            moebit_finalize_args args;
            moebit_finalize_defaults(&args, sizeof args);
            args.numerics = numerics_of(options[round % 3]);
            args.variant = (moebit_finalize_variant)variant;
            args.rows = fenced(sample(new_stack(dtype, ranks, 4, cols), (sample_kind)kind));
            args.row_map = uniform(new_stack(MOEBIT_DTYPE_I32, ranks, 2, 4), -1.5f, 4.5f);
            args.weights = input(MOEBIT_DTYPE_F32, 2, 4, SAMPLE_SPREAD);
            args.residual = input(dtype, 2, cols, kind);
            args.y = new_like(args.residual), args.residual_out = new_like(args.residual);
            assert_all_agree(call_finalize, &args,
                             (moebit_tensor *[]){&args.y, &args.residual_out, NULL});
        }
    }
}

TEST(tokens_that_several_threads_route)
{
    moebit_route_args args;
    moebit_route_defaults(&args, sizeof args);
    args.top_k = 4;
    args.logits = fenced(normal(new_matrix(MOEBIT_DTYPE_F32, 50, 32), 1));
    args.topk_ids = new_matrix(MOEBIT_DTYPE_I32, 50, 4);
    args.topk_weights = new_matrix(MOEBIT_DTYPE_F32, 50, 4);
    assert_all_agree(call_route, &args,
                     (moebit_tensor *[]){&args.topk_ids, &args.topk_weights, NULL});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_that_several_threads_route),
        cmocka_unit_test(functions_over_all_exponents),
        cmocka_unit_test(every_recipe),
        cmocka_unit_test(quantizers_stop_at_the_end_of_a_row),
        cmocka_unit_test(any_codes_and_scales_decode),
        cmocka_unit_test(every_norm_tree),
        cmocka_unit_test(every_finalize_variant),
    };
    return RUN_AGAINST_REF(tests);
}
