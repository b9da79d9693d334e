"""The quantizers of a batch of matrices [B, M, K], each with scales of its own.

A `mask` counts the rows of each matrix that a kernel must write. All are written here.
"""

import torch
from torch import Tensor

from .._checks import expect, require
from .._switches import UNSET, NVFP44Over6Config
from ..cute_dsl.utils import convert_sf_to_mma_layout
from .fp4_quantization import fp4_quantize
from .fp8_quantization import mxfp8_quantize

MXFP8_ALIGNMENT = 128


def _matrices(a: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    require(a.ndim == 3 and len(a) > 0, f"the input must be [B, M, K], not {list(a.shape)}")
    expect("mask", mask, torch.int32, [len(a)])
    return tuple(a.unbind())


def _stacked(results: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
    data, scales = zip(*results, strict=True)
    return torch.stack(data), torch.stack(scales).flatten(1)


def nvfp4_batched_quantize(
    a: Tensor,
    a_global_sf: Tensor,
    sf_vec_size: int = 16,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
) -> tuple[Tensor, Tensor]:
    return _stacked(
        [
            fp4_quantize(matrix, a_global_sf, sf_vec_size, nvfp4_4over6=nvfp4_4over6)
            for matrix in _matrices(a)
        ]
    )


def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, nvfp4_4over6: NVFP44Over6Config | None = UNSET
) -> tuple[Tensor, Tensor]:
    """Views for a masked grouped GEMM: data [M, K / 2, B], and scales in the MMA layout."""
    expect("a_global_sf", a_global_sf, torch.float32, [len(a)])
    pairs = zip(_matrices(a, mask), a_global_sf, strict=True)
    data, scales = _stacked(
        [fp4_quantize(matrix, scale, nvfp4_4over6=nvfp4_4over6) for matrix, scale in pairs]
    )
    scales = convert_sf_to_mma_layout(scales, a.shape[1], a.shape[2], len(a))
    return data.permute(1, 2, 0), scales.view(torch.float8_e4m3fn)


def mxfp8_grouped_quantize(
    a: Tensor, mask: Tensor, backend: str = "cutile"
) -> tuple[Tensor, Tensor]:
    """Likewise in MXFP8, with K padded to a multiple of 128."""
    data, scales = _stacked(
        [mxfp8_quantize(matrix, alignment=MXFP8_ALIGNMENT) for matrix in _matrices(a, mask)]
    )
    scales = convert_sf_to_mma_layout(scales, a.shape[1], data.shape[2], len(a), sf_vec_size=32)
    return data.permute(1, 2, 0), scales
