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
@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_the_preset_gives_every_stored_stage(path, backend, tmp_path):
    case = restored(path, tmp_path)
    predicted = case.replace(numerics=path.parent.name).run(
        stages=True, context=moebit.Context(backend)
    )
    for name, recorded in case.results.items():
        stage = predicted.results[name]
        wide = recorded.astype(np.float32) if stage.dtype == np.float32 else recorded
        assert_same_bits(stage, wide.reshape(stage.shape))
