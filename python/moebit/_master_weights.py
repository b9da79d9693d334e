"""Quantizing a stack of experts' float matrices into the arguments of `Weights`."""

from __future__ import annotations

import torch

from moebit._arrays import Array
from moebit._formats import GLOBAL_SCALE_RANGES
from moebit._numerics import NumericsLike
from moebit._quantize import quantize


def quantize_experts(
    name: str, weights: Array, format: str, numerics: NumericsLike
) -> dict[str, Array]:
    """Each expert has a global scale of its own, if the format has one. Gate and up share it."""
    weights = weights.detach()
    made: list[Array] = []
    outer = []
    for matrix in weights:
        if format == "nvfp4":
            outer.append(
                matrix.abs().max().float().clamp(min=2**-100)[None] / GLOBAL_SCALE_RANGES[format]
            )
            made.append(quantize(matrix, format, global_decode_scale=outer[-1], numerics=numerics))
        else:
            rows = 128 if format == "fp8_block" else 1
            made.append(quantize(matrix, format, block_rows=rows, numerics=numerics))
    tensors = {name: torch.stack([one.data for one in made])}
    if format == "fp8_tensor":
        outer = [one.scale.flatten() for one in made]
    elif made[0].scale is not None:
        tensors[f"{name}_scale"] = torch.stack([one.scale for one in made])
    if outer:
        tensors[f"{name}_global_scale"] = torch.cat(outer)
    return tensors
