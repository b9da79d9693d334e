/* RMSNorm: variants, summation trees and fused quantizers against the oracle. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <math.h>

static moebit_norm_args norm_for(moebit_tensor x, const char *numerics)
{
    moebit_norm_args args;
    moebit_norm_defaults(&args, sizeof args);
    args.numerics = numerics_of(numerics);
    args.x = x;
    args.y = new_like(x);
    return args;
}

static moebit_norm_args normed(moebit_norm_args args)
{
    args.y = new_like(args.y);
    args.y_scale = new_like(args.y_scale);
    args.residual_out = new_like(args.residual_out);
    assert_ok(moebit_norm(context, &args));
    return args;
}

static void assert_matches_oracle(moebit_norm_args args)
{
    oracle_norm(&args);
    moebit_norm_args got = normed(args);
    assert_same("residual_out", got.residual_out, args.residual_out);
    assert_same("y", got.y, args.y);
}

static void add_random_options(moebit_norm_args *args)
{
    if (random_between(0, 3))
        args->weight = normal(new_vector(args->x.dtype, cols_of(args->x)), 1);
    if (random_between(0, 1)) {
        args->residual = normal(new_like(args->x), 1);
        args->residual_out = new_like(args->x);
        args->residual_rounding = RANDOM_OF(MOEBIT_ORDER_BEFORE, MOEBIT_ORDER_AFTER);
    }
    if (args->variant == MOEBIT_NORM_SINGLE_ROUNDING) {
        args->gain_center = random_between(0, 1) ? 1.0f / 3 : 0;
        args->weight_before_norm = !args->format && random_between(0, 1);
    }
}

TEST(every_variant_matches_the_oracle)
{
    for (int i = 0; i < 180; i++) {
        describe("draw %d", i);
        moebit_dtype dtype = RANDOM_OF(MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16);
        moebit_tensor x =
            sample(new_matrix(dtype, 4, random_between(1, 300)), (sample_kind)(i % SAMPLE_KINDS));
        moebit_norm_args args = norm_for(x, i % 2 ? "rsqrt=approx" : "");
        args.variant = (moebit_norm_variant)(1 + i % (choice_count("norm_variant") - 1));
        args.eps = i % 4 ? 1e-5f : 0;
        add_random_options(&args);
        assert_matches_oracle(args);
    }
}

/* In fp32, since a tree moves too few 16-bit results. */
TEST(each_tree_adds_in_its_own_order)
{
    const int widths[] = {7, 64, 66, 128, 132, 2880, 3072, 3080, 6144, 7168, 16384, 16392};
    for (int w = 0; w < COUNT(widths); w++) {
        moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 6, widths[w]), 1);
        EACH_CHOICE (norm_tree, tree) {
            describe("%s, H = %d", moebit_choice_name("norm_tree", (int)tree), widths[w]);
            moebit_norm_args args = norm_for(x, "");
            moebit_numerics *numerics = new_numerics(MOEBIT_PRESET_EXACT);
            numerics->norm_tree = tree;
            args.numerics = numerics;
            assert_matches_oracle(args);
        }
    }
}

static void assert_row(const char *numerics, float eps, const float *x, const float *y)
{
    moebit_norm_args args = norm_for(matrix_of(MOEBIT_DTYPE_BF16, 1, 4, x), numerics);
    args.eps = eps;
    assert_same("y", normed(args).y, matrix_of(MOEBIT_DTYPE_BF16, 1, 4, y));
}

TEST(edge_rows_follow_from_the_formula)
{
    assert_row("", 0, VALUES(4, 0, -0.0f, 0), VALUES(2, 0, -0.0f, 0));
    assert_row("", 1e-6f, VALUES(0, 0, 0, 0), VALUES(0, 0, 0, 0));
    assert_row("", 0, VALUES(0, 0, 0, 0), VALUES(NAN, NAN, NAN, NAN));
    assert_row("", 1e-6f, VALUES(1, NAN, 2, 3), VALUES(NAN, NAN, NAN, NAN));
    assert_row("", 1e-6f, VALUES(1, INFINITY, -2, 3), VALUES(0, NAN, -0.0f, 0));
    assert_row("", 1e-6f, VALUES(2e19f, 1, 1, 1), VALUES(0, 0, 0, 0));
    assert_row("", 0, VALUES(2, 0x1p-130f, 0, 0), VALUES(2, 0x1p-130f, 0, 0));
    assert_row("subnormals=flush", 0, VALUES(2, -0x1p-130f, 0, 0), VALUES(2, -0.0f, 0, 0));
}

static void check_fused(moebit_norm_variant variant, moebit_format format, const char *recipe)
{
    describe("variant %d, %s", variant, moebit_choice_name("format", (int)format));
    moebit_norm_args args =
        norm_for(sample(new_matrix(MOEBIT_DTYPE_BF16, 9, 96), SAMPLE_SPREAD), "");
    args.variant = variant, args.format = format;
    add_random_options(&args);
    if (variant == MOEBIT_NORM_WEIGHT_FIRST)
        args.y = new_matrix(MOEBIT_DTYPE_F32, 9, 96);
    oracle_norm(&args);
    moebit_quantize_args want = quantize_args_for(format, args.y, recipe);
    if (format == MOEBIT_FORMAT_NVFP4)
        args.global_scale = want.global_scale = scalar_of(2688 / 4.375f);
    oracle_quantize(&want);

    args.scale_layout = RANDOM_CHOICE(scale_layout);
    args.y = want.data, args.y_scale = swizzled(want.scale, args.scale_layout);
    moebit_norm_args got = normed(args);
    assert_same("y_scale", got.y_scale, args.y_scale);
    assert_same("y", got.y, args.y);
    assert_same("residual_out", got.residual_out, args.residual_out);
}

TEST(a_fused_quantizer_reads_the_value_that_its_kernel_reads)
{
    for (int i = 0; i < 8; i++) {
        check_fused(MOEBIT_NORM_SINGLE_ROUNDING, MOEBIT_FORMAT_NVFP4, "recipe=vllm_norm");
        check_fused(MOEBIT_NORM_WEIGHT_FIRST, MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_norm");
        check_fused(MOEBIT_NORM_WEIGHT_FIRST, MOEBIT_FORMAT_MXFP4, "recipe=flashinfer_norm");
        check_fused(MOEBIT_NORM_SINGLE_ROUNDING, MOEBIT_FORMAT_MXFP8, "");
    }
}

TEST(the_mean_may_be_a_product)
{
    moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 40, 7168), 1);
    assert_matches_oracle(norm_for(x, "norm_tree=block256 norm_mean=multiply"));
    assert_matches_oracle(norm_for(x, "norm_tree=expert_norm norm_mean=divide"));

    /* An ulp of the mean shows in a quantized row only where the scale is on a tie. */
    bool differs = false;
    for (int64_t row = 0; row < rows_of(x); row++) {
        moebit_norm_args args = norm_for(slice(x, row, 1), "cutedsl norm_mean=multiply");
        moebit_tensor y = normed(args).y;
        float amax = 0;
        for (int i = 0; i < 16; i++)
            amax = fmaxf(amax, fabsf(get(y, 0, i)));
        args.format = MOEBIT_FORMAT_NVFP4, args.global_scale = scalar_of(6 * 1.0625f / amax);
        args.y = new_matrix(MOEBIT_DTYPE_U8, 1, 7168 / 2),
        args.y_scale = new_matrix(MOEBIT_DTYPE_U8, 1, 7168 / 16);
        moebit_tensor want = normed(args).y_scale;
        args.numerics = numerics_of("cutedsl");
        assert_same("y_scale", normed(args).y_scale, want);
        args.numerics = numerics_of("cutedsl norm_mean=divide");
        differs |= !same_bits(normed(args).y_scale, want);
    }
    assert_true(differs);
}

TEST(column_shards_are_the_rows_that_they_were_cut_from)
{
    for (int shards = 2; shards <= 6; shards++) {
        const int width = 7 * shards;
        moebit_norm_args args =
            norm_for(normal(new_matrix(MOEBIT_DTYPE_BF16, 5, width * shards), 1), "");
        add_random_options(&args);
        moebit_norm_args want = normed(args);
        args.column_shards = shards, args.x = new_matrix(MOEBIT_DTYPE_BF16, 5 * shards, width);
        for (int i = 0; i < 5 * width * shards; i++) {
            int token = i / (width * shards), col = i % (width * shards);
            set(args.x, col / width * 5 + token, col % width, get(want.x, token, col));
        }
        assert_same("y", normed(args).y, want.y);
        args.column_shards = 7;
        assert_invalid(moebit_norm(context, &args), "multiple of 7");
    }
}

TEST(outputs_may_be_the_inputs)
{
    moebit_norm_args args = norm_for(normal(new_matrix(MOEBIT_DTYPE_BF16, 5, 777), 1), "hopper");
    args.residual = args.residual_out = normal(new_like(args.x), 1);
    moebit_norm_args want = normed(args);
    args.y = args.x = strided(args.x);
    args.residual_out = args.residual = strided(args.residual);
    assert_ok(moebit_norm(context, &args));
    assert_same("y", args.y, want.y);
    assert_same("residual_out", args.residual_out, want.residual_out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_variant_matches_the_oracle),
        cmocka_unit_test(each_tree_adds_in_its_own_order),
        cmocka_unit_test(edge_rows_follow_from_the_formula),
        cmocka_unit_test(a_fused_quantizer_reads_the_value_that_its_kernel_reads),
        cmocka_unit_test(the_mean_may_be_a_product),
        cmocka_unit_test(column_shards_are_the_rows_that_they_were_cut_from),
        cmocka_unit_test(outputs_may_be_the_inputs),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
