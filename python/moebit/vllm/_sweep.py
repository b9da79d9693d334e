"""`python -m moebit.validate vllm`: layers through vLLM's backends, against their checkpoints."""

from __future__ import annotations

import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import moebit
from moebit.testing._layer import run_layer, with_tokens
from moebit.testing._row import Row
from moebit.vllm import _tiny
from moebit.vllm._layer import NotTakenError, VllmLayer, start

TOKENS = 16
# The backends whose kernels moebit stands in for, each with its preset.
ON_HOST = {
    "flashinfer_trtllm": "trtllm",
    "flashinfer_cutedsl": "cutedsl",
    "flashinfer_cutlass": "cutlass",
}
WITH_MXFP8_TOKENS = ("flashinfer_trtllm_afp8", "flashinfer_cutlass_afp8")
ON_GPU = ("triton", "deep_gemm", "cutlass", "marlin", "humming", "flashinfer_b12x")


def _place_in_vllm(error: Exception) -> str:
    """The last two calls in vLLM's layers, which are where an argument went missing."""
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if "/vllm/model_executor/" in f.filename
    ]
    return "".join(f", from {f.name} ({Path(f.filename).name}:{f.lineno})" for f in frames[:-3:-1])


def _with_engines_scales(case: moebit.Case) -> tuple[moebit.Case, str]:
    """In vLLM the backend decides whether the activations' scales are powers of two."""
    if case.metadata.get("scale_type") == "ue8m0" and case.judge().verdict == "wrong":
        plain = case.replace(scale_type="f32")
        if plain.judge().verdict in ("identical", "consistent"):
            return plain, "; the activations have fp32 scales, not the checkpoint's ue8m0"
    return case, ""


def _rows_of(
    name: str, folder: Path, options: Any, backends: Sequence[str], **keys: Any
) -> Iterator[Row]:
    checkpoint = moebit.Checkpoint(folder)
    about = checkpoint.describe(options.layer, routed_only=True)
    layer = checkpoint.read(about.layer, routed_only=True).replace(**keys)
    case = with_tokens(layer, TOKENS, options.seed)
    if case.metadata["format"] == "mxfp4" and not options.backend:
        backends = [*backends, *WITH_MXFP8_TOKENS]
    for backend in backends:
        try:
            engine = VllmLayer(folder, about, case, backend)
            engine.load()
            y = run_layer(engine, case, start())
        except NotTakenError as error:
            yield Row.raised(name, backend, error, "skipped")
        except Exception as error:  # whatever vLLM raises on a layer that it took is a finding
            row = Row.raised(name, backend, error)
            row.detail += _place_in_vllm(error)
            yield row
        else:
            made = case.replace(
                numerics=ON_HOST.get(backend.removesuffix("_afp8")), act_format=engine.act_format
            )
            made, remark = _with_engines_scales(made.with_results({"y": y}))
            row = Row.judged(name, backend, made, options.exact, options.output)
            row.detail += remark
            yield row


def rows(options: Any, on_gpu: bool) -> Iterator[Row]:
    backends = options.backend or [*ON_HOST, *(ON_GPU if on_gpu else ())]
    if options.checkpoint is not None:
        yield from _rows_of(
            options.checkpoint.resolve().name, options.checkpoint, options, backends
        )
        return
    for tiny in _tiny.sweep():
        if not options.only or any(part in tiny.name for part in options.only):
            with tempfile.TemporaryDirectory() as scratch:
                tiny.save(folder := Path(scratch, tiny.name), options.seed)
                yield from _rows_of(tiny.name, folder, options, backends, **tiny.keys)
