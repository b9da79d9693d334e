"""SiLU and multiply, alone and before a quantizer. The input is gate, then up."""

import math

from torch import Tensor

import moebit

from ._checks import HALVES, expect, require
from .quantization import fp4_quantize, scaled_fp4_grouped_quantize

LOG2_E = math.log2(math.e)


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """(gate * rcp(1 + ex2(-gate * log2 e))) * up, which is what fast math makes of the kernel."""
    expect("input", input, HALVES)
    require(input.shape[-1] % 2 == 0, "the input's last axis must be even", ValueError)
    gate, up = input.float().chunk(2, -1)
    expect("out", out, input.dtype, gate.shape, AssertionError)
    sigmoid = moebit.evaluate(1 + moebit.evaluate(gate * -LOG2_E, "ex2_approx"), "rcp_approx")
    product = gate * sigmoid * up
    return product.to(input.dtype) if out is None else out.copy_(product)


def silu_and_mul_nvfp4_quantize(
    input: Tensor,
    global_scale: Tensor,
    sf_vec_size: int = 16,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, ...]:
    return fp4_quantize(
        silu_and_mul(input),
        global_scale,
        sf_vec_size,
        is_sf_swizzled_layout=is_sf_swizzled_layout,
        is_sf_8x4_layout=is_sf_8x4_layout,
        backend="cute-dsl",
    )


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor
) -> tuple[Tensor, Tensor]:
    return scaled_fp4_grouped_quantize(silu_and_mul(a), mask, a_global_sf)
