"""The stand-in's interface against that of the installed FlashInfer, so that drift shows."""

import importlib
import json
import os
import subprocess
import sys

import pytest

# Run in a process of its own for the real package, which this one hides.
DESCRIBE = """
import enum, importlib, inspect, json, sys

def default(value):
    if isinstance(value, enum.Enum):
        return value.value
    return value if isinstance(value, (int, float, str, type(None))) else "other"

def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else default(p.default)]
            for p in listed]

def describe(path):
    module, _, names = path.partition(":")
    try:
        thing = importlib.import_module(module)
        for name in names.split("."):
            thing = getattr(thing, name)
    except (ImportError, AttributeError):
        return None
    if isinstance(thing, enum.EnumMeta):
        return {member.name: member.value for member in thing}
    return parameters(thing.__init__ if inspect.isclass(thing) else thing)

if __name__ == "__main__":
    json.dump({path: describe(path) for path in json.load(sys.stdin)}, open(sys.argv[1], "w"))
"""

MODULES = (
    "flashinfer",
    "flashinfer.fused_moe",
    "flashinfer.fused_moe.core",
    "flashinfer.moe_ep",
    "flashinfer.tllm_enums",
)
METHODS = (
    "flashinfer.fused_moe:CuteDslMoEWrapper.run",
    "flashinfer.moe_ep:MoEEpMegaLayer.forward",
    "flashinfer.moe_ep:MoEEpMegaLayer.warmup",
    "flashinfer.moe_ep:MoEEpMegaLayer.create_workspace",
    "flashinfer.moe_ep:NVLinkOneSidedAlltoAll.dispatch",
    "flashinfer.moe_ep:NVLinkOneSidedAlltoAll.combine",
    "flashinfer.cute_dsl.blockscaled_gemm:grouped_gemm_nt_masked",
    "flashinfer.cute_dsl.utils:convert_sf_to_mma_layout",
    "flashinfer.cute_dsl.utils:convert_row_major_sf_to_mma_layout",
)
OWN = {"as_b200", "install", "uninstall", "set_numerics"}
ELSEWHERE = "flashinfer:trtllm_mxint4"  # FlashInfer has these in fused_moe alone
# What engines pass to other releases, and docs/how-to/replace-flashinfer.md lists.
FURTHER = {
    "trtllm_fp4_block_scale_routed_moe": {"tile_tokens_dim"},
    "cute_dsl_fused_moe_nvfp4": {
        "tactic",
        "localized_options",
        "swap_ab",
        "routing_weights_before_fc2",
    },
    "RoutingMethodType": {"LogitBiasSigmoid", "LogitBiasSigmoidRenorm"},
    "Nvfp4CutedslMegaMoeConfig": {"apply_topk_in_fc1"},
    "Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig": {"apply_topk_in_fc1"},
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each name's description here and in FlashInfer."""
    paths = list(METHODS)
    for name in MODULES:
        module = importlib.import_module(name)
        public = getattr(module, "__all__", None) or [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__
            and key.isidentifier()
            and key[0] != "_"
        ]
        paths += [
            f"{name}:{key}" for key in public if callable(getattr(module, key)) and key not in OWN
        ]
    folder = tmp_path_factory.mktemp("flashinfer")
    offline = {"FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_WORKSPACE_BASE": str(folder)}
    subprocess.run(
        [sys.executable, "-c", DESCRIBE, folder / "real.json"],
        input=json.dumps(paths).encode(),
        env=os.environ | offline,
        check=True,
    )
    real, scope = json.loads((folder / "real.json").read_text()), {"__name__": "describe"}
    exec(DESCRIBE, scope)
    return {path: (scope["describe"](path), real[path]) for path in paths}


def differences(path, ours, real):
    further = FURTHER.get(path.partition(":")[2], set())
    if real is None:
        return [] if path.startswith(ELSEWHERE) else ["FlashInfer has no such name"]
    if isinstance(real, dict):
        return sorted({(k, v) for k, v in ours.items() if k not in further} ^ set(real.items()))
    open_ended = [any(kind == "VAR_KEYWORD" for _, kind, _ in side) for side in (ours, real)]
    defaults = [{n: d for n, kind, d in side if "VAR" not in kind} for side in (ours, real)]
    positional = [
        [n for n, kind, _ in side if kind == "POSITIONAL_OR_KEYWORD"] for side in (ours, real)
    ]
    found = [f"{n} is ours alone" for n in defaults[0].keys() - defaults[1].keys() - further]
    found = [] if open_ended[1] else found
    # The records of moe_ep have only the fields that engines set. Any other raises TypeError.
    partial = open_ended[0] or (
        "moe_ep" in path and path.partition(":")[2].count(".") == 0 and defaults[0].get("self")
    )
    found += [f"{n} is missing" for n in defaults[1].keys() - defaults[0].keys() if not partial]
    found += [
        f"{n} defaults to {d}, not {defaults[1][n]}"
        for n, d in defaults[0].items()
        if defaults[1].get(n, d) != d
    ]
    if (
        positional[0][: len(positional[1])]
        != positional[1][: len(positional[0]) if partial else None]
    ):
        found.append(f"the order is {positional[0]}, not {positional[1]}")
    return found


def test_names_arguments_and_defaults_are_flashinfers(pairs):
    assert len(pairs) > 100
    drift = {path: found for path, pair in pairs.items() if (found := differences(path, *pair))}
    assert not drift, json.dumps(drift, indent=1)


def test_drift_would_show(pairs):
    path = "flashinfer:cutlass_fused_moe"
    ours, real = pairs[path]
    assert differences(path, ours, [*real, ["later", "KEYWORD_ONLY", None]]) == ["later is missing"]
    assert differences(path, [ours[1], ours[0], *ours[2:]], real)
