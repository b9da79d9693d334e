"""A setting that changes the layer is honoured or refused, and the files are those of one model."""

import json

import numpy as np
import pytest
from files import imported, load, moebit, refusal, save
from models import BLOCK, EXPERTS, Model, gpt_oss


def deepseek(form="bf16", width=32):
    model = Model(form, width, width)
    model.add_expert("shared_experts", form, width)
    model.tensors["gate.e_score_correction_bias"] = np.zeros(EXPERTS, np.float32)
    model.config |= {"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1}
    return model


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"moe_intermediate_size": 64}, 2, "moe_intermediate_size = 64, but the tensors have 32"),
        ({"n_routed_experts": 11}, 2, "n_routed_experts = 11, but the tensors have 12"),
        ({"n_routed_experts": 12, "num_experts": 11}, 2, "n_routed_experts and num_experts differ"),
        ({"n_shared_experts": 2}, 2, "width is 64, but the tensors have 32"),
        ({"n_shared_experts": 0}, 2, "has no shared expert"),
        ({"num_experts_per_tok": [2]}, 2, "ends before this layer"),
        ({"model_type": "nemotron_h"}, 2, "no layer has the router of nemotron_h"),
        ({"model_type": "kimi_linear", "routed_expert_hidden_size": 32}, 2, "expert_down_proj"),
        ({"model_type": "deepseek_v4", "num_hash_layers": 3}, 2, "tid2eid is missing"),
        ({"model_type": "deepseek_v4", "mlp_bias": True}, 2, "the bias of"),
        ({"model_type": "deepseek_v4", "norm_topk_prob": False}, 3, "norm_topk_prob"),
        ({"model_type": "deepseek_v4", "hidden_act": "gelu"}, 3, "with a swiglu_limit"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, 3, "norm_topk_prob"),
        ({"model_type": "deepseek_v31"}, 3, "does not know"),
        ({"model_type": "_sigmoid"}, 3, "does not know"),
        ({"swiglu_limit": 10}, 3, "swiglu_limit"),
    ],
    ids=str,
)
def test_the_configuration_is_held_against_the_tensors(tmp_path, settings, status, words):
    model = deepseek()
    model.config |= settings
    assert words in refusal(model.save(tmp_path), status=status)


def test_a_missing_shared_expert(tmp_path):
    model = deepseek()
    model.drop("shared_experts")
    assert "shared_experts.up_proj.weight is missing" in refusal(model.save(tmp_path), status=2)


def test_a_bias_of_the_router_is_not_guessed_at(tmp_path):
    model = deepseek()
    model.tensors["gate.bias"] = np.zeros(EXPERTS, np.float32)
    assert "mlp.gate.bias" in refusal(model.save(tmp_path), status=2)


def test_settings_that_reach_the_case(tmp_path):
    model = gpt_oss()
    model.config |= {"swiglu_alpha": 1.25, "per_layer_config": {"01": {"num_experts_per_tok": 5}}}
    keys = imported(model.save(tmp_path))[1]
    assert (keys["swiglu_alpha"], keys["top_k"]) == ("1.25", "5")


def test_scale_fmt(tmp_path):
    model = deepseek("fp8_block", 128)
    assert "scale_type" not in imported(model.save(tmp_path))[1]
    model.config["quantization_config"]["scale_fmt"] = "ue8m0"
    assert imported(model.save(tmp_path))[1]["scale_type"] == "ue8m0"
    for key, value in (("scale_fmt", "ue5m3"), ("fmt", "e5m2"), ("activation_scheme", "none")):
        model.config["quantization_config"] = {"quant_method": "fp8", key: value}
        assert f'{key} "{value}"' in refusal(model.save(tmp_path), status=3)


@pytest.mark.parametrize("form", ["modelopt", "fp8_block"])
def test_other_activations_drop_what_belonged_to_the_old(tmp_path, form):
    model = Model(form, 128, 128)
    model.config["quantization_config"]["scale_fmt"] = "ue8m0"
    wanted = imported(model.save(tmp_path), "--set", "act_format=bf16")[0]["out.y"]
    imported(tmp_path)
    words = "run", tmp_path / "case", "-o", tmp_path / "result", "--set", "act_format=bf16"
    moebit(*words)
    assert load(tmp_path / "result")[0]["out.y"].tobytes() == wanted.tobytes()
    assert "scale_type" in moebit(*words, "--set", "scale_type=ue8m0", status=2).stderr


def test_bf16_weights_are_quantized_only_on_request(tmp_path):
    model = Model("bf16", 32, 32)
    assert imported(model.save(tmp_path))[1]["format"] == "bf16"
    model.config["quantization_config"] = {"quant_algo": "NVFP4", "ignore": ["model.layers.1*"]}
    assert imported(model.save(tmp_path))[1]["format"] == "bf16"
    assert imported(tmp_path, "--format", "mxfp8")[1]["format"] == "mxfp8"


def test_the_single_file_comes_before_an_old_index(tmp_path):
    Model("bf16", 32, 32).save(tmp_path, shards=2)
    assert imported(Model("bf16", 32, 64).save(tmp_path))[0]["w13"].shape[1] == 128


def test_a_hub_id_and_a_hub_cache_say_what_to_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models--org--name/snapshots").mkdir(parents=True)
    for name, words in [
        ("Qwen/Qwen3.5-35B", "`hf download Qwen/Qwen3.5-35B`"),
        ("models--org--name", "name one in snapshots/"),
        ("models--org--name/absent", "No such file"),
        ("./absent", "No such file"),
    ]:
        assert words in moebit("lint", name, status=2).stderr


def test_an_index_that_lacks_a_tensor_of_its_shards(tmp_path):
    index = Model("modelopt", 32, 32).save(tmp_path, shards=2) / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    del places[BLOCK + "experts.4.down_proj.input_scale"]
    index.write_text(json.dumps({"weight_map": places}))
    assert "index is out of date" in refusal(tmp_path, status=2)


def test_an_incomplete_download_without_an_index(tmp_path):
    model = Model("modelopt", 32, 32)
    whole, part = model.save(tmp_path) / "model.safetensors", "model-00001-of-00002.safetensors"
    whole.rename(tmp_path / part)
    imported(tmp_path)
    moebit("lint", tmp_path, "--layer", 1)
    assert (
        "model-00002-of-00002.safetensors is missing" in moebit("lint", tmp_path, status=2).stderr
    )
    model.drop("experts.11.up_proj.input_scale")  # which may lie in the other shard
    (model.save(tmp_path) / "model.safetensors").rename(tmp_path / part)
    assert "model-00002-of-00002.safetensors is missing" in refusal(tmp_path, status=2)


def test_a_draft_model_is_read_only_by_its_prefix(tmp_path):
    main, draft = Model("bf16", 32, 32), Model("bf16", 32, 64)
    tensors = {BLOCK + name: tensor for name, tensor in main.tensors.items()}
    tensors |= {"mtp.layers.1.mlp." + name: tensor for name, tensor in draft.tensors.items()}
    save(main.save(tmp_path) / "model.safetensors", tensors)
    assert imported(tmp_path)[0]["w13"].shape[1] == 64
    assert imported(tmp_path, "--prefix", "mtp")[0]["w13"].shape[1] == 128


def test_the_output_replaces_no_input(tmp_path):
    shard = Model("bf16", 32, 32).save(tmp_path) / "model.safetensors"
    before = shard.read_bytes()
    assert "is an input" in moebit("import", tmp_path, "-o", shard, status=2).stderr
    assert shard.read_bytes() == before


def described(folder, rows):
    (folder / "family.json").write_text(json.dumps(rows))
    return "--family", folder / "family.json"


def test_a_family_from_a_file(tmp_path):
    model = deepseek()
    model.config |= {"model_type": "next", "clamp": 3, "picks": 4}
    model.tensors["gate.steering"] = model.tensors.pop("gate.e_score_correction_bias")
    row = {"like": "deepseek_v3", "routing_bias": "gate.steering", "swiglu_limit": ["clamp", 7]}
    family = described(model.save(tmp_path), {"next": row | {"top_k": ["k|picks", 8]}})
    keys = imported(tmp_path, *family, "--format", "bf16")[1]
    assert (keys["swiglu_limit"], keys["top_k"], keys["num_shared_experts"]) == ("3", "4", "1")
    moebit("check", tmp_path / "case", "--checkpoint", tmp_path, *family)


def test_a_file_may_change_a_known_family(tmp_path):
    rows = {"qwen3_moe": {"like": "qwen3_moe", "logits_dtype": "f32"}}
    family = described(Model("bf16", 32, 32).save(tmp_path), rows)
    assert imported(tmp_path, *family)[1]["logits_dtype"] == "f32"


@pytest.mark.parametrize(
    ("row", "status", "words"),
    [
        ({"swiglu_limt": 7}, 2, "no field swiglu_limt"),
        ({"like": "qwen9"}, 2, "qwen9 is no family"),
        ({"like": "other"}, 2, "like itself"),
        ({"like": 3}, 2, "a string as `like`"),
        ({"like": "_one_width"}, 2, "has no routing_method"),
        ({"router": 1}, 2, "router is not a string"),
        ({"router": None}, 2, "no layer has the router"),
        ({"down": None}, 2, "is missing"),
        ({"top_k": ["a", "b", 2]}, 2, "top_k is not a value"),
        ({"settings": {"a": {"b": 1}}}, 2, "must be an object"),
        ({"routed_scaling_factor": 2}, 3, "has no routed_scaling_factor"),
        ({"swiglu_alpha": 2}, 3, "has no swiglu_alpha"),
        ({"shared_router": "../" + "long" * 200}, 2, "is missing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_description_is_refused_by_name(tmp_path, row, status, words):
    rows = {"qwen3_moe": {"like": "qwen3_moe"} | row, "other": {"like": "qwen3_moe"}}
    family = described(Model("bf16", 32, 32).save(tmp_path), rows)
    assert words in refusal(tmp_path, *family, status=status)
