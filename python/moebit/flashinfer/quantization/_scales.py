"""Scale layouts and row shuffles."""

import functools
import math

import torch
from torch import Tensor

import moebit

from .._checks import dense, expect, require
from .._graph import replayable
from ..tllm_enums import SfLayout
from ..utils import get_shuffle_matrix_a_row_indices, get_shuffle_matrix_sf_a_row_indices


def layout_name(layout: int) -> str:
    return SfLayout(layout).name.removeprefix("layout_")


def layout_of(swizzled: bool, small_tiles: bool = False) -> SfLayout:
    if not swizzled:
        return SfLayout.layout_linear
    return SfLayout.layout_8x4 if small_tiles else SfLayout.layout_128x4


@functools.lru_cache(maxsize=256)
def swizzled_size(rows: int, cols: int, layout: str = "128x4") -> int:
    return math.prod(moebit.padded_scale_shape(layout, rows, cols))


def gather_rows(matrix: Tensor, order: Tensor) -> Tensor:
    """PyTorch cannot index every one-byte type."""
    movable = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    return movable[order.to(matrix.device)].view(matrix.dtype)


@replayable
def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Linear scales [M, C] or [B, M, C] to a flat 128x4 tensor, each matrix padded with zeros."""
    expect("unswizzled_sf", unswizzled_sf, (torch.uint8, torch.bfloat16), error=AssertionError)
    require(unswizzled_sf.ndim in (2, 3), "unswizzled_sf must have 2 or 3 axes")
    swizzled = moebit.swizzle(unswizzled_sf).view(-1)
    if out is None:
        return swizzled
    expect("out", out, swizzled.dtype, error=ValueError)
    dense("out", out, ValueError).view(swizzled.shape).copy_(swizzled)
    return out


def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    return gather_rows(
        input_tensor, get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)
    )


def shuffle_matrix_sf_a(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    order = get_shuffle_matrix_sf_a_row_indices(input_tensor, epilogue_tile_m, num_elts_per_sf)
    return block_scale_interleave(gather_rows(input_tensor, order))
