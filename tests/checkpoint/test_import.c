/* moebit import: each family's names and orientation, shards, quantization and calibration. */
#include "tests/checkpoint/tiny_model.h"
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* "key=value key=-", where - stands for an absent key. */
static void assert_keys(const moebit_file *file, const char *keys)
{
    char text[256];
    snprintf(text, sizeof text, "%s", keys);
    for (char *key = strtok(text, "="); key; key = strtok(NULL, "=")) {
        char *value = strtok(NULL, " ");
        const char *found = moebit_file_get(file, key);
        if (strcmp(found ? found : "-", value) != 0)
            fail_case("%s is %s, not %s", key, found ? found : "absent", value);
    }
}

static const moebit_file *assert_imports(const tiny_model *model, const char *config, int experts,
                                         const char *keys)
{
    describe("%s", config);
    save_model(model, "model", config);
    const moebit_file *file = imported("--format bf16");
    assert_same("w13", view_of(file, "w13"),
                converted(slice(model->w13, 0, experts), MOEBIT_DTYPE_BF16));
    assert_same("w2", view_of(file, "w2"),
                converted(slice(model->w2, 0, experts), MOEBIT_DTYPE_BF16));
    assert_same("gate_weight", view_of(file, "gate_weight"), model->router);
    assert_keys(file, "moebit=1 op=moe num_experts=12");
    assert_keys(file, keys);
    return file;
}

TEST(qwen_and_mixtral_have_a_tensor_for_each_projection)
{
    tiny_model model = new_qwen();
    assert_imports(
        &model, QWEN_CONFIG, EXPERTS,
        "routing_method=default top_k=3 activation=silu logits_dtype=bf16 swiglu_limit=-");

    model = new_model(MOEBIT_DTYPE_F16, "model.layers.0.block_sparse_moe.");
    add_tensor(&model, "gate.weight", model.router);
    add_separate_experts(&model, "w1", "w3", "w2");
    assert_imports(&model, "{\"model_type\": \"mixtral\", \"num_local_experts\": 12}", EXPERTS,
                   "routing_method=renormalize_naive top_k=2 logits_dtype=f32");
}

TEST(a_fused_tensor_may_lie_either_way)
{
    for (int transposed = 0; transposed < 2; transposed++) {
        tiny_model model = new_model(MOEBIT_DTYPE_F32, "model.language_model.layers.7.mlp.");
        add_tensor(&model, "gate.weight", model.router);
        add_fused_experts(&model, "experts.gate_up_proj", "experts.down_proj", transposed, false);
        assert_imports(&model, "{\"model_type\": \"qwen3_moe\", \"norm_topk_prob\": true}", EXPERTS,
                       "routing_method=renormalize_naive top_k=8");
    }
}

TEST(granite_has_names_of_its_own)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, "model.layers.2.block_sparse_moe.");
    add_tensor(&model, "router.layer.weight", model.router);
    add_fused_experts(&model, "input_linear.weight", "output_linear.weight", false, false);
    assert_imports(&model, "{\"model_type\": \"granitemoe\"}", EXPERTS,
                   "routing_method=renormalize");
}

TEST(gpt_oss_is_interleaved_and_has_biases)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, "model.layers.0.mlp.");
    add_tensor(&model, "router.weight", model.router);
    add_tensor(&model, "router.bias", model.router_bias);
    add_fused_experts(&model, "experts.gate_up_proj", "experts.down_proj", true, true);
    const moebit_file *file = assert_imports(
        &model, "{\"model_type\": \"gpt_oss\", \"hidden_act\": \"silu\", \"swiglu_limit\": 6.5}",
        EXPERTS, "activation=swiglu_oai swiglu_alpha=1.702 swiglu_beta=1 swiglu_limit=6.5 top_k=4");
    assert_same("w13_bias", view_of(file, "w13_bias"), converted(model.w13_bias, MOEBIT_DTYPE_F32));
    assert_same("w2_bias", view_of(file, "w2_bias"), converted(model.w2_bias, MOEBIT_DTYPE_F32));
    assert_same("gate_bias", view_of(file, "gate_bias"), model.router_bias);
}

static tiny_model model_with_groups(const char *block, bool gated)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, block);
    add_tensor(&model, "gate.weight", model.router);
    add_tensor(&model, "gate.e_score_correction_bias", model.router_bias);
    add_separate_experts(&model, gated ? "gate_proj" : NULL, "up_proj", "down_proj");
    add_shared_expert(&model, "shared_experts", gated);
    return model;
}

#define DEEPSEEK "{\"model_type\": \"deepseek_v3\", \"n_group\": 3, \"topk_group\": 2"

TEST(deepseek_has_groups_and_a_wide_shared_expert)
{
    tiny_model model = model_with_groups("model.layers.3.mlp.", true);
    const moebit_file *file =
        assert_imports(&model, DEEPSEEK "}", EXPERTS + SHARED,
                       "routing_method=deepseek_v3 n_group=3 topk_group=2 "
                       "routed_scaling_factor=2.5 num_shared_experts=2 logits_dtype=f32");
    assert_same("routing_bias", view_of(file, "routing_bias"), model.router_bias);
    write_text("model/config.json", DEEPSEEK ", \"norm_topk_prob\": false}");
    assert_keys(imported(""), "routing_method=grouped_topk scoring=sigmoid renormalize=0");
}

TEST(nemotron_has_no_gate)
{
    tiny_model model = model_with_groups("backbone.layers.1.mixer.", false);
    moebit_tensor up = new_stack(MOEBIT_DTYPE_BF16, EXPERTS + SHARED, WIDTH, HIDDEN);
    for (int64_t i = 0; i < rows_of(up) * HIDDEN; i++)
        set(up, 0, i, get(model.w13, 0, i + (i / (WIDTH * HIDDEN) + 1) * WIDTH * HIDDEN));
    model.w13 = up;
    assert_imports(&model, "{\"model_type\": \"nemotron_h\"}", EXPERTS + SHARED,
                   "activation=relu2");
}

TEST(llama4_weights_the_input_and_nests_its_configuration)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, "language_model.model.layers.1.feed_forward.");
    add_tensor(&model, "router.weight", model.router);
    add_fused_experts(&model, "experts.gate_up_proj", "experts.down_proj", true, false);
    add_shared_expert(&model, "shared_expert", true);
    assert_imports(
        &model, "{\"model_type\": \"llama4\", \"text_config\": {\"model_type\": \"llama4_text\"}}",
        EXPERTS + SHARED, "routing_method=llama4 top_k=1 router_weight_on_input=x");
}

TEST(a_configuration_may_be_as_python_and_editors_write_it)
{
    tiny_model model = new_qwen();
    assert_imports(
        &model,
        "\xef\xbb\xbf{\r\n \"model_type\": \"qwen3_moe\",\r\n \"a\": [NaN, -Infinity], \"b\": "
        "\"\\\" NaN\","
        "\"num_experts\": null, \"num_experts_per_tok\": 2.0, \"c\": 99999999999999999999}",
        EXPERTS, "top_k=2");
}

TEST(only_the_shards_of_the_layer_are_opened)
{
    tiny_model model = new_qwen(), second = model;
    assert_ok(moebit_file_create(&second.file, NULL));
    add_tensor(&second, "gate.weight", model.router);
    moebit_file_remove(model.file, "model.layers.1.mlp.gate.weight");
    char *index = scratch(8192), *end = stpcpy(index, "{\"weight_map\": {");
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(model.file, entry));)
        end = stpcpy(stpcpy(stpcpy(end, "\""), entry->name), "\": \"a.safetensors\",");
    stpcpy(end, "\"model.layers.1.mlp.gate.weight\": \"b.safetensors\","
                "\"model.layers.11.mlp.gate.weight\": \"absent.safetensors\"}}");
    save_model(&model, "a", QWEN_CONFIG);
    save_model(&second, "b", QWEN_CONFIG);
    assert_same("without an index", view_of(imported("--format bf16"), "gate_weight"),
                model.router);

    write_text("model/model.safetensors.index.json", index);
    write_text("model/unused.safetensors", "damaged");
    assert_same("w2", view_of(imported("--layer 1 --format bf16"), "w2"),
                slice(model.w2, 0, EXPERTS));
}

static float amax_of(moebit_tensor tensor)
{
    float largest = 0;
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        largest = fmaxf(largest, fabsf(get(tensor, 0, i)));
    return largest;
}

TEST(weights_are_quantized_expert_by_expert)
{
    static const struct {
        moebit_format format;
        const char *options, *recipe, *keys;
    } forms[] = {
        {MOEBIT_FORMAT_NVFP4, "--format nvfp4", "recipe=modelopt", "format=nvfp4 act_format=nvfp4"},
        {MOEBIT_FORMAT_MXFP4, "--format mxfp4 --recipe ocp", "recipe=ocp",
         "act_format=mxfp8 recipe=-"},
        {MOEBIT_FORMAT_MXFP8, "--format mxfp8 --numerics hopper", "", "numerics=hopper"},
        {MOEBIT_FORMAT_FP8_TENSOR, "--format fp8_tensor", "", "act_format=fp8_tensor"},
    };
    tiny_model model = new_qwen();
    save_model(&model, "model", QWEN_CONFIG);
    for (int i = 0; i < COUNT(forms); i++) {
        describe("%s", forms[i].options);
        const moebit_file *file = imported(forms[i].options);
        assert_keys(file, forms[i].keys);
        for (int e = 0; e < EXPERTS; e++) {
            moebit_quantize_args want =
                quantize_args_for(forms[i].format, slice(model.w13, e, 1), forms[i].recipe);
            oracle_quantize(&want);
            assert_same("w13", slice(view_of(file, "w13"), e, 1), want.data);
            bool per_tensor = forms[i].format == MOEBIT_FORMAT_FP8_TENSOR;
            if (!per_tensor)
                assert_same("w13_scale", slice(view_of(file, "w13_scale"), e, 1), want.scale);
            for (int half = 0; half < 2 && (per_tensor || i == 0); half++)
                assert_bits(get(view_of(file, "w13_global_scale"), e, half),
                            amax_of(want.x) / (per_tensor ? 448 : 2688));
        }
    }
}

TEST(an_expert_of_zeros_gets_usable_scales)
{
    tiny_model model = new_qwen();
    moebit_tensor zeros = new_matrix(MOEBIT_DTYPE_BF16, HIDDEN, WIDTH);
    fill(zeros, 0);
    add_tensor(&model, "experts.4.down_proj.weight", zeros);
    save_model(&model, "model", QWEN_CONFIG);
    const moebit_file *file = imported("--format nvfp4");
    assert_bits(get(view_of(file, "w2_global_scale"), 0, 4), 1);
    assert_int_equal(get_code(view_of(file, "w2_scale"), 4 * HIDDEN, 0), 0x38);
}

TEST(activation_scales_fit_all_the_given_tokens)
{
    tiny_model model = new_qwen();
    save_model(&model, "model", QWEN_CONFIG);
    moebit_tensor x = normal(new_stack(MOEBIT_DTYPE_BF16, 3, 100, HIDDEN), 1);
    set(x, 299, 5, -20);
    save_tokens("tokens", "hidden_states", x);
    const moebit_file *file = imported("--format nvfp4 --activations tokens --tokens 2");
    assert_same("x", view_of(file, "x"), moebit_tensor_2d(x.data, x.dtype, 2, HIDDEN));
    assert_bits(get(view_of(file, "w13_input_scale"), 0, 0), 20.0f / 2688);
    float intermediate_scale = get(view_of(file, "w2_input_scale"), 0, 0);

    assert_same("x", view_of(imported("--format nvfp4 --activations tokens"), "x"), x);
    const char *messages = NULL;
    assert_int_equal(run_moebit("run case -o stages --stages", &messages), 0);
    assert_bits(intermediate_scale, amax_of(view_of(opened("stages"), "out.activation")) / 2688);
}

TEST(generated_tokens_follow_the_seed_and_dynamic_scales_need_no_calibration)
{
    tiny_model model = new_qwen();
    save_model(&model, "model", QWEN_CONFIG);
    moebit_tensor x = view_of(imported("--seed 5"), "x");
    assert_int_equal(rows_of(x), 16);
    assert_same("x", view_of(imported("--seed 5 --tokens 3"), "x"), slice(x, 0, 3));
    assert_false(same_bits(view_of(imported("--seed 6"), "x"), x));
    assert_null(
        moebit_file_find(imported("--format nvfp4 --set per_token_scale=1"), "w13_input_scale"));
    assert_null(
        moebit_file_find(imported("--format nvfp4 --set act_format=bf16"), "w2_input_scale"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(qwen_and_mixtral_have_a_tensor_for_each_projection),
        cmocka_unit_test(a_fused_tensor_may_lie_either_way),
        cmocka_unit_test(granite_has_names_of_its_own),
        cmocka_unit_test(gpt_oss_is_interleaved_and_has_biases),
        cmocka_unit_test(deepseek_has_groups_and_a_wide_shared_expert),
        cmocka_unit_test(nemotron_has_no_gate),
        cmocka_unit_test(llama4_weights_the_input_and_nests_its_configuration),
        cmocka_unit_test(a_configuration_may_be_as_python_and_editors_write_it),
        cmocka_unit_test(only_the_shards_of_the_layer_are_opened),
        cmocka_unit_test(weights_are_quantized_expert_by_expert),
        cmocka_unit_test(an_expert_of_zeros_gets_usable_scales),
        cmocka_unit_test(activation_scales_fit_all_the_given_tokens),
        cmocka_unit_test(generated_tokens_follow_the_seed_and_dynamic_scales_need_no_calibration),
    };
    return RUN_WITH_FILES(tests) != 0;
}
