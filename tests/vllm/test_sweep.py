"""python -m moebit.validate vllm, on vLLM as it ships and with faults planted in it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moebit
from moebit import validate
from moebit.testing import Mismatch, check_layer
from moebit.vllm import _tiny


def run(tmp_path, *arguments):
    status = validate.main(["vllm", "-o", str(tmp_path / "report"), *map(str, arguments)])
    return status, json.loads((tmp_path / "report/report.json").read_text())["results"]


def test_the_sweep_finds_three_bugs_of_vllm_and_nothing_else(tmp_path):
    status, rows = run(tmp_path)
    assert status == 1
    failed = {
        (row["case"], row["function"]): row
        for row in rows
        if row["verdict"] not in ("identical", "skipped")
    }
    clamp = failed.pop(("bf16-clamped", "flashinfer_trtllm"))
    assert (clamp["verdict"], clamp["causes"][0]) == ("wrong", "A1")
    assert moebit.Case.load(clamp["file"]).judge().causes[0].id == "A1"
    groups = failed.pop(("modelopt-fp8-grouped", "flashinfer_trtllm"))
    assert "topk_group (0)" in groups["detail"]
    assert "trtllm_fp8_moe.py" in groups["detail"]
    # vLLM asks CUTLASS for Geglu, which is the exact GELU there, and not for GegluTanh.
    assert failed.pop(("modelopt-nvfp4-gelu_tanh", "flashinfer_cutlass"))["verdict"] == "consistent"
    assert not failed
    passed = {row["case"].rpartition("-")[0] for row in rows if row["verdict"] == "identical"}
    assert passed == _tiny.FORMS.keys()
    assert "clamp limit" in (tmp_path / "report/report.html").read_text()


def drop_the_factor(monkeypatch):
    import flashinfer.fused_moe

    real = flashinfer.fused_moe.trtllm_fp4_block_scale_moe
    monkeypatch.setattr(
        flashinfer.fused_moe,
        "trtllm_fp4_block_scale_moe",
        lambda **given: real(**given | {"routed_scaling_factor": None}),
    )


def skip_the_swap(monkeypatch):
    from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe

    monkeypatch.setattr(flashinfer_fp4_moe, "reorder_w1w3_to_w3w1", lambda w, s, *_, **__: (w, s))


def skip_the_swizzle(monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "nvfp4_block_scale_interleave", lambda s: s.flatten())


@pytest.mark.parametrize(
    ("plant", "cause"), [(drop_the_factor, "R1"), (skip_the_swap, "L1"), (skip_the_swizzle, "L3")]
)
def test_a_planted_fault_is_named(tmp_path, monkeypatch, plant, cause):
    plant(monkeypatch)
    status, [row] = run(
        tmp_path, "--only", "modelopt-nvfp4-grouped", "--backend", "flashinfer_trtllm"
    )
    assert (status, row["verdict"], row["causes"][:1]) == (1, "wrong", [cause])


def test_a_checkpoint_is_judged_on_each_backend_that_takes_it(tmp_path):
    _tiny.Tiny("modelopt-nvfp4", router="grouped").save(tmp_path / "model", 1)
    status, rows = run(tmp_path, tmp_path / "model")
    assert status == 0
    assert {row["verdict"] for row in rows} == {"identical"}
    assert len(rows) == 3


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_backend_may_keep_fp32_scales_for_a_ue8m0_model(tmp_path):
    _tiny.Tiny("block-fp8").save(folder := tmp_path / "model", 1)
    change_config(folder, lambda config: config["quantization_config"].update(scale_fmt="ue8m0"))
    status, [row] = run(tmp_path, folder, "--backend", "flashinfer_trtllm")
    assert (status, row["verdict"]) == (0, "identical")
    assert "not the checkpoint's ue8m0" in row["detail"]


def test_names_that_only_the_model_maps_are_no_error_of_vllm(tmp_path):
    _tiny.Tiny("block-fp8").save(folder := tmp_path / "model", 1)
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("weight_scale_inv", "scale"): t.clone() for name, t in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    status, [row] = run(tmp_path, folder, "--backend", "flashinfer_trtllm")
    assert (status, row["verdict"]) == (3, "skipped")
    assert "the model's own code" in row["detail"]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_block_of_transformers_is_checked_as_it_is(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, num_experts_per_tok=2)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).bfloat16().eval()
    model.save_pretrained(tmp_path)
    check_layer(model.layers[1].mlp, moebit.Checkpoint(tmp_path), layer=1, own_gate=True)
    with pytest.raises(Mismatch):
        check_layer(model.layers[0].mlp, tmp_path, layer=1, own_gate=True)
    with pytest.raises(TypeError, match="returned NoneType"):
        check_layer(lambda x, logits: None, tmp_path)


def test_nothing_judged_is_no_pass(tmp_path):
    assert run(tmp_path, "--only", "bf16-plain", "--backend", "flashinfer_cutedsl")[0] == 3
    assert run(tmp_path, "--only", "no such layer")[0] == 3
    assert validate.main(["vllm", str(tmp_path / "absent"), "-o", str(tmp_path)]) == 2


def test_one_call_checks_an_engines_layer(tmp_path):
    from moebit.vllm._layer import VllmLayer

    _tiny.Tiny("block-fp8").save(folder := tmp_path / "model", 2)
    checkpoint = moebit.Checkpoint(folder)
    layer = VllmLayer(folder, checkpoint.describe(), checkpoint.read(), "auto")
    layer.load()
    assert check_layer(layer, folder).verdict == "identical"
    with pytest.raises(Mismatch):
        check_layer(lambda x, logits: layer(x, torch.roll(logits, 1, 1)), folder)
