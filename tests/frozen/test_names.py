"""Holds Python's names, the command's flags and the keys of its JSON against the stored lists.

With MOEBIT_RECORD=1, as under `make record`, it stores them instead.
"""

import dataclasses
import difflib
import enum
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import moebit
import moebit.validate
from moebit._library import paths

pytest.importorskip("torch")
write_model = importlib.import_module("test_checkpoint").write_model

PACKAGE = Path(moebit.__file__).parent
PROTOCOLS = ("__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__")
# Each has every key of one kind of line. `probe` needs a GPU, so tests/probe holds its keys.
JSON_RUNS = """
info
gen moe --shape 64,32,4,2 --tokens 4 -o case
gen norm --suite suite
info case
run case -o right
run case -o wrong --set activation=gelu
add case wrong -o added
add case --decline reason -o declined
upgrade case -o upgraded
check added
check declined
check case
import model -o layer
check layer --checkpoint broken
lint broken
fuzz quantize --against recipe=vllm --rounds 30 --trials 1
shrink case --command false --trials 1 -o small
selftest --op approximations
selftest --op dot --rounds 20 --plant sm80 --save saved
bench --shape tiny --tokens 1 --rounds 1
bench --shape tiny --tokens 1 --rounds 1 --rows nvfp4/nvfp4/exact
bench --shape tiny --tokens 2 --rounds 1 --op exchange --ranks 2
"""
# The keys of these objects are data.
TABLES = ("metadata", "tensors", "baselines", "counts")


def hold(name, lines):
    path, found = Path(__file__).with_name(name), sorted(set(lines))
    if os.environ.get("MOEBIT_RECORD"):
        path.write_text("\n".join(found) + "\n")
    stored = path.read_text().splitlines()
    if changes := list(difflib.unified_diff(stored, found, "stored", "found", n=0, lineterm="")):
        advice = "If that is meant, `make record` stores the new list."
        pytest.fail("\n".join([*changes, advice]), pytrace=False)


def parameters(function):
    """Without annotations. Keywords that no TypedDict lists are fields in interface.txt."""
    signature, listed = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if typed := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
            listed = sorted(inspect.unwrap(function).__globals__[typed[1]].__annotations__)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p for p in plain if p.name != "self"]))
    return re.sub(r" at 0x\w+", "", text) + (f" with {', '.join(listed)}" if listed else "")


def describe_class(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("moebit")]
    bases = [base.__name__ for base in kind.__bases__ if not base.__name__.startswith("_")]
    yield f"{name}: class of {', '.join(bases)}"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{key} = {item.value!r}" for key, item in kind.__members__.items())
        return
    if fields := getattr(kind, "_fields", None):
        yield f"{name}({', '.join(fields)})"
    elif any("__init__" in vars(base) for base in own):
        yield name + parameters(kind.__init__)
    members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    if "__init__" in vars(kind) and not dataclasses.is_dataclass(kind):
        used = re.findall(r"self\.(\w+)", inspect.getsource(kind.__init__))
        members.update(key for key in used if not hasattr(kind, key))
    for key in members:
        if key in PROTOCOLS or not key.startswith("_"):
            yield from describe(f"{name}.{key}", getattr(kind, key, None))


def describe(name, item):
    if inspect.isclass(item) and item.__module__.startswith("moebit"):
        yield from describe_class(name, item)
    elif inspect.isfunction(inspect.unwrap(item)) or inspect.ismethod(item):
        yield name + parameters(item)
    else:
        yield name


def public_modules():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name:
            yield importlib.import_module(name)


def python_lines():
    """What several modules offer is described once, under its shortest name."""
    first = {}
    for module in sorted(public_modules(), key=lambda m: (m.__name__.count("."), m.__name__)):
        here = module.__name__
        defined = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == here]
        for key in getattr(module, "__all__", [k for k in defined if not k.startswith("_")]):
            name, item = f"{here}.{key}", getattr(module, key)
            if callable(item) and first.setdefault(id(item), name) != name:
                yield f"{name} is {first[id(item)]}"
            else:
                yield from describe(name, item)


def test_python_names():
    hold("python.txt", python_lines())


def output(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False).stdout


def flag_lines(title, text):
    yield title
    for usage in re.findall(r"^  (-\S+(?: \S+)*?)(?: [a-z].*|  .*)?$", text, re.M):
        value = " VALUE" if re.search(r" [A-Z]", usage) else ""
        yield from (f"{title} {flag}{value}" for flag in re.findall(r"--?[a-z][\w-]*", usage))


def test_flags():
    lines = []
    for name in re.findall(r"^  (\w+) ", output(paths.command, "--help"), re.M):
        lines += flag_lines(f"moebit {name}", output(paths.command, name, "--help"))
    for name in ("flashinfer", "vllm"):
        text = output(sys.executable, "-m", "moebit.validate", name, "--help")
        lines += flag_lines(f"python -m moebit.validate {name}", text)
    hold("flags.txt", lines)


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.endswith(TABLES) else key}"
            yield inner
            yield from keys(inner, item)


def test_json_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nan_scale = {"model.layers.1.mlp.experts.2.down_proj.weight_scale_2": np.array(np.nan, "f4")}
    for name, changes in (("model", {}), ("broken", nan_scale)):
        Path(name).mkdir()
        write_model(Path(name), quantized=True, **changes)
    lines = []
    for words in map(str.split, JSON_RUNS.strip().splitlines()):
        printed = output(paths.command, *words, "--json").splitlines()
        assert printed, words
        for line in printed:
            lines += keys(f"{words[0]}: ", json.loads(line))

    rows = [moebit.testing._row.Row("case", "function", "skipped", "detail")]
    subject = moebit.validate._subject(moebit, gpu=False)
    monkeypatch.setattr(moebit.validate, "_flashinfer", lambda _: (rows, subject))
    moebit.validate.main(["flashinfer", "-o", "report"])
    lines += keys("moebit.validate: ", json.loads(Path("report/report.json").read_text()))
    hold("json.txt", lines)
