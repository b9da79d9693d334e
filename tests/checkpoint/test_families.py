"""Every MoE family of the installed transformers is computed as it is there, or refused by name."""

import json
import re

import pytest
from files import distances, imported, moebit, refusal

pytest.importorskip("transformers", "5.27")
from blocks import Block, families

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


@pytest.mark.parametrize("family", families())
def test_a_family_matches_transformers_or_is_refused(tmp_path, family):
    block = Block(family)
    original = block.save(tmp_path / "original", original=family not in LACKING)
    if family in LACKING:
        assert re.search(f"moebit lacks .*{LACKING[family]}", refusal(original, status=3))
        return
    unknown = moebit("import", original, "-o", tmp_path / "case", status=None).stderr
    if "a family that moebit does not know" in unknown:  # newer than this release
        assert block.text.model_type in unknown
        return
    assert_matches(block, original)
    assert_matches(block, block.save(tmp_path / "renamed", original=False))
    block = Block(family, changed=False)
    assert_matches(block, without_defaults(block.save(tmp_path / "defaults", True), block))
