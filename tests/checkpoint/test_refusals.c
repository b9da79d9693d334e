/* moebit import refuses what it cannot read, names the cause and keeps the old output. */
#include "tests/checkpoint/tiny_model.h"
#include "tests/support/samples.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void assert_fails(const char *options, const char *cause)
{
    char words[256];
    const char *messages = NULL;
    snprintf(words, sizeof words, "import -o old %s", options);
    write_text("old", "kept");
    int status = run_moebit(words, &messages);
    if (status != 2 || !strstr(messages, cause))
        fail_case("exit status %d and \"%s\", not 2 and \"%s\"", status, messages, cause);
    struct stat about;
    assert_int_equal(stat("old", &about), 0);
    assert_int_equal(about.st_size, strlen("kept"));
}

static void save_qwen(void)
{
    tiny_model model = new_qwen();
    save_model(&model, "model", QWEN_CONFIG);
}

static void assert_config_refused(const char *config, const char *cause)
{
    write_text("model/config.json", config);
    assert_fails("model", cause);
}

TEST(bad_configurations)
{
    save_qwen();
    assert_config_refused("{}", "there is no model_type");
    assert_config_refused("{\"model_type\": 3}", "model_type is not a string");
    assert_config_refused("{\"model_type\": \"mixtral\",", "config.json: bad JSON");
    assert_config_refused("\"\\", "config.json: bad JSON");
    assert_config_refused("{\"model_type\": \"mixtral\", \"hidden_size\": 32}", "hidden_size = 32");
    assert_config_refused("{\"model_type\": \"mixtral\", \"num_experts_per_tok\": 1.5}", "whole");
    assert_config_refused("{\"model_type\": \"mixtral\", \"num_experts_per_tok\": 13}",
                          "top_k (13)");
    assert_config_refused("{\"model_type\": \"deepseek_v3\"}",
                          "e_score_correction_bias is missing");
    assert_int_equal(unlink("model/config.json"), 0);
    assert_fails("model", "model: config.json: cannot open: No such file");
}

TEST(a_null_is_not_taken_for_the_default_of_the_family)
{
    save_qwen();
    static const char *const keys[][2] = {
        {"qwen3_moe", "num_experts_per_tok"}, {"qwen3_moe", "hidden_act"},
        {"deepseek_v3", "norm_topk_prob"},    {"deepseek_v3", "n_group"},
        {"deepseek_v3", "scoring_func"},      {"deepseek_v3", "routed_scaling_factor"},
        {"gpt_oss", "swiglu_limit"},
    };
    for (size_t i = 0; i < sizeof keys / sizeof keys[0]; i++) {
        char config[128];
        snprintf(config, sizeof config, "{\"model_type\": \"%s\", \"%s\": null}", keys[i][0],
                 keys[i][1]);
        assert_config_refused(config, keys[i][1]);
        snprintf(config, sizeof config, "{\"text_config\": {\"model_type\": \"%s\", \"%s\": null}}",
                 keys[i][0], keys[i][1]);
        assert_config_refused(config, keys[i][1]);
    }
}

static void assert_index_refused(const char *shard, const char *cause)
{
    char index[256];
    snprintf(index, sizeof index, "{\"weight_map\": {\"layers.0.mlp.gate.weight\": %s}}", shard);
    write_text("model/model.safetensors.index.json", index);
    assert_fails("model", cause);
}

TEST(bad_folders_and_shards)
{
    save_qwen();
    assert_fails("nowhere", "nowhere: cannot open: No such file");
    assert_fails("model/model.safetensors", "not a folder");
    assert_int_equal(rename("model/model.safetensors", "model/part.safetensors"), 0);
    write_text("model/model.safetensors.index.json", "{}");
    assert_fails("model", "has no weight_map");
    assert_index_refused("\"absent.safetensors\"", "the shard absent.safetensors is missing");
    assert_index_refused("\"part.safetensors\"", "lacks layers.0.mlp.gate.weight");
    assert_index_refused("\"../model/model.safetensors\"", "no file inside the folder");
    assert_index_refused("7", "no file inside the folder");

    save_qwen();
    assert_int_equal(truncate("model/model.safetensors", 20000), 0);
    assert_fails("model", "model.safetensors: ");
    write_text("model/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_fails("model", "LFS");
    assert_int_equal(unlink("model/model.safetensors"), 0);
    assert_fails("model", "no .safetensors file");
}

static void assert_tensor_refused(const char *name, moebit_tensor tensor, const char *cause)
{
    tiny_model model = new_qwen();
    add_tensor(&model, name, tensor);
    save_model(&model, "model", QWEN_CONFIG);
    assert_fails("model --format nvfp4", cause);
}

TEST(bad_tensors)
{
    moebit_tensor weight = normal(new_matrix(MOEBIT_DTYPE_BF16, WIDTH, HIDDEN), 1);
    const char *name = "experts.10.up_proj.weight";
    assert_tensor_refused(name, slice(weight, 0, 16), "[16, 64] weights, not [32, 64]");
    assert_tensor_refused(name, slice(weight, 0, 0), "empty");
    assert_tensor_refused(name, new_vector(MOEBIT_DTYPE_F32, 4), "should have 2 axes");
    assert_tensor_refused(name, converted(weight, MOEBIT_DTYPE_E4M3),
                          "its weight_scale is missing");
    assert_tensor_refused("shared_expert_gate.weight", weight, "does not know");
    assert_tensor_refused("shared_experts.up_proj.weight", weight, "has no shared expert");
    assert_tensor_refused("gate.weight", slice(weight, 0, 13),
                          "experts.12.up_proj.weight is missing");
    set(weight, 3, 3, NAN);
    assert_tensor_refused(name, weight, "experts.10.up_proj.weight holds a NaN");
}

TEST(a_layer_that_is_absent_or_ambiguous)
{
    tiny_model model = new_qwen();
    model.block = "other.layers.1.mlp.";
    add_tensor(&model, "gate.weight", model.router);
    save_model(&model, "model", QWEN_CONFIG);
    assert_fails("model", "choose a prefix");
    assert_fails("model --prefix mod", "no layer with the prefix mod");
    assert_fails("model --prefix model --layer 0", "layer 0 has no experts; only layer 1 does");
    assert_non_null(moebit_file_find(imported("--prefix model"), "w13"));
}

TEST(bad_options_and_activations)
{
    save_qwen();
    assert_fails("model --format fp8_block", "(64, 32) must be multiples of 128");
    assert_fails("model --format e5m2", "cannot be e5m2");
    assert_fails("model --format nvfp4 --recipe ocp", "no recipe ocp for nvfp4");
    assert_fails("model --recipe modelopt", "give the format");
    assert_fails("model --set colour=red", "colour");
    assert_fails("model --activations model/model.safetensors", "a tensor named x");
    moebit_tensor x = normal(new_matrix(MOEBIT_DTYPE_F32, 4, HIDDEN), 1);
    save_tokens("tokens", "x", x);
    assert_fails("model --activations tokens --tokens 5", "has 4 tokens");
    save_tokens("tokens", "x", slice(x, 0, 0));
    assert_fails("model --format nvfp4 --activations tokens", "no token to calibrate on");
    save_tokens("tokens", "x", moebit_tensor_2d(x.data, x.dtype, 8, HIDDEN / 2));
    assert_fails("model --activations tokens", "rows of 32");
    set(x, 2, 2, INFINITY);
    save_tokens("tokens", "x", x);
    assert_fails("model --format nvfp4 --activations tokens", "a NaN or an infinity");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_configurations),
        cmocka_unit_test(a_null_is_not_taken_for_the_default_of_the_family),
        cmocka_unit_test(bad_folders_and_shards),
        cmocka_unit_test(bad_tensors),
        cmocka_unit_test(a_layer_that_is_absent_or_ambiguous),
        cmocka_unit_test(bad_options_and_activations),
    };
    return RUN_WITH_FILES(tests) != 0;
}
