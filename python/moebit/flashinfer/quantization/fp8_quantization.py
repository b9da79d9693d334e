"""The MXFP8 quantizer."""

from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import Call, entry_point
from .._checks import HALVES, expect, require
from .._numerics import case_keys, numerics_of
from ..tllm_enums import SfLayout
from ._scales import layout_name, layout_of
from .fp4_quantization import check_backend, dequantize_to_host

__all__ = ["mxfp8_dequantize_host", "mxfp8_quantize"]

BLOCK = 32


@entry_point
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: SfLayout | None = None,
    *,
    batch_invariant: bool = False,
) -> Call[tuple[Tensor, Tensor]]:
    """float8_e4m3fn data, and flat scale bytes.

    FlashInfer's host code takes float32 and returns uint8 data. 16-bit input stands for a GPU's
    wherever it lies.
    """
    check_backend(backend, batch_invariant, AssertionError)
    width = input.shape[-1]
    require(width % BLOCK == 0, f"{width} columns are no multiple of {BLOCK}", AssertionError)
    layout = layout_of(is_sf_swizzled_layout) if sf_swizzle_layout is None else sf_swizzle_layout
    on_host = input.is_cpu and input.dtype == torch.float32 and not batch_invariant
    if on_host:
        require(layout != SfLayout.layout_8x4, "the host has no 8x4 layout", NotImplementedError)
    else:
        expect("input", input, (*HALVES, torch.float32) if batch_invariant else HALVES)
    numerics = numerics_of("trtllm", **({"recipe": "rceil"} if batch_invariant else {}))
    options: dict[str, Any] = {
        "x": input,
        "format": "mxfp8",
        "scale_layout": layout_name(layout),
        "alignment": alignment,
    }

    def run() -> tuple[Tensor, Tensor]:
        data, scale, *_ = moebit.quantize(numerics=numerics, **options)
        return data.view(torch.uint8) if on_host else data, torch.flatten(scale)

    return Call(
        "quantize",
        run,
        lambda: options | case_keys(numerics),
        lambda returned: {"x": returned[0].view(torch.float8_e4m3fn), "x_scale": returned[1]},
    )


def mxfp8_dequantize_host(
    input: Tensor,
    scale_tensor: Tensor,
    is_sf_swizzled_layout: bool = True,
    sf_swizzle_layout: SfLayout | None = None,
) -> Tensor:
    expect("input", input, (torch.uint8, torch.float8_e4m3fn))
    layout = layout_of(is_sf_swizzled_layout) if sf_swizzle_layout is None else sf_swizzle_layout
    return dequantize_to_host(input.view(torch.float8_e4m3fn), scale_tensor, "mxfp8", layout)
