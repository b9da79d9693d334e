"""The binding agrees with the compiler, and reaches all of the C API."""

import ctypes
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moebit
import moebit.testing
from moebit import _checkpoint, _finalize, _moe, _route, _weights
from moebit._fields import fields_of
from moebit._library import c, headers, paths


def test_layouts_are_the_compilers(tmp_path):
    compiler = shutil.which(os.environ.get("CC", "cc")) or pytest.skip("there is no C compiler")
    names = sorted(path.name for path in (paths.include / "moebit").glob("*.h"))
    lines = [f"#include <moebit/{name}>" for name in names]
    for name in headers.structs:
        ctype = headers.named(name)
        claims = [f"sizeof({name}) == {ctypes.sizeof(ctype)}"]
        for field in headers.fields(name):
            made = getattr(ctype, field.name)
            claims.append(f"offsetof({name}, {field.name}) == {made.offset}")
            claims.append(f"sizeof((({name} *)0)->{field.name}) == {made.size}")
        lines += [f'_Static_assert({claim}, "");' for claim in claims]
    for name, constants in headers.enums.items():
        names = moebit.choices(name.removeprefix("moebit_"))
        lines.append(f'_Static_assert({constants[-1]} + 1 == {len(names)}, "");')
    (tmp_path / "layouts.c").write_text("\n".join(lines))
    command = [compiler, "-std=c11", "-fsyntax-only", f"-I{paths.include}", tmp_path / "layouts.c"]
    subprocess.run(command, check=True)
    assert len(lines) > 500


def test_every_declared_function_is_read_and_exported():
    text = "".join(path.read_text() for path in (paths.include / "moebit").glob("*.h"))
    assert len(headers.functions) == len(re.findall(r"^MOEBIT_API", text, re.M))
    for name in headers.functions:
        assert getattr(c, name.removeprefix("moebit_")).argtypes is not None


def keywords(function, *options):
    return {
        *inspect.signature(function).parameters,
        *(k for o in options for k in o.__annotations__),
    }


# A struct, the keywords that fill it, and the fields that have another name or are derived.
REACH = {
    "context_config": (keywords(moebit.Context), "stream"),
    "quantize_args": (keywords(moebit.quantize), "global_scale_out global_decode_scale_out"),
    "dequantize_args": (keywords(moebit.dequantize), ""),
    "dot_args": (keywords(moebit.dot), ""),
    "evaluate_args": (keywords(moebit.evaluate), ""),
    "route_args": (keywords(moebit.route, _route.RouteOptions), "method x"),
    "norm_args": (keywords(moebit.norm, _finalize.NormOptions), ""),
    "finalize_args": (keywords(moebit.finalize, _finalize.FinalizeOptions), ""),
    "arrange_args": (
        keywords(moebit.arrange),
        "layout inverse arranged_data arranged_scale arranged_bias",
    ),
    "permute_args": (keywords(moebit.permute), "expert_offsets row_map row_tokens"),
    "weights_args": (keywords(moebit.Weights, _weights.WeightsOptions), "layout keep_count"),
    "moe_args": (
        keywords(moebit.moe, _moe.LayerOptions),
        "route replicas finalize last_stage topk_ids_out topk_weights_out",
    ),
    "replicas_args": (keywords(moebit.choose_replicas), "physical_ids"),
    "rebalance_args": (keywords(moebit.rebalance), " ".join(moebit.Placement._fields)),
    "parallel": (keywords(moebit.ParallelLayer), ""),
    "dispatch_args": (
        keywords(moebit.Comm.dispatch),
        "payload_count received_counts target_ranks target_rows",
    ),
    "combine_rows_args": (keywords(moebit.Comm.combine_rows), ""),
    "generate_options": (keywords(moebit.Case.generate), "reserved"),
    "checkpoint_options": (keywords(moebit.Checkpoint.read, _checkpoint.CheckpointOptions), ""),
}


@pytest.mark.parametrize("struct", REACH)
def test_every_field_has_a_keyword(struct):
    reached, otherwise = REACH[struct]
    assert fields_of(struct).keys() - reached == set(otherwise.split())


def test_no_option_has_outlived_its_field():
    assert _weights.WeightsOptions.__annotations__.keys() <= fields_of("weights_args").keys()
    assert _finalize.FinalizeOptions.__annotations__.keys() <= fields_of("finalize_args").keys()


def test_the_manual_has_every_public_name():
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join(page.read_text() for page in docs.rglob("*.md"))
    written = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.S))))
    assert {*moebit.__all__, *moebit.testing.__all__} - written == set()


def python(code, **environment):
    package = Path(moebit.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(package)} | environment
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("module", ["moebit.nn", "moebit.flashinfer"])
def test_torch_and_pytest_are_optional(module):
    finished = python(
        "import sys; sys.modules['torch'] = sys.modules['pytest'] = None\n"
        "import moebit, moebit.testing\n"
        "case = moebit.Case.generate('quantize')\n"
        "print(moebit.testing.assert_matches(case.run().results, case).verdict)\n"
        f"import {module}"
    )
    assert finished.stdout == "identical\n"
    assert f"{module} needs PyTorch" in finished.stderr


def test_a_wrong_build_folder_is_named(tmp_path):
    finished = python("import moebit", MOEBIT_BUILD_DIR=str(tmp_path))
    assert f"MOEBIT_BUILD_DIR ({tmp_path}) is not a CMake build folder" in finished.stderr
