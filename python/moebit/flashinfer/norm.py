"""RMSNorm, with a fused add and with FP8 output."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

import moebit

from ._arithmetic import divide, scale_rows
from ._calls import Call, entry_point, present
from ._checks import HALVES, expect, require
from ._graph import replayable
from ._numerics import case_keys, numerics_of
from ._switches import env_flag_enabled

Result = TypeVar("Result")
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def _numerics() -> moebit.Numerics:
    if env_flag_enabled("FLASHINFER_USE_CUDA_NORM"):
        return numerics_of("trtllm", norm_tree="flashinfer_cuda")
    return numerics_of("cutedsl")


def norm_inputs(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float) -> dict[str, Any]:
    expect("input", x, HALVES)
    require(x.ndim in (2, 3), f"input must have 2 or 3 axes, not {x.ndim}")
    expect("weight", weight, x.dtype, x.shape[-1:])
    expect("residual", residual, x.dtype, x.shape)
    return present(x=x, weight=weight, residual=residual, eps=eps)


def _call(
    inputs: dict[str, Any],
    run: Callable[[dict[str, Any]], Result],
    results: Callable[[Result], Mapping[str, Tensor]],
) -> Call[Result]:
    numerics = _numerics()
    return Call(
        "norm",
        lambda: run(inputs | {"numerics": numerics}),
        lambda: inputs | case_keys(numerics) | {"variant": "single_rounding"},
        results,
    )


def _plain(x: Tensor, weight: Tensor, eps: float, out: Tensor | None, center: int) -> Call[Tensor]:
    inputs = norm_inputs(x, weight, None, eps) | {"gain_center": center}
    expect("out", out, x.dtype, x.shape)
    return _call(inputs, lambda options: moebit.norm(y=out, **options).y, lambda y: {"y": y})


def _fused_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, center: int) -> Call[None]:
    def run(options: dict[str, Any]) -> None:
        moebit.norm(y=x, residual_out=residual, **options)

    inputs = norm_inputs(x, weight, residual, eps) | {"gain_center": center}
    return _call(inputs, run, lambda _: {"y": x, "residual": residual})


@entry_point
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Call[Tensor]:
    return _plain(input, weight, eps, out, center=0)


@entry_point
def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Call[Tensor]:
    """The gain is 1 + weight."""
    return _plain(input, weight, eps, out, center=1)


@entry_point
def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> Call[None]:
    """In place: `residual` becomes the sum, and `input` its norm."""
    return _fused_add(input, residual, weight, eps, center=0)


@entry_point
def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> Call[None]:
    return _fused_add(input, residual, weight, eps, center=1)


def _to_fp8(out: Tensor, inputs: dict[str, Any], scale: Tensor | float) -> None:
    """The norm is not rounded to 16 bits on its way, so the library is asked for it in fp32."""
    x = inputs["x"]
    expect("out", out, FP8_TYPES, x.shape)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device).reshape(-1)
    require(len(scale) == 1, f"scale must have one element, not {len(scale)}", ValueError)
    normed = moebit.norm(**inputs | {"x": x.float()}, numerics=_numerics())
    if out.dtype == torch.float8_e4m3fn:
        moebit.quantize(normed.y, "fp8_tensor", global_decode_scale=scale, data=out)
    else:  # the library has no scaled E5M2
        scaled = scale_rows(normed.y.flatten(0, -2), divide(1, scale))
        moebit.quantize(scaled.view(x.shape), "e5m2", data=out)
    if "residual" in inputs:
        inputs["residual"].copy_(normed.residual_out)


@replayable
def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`out` becomes the norm over `scale`, saturated to its FP8 type."""
    _to_fp8(out, norm_inputs(input, weight, None, eps), scale)


@replayable
def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Likewise of input + residual, which `residual` becomes."""
    _to_fp8(out, norm_inputs(input, weight, residual, eps), scale)
