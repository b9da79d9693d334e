/* Bad arguments give a status and a message with the cause, and leave the outputs alone. */
#include "tests/support/calls.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>

/* Calls `operation` on a copy of the variable `good` after `change` has spoilt it as `bad`. */
#define REFUSES(operation, output, change, words)                 \
    do {                                                          \
        moebit_##operation##_args bad = good;                     \
        (change);                                                 \
        assert_invalid(moebit_##operation(context, &bad), words); \
        assert_untouched(#output, good.output);                   \
    } while (0)

#define REFUSES_NULL(operation)                                            \
    do {                                                                   \
        assert_invalid(moebit_##operation(context, NULL), "NULL");         \
        assert_int_equal(moebit_##operation(NULL, &good), MOEBIT_INVALID); \
        assert_ok(moebit_##operation(context, &good));                     \
        assert_string_equal(moebit_last_error(context), "");               \
    } while (0)

static moebit_tensor values(int64_t rows, int64_t cols)
{
    return normal(new_matrix(MOEBIT_DTYPE_BF16, rows, cols), 1);
}

TEST(an_override_that_a_call_does_not_read_is_refused)
{
    moebit_quantize_args good = quantize_args_for(MOEBIT_FORMAT_NVFP4, values(3, 32), "");
    REFUSES(quantize, data, bad.numerics = overrides_of("scale_type=ue8m0"), "of fp8_block");
    REFUSES(quantize, data, bad.numerics = overrides_of("scale_max=256"), "4-over-6");
    REFUSES(quantize, data, bad.numerics = overrides_of("hopper gemm1_out=bf16"), "a layer");
    /* What the preset chooses may be repeated, and a whole set of choices is a preset. */
    good.numerics = overrides_of("cutlass gemm1_out=bf16 scale_type=f32");
    assert_ok(moebit_quantize(context, &good));
    good.numerics = numerics_of("scale_type=ue8m0");
    assert_ok(moebit_quantize(context, &good));
}

TEST(a_layer_refuses_what_it_would_pass_over)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU);
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    moebit_moe_args good = l.moe;
    good.weights = weights;
    REFUSES(moe, y, bad.numerics = overrides_of("tanh=approx"), "activation with a tanh");
    REFUSES(moe, y, bad.numerics = overrides_of("weights_type=bf16"), "a router");
    REFUSES(moe, y, bad.numerics = overrides_of("rsqrt=approx"), "a norm");
    moebit_finalize_args sum;
    moebit_finalize_defaults(&sum, sizeof sum);
    sum.numerics = overrides_of("combine=atomic");
    REFUSES(moe, y, bad.finalize = &sum, "give them to the layer");
    moebit_weights_destroy(context, weights);

    l.weights.swiglu_limit = (moebit_parameter){7, vector_of(MOEBIT_DTYPE_F32, 1, VALUES(3))};
    assert_invalid(moebit_weights_create(context, &l.weights, &weights), "one for each expert");
}

TEST(tensors_and_structs_are_checked)
{
    moebit_quantize_args good = quantize_args_for(MOEBIT_FORMAT_NVFP4, values(3, 32), "");
    REFUSES(quantize, data, bad.size = 0, "defaults function");
    REFUSES(quantize, data, bad.x = ABSENT, "quantize: x is missing");
    REFUSES(quantize, data, bad.x.data = NULL, "x has elements but its data is NULL");
    REFUSES(quantize, data, bad.x.data = (char *)bad.x.data + 1, "aligned");
    REFUSES(quantize, data, bad.x.dtype = MOEBIT_DTYPE_I32, "x is I32");
    REFUSES(quantize, data, bad.x.dtype = (moebit_dtype)99, "x is ");
    REFUSES(quantize, data, bad.x.rank = 9, "9 axes");
    REFUSES(quantize, data, bad.x.shape[0] = -3, "[-3, 32]");
    REFUSES(quantize, data, bad.x.shape[0] = INT64_MAX, "x has shape");
    REFUSES(quantize, data, bad.x.row_stride = 31, "row stride of 31");
    REFUSES(quantize, data, bad.x.row_stride = INT64_MAX, "row stride");
    REFUSES(quantize, data, bad.numerics = new_numerics((moebit_preset)99), "preset");
    moebit_numerics *numerics = new_numerics(MOEBIT_PRESET_EXACT);
    numerics->accumulate = (moebit_accumulate)-2;
    REFUSES(quantize, data, bad.numerics = numerics, "accumulate");

    moebit_quantize_args newer = good;
    newer.size += 64;
    assert_int_equal(moebit_quantize(context, &newer), MOEBIT_UNSUPPORTED);
}

TEST(an_older_callers_shorter_struct_gets_the_defaults)
{
    moebit_quantize_args want =
        quantized(quantize_args_for(MOEBIT_FORMAT_NVFP4, values(3, 32), ""));
    moebit_quantize_args older = with_quantize_outputs(want);
    older.size = offsetof(moebit_quantize_args, global_scale_out);
    assert_ok(moebit_quantize(context, &older));
    assert_same("data", older.data, want.data);
    assert_untouched("global_scale_out", older.global_scale_out);
}

TEST(quantize_checks_its_options)
{
    moebit_quantize_args good = quantize_args_for(MOEBIT_FORMAT_NVFP4, values(3, 32), "");
    REFUSES(quantize, data, bad.x = values(3, 24), "(24) must be a multiple of 16");
    REFUSES(quantize, data, bad.format = MOEBIT_FORMAT_NONE, "format");
    REFUSES(quantize, data, bad.numerics = numerics_of("recipe=ocp"), "no recipe ocp for nvfp4");
    REFUSES(quantize, data, bad.scale_layout = MOEBIT_SCALE_LAYOUT_128X4, "512 elements");
    REFUSES(quantize, data, bad.scale = ABSENT, "scale is missing");
    REFUSES(quantize, data, bad.global_scale = bad.global_decode_scale = scalar_of(1), "one of");
    REFUSES(quantize, data, bad.block_rows = 128, "block_rows (128)");
    REFUSES(quantize, data, bad.alignment = 48, "alignment (48)");
    REFUSES_NULL(quantize);
}

TEST(dot_checks_its_shapes)
{
    moebit_dot_args good;
    moebit_dot_defaults(&good, sizeof good);
    good.a_format = good.b_format = MOEBIT_FORMAT_BF16;
    good.a = values(2, 32), good.b = values(3, 32), good.d = new_matrix(MOEBIT_DTYPE_F32, 2, 3);
    REFUSES(dot, d, bad.b = values(3, 16), "16");
    REFUSES(dot, d, bad.a_format = MOEBIT_FORMAT_MXFP8, "a is BF16");
    REFUSES(dot, d, bad.pairing = MOEBIT_PAIRING_ROWS, "rows");
    REFUSES(dot, d, bad.c = new_matrix(MOEBIT_DTYPE_F32, 3, 2), "c has shape [3, 2]");
    REFUSES(dot, d, bad.a_scale = new_matrix(MOEBIT_DTYPE_U8, 2, 1), "a_scale");
    moebit_numerics *numerics = new_numerics(MOEBIT_PRESET_EXACT);
    numerics->split_k = -1;
    REFUSES(dot, d, bad.numerics = numerics, "split_k");
    REFUSES_NULL(dot);
}

TEST(route_checks_its_counts)
{
    moebit_route_args good;
    moebit_route_defaults(&good, sizeof good);
    good.method = MOEBIT_ROUTING_DEEPSEEK_V3, good.top_k = 3, good.logits = values(2, 8);
    good.topk_ids = new_matrix(MOEBIT_DTYPE_I32, 2, 3);
    good.topk_weights = new_matrix(MOEBIT_DTYPE_F32, 2, 3);
    REFUSES(route, topk_ids, bad.top_k = 9, "route: top_k (9) exceeds num_experts (8)");
    REFUSES(route, topk_ids, bad.top_k = 0, "top_k (0)");
    REFUSES(route, topk_ids, bad.method = (moebit_routing_method)99, "routing_method");
    REFUSES(route, topk_ids, bad.n_group = 3, "multiple of 3");
    REFUSES(route, topk_ids, bad.n_group = 4, "the 2 experts");
    REFUSES(route, topk_ids, (bad.n_group = 2, bad.topk_group = 3), "topk_group (3)");
    REFUSES(route, topk_ids, bad.num_shared_experts = 1, "topk_ids has shape [2, 3]");
    REFUSES(route, topk_ids, bad.routing_bias = values(1, 7), "routing_bias");
    REFUSES(route, topk_ids, bad.gate_weight = values(8, 4), "either logits or gate_weight");
    REFUSES_NULL(route);
}

TEST(norm_checks_its_options)
{
    moebit_norm_args good;
    moebit_norm_defaults(&good, sizeof good);
    good.x = values(2, 24), good.y = new_like(good.x);
    REFUSES(norm, y, bad.eps = -1, "eps (-1)");
    REFUSES(norm, y, bad.eps = NAN, "eps");
    REFUSES(norm, y, bad.weight = values(1, 23), "weight");
    REFUSES(norm, y, bad.residual_out = values(2, 24), "without a residual");
    REFUSES(norm, y, bad.format = MOEBIT_FORMAT_NVFP4, "multiple of 16");
    REFUSES(norm, y, (bad.variant = MOEBIT_NORM_ROUND_THEN_WEIGHT, bad.gain_center = 1),
            "gain_center");
    REFUSES_NULL(norm);
}

TEST(finalize_checks_what_each_variant_takes)
{
    moebit_finalize_args good;
    moebit_finalize_defaults(&good, sizeof good);
    good.rows = values(4, 8), good.y = new_matrix(MOEBIT_DTYPE_BF16, 2, 8);
    good.row_map = matrix_of(MOEBIT_DTYPE_I32, 2, 2, VALUES(0, 1, 2, 3));
    REFUSES(finalize, y, bad.rows = values(4, 7), "hidden size (8)");
    REFUSES(finalize, y, bad.weights = values(2, 3), "weights has shape [2, 3]");
    REFUSES(finalize, y, bad.variant = MOEBIT_FINALIZE_TRTLLM_ALLREDUCE, "needs a residual");
    REFUSES(finalize, y, bad.post_eps = 1e-6f, "boundary");
    REFUSES(finalize, y, (bad.variant = MOEBIT_FINALIZE_BOUNDARY, bad.post_weight = values(1, 8)),
            "post_weight needs post_eps");
    REFUSES(finalize, y, bad.rows = new_stack(MOEBIT_DTYPE_BF16, 2, 2, 8), "ranks");
    REFUSES_NULL(finalize);
}

TEST(layouts_check_their_sizes)
{
    {
        moebit_arrange_args good;
        moebit_arrange_defaults(&good, sizeof good);
        good.format = MOEBIT_FORMAT_BF16, good.gated = true;
        good.data = normal(new_stack(MOEBIT_DTYPE_BF16, 1, 64, 16), 1);
        good.arranged_data = new_like(good.data);
        REFUSES(arrange, arranged_data, bad.layout = MOEBIT_WEIGHT_LAYOUT_CUTEDSL, "multiple of");
        REFUSES(arrange, arranged_data, bad.block_bytes = 128, "128");
        REFUSES(arrange, arranged_data, bad.epilogue_tile_m = -1, "epilogue_tile_m");
        REFUSES(arrange, arranged_data, bad.arranged_data.shape[1] = 63, "arranged_data");
        REFUSES_NULL(arrange);
    }
    moebit_permute_args good;
    moebit_permute_defaults(&good, sizeof good);
    good.num_experts = 2, good.topk_ids = matrix_of(MOEBIT_DTYPE_I32, 1, 2, VALUES(0, 1));
    good.expert_offsets = new_vector(MOEBIT_DTYPE_I32, 3), good.row_map = new_like(good.topk_ids);
    REFUSES(permute, row_map, bad.num_experts = 3, "expert_offsets");
    REFUSES(permute, row_map, bad.tile_tokens_dim = 0, "tile_tokens_dim (0)");
    REFUSES(permute, row_map, bad.tile_tokens_dim = MOEBIT_MAX_TILE_TOKENS + 1, "from 1 to 4096");
    REFUSES_NULL(permute);
}

static void assert_no_weights(const moebit_weights_args *args, const char *words)
{
    moebit_weights *weights = scratch(1);
    assert_invalid(moebit_weights_create(context, args, &weights), words);
    assert_null(weights);
}

#define REFUSES_WEIGHTS(change, words)  \
    do {                                \
        moebit_weights_args bad = good; \
        (change);                       \
        assert_no_weights(&bad, words); \
    } while (0)

TEST(weights_check_their_shapes_and_scales)
{
    moebit_weights_args good = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU).weights;
    REFUSES_WEIGHTS(bad.w2 = slice(bad.w2, 0, 3), "experts in w2 (3)");
    REFUSES_WEIGHTS(bad.w13_scale = ABSENT, "w13_scale is missing");
    REFUSES_WEIGHTS(bad.format = MOEBIT_FORMAT_MXFP4, "w13_scale has shape");
    REFUSES_WEIGHTS(bad.activation = MOEBIT_ACTIVATION_RELU2, "relu2 they must be [L, I, H / 2]");
    REFUSES_WEIGHTS(bad.w2 = bad.w13, "silu they must be [L, 2 I, H / 2] and [L, H, I / 2]");
    REFUSES_WEIGHTS(bad.activation = MOEBIT_ACTIVATION_SITU, "situ_beta");
    REFUSES_WEIGHTS(bad.act_format = MOEBIT_FORMAT_FP16, "act_format is fp16");
    REFUSES_WEIGHTS(bad.w2_global_scale = scalar_of(NAN), "w2_global_scale");
    REFUSES_WEIGHTS(bad.w13_input_scale = scalar_of(0), "w13_input_scale is 0");
    REFUSES_WEIGHTS(bad.w2_global_scale = slice(bad.w2_global_scale, 0, 3), "3 elements");
    REFUSES_WEIGHTS(bad.w1_alpha = scalar_of(1), "w1_alpha does not apply");
    REFUSES_WEIGHTS(bad.swiglu_limit.value = -1, "swiglu_limit (-1)");
    REFUSES_WEIGHTS(bad.num_shared_experts = 5, "num_shared_experts (5)");
    const int32_t keep[] = {0, 4};
    REFUSES_WEIGHTS((bad.keep = keep, bad.keep_count = 2), "keep (4)");
}

TEST(the_layer_checks_before_it_writes)
{
    layer l = with_layer_outputs(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), "");
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l.weights, &weights));
    moebit_moe_args good = l.moe;
    good.weights = weights;
    REFUSES(moe, x_data, bad.weights = NULL, "weights is NULL");
    REFUSES(moe, x_data, bad.x = values(LAYER_TOKENS, 64), "x has shape [5, 64]");
    REFUSES(moe, x_data, bad.y = values(4, 128), "y has shape [4, 128]");
    REFUSES(moe, x_data, bad.topk_weights = ABSENT, "topk_weights is missing");
    REFUSES(moe, x_data, bad.topk_packed = bad.topk_ids, "exactly one");
    REFUSES(moe, x_data, bad.local_expert_offset = 3, "exceed num_experts (6)");
    REFUSES(moe, x_data, bad.expert_map = new_vector(MOEBIT_DTYPE_I32, 5), "expert_map");
    REFUSES(moe, x_data, bad.chunk_tokens = -1, "chunk_tokens (-1)");
    REFUSES(moe, x_data, bad.tile_tokens_dim = 8, "needs row_map");
    REFUSES(moe, x_data, bad.numerics = numerics_of("recipe=rceil"), "no recipe rceil");
    REFUSES(moe, y, (bad.first_stage = MOEBIT_STAGE_GEMM2, bad.h_scale = ABSENT),
            "h_scale is missing");
    REFUSES_NULL(moe);
    moebit_weights_destroy(context, weights);
}

TEST(a_context_checks_its_configuration)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.threads = -1;
    moebit_context *created = context;
    moebit_error error;
    assert_int_equal(moebit_context_create(&config, &created, &error), MOEBIT_INVALID);
    assert_null(created);
    assert_string_equal(error.message, "context: threads (-1) must be from 0 to 1024");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_override_that_a_call_does_not_read_is_refused),
        cmocka_unit_test(a_layer_refuses_what_it_would_pass_over),
        cmocka_unit_test(tensors_and_structs_are_checked),
        cmocka_unit_test(an_older_callers_shorter_struct_gets_the_defaults),
        cmocka_unit_test(quantize_checks_its_options),
        cmocka_unit_test(dot_checks_its_shapes),
        cmocka_unit_test(route_checks_its_counts),
        cmocka_unit_test(norm_checks_its_options),
        cmocka_unit_test(finalize_checks_what_each_variant_takes),
        cmocka_unit_test(layouts_check_their_sizes),
        cmocka_unit_test(weights_check_their_shapes_and_scales),
        cmocka_unit_test(the_layer_checks_before_it_writes),
        cmocka_unit_test(a_context_checks_its_configuration),
    };
    return RUN_ON_REF(tests);
}
