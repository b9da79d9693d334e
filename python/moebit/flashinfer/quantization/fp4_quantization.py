"""The NVFP4 and MXFP4 quantizers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moebit

from .._arithmetic import divide, scale_rows
from .._calls import Call, entry_point, present
from .._checks import HALVES, dense_bytes, expect, refuse, require
from .._numerics import case_keys, numerics_of, nvfp4_recipe
from .._switches import NVFP4_QUANT_ENV_VARS, UNSET, NVFP44Over6Config
from ..tllm_enums import SfLayout
from ..utils import row_order
from ._scales import (
    block_scale_interleave,
    layout_name,
    layout_of,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)

__all__ = [
    "NVFP4_QUANT_ENV_VARS",
    "SfLayout",
    "block_scale_interleave",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
]

nvfp4_block_scale_interleave = block_scale_interleave

SHUFFLE_TILE = 128


def _format_of(sf_vec_size: int, ue8m0: bool) -> str:
    require(sf_vec_size in (16, 32), "sf_vec_size must be 16 or 32", NotImplementedError)
    if ue8m0 != (sf_vec_size == 32):
        raise refuse(f"{'UE8M0' if ue8m0 else 'E4M3'} scales on blocks of {sf_vec_size}")
    return "mxfp4" if ue8m0 else "nvfp4"


def check_backend(backend: str, batch_invariant: bool, error: type[Exception]) -> None:
    known = backend in ("auto", "cuda", "cute-dsl")
    require(known, f'backend must be "auto", "cuda" or "cute-dsl", not {backend!r}', error)
    require(backend == "auto" or not batch_invariant, 'batch_invariant needs "auto"', ValueError)


@dataclass
class _Quantizer:
    x: Tensor
    format: str
    layout: SfLayout
    backend: str
    global_scale: Tensor | float | None = None  # one for the tensor, or one for each row
    inverted: bool = False
    per_token_base: float | None = None
    shuffled: bool = False
    four_over_six: NVFP44Over6Config | None = UNSET
    token_factor: Tensor | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_backend(self.backend, self.batch_invariant, ValueError)
        require(self.x.ndim >= 2, "the input must have at least 2 axes")
        if self.batch_invariant:
            expect("the input", self.x, (*HALVES, torch.float32), error=ValueError)
        elif self.x.dtype in (torch.float8_e4m3fn, torch.float32):
            raise refuse(f"the FP4 quantizers' own arithmetic for {self.x.dtype} input")
        else:
            expect("the input", self.x, HALVES)
        follows_strides = self.backend != "cute-dsl" and not self.batch_invariant
        self.transposed = follows_strides and self.x.stride(-2) == 1 < self.x.stride(-1)
        if self.transposed:
            self.x = self.x.mT
        width, block = self.x.shape[-1], moebit.describe_format(self.format).block
        require(width % block == 0, f"{width} columns are no multiple of {block}", AssertionError)
        self.rows = self.x.flatten(0, -2)
        default = "vllm" if self.backend == "cute-dsl" else "flashinfer"
        recipe = nvfp4_recipe(default, self.four_over_six) if self.format == "nvfp4" else {}
        if self.batch_invariant:
            plain = "scale_max" not in recipe and self.token_factor is None
            require(plain, "batch_invariant takes neither 4-over-6 nor out_scale", ValueError)
            recipe = {"recipe": "flashinfer_ieee" if self.format == "nvfp4" else "rceil"}
            self.global_scale = 1.0 if self.global_scale is None else self.global_scale
        self.numerics = numerics_of("trtllm", **recipe)

    def _encode_scales(self) -> Tensor | None:
        scale = self.global_scale
        if self.format != "nvfp4" or self.per_token_base is not None:
            return None
        if scale is None:
            raise RuntimeError("NVFP4 needs a global scale")
        if not isinstance(scale, Tensor):
            scale = self.x.new_full((1,), scale, dtype=torch.float32)
        scale = scale.detach().to(self.x.device, torch.float32).reshape(-1)
        require(
            len(scale) in (1, len(self.rows)),
            f"the global scale has {len(scale)} elements, not 1 or {len(self.rows)}",
        )
        if not self.inverted:
            return scale
        ieee = "ieee" in str(self.numerics.overrides["recipe"])
        return divide(1, scale) if ieee else moebit.evaluate(scale, "rcp_approx")

    def _quantize(self, layout: str) -> moebit.Quantized:
        scales = self._encode_scales()
        options: dict[str, Any] = {"format": self.format, "numerics": self.numerics}
        if scales is None or len(scales) == 1:
            options |= present(global_scale=scales, per_token_base=self.per_token_base)
            return moebit.quantize(self.rows, scale_layout=layout, **options)
        # The library has one static scale to a call.
        rows = zip(self.rows.split(1), scales.split(1), strict=True)
        parts = [moebit.quantize(row, global_scale=scale, **options) for row, scale in rows]
        linear = torch.cat([part.scale for part in parts])
        data = torch.cat([part.data for part in parts])
        return moebit.Quantized(data, moebit.swizzle(linear, layout))

    def run(self) -> tuple[Tensor, ...]:
        data, scale, token_scale, *_ = self._quantize(
            "linear" if self.shuffled else layout_name(self.layout)
        )
        if self.shuffled:
            order = row_order(data, SHUFFLE_TILE).to(data.device)
            scale = shuffle_matrix_sf_a(scale, SHUFFLE_TILE).view(len(data), -1)
            data, token_scale = data[order], None if token_scale is None else token_scale[order]
        if token_scale is not None and self.token_factor is not None:
            token_scale = scale_rows(token_scale[:, None], self.token_factor.float())[:, 0]
        results: tuple[Tensor, ...] = (data.view(*self.x.shape[:-1], data.shape[-1]), scale)
        if self.transposed:
            results = (results[0].mT, results[1].mT)
        return results if token_scale is None else (*results, token_scale)

    def inputs(self) -> dict[str, Any]:
        scales = self._encode_scales()
        if self.shuffled or (scales is not None and len(scales) != 1):
            raise NotImplementedError("a case has neither shuffled rows nor a static scale per row")
        if self.token_factor is not None:
            raise NotImplementedError("a case has no place for out_scale")
        return case_keys(self.numerics) | present(
            format=self.format,
            scale_layout=layout_name(self.layout),
            per_token_base=self.per_token_base,
            x=self.rows,
            global_scale=scales,
        )

    def results(self, returned: tuple[Tensor, ...]) -> dict[str, Tensor]:
        tensors = [tensor.mT if self.transposed else tensor for tensor in returned[:2]]
        return dict(zip(("x", "x_scale", "token_scale"), [*tensors, *returned[2:]], strict=False))

    def call(self) -> Call[tuple[Tensor, ...]]:
        return Call("quantize", self.run, self.inputs, self.results)


@entry_point
def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    *,
    batch_invariant: bool = False,
) -> Call[tuple[Tensor, ...]]:
    """Codes and scale bytes, both uint8: NVFP4, or MXFP4 with UE8M0 scales on blocks of 32."""
    format = _format_of(sf_vec_size, bool(sf_use_ue8m0))
    layout = layout_of(is_sf_swizzled_layout, is_sf_8x4_layout)
    return _Quantizer(
        input,
        format,
        layout,
        backend,
        global_scale,
        is_global_scale_inversed,
        four_over_six=nvfp4_4over6,
        batch_invariant=batch_invariant,
    ).call()


@entry_point
def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
    *,
    batch_invariant: bool = False,
) -> Call[tuple[Tensor, ...]]:
    """Codes and scale bytes. Per token, `a_global_sf` is the base and the rows' scales follow.

    The kernel leaves the rows unwritten that `expanded_idx_to_permuted_idx` does not name; here
    they are quantized too.
    """
    layout = SfLayout(sfLayout)
    if per_token_activation:
        require(sf_vec_size == 16, "per-token scales need sf_vec_size=16", ValueError)
    elif expanded_idx_to_permuted_idx is not None or out_scale is not None:
        raise ValueError("expanded_idx_to_permuted_idx and out_scale need per_token_activation")
    swizzled = layout == SfLayout.layout_128x4
    require(swizzled or not do_shuffle, "do_shuffle needs layout_128x4", AssertionError)
    base = float(a_global_sf) if per_token_activation else None
    require(base is None or base > 0, f"the per-token base ({base}) must be positive", ValueError)
    format = _format_of(sf_vec_size, ue8m0=False)
    return _Quantizer(
        a,
        format,
        layout,
        backend,
        a_global_sf,
        per_token_base=base,
        shuffled=do_shuffle,
        four_over_six=nvfp4_4over6,
        token_factor=out_scale,
        batch_invariant=batch_invariant,
    ).call()


@entry_point
def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> Call[tuple[Tensor, ...]]:
    return _Quantizer(
        a, "mxfp4", SfLayout(sfLayout), backend, batch_invariant=batch_invariant
    ).call()


def dequantize_to_host(
    data: Tensor, scale: Tensor, format: str, layout: int, decode_scale: Tensor | None = None
) -> Tensor:
    require(data.ndim == 2, f"the quantized data must have 2 axes, not {data.ndim}")
    traits, name = moebit.describe_format(format), layout_name(layout)
    blocks = data.shape[1] * traits.packing // traits.block
    shape = moebit.padded_scale_shape(name, len(data), blocks)
    scale = dense_bytes(f"the {name} scales", scale.to(data.device).contiguous(), shape)
    if decode_scale is not None:
        decode_scale = decode_scale.to(data.device, torch.float32).reshape(-1)
    values = moebit.dequantize(
        data, scale, format, scale_layout=name, global_decode_scale=decode_scale
    )
    return values.cpu()


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """fp32 on the CPU. As in FlashInfer, the global scale multiplies E4M3 scales only."""
    require(ufp8_type in (0, 1), "ufp8_type is 1 for E4M3 or 0 for UE8M0", ValueError)
    format = _format_of(sf_vec_size, ufp8_type == 0)
    layout = layout_of(is_sf_swizzled_layout, is_sf_8x4_layout)
    decode_scale = global_scale_tensor if format == "nvfp4" else None
    return dequantize_to_host(e2m1_tensor, ufp8_scale_tensor, format, layout, decode_scale)


def mxfp4_dequantize(
    a_fp4: Tensor, a_sf: Tensor, sfLayout: SfLayout = SfLayout.layout_128x4
) -> Tensor:
    return dequantize_to_host(a_fp4, a_sf, "mxfp4", sfLayout)
