"""moebit lint finds each planted defect, and nothing else."""

import json

import numpy as np
import pytest
from files import E4M3, moebit
from models import BLOCK, CONFIGS, EXPERTS, Model, gpt_oss, random_module


def findings(folder, *options):
    lines = moebit("lint", folder, "--json", *options, status=1).stdout.splitlines()
    found = [json.loads(line) for line in lines]
    return [(f["id"], f["tensor"].removeprefix(BLOCK), f["expert"]) for f in found], found


@pytest.mark.parametrize("form", CONFIGS)
def test_a_sound_checkpoint_passes(tmp_path, form):
    done = moebit("lint", Model(form, 64, 32).save(tmp_path))
    assert not done.stdout
    assert f"0 findings in {0 if form == 'bf16' else 3 * EXPERTS} quantized" in done.stderr


@pytest.mark.parametrize(
    ("form", "name", "value", "kind"),
    [
        ("modelopt", "weight_scale", np.nan, "nan_scale"),
        ("modelopt", "weight_scale", 0, "zero_scale"),
        ("modelopt", "weight_scale", -1, "negative_scale"),
        ("modelopt", "weight_scale_2", np.inf, "nan_scale"),
        ("modelopt", "weight_scale_2", 0, "zero_scale"),
        ("modelopt", "input_scale", 0, "zero_scale"),
        ("modelopt", "input_scale", 0.5, "unequal_scales"),
        ("modelopt", "weight_scale_2", 0.5, "unequal_scales"),
        ("compressed", "weight_global_scale", 7, "unequal_scales"),
        ("compressed", "input_global_scale", np.nan, "nan_scale"),
        ("mxfp4", "weight_scale", 255, "nan_scale"),
        ("mxfp4", "weight_scale", 0, "zero_scale"),
        ("fp8_tensor", "weight_scale", 0.5, "unequal_scales"),
        ("fp8_token", "weight_scale", 0, "zero_scale"),
        ("fp8_block", "weight_scale_inv", np.nan, "nan_scale"),
    ],
)
def test_one_bad_value(tmp_path, form, name, value, kind):
    model = Model(form, 160, 32)
    name = "experts.10.up_proj." + name
    model.tensors[name].flat[-1] = value
    assert findings(model.save(tmp_path, shards=3), "--layer", 1)[0] == [(kind, name, 10)]


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("modelopt", "weight_scale"),
        ("modelopt", "weight_scale_2"),
        ("modelopt", "input_scale"),
        ("compressed", "weight_global_scale"),
        ("compressed", "input_global_scale"),
        ("fp8_tensor", "input_scale"),
        ("fp8_block", "weight_scale_inv"),
    ],
)
def test_a_missing_scale(tmp_path, form, name, configured):
    model = Model(form, 64, 32)
    del model.tensors["experts.3.down_proj." + name]
    if not configured:
        del model.config["quantization_config"]
    (found,) = findings(model.save(tmp_path))[1]
    assert (found["id"], found["expert"]) == ("missing_scale", 3)
    assert found["detail"].endswith(name.removesuffix("_inv"))


def test_a_block_of_zeros_may_have_the_scale_zero(tmp_path):
    model = Model("modelopt", 64, 32)
    model.tensors["experts.1.up_proj.weight_scale"][5, 2] = 0
    model.tensors["experts.1.up_proj.weight"][5, 16:24] = 0x80
    moebit("lint", model.save(tmp_path))
    model.tensors["experts.1.up_proj.weight"][5, 23] = 0x10
    assert "output 5, input 32" in findings(model.save(tmp_path))[1][0]["detail"]


def test_an_expert_that_calibration_missed(tmp_path):
    model = Model("compressed", 64, 32)
    name = "experts.4.down_proj.input_global_scale"
    model.tensors[name][0] = 1
    assert findings(model.save(tmp_path))[0] == [("uncalibrated_scale", name, 4)]


def test_stacks_name_the_expert(tmp_path):
    model = gpt_oss()
    model.tensors["experts.down_proj_scales"][7, 9, 1] = 255
    assert findings(model.save(tmp_path))[0] == [("nan_scale", "experts.down_proj_scales", 7)]

    model = Model("modelopt", 64, 32)
    name = "experts.gate_up_proj"
    model.tensors = {
        name: model.fused("weight")[0].swapaxes(1, 2),
        name + "_weight_scale": model.fused("weight_scale")[0].swapaxes(1, 2),
        name + "_weight_scale_2": model.fused("weight_scale_2", np.stack)[0],
        name + "_input_scale": np.array(0, np.float32),
    }
    model.tensors[name + "_weight_scale"][2, 3, 40] = np.nan
    model.tensors[name + "_weight_scale_2"][11, 1] *= 10
    brief, found = findings(model.save(tmp_path))
    assert brief == [
        ("zero_scale", name + "_input_scale", None),
        ("nan_scale", name + "_weight_scale", 2),
        ("unequal_scales", name + "_weight_scale_2", 11),
    ]
    assert "output 40, input 48" in found[1]["detail"]
    assert "a ratio of 10" in found[2]["detail"]


def test_any_model_and_any_module_will_do_and_names_stay_text(tmp_path):
    model = Model("modelopt", 32, 32)
    model.config["model_type"] = "unheard_of"
    tensors, _ = random_module(model.rng, "modelopt", 32, 32)
    tensors["weight_scale"] = np.full((32, 2), np.nan, E4M3)
    model.tensors |= {"\x1b[2J.q_proj." + name: np.array(t) for name, t in tensors.items()}
    text = moebit("lint", model.save(tmp_path), status=1).stdout
    assert "64 of 64 scales are NaN" in text
    assert "\x1b" not in text


def test_other_schemes_matter_only_in_the_experts(tmp_path):
    model = Model("modelopt", 32, 32)
    awq = {"weight": np.ones((16, 32), np.uint8), "weight_scale": np.ones((32, 1), np.float32)}
    model.tensors |= {"q_proj." + name: tensor for name, tensor in awq.items()}
    assert f"in {3 * EXPERTS} quantized" in moebit("lint", model.save(tmp_path)).stderr
    model.tensors |= {"experts.0.up_proj." + name: tensor for name, tensor in awq.items()}
    assert "experts.0.up_proj" in moebit("lint", model.save(tmp_path), status=3).stderr


def test_text_counts_what_is_alike_and_json_lists_it_in_order(tmp_path):
    folder = Model("modelopt", 32, 32, unequal=True).save(tmp_path)
    assert [expert for *_, expert in findings(folder)[0]] == list(range(EXPERTS))
    lines = moebit("lint", folder, status=1).stdout.splitlines()
    assert len(lines) == 4
    assert f"{EXPERTS - 3} more" in lines[-1]


def test_a_missing_shard_or_layer_is_an_error(tmp_path):
    folder = Model("modelopt", 32, 32).save(tmp_path, shards=2)
    assert "the shard elsewhere.safetensors is missing" in moebit("lint", folder, status=2).stderr
    assert "no tensor has that layer" in moebit("lint", folder, "--layer", 9, status=2).stderr
    moebit("lint", folder, "--layer", 1, "--prefix", "model")


def test_int4_has_its_own_zero(tmp_path):
    model = Model("int4", 64, 32)
    for expert, word in ((2, 0x88888888), (7, 0)):
        model.tensors[f"experts.{expert}.up_proj.weight_packed"].view(np.uint32)[3, :4] = word
        model.tensors[f"experts.{expert}.up_proj.weight_scale"][3, 0] = 0
    assert findings(model.save(tmp_path))[0] == [
        ("zero_scale", "experts.7.up_proj.weight_scale", 7)
    ]
