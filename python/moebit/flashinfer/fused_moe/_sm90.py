"""The layout of MXFP4 weights for CUTLASS on Hopper, whose threads widen them to BF16."""

from typing import Any

import torch
from torch import Tensor

import moebit

from .._checks import expect, multiple, refuse

# Where each bit of a byte's low nibble goes, for the four bytes of a word. High nibbles go 16 on.
_LOW_NIBBLES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
_PLACES = [bit + high for nibble in _LOW_NIBBLES for high in (0, 16) for bit in nibble]
# A tile has 16 rows of 32 bytes. These order the axes of _bytes and of _scales.
_BYTE_ORDER, _SCALE_ORDER = (0, 5, 2, 3, 4, 7, 6, 1), (0, 3, 2, 1, 4)


def _moved_bits(data: Tensor, places: list[int]) -> Tensor:
    words = data.contiguous().view(torch.int32)
    moved = torch.zeros_like(words)
    for bit, place in enumerate(places):
        moved |= (words >> bit & 1) << place
    return moved.view(torch.uint8)


def _inverse(order: Any) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _reordered(tensor: Tensor, axes: tuple[int, ...], order: tuple[int, ...], back: bool) -> Tensor:
    if back:
        return tensor.reshape([axes[axis] for axis in order]).permute(_inverse(order))
    return tensor.reshape(axes).permute(order)


def _bytes(data: Tensor, back: bool) -> Tensor:
    axes = (-1, 2, 8, data.shape[2] // 32, 2, 2, 2, 4)
    return _reordered(data, axes, _BYTE_ORDER, back).reshape(data.shape)


def _scales(scales: Tensor, blocks: int, back: bool) -> Tensor:
    return _reordered(scales, (-1, 4, 16, blocks // 4, 4), _SCALE_ORDER, back)


def interleave_moe_weights_for_sm90_mixed_gemm(weight: Tensor, quant_type: str = "fp4") -> Tensor:
    if quant_type != "fp4":
        raise refuse(f"Hopper's layout for quant_type={quant_type!r}")
    expect("weight", weight, torch.uint8, error=ValueError)
    multiple("the number of rows", weight.shape[1], 16)
    multiple("the depth", 2 * weight.shape[2], 64)
    return _moved_bits(_bytes(weight, back=False), _PLACES)


def interleave_moe_scales_for_sm90_mixed_gemm(scales: Tensor, group_size: int = 32) -> Tensor:
    if group_size != 32 or scales.itemsize != 1:
        raise refuse("Hopper's layout for other scales than MXFP4's")
    experts, rows, blocks = scales.shape
    multiple("the number of rows", rows, 64, ValueError)
    multiple("the depth", 32 * blocks, 128, ValueError)
    return _scales(scales, blocks, back=False).reshape(experts, rows // 64, blocks // 4, 16, 16)


def undo_interleave(given: dict[str, Any]) -> dict[str, Any]:
    """To the layout `cutlass`."""
    plain = dict(given)
    for name in ("w13", "w2"):
        experts, rows, width = given[name].shape
        plain[name] = _bytes(_moved_bits(given[name], _inverse(_PLACES)), back=True)
        scales = _scales(given[f"{name}_scale"], width // 16, back=True)
        plain[f"{name}_scale"] = moebit.swizzle(scales.reshape(experts, rows, -1))
    return plain
