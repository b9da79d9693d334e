"""SiLU and multiply, alone and before a quantizer. The input is gate, then up."""

from torch import Tensor

from moebit._activate import activate

from ._checks import HALVES, expect, require
from ._graph import replayable
from ._switches import UNSET, NVFP44Over6Config
from .quantization import fp4_quantize, mxfp8_grouped_quantize, scaled_fp4_grouped_quantize

SILU = "exact sigmoid=ex2_rcp"


@replayable
def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """(gate * rcp(1 + ex2(-gate * log2 e))) * up, which is what fast math makes of the kernel."""
    expect("input", input, HALVES)
    require(input.shape[-1] % 2 == 0, "the input's last axis must be even", ValueError)
    gate, up = input.chunk(2, -1)
    expect("out", out, input.dtype, gate.shape, AssertionError)
    product: Tensor = activate(gate, up, SILU, activation="silu")
    return product.to(input.dtype) if out is None else out.copy_(product)


def silu_and_mul_nvfp4_quantize(
    input: Tensor,
    global_scale: Tensor,
    sf_vec_size: int = 16,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    enable_pdl: bool | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = UNSET,
) -> tuple[Tensor, ...]:
    return fp4_quantize(
        silu_and_mul(input),
        global_scale,
        sf_vec_size,
        is_sf_swizzled_layout=is_sf_swizzled_layout,
        is_sf_8x4_layout=is_sf_8x4_layout,
        backend="cute-dsl",
        nvfp4_4over6=nvfp4_4over6,
    )


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, nvfp4_4over6: NVFP44Over6Config | None = UNSET
) -> tuple[Tensor, Tensor]:
    return scaled_fp4_grouped_quantize(silu_and_mul(a), mask, a_global_sf, nvfp4_4over6)


def silu_and_mul_mxfp8_experts_quantize(
    a: Tensor, mask: Tensor, *, enable_pdl: bool | None = None
) -> tuple[Tensor, Tensor]:
    return mxfp8_grouped_quantize(silu_and_mul(a), mask)
