"""Files past the limits are refused at once and in little memory."""

import json
import os
import struct
import subprocess
import sys

import pytest
from files import COMMAND, write_raw
from models import Model

HEADER_BYTES, VALUES, DEPTH = 100_000_000, 2_000_000, 64
SETTINGS_BYTES, SETTINGS_VALUES = 32_000_000, VALUES // 2

# A child starts with its parent's peak, so a small process in between measures it.
MEASURE = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def refused(*words):
    done = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, COMMAND, *words], capture_output=True, text=True
    )
    status, kibibytes = map(int, done.stdout.split())
    assert status == 2, done.stderr
    assert kibibytes < 2**20
    return done.stderr


def costliest(values):
    """JSON of about that many values, in the shape that takes the most memory once parsed."""
    nest = b'{"":' * (DEPTH - 3) + b"{}" + b"}" * (DEPTH - 3)
    return b'{"a":[' + b",".join([nest] * (values // (DEPTH - 1) - 1)) + b"]}"


def test_headers_at_and_past_the_limits(tmp_path):
    path = tmp_path / "case"
    assert "has no dtype" in refused("info", write_raw(path, costliest(VALUES)))
    assert f"more than {VALUES}" in refused("info", write_raw(path, costliest(VALUES + 200)))
    assert f"deeper than {DEPTH}" in refused("info", write_raw(path, b"[" * 10**6))
    with path.open("wb") as stream:
        stream.write(struct.pack("<Q", HEADER_BYTES + 1))
        stream.truncate(2**33)
    assert f"limit of {HEADER_BYTES}" in refused("info", path)


@pytest.mark.parametrize(
    ("shape", "end", "words"),
    [
        ([2**40, 2**40], 0, "too large"),
        ([2**40], 2**40, "truncated"),
        ([2**64], 0, "too big"),
        ([1] * 9, 1, "9 axes"),
        ([3], 1, "takes 3 bytes"),
    ],
)
def test_shapes_that_the_data_cannot_have(tmp_path, shape, end, words):
    header = json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}})
    assert words in refused("info", write_raw(tmp_path / "case", header.encode(), b"1"))


def test_a_checkpoints_own_files(tmp_path):
    folder = Model("bf16", 32, 32).save(tmp_path)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a" * 401: "model.safetensors"}}))
    assert "limit of 400" in refused("lint", folder)
    (folder / "config.json").write_bytes(costliest(SETTINGS_VALUES))
    (folder / "hf_quant_config.json").write_bytes(costliest(SETTINGS_VALUES))
    index.write_bytes(costliest(VALUES))
    assert "values" in refused("lint", folder)
    os.truncate(folder / "config.json", SETTINGS_BYTES + 1)
    assert f"at most {SETTINGS_BYTES}" in refused("lint", folder)
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    assert "not a regular file" in refused("lint", folder)
