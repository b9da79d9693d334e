/* Input scales under both recipes, and the scales of the FP8 formats in all their forms. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

TEST(input_scales_of_experts_give_way_to_the_widest)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), want = run_layer(l, "");
    l.weights.w13_input_scale = matrix_of(
        MOEBIT_DTYPE_F32, 4, 2, VALUES(0, 0, 0.01f, 0.002f, 0.004f, 0.011f, 0.001f, 0.001f));
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0, 0.07f, 0.01f, 0.03f));
    assert_same_layer(run_layer(l, ""), want);

    l.weights.scale_terms = want.weights.scale_terms = MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    l.weights.w13_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(300, 90, 200, 100));
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(30, 40, 50, 11));
    want.weights.w13_input_scale = scalar_of(90), want.weights.w2_input_scale = scalar_of(11);
    assert_same_layer(run_layer(l, ""), run_layer(want, ""));
}

TEST(the_widest_may_be_an_expert_that_is_not_kept)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU);
    l.weights.keep = (const int32_t[]){0, 2}, l.weights.keep_count = 2;
    layer want = run_layer(l, "");
    l.weights.w13_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.002f, 0, 0.001f, 0.011f));
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.01f, 0.07f, 0.01f, 0.03f));
    assert_false(same_bits(run_layer(l, "").moe.y, want.moe.y));
    l.weights.input_scales_of_all = true;
    assert_same_layer(run_layer(l, ""), want);
}

TEST(one_copy_of_the_weights_serves_both_recipes)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), widest = l;
    l.weights.w13_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.002f, 0, 0.001f, 0.011f));
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.01f, 0.07f, 0.02f, 0.03f));
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    for (int i = 0; i < 4; i++) {
        const char *numerics = i % 2 ? "input_scales=per_expert" : "";
        layer got = with_layer_outputs(l, numerics),
              want = with_layer_outputs(i % 2 ? l : widest, numerics);
        got.moe.weights = weights;
        assert_ok(moebit_moe(context, &got.moe));
        oracle_moe(&want.weights, &want.moe);
        assert_same_layer(got, want);
    }
    moebit_weights_destroy(context, weights);
}

TEST(an_uncalibrated_expert_has_only_the_widest_scale)
{
    layer l =
        with_layer_outputs(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), "deepgemm_nvfp4");
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.01f, 0.07f, 0, 0.03f));
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    l.moe.weights = weights;
    assert_invalid(moebit_moe(context, &l.moe), "w2_input_scale of expert 2 is 0");
    assert_untouched("y", l.moe.y);
    moebit_weights_destroy(context, weights);
}

TEST(fc2_input_scale_is_the_base_of_per_token_scales)
{
    layer l = new_layer(format_pairs[1], MOEBIT_ACTIVATION_SILU);
    l.weights.scale_terms = MOEBIT_SCALE_TERMS_CUTEDSL;
    l.weights.w13_global_scale = l.weights.w2_global_scale = ABSENT;
    l.weights.fc2_input_scale = scalar_of(0.3f);
    fill(l.moe.topk_ids, 1);
    l = run_layer(l, "cutedsl");
    moebit_quantize_args want =
        quantize_args_for(MOEBIT_FORMAT_NVFP4, l.moe.activation, "recipe=vllm");
    want.per_token_base = 0.3f;
    want = quantized(want);
    assert_same("h_token_scale", l.moe.h_token_scale, want.token_scale);
    assert_same("h", l.moe.h, want.data);
}

/* The blocks are of the rows as stored, so gate row r and up row r share a scale with 63 others. */
TEST(fp8_blocks_may_hold_gate_and_up_rows)
{
    const moebit_weight_layout layouts[] = {MOEBIT_WEIGHT_LAYOUT_INTERLEAVED,
                                            MOEBIT_WEIGHT_LAYOUT_CUTEDSL,
                                            MOEBIT_WEIGHT_LAYOUT_MEGAMOE};
    for (int i = 0; i < COUNT(layouts); i++) {
        layer l = new_layer(format_pairs[7], MOEBIT_ACTIVATION_SILU);
        l.weights.w13_bias = ABSENT;
        layer want = with_layer_outputs(l, "accumulate=sm90");
        want.weights.w13_scale = new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 256, 2);
        for (int row = 0; row < LAYER_EXPERTS * 256; row++)
            for (int col = 0; col < 2; col++)
                set(want.weights.w13_scale, row, col,
                    get(l.weights.w13_scale, row / 256 * 2 + row % 128 / 64, col));
        oracle_moe(&want.weights, &want.moe);

        moebit_arrange_args args;
        moebit_arrange_defaults(&args, sizeof args);
        args.layout = l.weights.layout = layouts[i], args.format = MOEBIT_FORMAT_FP8_BLOCK;
        args.gated = true, args.data = l.weights.w13;
        args.arranged_data = l.weights.w13 = new_like(args.data);
        assert_ok(moebit_arrange(context, &args));
        assert_same_layer(run_layer(l, "accumulate=sm90"), want);
    }
}

static moebit_tensor by_columns(moebit_tensor linear, bool packed)
{
    int64_t rows = rows_of(linear), cols = cols_of(linear), height = (rows + 3) / 4 * 4;
    moebit_tensor result = packed ? new_vector(MOEBIT_DTYPE_U8, height * ((cols + 3) / 4 * 4))
                                  : new_matrix(linear.dtype, cols, rows);
    fill(result, 0);
    for (int64_t i = 0; i < rows * cols; i++) {
        int64_t r = i / cols, c = i % cols;
        uint64_t code = get_code(linear, r, c);
        if (packed)
            set_code(result, 0, (c / 4 * height + r) * 4 + c % 4,
                     linear.dtype == MOEBIT_DTYPE_F32 ? code >> 23 : code);
        else
            set_code(result, c, r, code);
    }
    return result;
}

TEST(quantizers_write_and_read_scales_by_columns)
{
    for (int i = 0; i < 4; i++) {
        moebit_format format = i < 2 ? MOEBIT_FORMAT_FP8_BLOCK : MOEBIT_FORMAT_MXFP8;
        moebit_tensor x = sample(new_matrix(MOEBIT_DTYPE_BF16, 7, 640 + 32), SAMPLE_SPREAD);
        moebit_quantize_args linear = quantized(quantize_args_for(format, x, "scale_type=ue8m0")),
                             args = linear;
        moebit_tensor want = by_columns(linear.scale, i % 2);
        args.scale_layout = i % 2 ? MOEBIT_SCALE_LAYOUT_PACKED : MOEBIT_SCALE_LAYOUT_TRANSPOSED;
        args.scale = new_like(want);
        assert_ok(moebit_quantize(context, &args));
        assert_same("scale", args.scale, want);
        args.numerics = NULL;
        if (i == 1)
            assert_invalid(moebit_quantize(context, &args), "need scale_type ue8m0");

        moebit_dequantize_args back;
        moebit_dequantize_defaults(&back, sizeof back);
        back.format = format, back.data = linear.data, back.scale = linear.scale;
        moebit_tensor values = back.y = new_like(x);
        assert_ok(moebit_dequantize(context, &back));
        back.scale_layout = args.scale_layout, back.y = new_like(x);
        back.scale =
            i % 2 ? moebit_tensor_1d(want.data, MOEBIT_DTYPE_I32, cols_of(want) / 4) : want;
        assert_ok(moebit_dequantize(context, &back));
        assert_same("y", back.y, values);
    }
}

TEST(quantized_tokens_may_have_scales_by_columns)
{
    for (int i = 0; i < 4; i++) {
        layer whole = run_layer(
                  with_tokens(new_layer(format_pairs[i < 2 ? 7 : 2], MOEBIT_ACTIVATION_SILU), 7),
                  "scale_type=ue8m0"),
              l = whole;
        l.moe.first_stage = MOEBIT_STAGE_GEMM1, l.moe.chunk_tokens = 3;
        l.moe.x_scale_layout = i % 2 ? MOEBIT_SCALE_LAYOUT_PACKED : MOEBIT_SCALE_LAYOUT_TRANSPOSED;
        l.moe.x_scale = by_columns(whole.moe.x_scale, i % 2), l.moe.y = new_like(whole.moe.y);
        run_in_place(&l);
        assert_same("y", l.moe.y, whole.moe.y);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(input_scales_of_experts_give_way_to_the_widest),
        cmocka_unit_test(the_widest_may_be_an_expert_that_is_not_kept),
        cmocka_unit_test(one_copy_of_the_weights_serves_both_recipes),
        cmocka_unit_test(an_uncalibrated_expert_has_only_the_widest_scale),
        cmocka_unit_test(fc2_input_scale_is_the_base_of_per_token_scales),
        cmocka_unit_test(fp8_blocks_may_hold_gate_and_up_rows),
        cmocka_unit_test(quantizers_write_and_read_scales_by_columns),
        cmocka_unit_test(quantized_tokens_may_have_scales_by_columns),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
