"""The view of 128x4 scales that the CuteDSL kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

import moebit

from .._checks import dense_bytes, expect, require
from ..utils import ceil_div

# The view's axes, among [groups, row tiles, column tiles, 32, 4, 4]; and the way back.
MMA_AXES = (3, 4, 1, 5, 2, 0)
MEMORY_AXES = (5, 2, 4, 0, 1, 3)


def is_cute_dsl_available() -> bool:
    return True


def is_cute_dsl_arch_supported(major: int, minor: int, native_only: bool = False) -> bool:
    return True


def convert_sf_to_mma_layout(
    sf: Tensor, m: int, k: int, num_groups: int = 1, sf_vec_size: int = 16
) -> Tensor:
    """Moves no bytes. Making the result contiguous destroys the layout."""
    tiles = (num_groups, ceil_div(m, 128), ceil_div(ceil_div(k, sf_vec_size), 4))
    count = tiles[0] * tiles[1] * tiles[2] * 512
    require(
        sf.numel() == count,
        f"sf has {sf.numel()} elements, but {num_groups} matrices of {m} x {k} have {count}",
        ValueError,
    )
    return sf.reshape(*tiles, 32, 4, 4).permute(MMA_AXES)


def convert_row_major_sf_to_mma_layout(
    sf: Tensor, m: int, k: int, num_groups: int = 1, sf_vec_size: int = 32
) -> Tensor:
    linear = sf.view(torch.uint8) if sf.ndim == 3 else sf.view(torch.uint8)[None]
    expect("sf", linear, torch.uint8, [num_groups, m, ceil_div(k, sf_vec_size)], ValueError)
    return convert_sf_to_mma_layout(moebit.swizzle(linear), m, k, num_groups, sf_vec_size)


def scales_in_memory(name: str, scales: Tensor, shape: Sequence[int]) -> Tensor:
    """The bytes under such a view, or those of 128x4 scales in any other shape."""
    if scales.ndim == len(MEMORY_AXES) and not (
        scales.is_contiguous() and scales.shape[3:] == (32, 4, 4)
    ):
        scales = scales.permute(MEMORY_AXES)
        require(
            scales.is_contiguous(),
            f"{name} must keep the strides that convert_sf_to_mma_layout gave it",
            ValueError,
        )
    return dense_bytes(name, scales, shape)
