"""Checkpoints from Python, and the example that swaps a model's blocks."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, normal

import moebit
from moebit._paths import locate

save_file = pytest.importorskip("safetensors.numpy").save_file

BLOCK = "model.layers.1.mlp."


def write_model(folder, quantized=False, **changes):
    config = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
    config |= {"hidden_size": 64, "moe_intermediate_size": 32, "norm_topk_prob": True}
    tensors = {BLOCK + "gate.weight": normal(4, 64)}
    for expert in range(4):
        for seed, name in enumerate(("gate", "up", "down")):
            module = f"{BLOCK}experts.{expert}.{name}_proj."
            weight = normal(*((64, 32) if name == "down" else (32, 64)), seed=3 * expert + seed)
            tensors[module + "weight"] = weight
            if quantized:
                made = moebit.quantize(weight, global_decode_scale=0.01)
                tensors[module + "weight"], tensors[module + "weight_scale"] = made[:2]
                tensors[module + "weight_scale_2"] = made.global_decode_scale
                tensors[module + "input_scale"] = np.array(0.02, np.float32)
    if quantized:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | changes, folder / "model.safetensors")
    return moebit.Checkpoint(folder)


def test_a_layer_has_the_bits_of_the_command(tmp_path):
    checkpoint, path = write_model(tmp_path), tmp_path / "case"
    save_file({"x": normal(16, 64)}, tmp_path / "tokens")
    options = ["--format", "nvfp4", "--activations", tmp_path / "tokens"]
    subprocess.run([locate().command, "import", tmp_path, "-o", path, *options], check=True)
    imported = moebit.Case.load(path).run()
    assert checkpoint.layers() == [1]
    described = checkpoint.describe(format="nvfp4")
    assert (described.block, described.hidden_size, described.stored_format) == (BLOCK, 64, "bf16")
    assert described.needs_calibration
    case = checkpoint.read(1, format="nvfp4", calibration=np.asfortranarray(imported["x"]))
    del checkpoint
    assert_same_bits(moebit.Layer.from_case(case)(imported["x"]), imported.results["y"])


def test_lint(tmp_path):
    assert write_model(tmp_path, quantized=True).lint() == []
    name = BLOCK + "experts.2.down_proj.weight_scale_2"
    [defect] = write_model(tmp_path, True, **{name: np.array(np.nan, np.float32)}).lint()
    assert (defect.id, defect.tensor) == ("nan_scale", name)


def test_compare(tmp_path):
    checkpoint = write_model(tmp_path, quantized=True)
    case = checkpoint.read()
    assert checkpoint.compare(case) == []
    swapped = {name: np.roll(case[name], 32, axis=1) for name in ("w13", "w13_scale")}
    assert checkpoint.compare(case.replace(**swapped))[0].id == "L1"


def test_errors_name_the_folder(tmp_path):
    with pytest.raises(moebit.Error, match=rf"{tmp_path}: .*config\.json"):
        moebit.Checkpoint(tmp_path)
    with pytest.raises(moebit.InvalidError, match="layer 5"):
        write_model(tmp_path).read(5)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_the_example_swaps_every_block(torch, tmp_path, monkeypatch, capsys, family):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 27}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        family, num_local_experts=4, num_experts_per_tok=4, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    letters = {letter: i for i, letter in enumerate("_abcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="_"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)

    arguments = ["--model", str(tmp_path), "--tokens", "32", "--formats", "bf16", "nvfp4"]
    monkeypatch.setattr(sys, "argv", ["swap_moe.py", *arguments])
    with torch.no_grad():
        runpy.run_path(str(Path(__file__).parents[2] / "examples/swap_moe.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    divergence = {row[0]: float(row[2]) for row in rows}
    # Unquantized blocks differ only in roundings, which FP4 must dwarf if it was swapped in.
    assert 0 < 10 * divergence["bf16"] < divergence["nvfp4"] < 0.5
