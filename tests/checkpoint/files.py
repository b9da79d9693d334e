"""Safetensors files and the command, as the tests see them. No code here is the product's."""

import json
import os
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np

COMMAND = os.environ.get("MOEBIT_COMMAND", str(Path(__file__).parents[2] / "build" / "moebit"))
BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
F4 = np.dtype([("pair", np.uint8)])
TYPES = {"F32": np.float32, "F16": np.float16, "BF16": BF16, "F8_E4M3": E4M3, "F8_E8M0": E8M0}
TYPES |= {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64, "F4": F4}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4 = np.arange(16.0) - 8


def header_and_data(tensors, keys=None):
    header, data = {"__metadata__": keys} if keys else {}, bytearray()
    for name, tensor in tensors.items():
        kind = next(kind for kind, dtype in TYPES.items() if tensor.dtype == dtype)
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if kind == "F4" else list(tensor.shape)
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
        data += tensor.tobytes()
    return header, data


def write_raw(path, text, data=b""):
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def save(path, tensors, keys=None):
    """Leaves the data unaligned, as several writers do."""
    header, data = header_and_data(tensors, keys)
    return write_raw(path, json.dumps(header).encode(), data)


def load(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack("<Q", raw[:8])[0]
    header = json.loads(raw[8:start])
    keys = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        flat = np.frombuffer(raw[start + begin : start + end], TYPES[entry["dtype"]])
        tensors[name] = flat.reshape(entry["shape"]).copy()
    return tensors, keys


def moebit(*words, status=0, **options):
    """`status` is the exit status that it must have, or None for any."""
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def imported(folder, *options):
    """The tensors and keys of a case that `run` has accepted, with its result."""
    moebit("import", folder, "-o", folder / "case", *options)
    assert not moebit("run", folder / "case", "-o", folder / "result").stderr
    return load(folder / "result")


def refusal(folder, *options, status):
    message = moebit("import", folder, "-o", folder / "refused", *options, status=status).stderr
    assert not (folder / "refused").exists()
    return message


def unpacked(data, values=E2M1):
    return values[np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)]


def spread(scales, rows, cols):
    return scales.astype(np.float64).repeat(rows, -2).repeat(cols, -1)


def weights_of(case, name):
    """A case's stack in float64."""
    tensors, keys = case
    data, scale, form = tensors[name], tensors.get(name + "_scale"), keys["format"]
    if form.startswith("int4"):
        return unpacked(data, INT4) * spread(scale, 1, 128 if "g128" in form else 32)
    values = unpacked(data) if data.dtype == np.uint8 else data.astype(np.float64)
    if form in ("nvfp4", "mxfp4", "mxfp8"):
        block, dtype = (16, E4M3) if form == "nvfp4" else (32, E8M0)
        values *= spread(scale.view(dtype), 1, block)
    elif scale is not None:
        values *= spread(scale, *((128, 128) if form == "fp8_block" else (1, 1)))
    if name + "_global_scale" in tensors:
        scales = tensors[name + "_global_scale"].reshape(len(data), -1, 1)
        scales = spread(scales, data.shape[1] // scales.shape[1], 1)
        divides = keys.get("scale_terms") == "compressed_tensors"
        values = values / scales if divides else values * scales
    return values


def distances(got, wanted):
    """Each token's relative L2 distance."""
    wanted = wanted.astype(np.float64).reshape(got.shape)
    return np.linalg.norm(got.astype(np.float64) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
