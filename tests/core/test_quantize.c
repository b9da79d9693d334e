/* Every recipe against the oracle, their edge cases by hand, and dequantization. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <float.h>
#include <math.h>

typedef struct recipe {
    moebit_format format;
    const char *numerics;
    bool is_kernel; /* quantizers written in Python are defined for finite input only */
} recipe;

static const recipe recipes[] = {
    {MOEBIT_FORMAT_NVFP4, "", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=vllm", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=cutedsl", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=cutedsl_wire", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=deepgemm", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=megamoe", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=vllm_norm", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_norm", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=vllm_ref", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=modelopt", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=torchao", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=compressed_tensors", false},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6 error_metric=mse error_sum=halves", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6 error_domain=scaled", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_ieee_4over6 error_sum=halves", true},
    {MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_ieee_4over6 error_metric=mse scale_max=256", true},
    {MOEBIT_FORMAT_MXFP4, "", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=flashinfer", true},
    {MOEBIT_FORMAT_MXFP4, "recipe=ocp", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=ceil", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=even", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=compressed_tensors", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=modelopt", false},
    {MOEBIT_FORMAT_MXFP4, "recipe=deepgemm", false},
    {MOEBIT_FORMAT_MXFP8, "", false},
    {MOEBIT_FORMAT_MXFP8, "recipe=flashinfer", true},
    {MOEBIT_FORMAT_MXFP8, "recipe=ocp", false},
    {MOEBIT_FORMAT_MXFP8, "recipe=ceil", false},
    {MOEBIT_FORMAT_MXFP8, "recipe=even", false},
    {MOEBIT_FORMAT_MXFP8, "recipe=deepgemm", false},
    {MOEBIT_FORMAT_MXFP8, "recipe=compressed_tensors", false},
    {MOEBIT_FORMAT_FP8_TENSOR, "", true},
    {MOEBIT_FORMAT_FP8_TOKEN, "", true},
    {MOEBIT_FORMAT_FP8_TENSOR, "recipe=torchao", false},
    {MOEBIT_FORMAT_FP8_TOKEN, "recipe=torchao", false},
    {MOEBIT_FORMAT_FP8_BLOCK, "recipe=torchao", false},
    {MOEBIT_FORMAT_FP8_BLOCK, "", true},
    {MOEBIT_FORMAT_FP8_BLOCK, "scale_type=ue8m0", true},
    {MOEBIT_FORMAT_FP8_BLOCK, "recipe=deepgemm", false},
    {MOEBIT_FORMAT_FP8_BLOCK, "recipe=deepgemm scale_type=ue8m0", false},
    {MOEBIT_FORMAT_FP8_BLOCK, "recipe=flashinfer", false},
    {MOEBIT_FORMAT_FP8_BLOCK, "recipe=trtllm", true},
};

static const moebit_dtype input_types[] = {MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16, MOEBIT_DTYPE_F32};

static void assert_same_outputs(moebit_quantize_args got, moebit_quantize_args want)
{
    assert_same("token_scale", got.token_scale, want.token_scale);
    assert_same("global_scale_out", got.global_scale_out, want.global_scale_out);
    assert_same("global_decode_scale_out", got.global_decode_scale_out,
                want.global_decode_scale_out);
    assert_same("scale", got.scale, want.scale);
    assert_same("data", got.data, want.data);
}

static void assert_matches_oracle(moebit_quantize_args args)
{
    args = with_quantize_outputs(with_unit_scale(args));
    oracle_quantize(&args);
    assert_same_outputs(quantized(args), args);
}

static void for_each_input(const recipe *r, void (*check)(moebit_quantize_args))
{
    for (sample_kind kind = 0; kind < (r->is_kernel ? SAMPLE_KINDS : SAMPLE_NONFINITE); kind++) {
        for (int t = 0; t < COUNT(input_types); t++) {
            describe("%s %s, kind %d, %s", moebit_choice_name("format", (int)r->format),
                     r->numerics, kind, moebit_choice_name("dtype", (int)input_types[t]));
            moebit_tensor x = sample(new_matrix(input_types[t], 25, 256), kind);
            check(quantize_args_for(r->format, x, r->numerics));
        }
    }
}

TEST(every_recipe_matches_the_oracle)
{
    for (int i = 0; i < COUNT(recipes); i++)
        for_each_input(&recipes[i], assert_matches_oracle);
}

/* 2688 over a short number puts elements on ties. */
static void check_static_scales(moebit_quantize_args args)
{
    const float scales[] = {2688 / 12.0f, 2688 / 4.375f, 0.37f, 0x1p100f, 0x1p-100f};
    for (int i = 0; i < COUNT(scales); i++) {
        moebit_quantize_args scaled = args;
        if (args.format == MOEBIT_FORMAT_NVFP4 && i != 1)
            scaled.global_scale = scalar_of(scales[i]);
        else
            scaled.global_decode_scale = scalar_of(1 / scales[i]);
        assert_matches_oracle(scaled);
    }
}

TEST(a_static_scale_may_come_in_either_direction)
{
    for (int i = 0; i < COUNT(recipes); i++)
        if (recipes[i].format == MOEBIT_FORMAT_NVFP4 ||
            recipes[i].format == MOEBIT_FORMAT_FP8_TENSOR)
            for_each_input(&recipes[i], check_static_scales);
}

TEST(the_default_scale_loses_no_values)
{
    const float sizes[] = {1e-6f, 0.002f, 1, 1e5f};
    for (int i = 0; i < 2 * COUNT(sizes); i++) {
        const float size = sizes[i / 2];
        describe("deviation %g", size);
        const moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 5, 64), size);
        float amax = 0;
        for (int64_t at = 0; at < 5 * 64; at++)
            amax = fmaxf(amax, fabsf(get(x, at / 64, at % 64)));
        moebit_quantize_args args = quantize_args_for(MOEBIT_FORMAT_NVFP4, x, ""), fitted = args;
        args.scale_layout = fitted.scale_layout =
            i % 2 ? MOEBIT_SCALE_LAYOUT_128X4 : MOEBIT_SCALE_LAYOUT_LINEAR;
        fitted.global_scale = scalar_of(size == 1 ? 1 : 2688 / amax);
        assert_same_outputs(quantized(args), quantized(fitted));

        /* A caller who would not learn the scale is refused. */
        args = with_quantize_outputs(args);
        args.global_scale_out = args.global_decode_scale_out = ABSENT;
        if (size == 1) {
            assert_ok(moebit_quantize(context, &args));
            assert_same("data", args.data, quantized(fitted).data);
        } else {
            assert_invalid(moebit_quantize(context, &args), size < 1 ? "too small" : "too large");
            assert_untouched("data", args.data);
        }
    }
}

TEST(a_scale_must_be_positive)
{
    const float scales[] = {0, -0.0f, -3, NAN};
    const moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 1, 16), 1);
    for (int i = 0; i < 4 * COUNT(scales); i++) {
        moebit_quantize_args args =
            quantize_args_for(i & 1 ? MOEBIT_FORMAT_NVFP4 : MOEBIT_FORMAT_FP8_TENSOR, x, "");
        *(i & 2 ? &args.global_scale : &args.global_decode_scale) = scalar_of(scales[i / 4]);
        assert_invalid(moebit_quantize(context, &args), "must be positive");
    }
    moebit_quantize_args args = quantize_args_for(MOEBIT_FORMAT_NVFP4, x, "");
    args.per_token_base = -1;
    args = with_quantize_outputs(args);
    assert_invalid(moebit_quantize(context, &args), "per_token_base");
    args = quantize_args_for(MOEBIT_FORMAT_FP8_TOKEN, x, "");
    args.amax_limit = 0;
    assert_invalid(moebit_quantize(context, &args), "amax_limit");
}

TEST(kernels_take_any_global_scale)
{
    const float scales[] = {0x1p-130f, 0x1p127f, FLT_MAX, INFINITY};
    const char *const kernels[] = {"recipe=flashinfer", "recipe=flashinfer_ieee", "recipe=vllm"};
    moebit_tensor x = sample(new_matrix(MOEBIT_DTYPE_BF16, 16, 64), SAMPLE_EXTREME);
    for (int i = 0; i < COUNT(scales) * COUNT(kernels); i++) {
        describe("%s, G = %g", kernels[i % 3], scales[i / 3]);
        moebit_quantize_args args = quantize_args_for(MOEBIT_FORMAT_NVFP4, x, kernels[i % 3]);
        args.global_scale = scalar_of(scales[i / 3]);
        assert_matches_oracle(args);
    }
}

static void check_per_token(moebit_quantize_args args)
{
    args.per_token_base = args.numerics->scale_max ? 1.0f / 1536 : 1.0f / 2688;
    assert_matches_oracle(args);
}

TEST(per_token_scales_match_the_oracle)
{
    for (int i = 0; i < COUNT(recipes); i++)
        if (recipes[i].format == MOEBIT_FORMAT_NVFP4 &&
            (!numerics_of(recipes[i].numerics)->recipe ||
             is_flashinfer_recipe(numerics_of(recipes[i].numerics)->recipe)))
            for_each_input(&recipes[i], check_per_token);
}

TEST(ragged_edges_and_limits_match_the_oracle)
{
    moebit_tensor x = sample(new_matrix(MOEBIT_DTYPE_BF16, 130, 141), SAMPLE_SPREAD);
    moebit_quantize_args args = quantize_args_for(MOEBIT_FORMAT_FP8_BLOCK, x, "recipe=deepgemm");
    assert_matches_oracle(args);
    args.block_rows = 128;
    assert_matches_oracle(args);

    args = quantize_args_for(MOEBIT_FORMAT_MXFP8, x, "recipe=flashinfer");
    args.alignment = 128;
    assert_matches_oracle(args);

    args = quantize_args_for(MOEBIT_FORMAT_FP8_TOKEN, x, "");
    args.amax_limit = 1.5f;
    assert_matches_oracle(args);
}

/* The first two elements are given and the rest are +0. */
static void assert_block(moebit_format format, const char *numerics, float first, float second,
                         uint32_t scale, uint32_t first_code, uint32_t second_code)
{
    describe("%s %s on %g, %g", moebit_choice_name("format", (int)format), numerics, first, second);
    moebit_tensor x = matrix_of(MOEBIT_DTYPE_BF16, 1, 32, (const float[32]){first, second});
    moebit_quantize_args args = quantize_args_for(format, x, numerics);
    if (format == MOEBIT_FORMAT_NVFP4)
        args.global_scale = scalar_of(1);
    args = quantized(args);
    assert_int_equal(get_code(args.scale, 0, 0), scale);
    bool packed = args.data.dtype == MOEBIT_DTYPE_U8;
    assert_int_equal(packed ? get_nibble(args.data, 0, 0) : get_code(args.data, 0, 0), first_code);
    assert_int_equal(packed ? get_nibble(args.data, 0, 1) : get_code(args.data, 0, 1), second_code);
}

TEST(edge_cases_have_the_documented_bytes)
{
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer", -1e-4f, 0, 0, 15, 7);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=vllm", -1e-4f, 0, 0, 8, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=cutedsl", -1e-4f, 0, 0, 15, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer", -6, NAN, 0x38, 15, 7);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer", 6, -0.0f, 0x38, 7, 8);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=vllm_norm", 6, -0.0f, 0x38, 7, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=modelopt", 0, 0, 0x38, 0, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=compressed_tensors", 0, 0, 0x20, 0, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6", -0.0f, 0, 0, 0, 0);
    assert_block(MOEBIT_FORMAT_NVFP4, "recipe=flashinfer_4over6", 6, 4.5f, 0x3c, 6, 5);
    assert_block(MOEBIT_FORMAT_MXFP4, "recipe=modelopt", 6, 0, 127, 7, 8);
    assert_block(MOEBIT_FORMAT_MXFP4, "recipe=deepgemm", 0, 0, 112, 0, 0);
    assert_block(MOEBIT_FORMAT_MXFP4, "recipe=deepgemm", 6, 3.5f, 127, 7, 5);
    assert_block(MOEBIT_FORMAT_MXFP4, "recipe=ocp", 7.5f, 3.5f, 127, 7, 6);
    assert_block(MOEBIT_FORMAT_MXFP8, "recipe=flashinfer", INFINITY, -1, 254, 0x7e, 0x80);
}

TEST(rceil_and_ocp_mark_a_block_that_is_not_finite)
{
    for (int i = 0; i < 8; i++) {
        const float values[64] = {1, i & 1 ? NAN : -INFINITY, [32] = 1};
        moebit_tensor x = matrix_of(MOEBIT_DTYPE_BF16, 1, 64, values);
        moebit_format format = i & 2 ? MOEBIT_FORMAT_MXFP4 : MOEBIT_FORMAT_MXFP8;
        moebit_quantize_args args =
            quantized(quantize_args_for(format, x, i & 4 ? "recipe=ocp" : "recipe=rceil"));
        assert_int_equal(get_code(args.scale, 0, 0), 255);
        assert_int_equal(get_code(args.scale, 0, 1), i & 2 ? 125 : 119);
    }
}

TEST(int4_matches_the_oracle_in_both_recipes)
{
    static const moebit_dtype types[] = {MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16};
    EACH_CHOICE (format, format)
        for (int i = 0; is_int4(format) && i < 6 * SAMPLE_KINDS; i++) {
            const char *named = i % 2 ? "recipe=flashinfer" : "recipe=compressed_tensors";
            describe("%s, %s, %d", moebit_choice_name("format", (int)format), named, i);
            moebit_tensor x = sample(new_matrix(types[i % 3], 3, 256), (sample_kind)(i / 6));
            moebit_quantize_args want = with_quantize_outputs(quantize_args_for(format, x, named));
            oracle_quantize(&want);
            assert_same_outputs(quantized(quantize_args_for(format, x, named)), want);
        }
}

TEST(presets_choose_the_documented_recipes)
{
    moebit_tensor x = sample(new_matrix(MOEBIT_DTYPE_BF16, 16, 256), SAMPLE_NONFINITE);
    EACH_CHOICE (format, format) {
        if (format == MOEBIT_FORMAT_NONE || !moebit_format_describe(format)->scale_dtype)
            continue;
        const char *named = IS_ONE_OF(format, MICROSCALED_FORMATS) ? "recipe=flashinfer"
                            : is_int4(format)                      ? "recipe=compressed_tensors"
                                                                   : "recipe=vllm";
        moebit_quantize_args want = quantized(quantize_args_for(format, x, named));
        assert_same_outputs(quantized(quantize_args_for(format, x, "hopper")), want);
        assert_same_outputs(quantized(quantize_args_for(format, x, "blackwell")), want);
    }
}

TEST(strides_and_scale_layouts_change_no_value)
{
    const int64_t row_counts[] = {0, 1, 127, 129};
    for (int i = 0; i < 12; i++) {
        moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_BF16, row_counts[i % 4], 96), 1);
        moebit_quantize_args plain =
            quantized(quantize_args_for(NTH_OF(i / 4, SCALED_FORMATS), x, ""));
        EACH_CHOICE (scale_layout, layout) {
            moebit_quantize_args args = plain;
            args.scale_layout = layout;
            args = with_quantize_outputs(args);
            args.x = strided(x), args.data = strided(args.data);
            args.scale = layout ? args.scale : strided(args.scale);
            assert_ok(moebit_quantize(context, &args));
            assert_same("data", args.data, plain.data);
            assert_same("scale", args.scale, swizzled(plain.scale, args.scale_layout));
        }
    }
}

/* Each tie under each scale, and its neighbours in fp32. */
TEST(megamoe_rounds_the_exact_quotient_and_gives_zero_no_sign)
{
    const float ties[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5};
    moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 0x7E * 7, 16);
    fill(x, 0);
    for (int row = 0; row < rows_of(x); row++) {
        float scale = decode(&E4M3, (uint32_t)(row / 7 + 1)), tie = ties[row % 7] * scale;
        const float values[] = {nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)};
        for (int i = 0; i < 6; i++)
            set(x, row, i, i < 3 ? values[i] : -values[i - 3]);
        set(x, row, 15, 6 * scale);
    }
    moebit_quantize_args got =
        quantized(quantize_args_for(MOEBIT_FORMAT_NVFP4, x, "deepgemm_nvfp4"));
    for (int row = 0; row < rows_of(x); row++) {
        uint32_t below = (uint32_t)row % 7, codes[] = {below, below + below % 2, below + 1};
        assert_int_equal(get_code(got.scale, row, 0), row / 7 + 1);
        for (int i = 0; i < 6; i++)
            assert_int_equal(get_nibble(got.data, row, i),
                             codes[i % 3] | (i >= 3 && codes[i % 3] ? 8 : 0));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_recipe_matches_the_oracle),
        cmocka_unit_test(a_static_scale_may_come_in_either_direction),
        cmocka_unit_test(the_default_scale_loses_no_values),
        cmocka_unit_test(a_scale_must_be_positive),
        cmocka_unit_test(kernels_take_any_global_scale),
        cmocka_unit_test(per_token_scales_match_the_oracle),
        cmocka_unit_test(megamoe_rounds_the_exact_quotient_and_gives_zero_no_sign),
        cmocka_unit_test(ragged_edges_and_limits_match_the_oracle),
        cmocka_unit_test(edge_cases_have_the_documented_bytes),
        cmocka_unit_test(rceil_and_ocp_mark_a_block_that_is_not_finite),
        cmocka_unit_test(int4_matches_the_oracle_in_both_recipes),
        cmocka_unit_test(presets_choose_the_documented_recipes),
        cmocka_unit_test(strides_and_scale_layouts_change_no_value),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
