"""`python -m moebit.validate vllm`: layers through vLLM's backends, against their checkpoints."""

from __future__ import annotations

import contextlib
import gc
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import moebit
from moebit.testing._layer import run_layer, with_tokens
from moebit.testing._row import Row
from moebit.vllm import _tiny
from moebit.vllm._layer import NotTakenError, VllmLayer, start

# The backends whose kernels moebit stands in for, each with its preset.
ON_HOST = {
    "flashinfer_trtllm": "trtllm",
    "flashinfer_cutedsl": "cutedsl",
    "flashinfer_cutlass": "cutlass",
}
WITH_MXFP8_TOKENS = ("flashinfer_trtllm_afp8", "flashinfer_cutlass_afp8")
ON_GPU = {
    "triton": "vllm_triton",
    "deep_gemm": "deepgemm_hopper",
    "cutlass": "vllm_cutlass",
    "marlin": "marlin",
    "humming": "humming",
    "flashinfer_b12x": None,
}
WEIGHT_ONLY = ("marlin", "humming")
# How vLLM's router differs from TRT-LLM's, which is the one in the preset trtllm.
VLLMS_ROUTER = {"weights_type": "f32", "router_exp": "exact", "router_sigmoid": "exp"}
VLLMS_ROUTER |= {"division": "exact", "softmax": "reciprocal"}
# vLLM's classes for these models multiply the output by the routed scaling factor themselves.
SCALE_THE_OUTPUT = {"deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25", "unlimited_ocr_text"}
SCALE_THE_OUTPUT |= {"glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "laguna", "beam", "nemotron_h"}


def _place_in_vllm(error: Exception) -> str:
    """The last two calls in vLLM's layers, which are where an argument went missing."""
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if "/vllm/model_executor/" in f.filename
    ]
    return "".join(f", from {f.name} ({Path(f.filename).name}:{f.lineno})" for f in frames[:-3:-1])


def _preset(backend: str) -> str | None:
    """Where the judge's search starts, and what --exact demands."""
    name = backend.removesuffix("_afp8")
    if name == "flashinfer_cutlass" and current_platform.is_device_capability_family(90):
        return "cutlass_hopper"
    return (ON_HOST | ON_GPU).get(name)


def _with_vllms_router(case: moebit.Case) -> moebit.Case:
    for key, value in VLLMS_ROUTER.items():
        with contextlib.suppress(moebit.InvalidError):  # this routing method does not read it
            (changed := case.replace(**{key: value}))._check_inputs()
            case = changed
    return case


def _scales_remark(case: moebit.Case) -> str:
    """No backend on CUDA reads a checkpoint's scale_fmt, and the judge holds a case to it."""
    if case.metadata.get("act_format") != "fp8_block":
        return ""
    stated = case.metadata.get("scale_type", "f32")
    other = "f32" if stated == "ue8m0" else "ue8m0"
    if case.replace(scale_type=other).judge().verdict in ("identical", "consistent"):
        return f"; the activations have {other} scales, not the checkpoint's {stated}"
    if is_deep_gemm_e8m0_used():
        return (
            f"; the checkpoint gives activations {stated} scales, but VLLM_USE_DEEP_GEMM_E8M0 "
            "gives tokens ue8m0 ones, and a fused kernel may keep f32 ones between its GEMMs"
        )
    return ""


def _row_of(
    name: str, folder: Path, about: Any, case: moebit.Case, backend: str, options: Any
) -> Row:
    try:
        engine = VllmLayer(folder, about, case, backend)
        engine.load()
        y = run_layer(engine, case, start())
    except NotTakenError as error:
        return Row.raised(name, backend, error, "skipped")
    except Exception as error:  # whatever vLLM raises on a layer that it took is a finding
        row = Row.raised(name, backend, error)
        row.detail += _place_in_vllm(error)
        return row
    # The tokens' format is the backend's choice only if the checkpoint states none, or if one
    # picks the backend for not quantizing them.
    stated = case.metadata.get("act_format", "bf16")
    act_format = engine.act_format if stated == "bf16" or backend in WEIGHT_ONLY else stated
    made = case.replace(numerics=_preset(backend), act_format=act_format).with_results({"y": y})
    if _preset(backend) == "trtllm" and not engine.kernel_routes:
        made = _with_vllms_router(made)
    row = Row.judged(name, backend, made, options.exact, options.output)
    row.detail += "" if act_format == stated else f", with {act_format} tokens"
    row.detail += _scales_remark(made) if row.verdict in ("wrong", "undecided") else ""
    return row


def _rows_of(
    name: str, folder: Path, options: Any, backends: Sequence[str], **keys: Any
) -> Iterator[Row]:
    checkpoint = moebit.Checkpoint(folder)
    about = checkpoint.describe(options.layer, routed_only=True)
    layer = checkpoint.read(about.layer, routed_only=True)
    scaled = float(layer.metadata.get("routed_scaling_factor", 1)) != 1
    if scaled and about.model_type in SCALE_THE_OUTPUT:
        layer = layer.replace(apply_routed_scale_to_output=True)
    if about.model_type == "gpt_oss" and about.act_format == "mxfp8":
        layer = layer.replace(act_format="bf16")  # its checkpoints state none; moebit chose MXFP8
    case = with_tokens(layer.replace(**keys), None, options.seed)
    if case.metadata["format"] == "mxfp4" and not options.backend:
        backends = [*backends, *WITH_MXFP8_TOKENS]
    for backend in backends:
        yield _row_of(name, folder, about, case, backend, options)
        if options.checkpoint is not None:
            gc.collect()  # a layer and its config refer to each other, and hold gigabytes


def rows(options: Any, on_gpu: bool) -> Iterator[Row]:
    backends = options.backend or [*ON_HOST, *(ON_GPU if on_gpu else ())]
    if options.checkpoint is not None:
        yield from _rows_of(
            options.checkpoint.resolve().name, options.checkpoint, options, backends
        )
        return
    sweep = _tiny.sweep()
    for part in options.only or ():
        if not any(part in tiny.name for tiny in sweep):
            names = ", ".join(tiny.name for tiny in sweep)
            raise moebit.InvalidError(f"--only {part} matches none of these names: {names}")
    for tiny in sweep:
        if not options.only or any(part in tiny.name for part in options.only):
            with tempfile.TemporaryDirectory() as scratch:
                tiny.save(folder := Path(scratch, tiny.name), options.seed)
                yield from _rows_of(tiny.name, folder, options, backends, **tiny.keys)
