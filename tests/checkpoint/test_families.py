"""Every MoE family of the installed transformers is computed as it is there, or refused by name."""

import json
import re

import numpy as np
import pytest
from files import distances, imported, load, moebit, refusal, save

transformers = pytest.importorskip("transformers", "5.27")
from blocks import Block, families  # noqa: E402

LACKING = {
    "axk1": "post_mlp_layernorm",
    "dbrx": "end to end",
    "doge": "product keys",
    "ernie4_5_vl_moe": "text and image",
    "inkling": "normalised together",
    "longcat_flash": "zero experts",
    "nllb_moe": "capacity",
    "phimoe": "SparseMixer",
    "switch_transformers": "capacity",
    "vitpose_backbone": "one linear module",
    "zaya": "router of several layers",
}


def assert_matches(block, folder, *options):
    case, _ = imported(folder, "--format", "bf16", "--activations", folder / "x", *options)
    assert distances(case["out.y"], block.y()).max() < 0.02


def without_defaults(folder, block):
    """Removes each key that has its default, as a published config.json may."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("thinker_config", config)
    text = text.get("text_config", text)
    for key, value in type(block.text)().to_dict().items():
        if key != "model_type" and key in text and text[key] == value:
            del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_walk_finds_the_families():
    assert {"beam", "muse_spark"} < set(families()) - set(LACKING)
    assert len(set(families()) - set(LACKING)) >= 69


@pytest.mark.parametrize("family", families())
def test_a_family_matches_transformers_or_is_refused(tmp_path, family):
    block = Block(family)
    original = block.save(tmp_path / "original", original=family not in LACKING)
    if family in LACKING:
        assert re.search(f"moebit lacks .*{LACKING[family]}", refusal(original, status=3))
        return
    unknown = moebit("import", original, "-o", tmp_path / "case", status=None).stderr
    if "a family that moebit does not know" in unknown:  # newer than this release
        assert not transformers.__version__.startswith("5.27.")
        assert block.text.model_type in unknown
        return
    assert_matches(block, original)
    assert_matches(block, block.save(tmp_path / "renamed", original=False))
    block = Block(family, changed=False)
    assert_matches(block, without_defaults(block.save(tmp_path / "defaults", True), block))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("cohere2_moe", {"shared_expert_combination_strategy": "average"}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("laguna", {"moe_router_logit_softcapping": 0.7}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 1, 1, 1, 1, 4]}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}),
        ("inkling2", {"scoring_func": "sqrtsoftplus"}),
        ("step3p7", {"swiglu_limits_shared": [0] * 6}),
        ("bailing_hybrid", {"swiglu_limits": [0] * 6}),
        ("qwen3_next", {"shared_expert_intermediate_size": 64}),
    ],
)
def test_further_settings(tmp_path, family, settings):
    block = Block(family, **settings)
    assert_matches(block, block.save(tmp_path, original=True))


def test_a_layer_that_routes_by_a_hash_table(tmp_path):
    block = Block("deepseek_v4", layer=0)
    assert_matches(block, block.save(tmp_path, original=True))
    tensors, _ = imported(tmp_path, "--tokens", 5)  # which calibrates, on generated ids
    assert len(set(tensors["token_ids"])) > 1
    save(tmp_path / "x", {"x": tensors["x"]})
    assert "token_ids" in refusal(tmp_path, "--activations", tmp_path / "x", status=2)


@pytest.mark.parametrize("family", ["muse_spark", "nemotron_h", "qwen3_next", "gemma4", "ergo"])
def test_each_part_is_calibrated_on_its_own_input(tmp_path, family):
    """A static scale that is too small clips, and one that is too large flushes."""
    block = Block(family)
    words = "--format", "fp8_tensor", "--activations", tmp_path / "x"
    case, _ = imported(block.save(tmp_path, original=True), *words)
    assert np.median(distances(case["out.y"], block.y())) < 0.12
    moebit("run", tmp_path / "case", "-o", tmp_path / "stages", "--stages")
    stages, _ = load(tmp_path / "stages")
    assert [np.abs(stages[name].astype(float)).max() for name in ("out.x", "out.h")] == [448, 448]
    largest = np.abs(stages["out.activation"]).max()
    assert largest / case["w2_input_scale"] == pytest.approx(448, rel=0.05)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "cohere2_moe", "jetmoe"])
def test_the_parts_of_a_layer_add_up(tmp_path, family):
    block = Block(family, shared_expert_combination_strategy="average")
    words = "--format", "bf16", "--activations", block.save(tmp_path, original=True) / "x"
    splits = [[("--channels", "0,16"), ("--channels", "16,16")]]
    splits += [[("--routed-only",), ("--shared-only",)]] * (family != "jetmoe")
    for parts in splits:
        y = sum(imported(tmp_path, *words, *part)[0]["out.y"].astype(float) for part in parts)
        assert distances(y, block.y()).max() < 0.02
