"""CUTLASS's layer on FP16 weights, stage by stage, since the library's layer rounds to BF16."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import moebit
from moebit._activate import activate

from .._arithmetic import add
from .._numerics import numerics_of

CONSTANTS = ("swiglu_alpha", "swiglu_beta", "swiglu_limit", "situ_beta", "situ_linear_beta")


def _project(x: Tensor, given: Mapping[str, Any], name: str, expert: int, numerics: Any) -> Tensor:
    """The sums are rounded to the type of `x` before the bias is added."""
    format, bias = given["format"], given.get(f"{name}_bias")
    sums = moebit.dot(x, given[name][expert], format, format, numerics=numerics)
    rounded = moebit.quantize(sums, format).data
    return rounded if bias is None else add(rounded, bias[expert].expand_as(rounded))


def _expert(x: Tensor, given: Mapping[str, Any], expert: int, numerics: Any) -> Tensor:
    halves = _project(x, given, "w13", expert, numerics).split(given["w2"].shape[2], 1)
    constants = {
        name: float(value[expert] if isinstance(value, Tensor) else value)
        for name, value in given.items()
        if name in CONSTANTS
    }
    h = activate(
        halves[-1],
        halves[0] if len(halves) == 2 else None,
        numerics_of("cutlass", gemm1_out="fp32", intermediate="fp32"),
        activation=given["activation"],
        **constants,
    )
    return _project(moebit.quantize(h, given["format"]).data, given, "w2", expert, numerics).float()


def staged_layer(
    given: Mapping[str, Any], options: Mapping[str, Any], y: Tensor | None, numerics: Any
) -> Tensor:
    """Takes the arguments of moebit.Weights and moebit.moe. It has their bits for BF16."""
    x, local = options["x_data"], options["topk_ids"] - options["local_expert_offset"]
    absent = (local < 0) | (local >= len(given["w2"]))
    rows = x.new_zeros(*local.shape, x.shape[1], dtype=torch.float32)
    for expert in local[~absent].unique().tolist():
        tokens, slots = (local == expert).nonzero(as_tuple=True)
        rows[tokens, slots] = _expert(x[tokens], given, expert, numerics)
    routes = torch.arange(local.numel(), dtype=torch.int32, device=x.device).view(local.shape)
    return moebit.finalize(
        rows.flatten(0, 1),
        routes.masked_fill(absent, -1),
        options["topk_weights"],
        out_dtype=options["out_dtype"],
        y=y,
        numerics=numerics,
    ).y
