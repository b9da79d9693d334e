"""python -m moebit.validate vllm, on vLLM as it ships and with faults planted in it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.utils.torch_utils import set_default_torch_dtype

import moebit
from moebit import validate
from moebit.testing import Mismatch, check_layer
from moebit.testing._layer import with_tokens
from moebit.vllm import _tiny


def run(tmp_path, *arguments):
    status = validate.main(["vllm", "-o", str(tmp_path / "report"), *map(str, arguments)])
    return status, json.loads((tmp_path / "report/report.json").read_text())["results"]


def test_the_sweep_finds_the_faults_of_vllm_and_nothing_else(tmp_path, capsys):
    status, rows = run(tmp_path)
    table = capsys.readouterr().out
    assert "wrong " in table and "skipped " not in table
    assert status == 1
    failed = {
        (row["case"], row["function"]): row
        for row in rows
        if row["verdict"] not in ("identical", "skipped")
    }
    clamp = failed.pop(("bf16-clamped", "flashinfer_trtllm"))
    assert (clamp["verdict"], clamp["causes"][0]) == ("wrong", "A1")
    assert moebit.Case.load(clamp["file"]).judge().causes[0].id == "A1"
    for variant in ("grouped", "rescaled"):
        groups = failed.pop((f"modelopt-fp8-{variant}", "flashinfer_trtllm"))
        assert "topk_group (0)" in groups["detail"]
        assert "trtllm_fp8_moe.py" in groups["detail"]
    # For INT4 it passes neither the limit nor the factor on, and does not pad.
    for variant, cause in (("clamped", "A1"), ("grouped", "R1")):
        assert failed.pop((f"compressed-int4-{variant}", "flashinfer_trtllm"))["causes"][0] == cause
    assert "no multiple" in failed.pop(("compressed-int4-padded", "flashinfer_trtllm"))["detail"]
    # vLLM asks CUTLASS for Geglu, which is the exact GELU there, and not for GegluTanh.
    assert failed.pop(("modelopt-nvfp4-gelu_tanh", "flashinfer_cutlass"))["verdict"] == "consistent"
    scales = failed.pop(("block-fp8-ue8m0", "flashinfer_trtllm"))
    assert scales["verdict"] == "wrong"
    assert "f32 scales, not the checkpoint's ue8m0" in scales["detail"]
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


def test_a_spurious_clamp_is_found_within_static_scales(tmp_path, monkeypatch):
    import flashinfer.fused_moe

    def clamping(real=flashinfer.fused_moe.trtllm_fp4_block_scale_moe, **given):
        return real(**given | {"gemm1_clamp_limit": 10 / given["output1_scale_gate_scalar"]})

    monkeypatch.setattr(flashinfer.fused_moe, "trtllm_fp4_block_scale_moe", clamping)
    _, [row] = run(tmp_path, "--only", "modelopt-nvfp4-plain", "--backend", "flashinfer_trtllm")
    assert row["verdict"] == "wrong"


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


def test_the_factor_is_applied_where_the_models_class_applies_it(tmp_path):
    """So a model like Kimi-K2.5 does not meet the INT4 backend's loss of it."""
    _tiny.Tiny("compressed-int4", router="grouped").save(folder := tmp_path / "model", 1)
    change_config(folder, lambda config: config.update(model_type="kimi_k2"))
    status, [row] = run(tmp_path, folder, "--backend", "flashinfer_trtllm")
    assert (status, row["verdict"]) == (0, "identical")


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_a_checkpoints_type_of_scales_is_held(tmp_path, monkeypatch, scale_fmt):
    """With DeepGEMM, as on a real B200, vLLM gives the tokens ue8m0 scales on any backend."""
    for module in ("vllm.model_executor.layers.quantization.utils.fp8_utils", "moebit.vllm._sweep"):
        monkeypatch.setattr(f"{module}.is_deep_gemm_e8m0_used", lambda: True)
    _tiny.Tiny("block-fp8").save(folder := tmp_path / "model", 1)
    change_config(folder, lambda config: config["quantization_config"].update(scale_fmt=scale_fmt))
    status, [row] = run(tmp_path, folder, "--backend", "flashinfer_trtllm")
    assert (status, row["verdict"]) == (1, "wrong")
    assert "VLLM_USE_DEEP_GEMM_E8M0" in row["detail"]


def test_a_backend_that_does_not_quantize_the_tokens_is_wrong(tmp_path, monkeypatch):
    from moebit.vllm._layer import VllmLayer

    _tiny.Tiny("modelopt-nvfp4").save(folder := tmp_path / "model", 1)
    case = moebit.Checkpoint(folder).read(routed_only=True)
    layer = moebit.Layer.from_case(case.replace(act_format="bf16").upgrade())
    monkeypatch.setattr(VllmLayer, "act_format", "bf16")
    monkeypatch.setattr(VllmLayer, "__call__", lambda _, x, logits: layer(x, logits=logits))
    _, [row] = run(tmp_path, folder, "--backend", "flashinfer_trtllm")
    assert row["verdict"] == "wrong"


def test_the_default_type_and_device_do_not_change_the_tokens(tmp_path):
    _tiny.Tiny("bf16").save(folder := tmp_path / "model", 1)
    case = moebit.Checkpoint(folder).read().to_torch()
    with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
        x = with_tokens(case, 4, 0)["x"]
    assert torch.equal(x, with_tokens(case, 4, 0)["x"])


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
    assert validate.main(["vllm", str(tmp_path / "absent"), "-o", str(tmp_path)]) == 2


def test_a_name_that_matches_nothing_is_refused(tmp_path, capsys):
    assert validate.main(["vllm", "--only", "bf16", "--only", "zzz", "-o", str(tmp_path)]) == 2
    assert "zzz matches none of these names: bf16-plain, " in capsys.readouterr().err


def test_the_bits_of_trtllm_are_known_where_vllm_routes_for_it(tmp_path, capsys):
    names = ("--only", "modelopt-nvfp4-unnormalized", "--only", "block-fp8-unnormalized")
    assert run(tmp_path, *names, "--exact", "--backend", "flashinfer_trtllm")[0] == 0
    assert "The model's class was not run" in capsys.readouterr().err


def test_gpt_oss_is_judged(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.GptOssConfig(**sizes, num_local_experts=4, num_experts_per_tok=2)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder := tmp_path / "model")
    torch.manual_seed(0)
    tensors = {"router.weight": torch.randn(4, 256) / 16, "router.bias": torch.randn(4) / 4}
    for name, width in (("experts.gate_up_proj", 256), ("experts.down_proj", 128)):
        made = moebit.quantize(torch.randn(4, 256, width) / 16, "mxfp4")
        tensors[f"{name}_blocks"] = made.data.unflatten(-1, (-1, 16))
        tensors |= {f"{name}_scales": made.scale, f"{name}_bias": torch.randn(4, 256).bfloat16()}
    named = {f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    status, rows = run(tmp_path, folder)
    assert status == 0
    assert [row["verdict"] for row in rows if "trtllm" in row["function"]] == ["identical"] * 2


def test_one_call_checks_an_engines_layer(tmp_path):
    from moebit.vllm._layer import VllmLayer

    _tiny.Tiny("block-fp8").save(folder := tmp_path / "model", 2)
    checkpoint = moebit.Checkpoint(folder)
    layer = VllmLayer(folder, checkpoint.describe(), checkpoint.read(), "auto")
    layer.load()
    assert check_layer(layer, folder).verdict == "identical"
    with pytest.raises(Mismatch):
        check_layer(lambda x, logits: layer(x, torch.roll(logits, 1, 1)), folder)
