"""Case files, from Python and through the command."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same_bits, normal

import moebit
from moebit._paths import locate


def test_python_and_the_command_agree(tmp_path):
    keys = ["--tokens", "3", "--seed", "7", "--format", "mxfp4", "--numerics", "hopper"]
    subprocess.run([locate().command, "gen", "moe", "-o", tmp_path / "in", *keys], check=True)
    run = [sys.executable, "-m", "moebit", "run", tmp_path / "in", "-o", tmp_path / "out"]
    subprocess.run(run, check=True)
    ours = moebit.Case.generate("moe", tokens=3, seed=7, format="mxfp4", numerics="hopper").run()
    theirs = moebit.Case.load(tmp_path / "out")
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, array in ours.tensors.items():
        assert_same_bits(array, theirs[name])


def test_saving_and_loading(tmp_path, place):
    x = normal(32, 6)
    given = x.T if place is None else moebit.to_torch(x, place).T
    case = moebit.Case("quantize", x=given, format="mxfp8", numerics="trtllm recipe=ocp")
    case.save(tmp_path / "ü.safetensors")
    loaded = moebit.Case.load(tmp_path / "ü.safetensors")
    assert loaded.metadata == case.metadata
    assert (case.metadata["numerics"], case.metadata["recipe"]) == ("trtllm", "ocp")
    array = loaded["x"][1:]
    del loaded
    gc.collect()
    assert not array.flags.writeable
    assert_same_bits(array, x.T[1:])


def test_replacing_leaves_the_original():
    case = moebit.Case("quantize", x=normal(2, 32), format="nvfp4", global_scale=0.5)
    assert case["global_scale"].tolist() == [0.5]
    changed = case.replace(format="mxfp4", global_scale=None)
    assert changed.run().results["x_scale"].shape == (2, 1)
    assert case.run().results["x_scale"].shape == (2, 2)


def test_refusals(tmp_path):
    with pytest.raises(moebit.InvalidError, match="did you mean format"):
        moebit.Case("quantize", fromat="nvfp4")
    with pytest.raises(OSError, match="absent"):
        moebit.Case.load(tmp_path / "absent")
    (tmp_path / "text").write_text("no case")
    with pytest.raises(moebit.InvalidError, match="text: "):
        moebit.Case.load(tmp_path / "text")
    with pytest.raises(moebit.FileError, match="absent"):
        moebit.Case("quantize").save(tmp_path / "absent" / "case")
    case = moebit.Case("quantize", x=normal(2, 16), format="nvfp4", global_scael=np.ones(1, "f4"))
    with pytest.raises(moebit.InvalidError, match="did you mean global_scale"):
        case.run()
