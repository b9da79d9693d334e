"""RMSNorm fused with an FP4 quantizer, which applies the weight first."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moebit

from .._calls import Call, present
from .._checks import BYTES, dense_bytes, expect, refuse, require
from .._numerics import case_keys, numerics_of
from ..norm import norm_inputs

SCALE_FORMATS = {16: "e4m3", 32: "ue8m0"}


@dataclass(kw_only=True)
class Fp4Norm:
    input: Tensor
    residual: Tensor | None = None
    weight: Tensor
    y_fp4: Tensor | None
    block_scale: Tensor | None
    global_scale: Tensor | None
    eps: float
    block_size: int
    scale_format: str | None
    is_sf_swizzled_layout: bool
    output_both_sf_layouts: bool = False
    block_scale_unswizzled: Tensor | None = None
    enable_pdl: bool | None
    y_out: Tensor | None = None

    def __post_init__(self) -> None:
        x, block = self.input, self.block_size
        require(block in SCALE_FORMATS, "block_size must be 16 or 32", AssertionError)
        require(
            x.shape[-1] >= 64 and x.shape[-1] % block == 0,
            f"the hidden size ({x.shape[-1]}) must be at least 64, and a multiple of {block}",
            AssertionError,
        )
        if self.scale_format not in (None, SCALE_FORMATS[block]):
            raise refuse(f"{self.scale_format!r} scales on blocks of {block}")
        expect("y_out", self.y_out, x.dtype, x.shape, AssertionError)
        expect("y_fp4", self.y_fp4, BYTES, (*x.shape[:-1], x.shape[-1] // 2))
        self.scale_dtype = torch.float8_e4m3fn if block == 16 else torch.uint8
        self.linear_shape = (*x.shape[:-1], x.shape[-1] // block)
        self.swizzled = self.is_sf_swizzled_layout or self.output_both_sf_layouts
        self.numerics = numerics_of("cutedsl")
        self.norm = norm_inputs(x, self.weight, self.residual, self.eps)
        self.norm["variant"] = "weight_first"
        global_scale = 1.0 if self.global_scale is None else self.global_scale
        self.quantizer = present(
            format="nvfp4" if block == 16 else "mxfp4",
            scale_layout="128x4" if self.swizzled else "linear",
            global_scale=global_scale if block == 16 else None,
        )

    def _scales(self, name: str, given: Tensor | None, swizzled: bool) -> tuple[Tensor, Tensor]:
        """The tensor to return, and its bytes as a matrix."""
        rows = self.input.shape[:-1].numel()
        layout = "128x4" if swizzled else "linear"
        shape = moebit.padded_scale_shape(layout, rows, self.linear_shape[-1])
        if given is None:
            returned = (shape[0] * shape[1],) if swizzled else self.linear_shape
            given = self.input.new_empty(returned, dtype=self.scale_dtype)
        return given, dense_bytes(name, given, shape)

    def run(self) -> tuple[Tensor, ...]:
        options: dict[str, Any] = self.norm | {"numerics": self.numerics}
        scales, scale_bytes = self._scales("block_scale", self.block_scale, self.swizzled)
        if self.output_both_sf_layouts:
            name, given = "block_scale_unswizzled", self.block_scale_unswizzled
            linear, linear_bytes = self._scales(name, given, swizzled=False)
        if self.y_out is not None:
            moebit.norm(y=self.y_out, **options)
        options |= self.quantizer
        y = moebit.norm(y=self.y_fp4, y_scale=scale_bytes, residual_out=self.residual, **options).y
        y = y.view(torch.float4_e2m1fn_x2) if self.y_fp4 is None else y
        if not self.output_both_sf_layouts:
            return y, scales
        linear_bytes.copy_(moebit.unswizzle(scale_bytes, linear_bytes.shape))
        return y, scales, linear

    def results(self, returned: tuple[Tensor, ...]) -> dict[str, Tensor]:
        y, scales = (tensor.view(torch.uint8) for tensor in returned[:2])
        if self.swizzled:  # the kernel leaves the padding unwritten
            shape = (self.input.shape[:-1].numel(), self.linear_shape[-1])
            scales = moebit.swizzle(moebit.unswizzle(scales, shape))
        return present(y=y, y_scale=scales, residual=self.residual)

    def inputs(self) -> dict[str, Any]:
        return self.norm | self.quantizer | case_keys(self.numerics)

    def call(self) -> Call[tuple[Tensor, ...]]:
        return Call("norm", self.run, self.inputs, self.results)
