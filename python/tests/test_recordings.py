"""Production kernels, recorded on an H100. A recording lies in the folder of its preset."""

import json
import os
import pathlib
import subprocess
import zlib

import numpy as np
import pytest
from support import assert_same_bits

import moebit

RECORDINGS = sorted(pathlib.Path(__file__).parents[2].glob("tests/recordings/*/*.safetensors"))
each_recording = pytest.mark.parametrize(
    "path", RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def restored(path, folder):
    """A recording holds the options of `moebit gen` in place of its large inputs."""
    recording, generated = moebit.Case.load(path), folder / "inputs.safetensors"
    command = [os.environ.get("MOEBIT_COMMAND", "moebit"), "gen", "moe", "-o", generated]
    subprocess.run(command + recording.metadata["gen"].split(), check=True)
    inputs, crcs = moebit.Case.load(generated), json.loads(recording.metadata["gen_crcs"])
    assert {name: zlib.crc32(inputs[name].tobytes()) for name in crcs} == crcs
    return recording.replace(gen=None, gen_crcs=None, **{name: inputs[name] for name in crcs})


def test_every_kernel_on_hopper_has_a_recording():
    recorded = {path.parent.name for path in RECORDINGS}
    titled = {name: moebit.preset_title(name) for name in moebit.choices("preset")}
    assert recorded == {name for name in titled if "on Hopper" in titled[name]} - {"hopper"}


@each_recording
def test_the_preset_gives_every_stored_stage(path, tmp_path):
    case = restored(path, tmp_path)
    predicted = case.replace(numerics=path.parent.name).run(stages=True)
    for name, recorded in case.results.items():
        stage = predicted.results[name]
        wide = recorded.astype(np.float32) if stage.dtype == np.float32 else recorded
        assert_same_bits(stage, wide.reshape(stage.shape))


@each_recording
def test_check_names_the_kernel_from_y_alone(path, tmp_path):
    case = restored(path, tmp_path)
    judgement = case.with_results({"y": case["out.y"]}).judge()
    assert judgement.verdict == "identical"
    assert moebit.preset_title(path.parent.name) in str(judgement)


def test_the_underflow_of_marlins_sums_is_named(torch):
    case = moebit.Case.generate("moe", shape="256,128,1,1", tokens=8, act_format="bf16").to_torch()
    routes = {"topk_ids": torch.zeros(8, 1, dtype=torch.int32), "topk_weights": torch.ones(8, 1)}
    case = case.replace(x=case["x"] * 2.0**-13, logits=None, routing_method=None, **routes)
    h = case.replace(numerics="marlin").run(stages=True).to_torch()["out.h"]
    w2 = moebit.dequantize(case["w2"][0], case["w2_scale"][0], "nvfp4")
    carried = (h.double() @ w2.double().T * 2.0**-119).float().bfloat16()
    y = carried * (case["w2_global_scale"] * 2.0**119).bfloat16()
    judgement = case.with_results({"y": y}).judge()
    assert (judgement.verdict, judgement.causes[0].id) == ("wrong", "G5")
